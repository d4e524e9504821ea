"""Inputs on which overflow, cancellation or truncation would break a naive mean."""

import math
import random

import numpy as np
import pytest

from tests.support.api import make_episode
from tests.support.random_logs import generate_episodes, generate_policy

FIRST_ACTION_POLICY = {"probabilities": [[1, 0], [1, 0]]}


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "mc_prediction", "visits": "every"},
        {"algorithm": "mc_epsilon_greedy"},
        {"algorithm": "mc_exploring_starts", "step_size": 0.1},
        {"algorithm": "off_policy_prediction", "target_policy": generate_policy(random.Random(0))},
        {"algorithm": "off_policy_control"},
        {"algorithm": "mc_control"},
        {"algorithm": "empirical_model"},
    ],
    ids=lambda settings: settings["algorithm"],
)
def test_results_are_identical_across_databases_and_batch_sizes(sqlite_api, api, settings):
    episodes = generate_episodes(random.Random(1), 300, legal_actions_probability=0.01)
    single_batch, many_batches = (
        backend.create_learner(backend.create_mdp(4, 3, 0.95), **settings)
        for backend in (sqlite_api, api)
    )
    single_batch.post(episodes)
    for start in range(0, 290, 29):
        many_batches.try_post(episodes[start : start + 29])  # no wait, so the worker groups them
    many_batches.post(episodes[290:])
    assert many_batches.get_tables() == single_batch.get_tables()
    assert many_batches.get("evaluation") | {"version": 1} == single_batch.get("evaluation")


def test_truncated_single_state_episodes_converge(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(1, 1, gamma=0.99), "mc_prediction")
    learner.post([make_episode([0] * 11, [0] * 10, [1] * 10, truncated=True)] * 20_000)
    assert learner.get("values")["values"] == pytest.approx([100], abs=0.06)


@pytest.mark.parametrize("algorithm", ["mc_prediction", "off_policy_prediction"])
def test_truncated_random_walk_episodes_converge(sqlite_api, algorithm):
    """Three states form a ring. The reward is the state's index, and only action 1 advances."""
    rng, gamma, count, steps = np.random.default_rng(0), 0.95, 30_000, 4
    behavior, target = 0.5, (0.5 if algorithm == "mc_prediction" else 0.65)
    transition_matrix = (1 - target) * np.eye(3) + target * np.roll(np.eye(3), 1, axis=1)
    expected = np.linalg.solve(np.eye(3) - gamma * transition_matrix, np.arange(3))

    actions = (rng.random((count, steps)) < behavior).astype(int)
    states = np.c_[rng.integers(3, size=count), actions].cumsum(axis=1) % 3
    policy = {"target_policy": {"probabilities": [[1 - target, target]] * 3}}
    mdp = sqlite_api.create_mdp(3, 2, gamma)
    learner = sqlite_api.create_learner(mdp, algorithm, **(policy if target != behavior else {}))
    trajectories = zip(states.tolist(), actions.tolist(), strict=True)
    learner.post(
        [make_episode(s, a, s[:-1], [behavior] * steps, truncated=True) for s, a in trajectories]
    )
    assert learner.get("values")["values"] == pytest.approx(expected, rel=0.01)


def test_standard_error_is_stable_under_large_offset(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(1, 1), "mc_prediction")
    learner.post([make_episode([0], [0], [1e9 + sign]) for sign in (1, -1) * 50])
    assert learner.get("values")["standard_errors"] == pytest.approx([math.sqrt(1 / 99)], rel=1e-6)


def make_long_episode(steps, reward, behavior):
    return make_episode(
        [0] + [1] * (steps - 1), [0] * steps, [0] * (steps - 1) + [reward], [behavior] * steps
    )


@pytest.mark.parametrize("estimator", ["weighted", "discounting_aware_weighted"])
def test_underflowing_weights_give_correct_mean(sqlite_api, estimator):
    target = {"probabilities": [[0.25, 0.75]] * 2}
    learner = sqlite_api.create_learner(
        sqlite_api.create_mdp(), "off_policy_prediction", target_policy=target, estimator=estimator
    )
    learner.post(
        [make_long_episode(2001, 3, 0.5), make_long_episode(2000, 0, 0.5)]
    )  # weights of 1 to 2
    assert learner.get("values")["values"] == pytest.approx([1, 1], rel=1e-12)
    q = learner.get("q")
    assert q["c"][0][0] is None
    assert q["log_c"][0][0] == pytest.approx(math.log(3) - 2000 * math.log(2), rel=1e-12)


def test_overflowing_ratio_gives_correct_mean(sqlite_api):
    learner = sqlite_api.create_learner(
        sqlite_api.create_mdp(), "off_policy_prediction", target_policy=FIRST_ACTION_POLICY
    )
    learner.post([make_episode([0], [0], [1], [0.5]), make_episode([0], [0], [7], [5e-324])])
    assert learner.get("values")["values"] == [7, None]


def test_off_policy_control_handles_long_episodes(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(), "off_policy_control")
    learner.post([make_long_episode(1500, 1, 0.5), make_long_episode(1500, 2, 0.5)])
    assert learner.get("q")["q"][0][0] == 1.5


def test_overflowing_ordinary_estimate_is_null_with_warning(sqlite_api):
    mdp = sqlite_api.create_mdp()
    learner = sqlite_api.create_learner(
        mdp, "off_policy_prediction", target_policy=FIRST_ACTION_POLICY, estimator="ordinary"
    )
    assert learner.get()["warnings"] == []
    learner.post([make_long_episode(1100, 1, 0.5)])
    assert learner.get("values")["values"] == [None, None]
    assert "do not fit a float" in learner.get()["warnings"][0]


def test_overflow_of_only_start_value_is_reported(sqlite_api):
    mdp = sqlite_api.create_mdp()
    learner = sqlite_api.create_learner(
        mdp, "off_policy_prediction", target_policy=FIRST_ACTION_POLICY, estimator="per_decision"
    )
    learner.post([make_episode([0], [0], [1e100], [1e-300])])
    assert learner.get("q")["q"][0][0] == 1e100
    assert learner.get("values")["values"][0] is None
    assert learner.get("evaluation")["value"] is None
    assert learner.get()["warnings"]


def test_truncated_episode_without_bootstrap_value_is_skipped_at_gamma_1(api):
    learner = api.create_learner(api.create_mdp(2, 1), "mc_prediction")
    learner.post([make_episode([0, 1], [0], [-1], truncated=True)])
    status = learner.get()
    assert (status["episodes"], status["truncated_episodes"], status["skipped_episodes"]) == (
        1,
        1,
        1,
    )
    assert learner.get("values")["values"] == [None, None]


@pytest.mark.parametrize("states", [{"labels": ["on", "off"]}, {"open": True}])
def test_truncation_in_terminal_state_counts_as_termination(api, states):
    learner = api.create_learner(
        api.create_mdp(states, 1, terminal_states=["off"]), "mc_prediction"
    )
    learner.post([make_episode(["on", "off"], [0], [5], truncated=True)])
    assert learner.get("values")["values"][0] == 5
