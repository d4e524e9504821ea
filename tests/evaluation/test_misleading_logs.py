"""Logs that could make `evaluation`, `values` or `q` report a confident but wrong estimate."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.coverage import MODEL_ALGORITHM, InProcessEvaluator, add_score
from benchmarks.interval_statistics import IntervalStatistics
from benchmarks.learning import tasks
from benchmarks.synthetic_logs import create_bandits, sample_task_batch
from monteq.statistics.intervals import Estimate
from tests.evaluation.logs import (
    build_decision_arrays,
    create_learner_with_log,
    generate_mask_confounded_log,
    generate_time_confounded_log,
    generate_wrong_propensity_log,
    is_within_doubled_interval,
)

IMPORTANCE_SAMPLING = "off_policy_prediction"
parametrize_estimators = pytest.mark.parametrize(
    "algorithm", [IMPORTANCE_SAMPLING, MODEL_ALGORITHM]
)


@pytest.mark.parametrize(
    ("successes", "expected_lower"), [(100, 0.9638), (99, 0.9455), (50, 0.3983)]
)
def test_bernoulli_interval_is_close_to_clopper_pearson(successes, expected_lower):
    rate = successes / 100
    error = (rate * (1 - rate) / 99) ** 0.5
    estimate = Estimate(
        rate, error, max_decrease=rate / 100, max_increase=(1 - rate) / 100, degrees_of_freedom=99
    )
    assert estimate.compute_interval().lower == pytest.approx(expected_lower, abs=0.008)


@pytest.mark.parametrize("method", ["weighted", MODEL_ALGORITHM])
@pytest.mark.parametrize(("bandit_index", "max_width"), [(0, 0.1), (1, 0.012)])
def test_intervals_cover_near_certain_and_rare_rewards(method, bandit_index, max_width):
    bandit, rng = list(create_bandits().values())[bandit_index], np.random.default_rng(0)
    value_statistics, difference_statistics = IntervalStatistics(), IntervalStatistics()
    for _ in range(60):
        evaluation = (
            InProcessEvaluator(bandit.target_policy[None], 1, method)
            .apply_batch(bandit.sample_batch(rng))
            .evaluate_policy()
        )
        add_score(value_statistics, difference_statistics, evaluation, bandit.target_value, 0)
    assert value_statistics.reported_count == difference_statistics.reported_count >= 58
    assert value_statistics.coverage >= 0.9
    assert difference_statistics.wrong_sign_count <= 5
    assert np.median(value_statistics.widths) < max_width


@pytest.mark.parametrize("algorithm", ["mc_exploring_starts", IMPORTANCE_SAMPLING, MODEL_ALGORITHM])
def test_three_equal_returns_in_noisy_task_have_positive_standard_error(client, algorithm):
    states, rewards = np.repeat([0, 1], [200, 3]), [0, 1] * 100 + [1, 1, 1]
    log, target = (
        build_decision_arrays(0 * states, rewards, 1, states),
        [1] if algorithm == IMPORTANCE_SAMPLING else None,
    )
    q = create_learner_with_log(client, log, (2, 1), target=target, algorithm=algorithm).q()
    assert q.q[1, 0] == 1
    assert q.standard_errors[1, 0] > 0.5 * 0.5 / 3**0.5  # half that of three Bernoulli(0.5) samples
    assert q.standard_errors[0, 0] == pytest.approx(0.5 / 199**0.5, rel=0.01)


def test_equal_returns_in_deterministic_task_have_zero_standard_error(client):
    log = build_decision_arrays([0, 1] * 30, [0, 1] * 30)
    assert (
        not create_learner_with_log(client, log, (1, 2), algorithm="mc_epsilon_greedy")
        .q()
        .standard_errors.any()
    )


@parametrize_estimators
def test_constant_rewards_give_no_interval(client, algorithm):
    log = build_decision_arrays([0, 1] * 100, [1] * 200, 0.5)
    evaluation = create_learner_with_log(
        client, log, (1, 2), target=[1, 0], algorithm=algorithm
    ).evaluation()
    assert (evaluation.value, evaluation.lower, evaluation.verdict) == (1, None, None)
    assert "the same" in evaluation.reason


@parametrize_estimators
@pytest.mark.parametrize("target", [[0, 0, 1], [1, 0, 0], [0.2, 0.2, 0.6]])
def test_target_is_renormalized_over_per_step_legal_actions(client, algorithm, target):
    log = generate_mask_confounded_log(np.random.default_rng(0), 3000)
    learner = create_learner_with_log(client, log, (1, 3), target=target, algorithm=algorithm)
    evaluation, values = learner.evaluation(), learner.values()
    assert is_within_doubled_interval(0.5, evaluation.lower, evaluation.upper)
    assert is_within_doubled_interval(0, evaluation.difference_lower, evaluation.difference_upper)
    assert evaluation.upper - evaluation.lower < 0.1
    if algorithm == MODEL_ALGORITHM:
        assert (np.isnan(values.values[0]), "legal actions" in values.reason) == (True, True)
    else:
        assert values.values[0] == evaluation.value


@parametrize_estimators
def test_constant_action_mask_renormalizes_target(client, algorithm):
    log = build_decision_arrays([0, 1] * 100, [0, 4, 2, 6] * 50, 0.5, legal_actions=[[0, 1]] * 200)
    learner = create_learner_with_log(
        client, log, (1, 3), target=[0.1, 0.3, 0.6], algorithm=algorithm
    )
    evaluation = learner.evaluation()
    assert (evaluation.value, evaluation.coverage, evaluation.verdict) == (
        pytest.approx(4, abs=0.05 * (algorithm == MODEL_ALGORITHM) + 1e-9),  # doubly robust
        1,
        "better",
    )
    assert learner.values().values[0] == pytest.approx(4)


@parametrize_estimators
@pytest.mark.parametrize(("target", "true_value"), [([1, 0], 0.35), ([0, 1], 0.45)])
def test_evaluation_corrects_for_behavior_drift(client, algorithm, target, true_value):
    log = generate_time_confounded_log(np.random.default_rng(0), 40_000)
    evaluation = create_learner_with_log(
        client, log, (1, 2), target=target, algorithm=algorithm
    ).evaluation()
    assert is_within_doubled_interval(true_value, evaluation.lower, evaluation.upper)
    assert evaluation.verdict == ("better" if true_value > 0.4 else "worse")


@pytest.mark.parametrize("states", [1, 5000])
def test_invalid_propensities_suppress_importance_sampling_estimates(client, states):
    rng = np.random.default_rng(0)
    log = generate_wrong_propensity_log(rng) | {"states": rng.integers(states, size=20_000)}
    learner = create_learner_with_log(
        client, log, (states, 2), target=[0.5, 0.5], algorithm=IMPORTANCE_SAMPLING
    )
    evaluation, values, q = learner.evaluation(), learner.values(), learner.q()
    assert evaluation.value is evaluation.verdict is None
    assert np.isnan([*values.values, *q.q.ravel()]).all()
    assert evaluation.reason == values.reason == q.reason
    assert "impossible: action 0 was taken" in evaluation.reason
    assert "1.8 times" in evaluation.reason


def test_model_reports_and_ignores_invalid_propensities(client):
    log = generate_wrong_propensity_log(np.random.default_rng(0))
    evaluation = create_learner_with_log(client, log, (1, 2), target=[0.5, 0.5]).evaluation()
    assert is_within_doubled_interval(0.5, evaluation.lower, evaluation.upper)
    assert "impossible" in evaluation.reason


def test_small_and_varying_valid_propensities_are_accepted(client):
    rng = np.random.default_rng(0)
    probability_of_1 = 10 ** rng.uniform(-4, 0, 50_000)
    ones = rng.random(50_000) < probability_of_1
    probabilities, states = (
        np.where(ones, probability_of_1, 1 - probability_of_1),
        rng.integers(500, size=50_000),
    )
    log = build_decision_arrays(1 * ones, ones, probabilities, states)
    assert (
        create_learner_with_log(client, log, (500, 2), target=[1, 0], algorithm=IMPORTANCE_SAMPLING)
        .evaluation()
        .value
        == 0
    )


@parametrize_estimators
@pytest.mark.parametrize("uncovered", [0.5, 0.05])
def test_unsupported_value_is_null_in_evaluation_values_and_q(client, algorithm, uncovered):
    """Episodes visit three states. In the second, the behavior policy never takes action 1."""
    log = {
        "lengths": [3] * 2000,
        "states": [0, 1, 2] * 2000,
        "actions": [0, 0, 0, 0, 0, 1] * 1000,
        "rewards": [0, 0, 1, 0, 0, 3] * 1000,
        "behavior_probabilities": [1, 1, 0.5] * 2000,
    }
    target = [[1, 0], [1 - uncovered, uncovered], [0, 1]]
    learner = create_learner_with_log(client, log, (3, 2), target=target, algorithm=algorithm)
    evaluation, values, q = learner.evaluation(), learner.values(), learner.q()
    assert evaluation.value is None
    np.testing.assert_equal(values.values, [np.nan, np.nan, 3])
    np.testing.assert_equal(q.q[[0, 2], 0], [np.nan, 1])
    assert all("the log" in result.reason for result in (evaluation, values, q))


def test_single_episode_with_nonzero_weight_is_reported(client):
    actions = 1 * (np.arange(3000) == 0)
    log = build_decision_arrays(actions, actions, np.where(actions, 1 / 3000, 1 - 1 / 3000))
    learner = create_learner_with_log(
        client, log, (1, 2), target=[0, 1], algorithm=IMPORTANCE_SAMPLING
    )
    assert "only one episode has any weight" in learner.evaluation().reason
    assert "only one episode has any weight" in learner.values().reason


@pytest.mark.parametrize("algorithm", ["mc_prediction", IMPORTANCE_SAMPLING, MODEL_ALGORITHM])
def test_logged_value_is_bootstrapped_like_value(client, algorithm):
    task = replace(tasks.load_task("machine"), time_limit=20)
    policy = task.build_uniform_policy()
    target = None if algorithm == "mc_prediction" else policy
    learner = create_learner_with_log(
        client, None, policy.shape, task.gamma, target, algorithm=algorithm
    )
    learner.send_batch(sample_task_batch(task, policy, 3000, np.random.default_rng(0)))
    evaluation = learner.evaluation()
    assert evaluation.value == pytest.approx(task.evaluate_policy(policy), rel=0.05)
    assert evaluation.logged_value == pytest.approx(evaluation.value, rel=0.02)
    if algorithm == IMPORTANCE_SAMPLING:
        assert evaluation.logged_value == learner.compare().logged.value
        assert evaluation.difference is None
    if algorithm == MODEL_ALGORITHM:
        assert is_within_doubled_interval(
            0, evaluation.difference_lower, evaluation.difference_upper
        )
