"""Durations, chunked episodes and continuing tasks, in prediction and textbook control."""

import numpy as np
import pytest

from benchmarks.coverage import ESTIMATORS
from tests.evaluation.logs import (
    build_decision_arrays,
    create_learner_with_log,
    generate_maintenance_log,
    is_within_doubled_interval,
)

GAMMA = 0.9
# In state 0, action 0 has reward 5 and duration 8, and action 1 reward 1 and duration 0.25. State 1
# then has reward 10. Action 0 is better if discounted per step, and action 1 if by duration.
EXACT_Q = [5 + 10 * GAMMA**8, 1 + 10 * GAMMA**0.25]
TIMED_LOG = {
    "lengths": [2] * 40,
    "states": [0, 1] * 40,
    "actions": [0, 0, 1, 0] * 20,
    "rewards": [5, 10, 1, 10] * 20,
    "durations": [8, 1, 0.25, 1] * 20,
    "behavior_probabilities": [0.5, 1] * 40,
}


@pytest.mark.parametrize(
    "algorithm", ["mc_basic", "mc_exploring_starts", "mc_epsilon_greedy", "off_policy_control"]
)
def test_control_algorithm_discounts_by_duration(client, algorithm):
    learner = create_learner_with_log(client, TIMED_LOG, (2, 2), GAMMA, algorithm=algorithm)
    assert learner.q().q[0] == pytest.approx(EXACT_Q)
    assert learner.policy().greedy[0] == 1


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_estimator_discounts_by_duration(client, estimator):
    settings = {"algorithm": "off_policy_prediction", "estimator": estimator}
    learner = create_learner_with_log(
        client, TIMED_LOG, (2, 2), GAMMA, [[0.25, 0.75], [1, 0]], **settings
    )
    assert learner.q().q[0] == pytest.approx(EXACT_Q)
    evaluation, expected = learner.evaluation(), np.dot([0.25, 0.75], EXACT_Q)
    # The doubly robust estimator's initial Q estimates are 0.
    assert evaluation.value == pytest.approx(
        expected, rel=0.03 if estimator == "doubly_robust" else 1e-12
    )
    assert evaluation.logged_value == pytest.approx(np.mean(EXACT_Q))


@pytest.mark.parametrize("target", [None, [1]])
def test_continued_chunk_is_not_counted_as_episode_start(client, target):
    algorithm = "off_policy_prediction" if target else "mc_prediction"
    log = build_decision_arrays(
        [0, 0, 0], [1, 3, 100], 1, [0, 0, 1], continued=[False, False, True]
    )
    learner = create_learner_with_log(client, log, (2, 1), GAMMA, target, algorithm=algorithm)
    evaluation = learner.evaluation()
    assert (
        evaluation.episodes,
        evaluation.value,
        evaluation.logged_value,
        evaluation.reward_rate,
    ) == (2, 2, 2, None)
    assert learner.values().values.tolist() == [2, 100]


@pytest.mark.parametrize(
    ("algorithm", "gamma", "expected_rate"),
    [
        ("mc_prediction", GAMMA, 160 / 26.5),
        ("off_policy_prediction", GAMMA, 140 / 21),
        ("empirical_model", GAMMA, 140 / 21),
        ("empirical_model", None, 140 / 21),
    ],
)
def test_continuing_episode_gives_reward_rate(client, algorithm, gamma, expected_rate):
    log = generate_maintenance_log(np.random.default_rng(0)) | {
        "behavior_probabilities": np.full(6000, 0.5)
    }
    target = None if algorithm == "mc_prediction" else [[0.5, 0.5], [0, 1]]
    evaluation = create_learner_with_log(
        client, log, (2, 2), gamma, target, algorithm=algorithm
    ).evaluation()
    assert is_within_doubled_interval(
        expected_rate, evaluation.reward_rate_lower, evaluation.reward_rate_upper
    )
    assert evaluation.reward_rate_upper - evaluation.reward_rate_lower < 0.2
    if gamma is None:
        assert (evaluation.value, evaluation.verdict) == (evaluation.reward_rate, "better")
        assert evaluation.logged_value == pytest.approx(160 / 26.5, abs=0.1)


def test_episode_terminating_in_later_chunk_has_no_reward_rate(client):
    chunk_flags = {"truncated": [True, False] * 30, "continued": [False, True] * 30}
    log = build_decision_arrays(
        [0] * 60, np.arange(60) % 3, None, [0, 1] * 30, final_states=[1] * 60, **chunk_flags
    )
    evaluation = create_learner_with_log(
        client, log, (2, 1), GAMMA, algorithm="mc_prediction"
    ).evaluation()
    assert (evaluation.value > 0, evaluation.reward_rate) == (True, None)
