"""The `/log` overview and its detection of outlier batches."""

import numpy as np
import pytest

from monteq.statistics.outlier_batches import find_outlier_batches
from tests.support.api import expect_problem, expect_success, make_episode


def find_outlier_indices(batches, known_rewards=()):
    rewards = np.asarray(batches, float).reshape(len(batches), -1)
    is_outlier = find_outlier_batches(
        rewards.min(axis=1), rewards.max(axis=1), np.array(known_rewards, float)
    )
    return np.flatnonzero(is_outlier).tolist()


@pytest.mark.parametrize(("unit", "size"), [(1, 1), (1, 100), (1e-9, 100), (1e9, 100)])
def test_large_outlier_does_not_mask_smaller_ones(unit, size):
    rewards = np.random.default_rng(0).uniform(-10, 20, (183, size))
    rewards[[7, 90, 140], 0] = 1e9, 9999, -500
    assert find_outlier_indices(unit * rewards) == [7, 90, 140]


def test_long_run_of_rescaled_rewards_is_flagged():
    rewards = np.random.default_rng(0).uniform(0, 1, (100, 20))
    rewards[30:70] *= 100
    assert find_outlier_indices(rewards) == list(range(30, 70))


def test_rare_legitimate_rewards_are_not_outliers():
    rng = np.random.default_rng(0)
    assert find_outlier_indices([0] * 200 + [1] + [0] * 200) == []
    assert find_outlier_indices([0] * 200 + [1, 1e6] + [0] * 200) == [201]
    assert find_outlier_indices(rng.choice([-1, 100], 500, p=[0.8, 0.2])) == []
    assert find_outlier_indices([-100] * 5 + [-1] * 50, known_rewards=[-100, -1]) == []
    assert find_outlier_indices([1, 1, 1e9]) == []  # too few batches


def test_heavy_tails_have_low_false_positive_rate():
    rng = np.random.default_rng(0)
    assert sum(bool(find_outlier_indices(rng.lognormal(0, 1, (200, 50)))) for _ in range(200)) <= 10


def test_overview_lists_batch_ranges_to_exclude(api):
    learner = api.create_learner(mdp := api.create_mdp({"open": True}, 2000))
    assert learner.get("log") == {
        "accepted": 0,
        "usual": [],
        "odd": [],
        "failed": [],
        "exclude": [],
    }
    for reward in 1, 2, 9999, 1e9:
        learner.post([make_episode(["a"], [0], [reward])])
    oversized_batch = [make_episode([str(number)], [0], [-7]) for number in range(10_001)]
    assert expect_success(learner.try_post(oversized_batch, wait=60))["status"] == "failed"
    assert learner.get("log")["exclude"] == [[5, 5]]
    for reward in 0, -500, 1, 2:
        learner.post([make_episode(["a"], [0], [reward])])

    log = learner.get("log")
    ranges = {
        kind: [tuple(batch_range.values()) for batch_range in log[kind]]
        for kind in ("usual", "odd", "failed")
    }
    assert ranges["usual"] == [(1, 1, 1, 1), (2, 2, 2, 2), (6, 6, 0, 0), (8, 8, 1, 1), (9, 9, 2, 2)]
    assert ranges["odd"] == [(3, 4, 9999, 1e9), (7, 7, -500, -500)]
    assert ranges["failed"] == [(5, 5, -7, -7)]
    assert log["exclude"] == [[3, 5], [7, 7]]
    replay_learner = api.create_learner(
        mdp, replay={"learner": learner.name, "exclude": log["exclude"]}
    )
    assert replay_learner.get("evaluation")["logged_value"] == pytest.approx(1.2)
    expect_problem(api.http.get("/v1/learners/nobody/log"), 404)
