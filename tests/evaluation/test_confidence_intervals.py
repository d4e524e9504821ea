"""Confidence intervals have their nominal coverage, or are null with a reason.

Copies of a task with disjoint states are independent replications within one learner.
`benchmarks/coverage.py` measures coverage over many more settings.
"""

from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest

from benchmarks.coverage import ESTIMATORS, MODEL_ALGORITHM, InProcessEvaluator, add_score
from benchmarks.interval_statistics import IntervalStatistics
from benchmarks.learning import tasks
from benchmarks.synthetic_logs import (
    LOOP_GAMMA,
    LOOP_VALUE,
    Chain,
    create_sepsis_target_policies,
    sample_self_loop_batch,
    sample_task_batch,
)
from monteq import Client
from monteq.core.batch import FINAL_TERMINATED
from tests.support.api import make_episode, make_unique_name


@pytest.fixture
def create_learner(sqlite_api, sqlite_server):
    """A factory of prediction learners on new MDPs. They are off-policy if `target` is given."""
    with Client(sqlite_server.url) as client:

        def create(shape, gamma, target=None, **settings):
            algorithm = "mc_prediction" if target is None else "off_policy_prediction"
            if target is not None:
                settings["target_policy"] = {"probabilities": np.broadcast_to(target, shape)}
            mdp = sqlite_api.create_mdp(*shape, gamma)
            return client.create_learner(
                make_unique_name("intervals"), mdp=mdp, algorithm=algorithm, **settings
            )

        yield create


def compute_interval_statistics(estimates, errors, true_value):
    statistics = IntervalStatistics()
    statistics.add_estimates(estimates, errors, true_value)
    return statistics


@cache
def sample_machine_copies(steps, episodes, copies):
    """Return uniform play on copies of a noisy task with revisited states, and the true values."""
    task = replace(tasks.load_task("machine"), time_limit=steps, gamma=0.9)
    policy = task.build_uniform_policy()
    batch = sample_task_batch(task, policy, episodes * copies, np.random.default_rng(0))
    state_offsets = np.arange(copies, dtype=np.int32).repeat(episodes) * task.state_count
    batch = replace(
        batch,
        states=batch.states + state_offsets.repeat(steps),
        finals=batch.finals + state_offsets,
    )
    return batch, np.tile(task.compute_true_values(policy)[0], copies)


@pytest.mark.parametrize(
    ("visits", "decay_settings"),
    [*product(["first", "every"], [{}, {"recency": 2}]), ("first", {"step_size": 0.05})],
    ids=str,
)
def test_95_percent_intervals_cover_92_to_98_percent(create_learner, visits, decay_settings):
    copies = 800
    learner = create_learner((copies, 1), LOOP_GAMMA, visits=visits, **decay_settings)
    learner.send_batch(sample_self_loop_batch(copies, 250, np.random.default_rng(0)))
    table = learner.values()
    statistics = compute_interval_statistics(table.values, table.standard_errors, LOOP_VALUE)
    assert (statistics.reported_count, table.reason) == (copies, None)
    assert 0.92 <= statistics.coverage <= 0.98


def test_constant_step_size_gives_no_interval_for_repeated_visits(sqlite_api):
    learner = sqlite_api.create_learner(
        sqlite_api.create_mdp(2, 1), "mc_prediction", visits="every", step_size=1
    )
    learner.post([make_episode([0, 0, 1], [0, 0, 0], [0, 0, reward]) for reward in (0, 2)])
    table = learner.get("values")
    assert table["standard_errors"] == [None, pytest.approx(2**0.5)]
    assert "first visits" in table["reason"]


@pytest.mark.parametrize(("steps", "min_reported_fraction"), [(10, 0.1), (30, 0.9)])
def test_reported_intervals_of_bootstrapped_returns_have_nominal_coverage(
    create_learner, steps, min_reported_fraction
):
    batch, true_value = sample_machine_copies(steps, episodes=500, copies=40)
    learner = create_learner((len(true_value), 3), 0.9)
    learner.send_batch(batch)
    table = learner.values()
    statistics = compute_interval_statistics(table.values, table.standard_errors, true_value)
    assert statistics.covered_count >= 0.92 * statistics.reported_count
    assert statistics.reported_count >= min_reported_fraction * statistics.requested_count
    assert statistics.reported_count == statistics.requested_count or "truncated" in table.reason


def test_mostly_bootstrapped_returns_have_no_standard_error(create_learner):
    batch, true_value = sample_machine_copies(3, episodes=500, copies=40)
    learner = create_learner((len(true_value), 3), 0.9)
    learner.send_batch(batch)
    table = learner.values()
    assert np.isfinite(table.values).sum() >= 40
    assert np.isnan(table.standard_errors).all()
    assert "truncated" in table.reason


@pytest.mark.parametrize("gamma", [0.9, 1])
def test_truncation_in_unvisited_state_gives_no_standard_error(sqlite_api, gamma):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(2, 1, gamma), "mc_prediction")
    terminated = [make_episode([0], [0], [reward]) for reward in (1, 2)]
    learner.post([*terminated, make_episode([0, 1], [0], [1], truncated=True)] * 200)
    evaluation = learner.get("evaluation")
    assert evaluation["value"] > 1
    assert evaluation["standard_error"] is evaluation["lower"] is evaluation["difference"] is None
    assert "truncated" in evaluation["reason"]


def test_single_truncated_episode_does_not_suppress_standard_error(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(2, 1, 0.9), "mc_prediction")
    terminated = [make_episode([0], [0], [reward]) for reward in (0, 2)]
    learner.post([*terminated * 200, make_episode([0, 1], [0], [1], truncated=True)])
    assert learner.get("evaluation")["standard_error"] == pytest.approx(0.05, rel=0.01)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize(("horizon", "target"), [(2, 0.9), (10, 0.7), (10, 0.9), (20, 0.9)])
def test_intervals_under_high_variance_ratios_cover_or_are_null(
    create_learner, estimator, horizon, target
):
    chain, copies, rng = Chain(horizon, "steady"), 1200 // horizon, np.random.default_rng(0)
    learner = create_learner(
        (copies * horizon, 2), chain.gamma, [1 - target, target], estimator=estimator
    )
    learner.send_batch(chain.sample_batch(300, rng, copies))
    values, q = learner.values(), learner.q()
    for table, estimates, true_value in (
        (values, values.values, np.tile(chain.compute_state_values(target), copies)),
        (q, q.q, np.tile(chain.compute_q(target), (copies, 1))),
    ):
        statistics = compute_interval_statistics(estimates, table.standard_errors, true_value)
        assert statistics.coverage >= 0.9
        assert statistics.reported_count == statistics.requested_count or "uneven" in table.reason
        assert (
            statistics.reported_count
            >= (0.97 if horizon == 2 else 0.1) * statistics.requested_count
        )
        assert np.isfinite(estimates).all()


@pytest.mark.parametrize(
    ("horizon", "target", "episodes"), [(2, 0.9, 300), (10, 0.6, 1000), (20, 0.55, 1000)]
)
def test_evaluation_intervals_cover_value_and_difference(horizon, target, episodes):
    chain, rng = Chain(horizon, "steady"), np.random.default_rng(0)
    policy, true_value = (
        np.tile([1 - target, target], (horizon, 1)),
        chain.compute_state_values(target)[0],
    )
    all_statistics, true_difference = (
        (IntervalStatistics(), IntervalStatistics()),
        true_value - chain.compute_state_values(chain.behavior_probability)[0],
    )
    for estimator, _ in product(ESTIMATORS, range(30)):
        learner = InProcessEvaluator(policy, chain.gamma, estimator)
        add_score(
            *all_statistics,
            learner.apply_batch(chain.sample_batch(episodes, rng)).evaluate_policy(),
            true_value,
            true_difference,
        )
    for statistics in all_statistics:
        assert statistics.reported_count >= 0.9 * statistics.requested_count
        assert statistics.coverage >= 0.9


def test_model_standard_errors_for_target_are_calibrated():
    task, rng = tasks.load_task("noisy-grid"), np.random.default_rng(0)
    behavior_policy = np.tile([0.1, 0.4, 0.4, 0.1], (task.state_count, 1))
    target = np.tile([0.05, 0.45, 0.45, 0.05], (task.state_count, 1))
    true_values = np.array(
        [
            task.evaluate_policy(target),
            task.evaluate_policy(target) - task.evaluate_policy(behavior_policy),
        ]
    )
    z_scores = []
    for _ in range(100):
        learner = InProcessEvaluator(target, task.gamma, MODEL_ALGORITHM)
        evaluation = learner.apply_batch(
            sample_task_batch(task, behavior_policy, 400, rng)
        ).evaluate_policy()
        errors = evaluation.standard_error, evaluation.difference_standard_error
        z_scores.append(([evaluation.value, evaluation.difference] - true_values) / errors)
    assert np.sqrt(np.nanmean(np.square(z_scores), axis=0)) == pytest.approx([1, 1], abs=0.27)
    assert np.isnan(z_scores).mean() < 0.1


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_supported_target_has_value_despite_high_variance_ratios(create_learner, estimator):
    chain = Chain(20, "steady")
    learner = create_learner((20, 2), chain.gamma, [0.1, 0.9], estimator=estimator)
    learner.send_batch(chain.sample_batch(2000, np.random.default_rng(0)))
    evaluation = learner.evaluation()
    assert evaluation.value > 0
    assert evaluation.standard_error is evaluation.difference_standard_error is None
    assert "uneven" in evaluation.reason
    assert (evaluation.coverage, evaluation.effective_sample_size < 30) == (1, True)


def test_unobserved_reward_gives_no_zero_width_interval(create_learner):
    chain = Chain(10, "jackpot")
    batch = chain.sample_batch(300, np.random.default_rng(0))
    learner = create_learner((10, 2), chain.gamma, [0.45, 0.55])
    learner.send_batch(replace(batch, rewards=0 * batch.rewards))
    evaluation = learner.evaluation()
    assert (evaluation.value, evaluation.standard_error) == (0, None)
    assert "reward" in evaluation.reason


def evaluate_bandit(api, target, samples, **settings):
    """Return the evaluation after one-step episodes, given as (action, reward, probability)."""
    policy = {"probabilities": [target]}
    mdp = api.create_mdp(1, len(target))
    learner = api.create_learner(mdp, "off_policy_prediction", target_policy=policy, **settings)
    learner.post(
        [
            make_episode([0], [action], [reward], [probability])
            for action, reward, probability in samples
        ]
    )
    return learner.get("evaluation")


@pytest.mark.parametrize("estimator", ESTIMATORS[:-1])  # doubly_robust has other update targets
def test_on_policy_target_has_standard_error_after_two_episodes(sqlite_api, estimator):
    evaluation = evaluate_bandit(
        sqlite_api, [0.3, 0.7], [(0, 1, 0.3), (0, 3, 0.3)], estimator=estimator
    )
    assert (evaluation["value"], evaluation["standard_error"], evaluation["lower"]) == (2, 1, None)
    assert "spans every value" in evaluation["reason"]
    assert (evaluation["difference"], evaluation["difference_standard_error"]) == (0, 0)


def test_rounded_propensities_do_not_suppress_interval(sqlite_api):
    evaluation = evaluate_bandit(
        sqlite_api, [1 / 3, 2 / 3], [(0, 0, 0.333), (1, 1, 0.667), (1, 1, 0.667)] * 300
    )
    assert evaluation["standard_error"] == pytest.approx((2 / 9 / 900) ** 0.5, rel=0.01)


def test_difference_is_paired_by_episode(sqlite_api):
    samples = [(0, 10, 0.5), (0, 0, 0.5), (1, 11, 0.5), (1, 1, 0.5)] * 50
    evaluation = evaluate_bandit(sqlite_api, [0.4, 0.6], samples)
    weights, returns = np.array([(0.8 + 0.4 * action, reward) for action, reward, _ in samples]).T
    residuals = weights * (returns - 5.6) - (returns - 5.5)
    assert (evaluation["value"], evaluation["logged_value"]) == pytest.approx((5.6, 5.5))
    assert evaluation["difference_standard_error"] == pytest.approx(
        residuals.std(ddof=1) / 200**0.5
    )
    assert evaluation["effective_sample_size"] == pytest.approx(200 / 1.04)


@pytest.mark.parametrize("count", [1, 2, 10])
def test_tiny_log_has_value_without_standard_error(sqlite_api, count):
    evaluation = evaluate_bandit(sqlite_api, [0.2, 0.8], [(0, 5, 0.5)] * count)
    assert (evaluation["value"], evaluation["standard_error"]) == (5, None)
    assert (evaluation["mean_weight"], evaluation["coverage"]) == pytest.approx((0.4, 0.2))
    assert evaluation["reason"]


@pytest.mark.parametrize("uncovered", [0.5, 0.03])
def test_target_with_unlogged_action_has_no_value(sqlite_api, uncovered):
    evaluation = evaluate_bandit(
        sqlite_api, [1 - uncovered, uncovered], [(0, 0, 1), (0, 1, 1)] * 50
    )
    assert evaluation["value"] is evaluation["difference"] is None
    assert "never shows" in evaluation["reason"]
    assert evaluation["mean_weight"] == pytest.approx(1 - uncovered)


def test_sparse_state_visits_do_not_count_as_missing_support(create_learner):
    rng, count = np.random.default_rng(0), 3000
    learner, actions = (
        create_learner((count, 4), 1, [0.7, 0.1, 0.1, 0.1]),
        rng.integers(4, size=count),
    )
    learner.send_arrays(
        lengths=np.ones(count, int),
        states=np.arange(count),
        actions=actions,
        rewards=actions + rng.normal(size=count),
        behavior_probabilities=np.full(count, 0.25),
    )
    evaluation = learner.evaluation()
    assert evaluation.coverage < 0.3
    assert evaluation.value == pytest.approx(0.6, abs=3 * evaluation.standard_error)


@cache
def sample_sepsis_batch(seed):
    """Sample 40,000 ICU-Sepsis episodes under the clinicians' policy."""
    clinicians = create_sepsis_target_policies()["the clinicians"]
    return sample_task_batch(
        tasks.load_task(tasks.SEPSIS), clinicians, 40_000, np.random.default_rng(seed)
    )


def evaluate_sepsis_target(create_learner, name, estimator):
    target = create_sepsis_target_policies()[name]
    learner = create_learner(target.shape, 1, target, estimator=estimator)
    learner.send_batch(sample_sepsis_batch(0))
    return learner.evaluation(), tasks.load_task(tasks.SEPSIS).evaluate_policy(target)


@pytest.mark.parametrize(
    ("name", "estimator"), [("sharpened", "weighted"), ("10% their commonest action", "ordinary")]
)
def test_sepsis_target_near_behavior_policy_has_interval(create_learner, name, estimator):
    evaluation, true_value = evaluate_sepsis_target(create_learner, name, estimator)
    assert evaluation.reason is None
    assert evaluation.standard_error < 0.005
    assert evaluation.value == pytest.approx(true_value, abs=3 * evaluation.standard_error)


def test_sepsis_distant_supported_target_has_value(create_learner):
    evaluation, true_value = evaluate_sepsis_target(
        create_learner, "always their commonest action", "weighted"
    )
    assert evaluation.value == pytest.approx(true_value, abs=0.2)
    assert (evaluation.standard_error, "uneven" in evaluation.reason) == (None, True)


@pytest.mark.parametrize("name", ["uniform", "sharpened, 0.2% uniform", "0.1% uniform"])
def test_sepsis_unsupported_target_has_no_value(create_learner, name):
    evaluation, _ = evaluate_sepsis_target(create_learner, name, "ordinary")
    assert (evaluation.value, evaluation.standard_error) == (None, None)
    assert "never shows" in evaluation.reason


def test_sepsis_policy_is_not_evaluated_on_its_training_data(create_learner, sqlite_api):
    task, batch = tasks.load_task(tasks.SEPSIS), sample_sepsis_batch(0)
    assert (batch.finals == FINAL_TERMINATED).all()
    source = create_learner((task.state_count, task.action_count), 1)
    source.send_batch(batch)
    replay = {"learner": source.name}
    policy = sqlite_api.create_learner(source.mdp_name, replay=replay).get("policy")

    def evaluate_target(target):
        settings = {"target_policy": target, "replay": replay}
        return sqlite_api.create_learner(source.mdp_name, "off_policy_prediction", **settings).get(
            "evaluation"
        )

    # A bare table has no provenance, so it bypasses the leakage check and shows the bias.
    table = policy["probabilities"]
    assert (
        evaluate_target({"probabilities": table})["value"]
        > task.evaluate_policy(np.array(table)) + 0.15
    )
    guarded_evaluation = evaluate_target(policy)
    assert (guarded_evaluation["value"], "learned from" in guarded_evaluation["reason"]) == (
        None,
        True,
    )


def test_intervals_cover_means_dominated_by_rare_rewards(create_learner):
    chain, copies = Chain(5, "jackpot"), 1000
    learner = create_learner((copies * chain.horizon, 2), chain.gamma)
    # 160 episodes give each copy about 5 nonzero rewards.
    learner.send_batch(chain.sample_batch(160, np.random.default_rng(0), copies))
    table = learner.values()
    statistics = compute_interval_statistics(
        table.values, table.standard_errors, np.tile(chain.compute_state_values(0.5), copies)
    )
    assert statistics.reported_count == statistics.requested_count
    assert statistics.coverage >= 0.93


def test_all_zero_rewards_give_no_zero_standard_error(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(1, 1), "mc_prediction")
    learner.post([make_episode([0], [0], [0])] * 100)
    table = learner.get("values")
    assert (table["values"], table["standard_errors"]) == ([0], [None])
    assert "rare reward" in table["reason"]
