"""The evaluation of a policy on the log from which it was learned."""

from contextlib import closing

import numpy as np
import pytest

from benchmarks.learning import calibration, simulator, tasks
from benchmarks.learning.agents import InProcessAgent
from benchmarks.learning.runs import TrainingRun
from benchmarks.learning.tasks import TRIALS
from monteq.algorithms.model_based import policy_evaluation
from monteq.algorithms.model_based.empirical_mdp import EmpiricalMdp
from monteq.evaluation.learners import LearnerEvaluator
from monteq.schemas.algorithms import TABULAR_ALGORITHMS
from monteq.services import evaluation, learners
from monteq.services.context import AppContext
from monteq.settings import Settings
from monteq.storage.batch_log import LogSize
from tests.evaluation.logs import (
    build_decision_arrays,
    create_learner_with_log,
    is_within_doubled_interval,
    score_on_both_routes,
)
from tests.evaluation.test_compare import CURE_RATES, generate_treatment_log
from tests.support.api import make_unique_name


def learn_from_uniform_log(task, episode_count, seed):
    agent, rng = InProcessAgent(task), np.random.default_rng(seed)
    agent.learn(simulator.simulate_episodes(task, task.build_uniform_policy(), episode_count, rng))
    return agent


def train_agent(name, episode_count, seed):
    run = TrainingRun(TRIALS[name], InProcessAgent(TRIALS[name].task), seed)
    run.run_until(episode_count)
    return run.agent


def test_maximization_bias_is_removed_when_all_true_values_are_zero():
    """The model's own value of the greedy policy is about 9."""
    agents = [learn_from_uniform_log(tasks.load_task("noise"), 500, seed) for seed in range(6)]
    evaluators = (LearnerEvaluator.from_batches(each.algorithm, each.batches) for each in agents)
    results = [evaluator.evaluate_own_policy() for evaluator in evaluators]
    assert abs(np.mean([result.value for result in results])) < 2
    assert abs(np.mean([agent.get_estimates().values for agent in agents[:3]])) < 3
    for result in results:
        assert is_within_doubled_interval(0, result.lower, result.upper)
        assert is_within_doubled_interval(0, result.reward_rate_lower, result.reward_rate_upper)


def test_intervals_cover_true_values_of_greedy_policy():
    """With 95% coverage, more than 4 of 24 intervals miss with a probability under 1%."""
    coverages = []
    for name in "noisy-grid", "machine", "river":
        for seed in range(8):
            agent = train_agent(name, 100, seed)
            actions, estimates = agent.get_greedy_actions(), agent.get_estimates()
            coverages.append(calibration.measure_coverage(agent.task, actions, estimates))
    for field, min_coverage in ("value", 20 / 24), ("values", 0.9), ("q", 0.9):
        counts = calibration.CoverageCounts.merge([coverage[field] for coverage in coverages])
        assert counts.reported_count >= 0.95 * counts.requested_count, field
        assert counts.covered_count >= min_coverage * counts.reported_count, field


def test_interval_on_binned_states_covers_true_value():
    agent = train_agent("CartPole-v1", 500, 0)
    estimates = agent.get_estimates()
    counts = calibration.measure_coverage(agent.task, agent.get_greedy_actions(), estimates)
    assert counts["value"].covered_count == 1
    assert np.nanmin(estimates.values) >= 1  # every step has a reward of 1


def test_standard_errors_from_shared_probes_approximate_exact_ones(monkeypatch):
    algorithm = learn_from_uniform_log(tasks.load_task("random-graph"), 300, 0).algorithm
    model = EmpiricalMdp(algorithm, algorithm.get_planner_state())
    policy = model.dynamics.available / 4
    exact_errors = policy_evaluation.PolicyEvaluation(model, policy).standard_errors
    monkeypatch.setattr(policy_evaluation, "_PROBE_BUDGET", 0)
    approximate_errors = policy_evaluation.PolicyEvaluation(model, policy).standard_errors
    for approximate, exact in zip(approximate_errors, exact_errors, strict=True):
        assert np.median(approximate[exact > 0] / exact[exact > 0]) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("algorithm", TABULAR_ALGORITHMS)
@pytest.mark.parametrize("with_probabilities", [True, False])
def test_routes_agree_for_every_learner(client, algorithm, with_probabilities):
    needs_probabilities = algorithm.startswith("off_policy")
    log = generate_treatment_log(
        np.random.default_rng(0), 3000, with_probabilities or needs_probabilities
    )
    target = np.tile([0.2, 0.6, 0.2], (4, 1)) if algorithm == "off_policy_prediction" else None
    learner = create_learner_with_log(client, log, (4, 3), target=target, algorithm=algorithm)
    if algorithm == "mc_prediction":
        assert learner.evaluation().value == pytest.approx(learner.compare().logged.value)
    else:
        assert score_on_both_routes(learner, target).verdict == "better"


@pytest.mark.parametrize("with_probabilities", [True, False])
@pytest.mark.parametrize(
    "settings",
    [{"algorithm": "mc_prediction"}, {"algorithm": "mc_exploring_starts", "step_size": 1}],
)
def test_learned_candidate_is_the_saved_policy(client, settings, with_probabilities):
    """With a step size of 1, each Q is its last reward. The last rows make the worst look best."""
    learner = create_learner_with_log(
        client,
        generate_treatment_log(np.random.default_rng(0), 6000, with_probabilities),
        (4, 3),
        **settings,
    )
    states, actions = np.divmod(np.arange(12), 3)
    rewards = actions == CURE_RATES.argmin(axis=1)[states]
    learner.send_arrays(
        **build_decision_arrays(actions, rewards, 1 / 3 if with_probabilities else None, states)
    )
    saved_actions = learner.save_policy(make_unique_name("saved")).act(range(4)).actions
    (score,) = learner.compare().candidates
    true_value = CURE_RATES[range(4), saved_actions].mean()
    assert is_within_doubled_interval(true_value, score.lower, score.upper)
    assert score.verdict == ("worse" if "step_size" in settings else "better")


def test_pruned_log_is_scored_on_retained_batches(client, sqlite_api):
    rng = np.random.default_rng(0)
    learner = create_learner_with_log(client, generate_treatment_log(rng, 20_000), (4, 3))
    learner.wait()
    sqlite_api.http.post(f"/v1/learners/{learner.name}/prune", json={})
    result = learner.evaluation()
    assert (result.value, "pruned" in result.reason) == (None, True)
    learner.send_arrays(**generate_treatment_log(rng, 300))
    result = score_on_both_routes(learner)
    assert is_within_doubled_interval(CURE_RATES.max(axis=1).mean(), result.lower, result.upper)
    assert "pruned" in result.reason


def test_half_life_limits_both_routes_to_recent_steps(client):
    rewards = np.resize([0, 1], 6000) + 10 * (np.arange(6000) >= 5000)
    log = build_decision_arrays([0] * 6000, rewards)
    result = score_on_both_routes(create_learner_with_log(client, log, (1, 1), half_life_steps=200))
    assert result.value == pytest.approx(10.5, abs=0.01)
    assert "half_life_steps" in result.reason


def test_evaluation_reads_a_bounded_window_of_a_long_log(client, sqlite_server, monkeypatch):
    rng, learner = np.random.default_rng(0), create_learner_with_log(client, None, (4, 3))
    for _ in range(4):
        learner.send_arrays(**generate_treatment_log(rng, 2000))
    learner.wait()
    monkeypatch.setattr(evaluation, "EVALUATION_WINDOW", LogSize(batches=100, steps=3000))
    context = AppContext(Settings(database_url=sqlite_server.database_url))
    with closing(context.database):
        version = learners.get_learner_version(context, learner.name)
        result = evaluation.evaluate_learner(context, version, None)
    assert is_within_doubled_interval(CURE_RATES.max(axis=1).mean(), result.lower, result.upper)
    assert "latest 3,000 steps" in result.reason
    assert result.effective_sample_size == pytest.approx(1000, rel=0.1)
