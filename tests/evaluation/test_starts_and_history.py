"""Exploring starts, and the learning curve."""

import pytest

from monteq.algorithms.history import MAX_POINTS
from tests.support.api import expect_problem, expect_success, make_episode


def try_get_starts(learner, count, **body):
    return learner.http.post(f"{learner.path}/starts", json={"count": count} | body)


def get_starts(learner, count, **body):
    response = expect_success(try_get_starts(learner, count, **body))
    return list(zip(response["states"], response["actions"], strict=True))


@pytest.fixture
def restricted_learner(sqlite_api):
    rules = {"terminal_states": [2], "legal_actions": [{"state": 1, "actions": [0, 2]}]}
    return sqlite_api.create_learner(sqlite_api.create_mdp(3, 3, **rules), "mc_exploring_starts")


def test_starts_cover_every_legal_pair_before_repeating(restricted_learner):
    pairs = get_starts(restricted_learner, 12)
    assert sorted(pairs[:5]) == sorted(pairs[5:10]) == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 2)]
    assert len(set(pairs[10:])) == 2


def test_starts_are_deterministic_for_seed(restricted_learner):
    first, repeated, other = (get_starts(restricted_learner, 20, seed=seed) for seed in (1, 1, 2))
    assert first == repeated != other


def test_starts_are_restricted_to_deduplicated_states(restricted_learner):
    assert sorted(get_starts(restricted_learner, 4, states=[1, 2, 1])) == [
        (1, 0),
        (1, 0),
        (1, 2),
        (1, 2),
    ]


@pytest.mark.parametrize(
    ("states", "pointer"), [([2], "/states"), ([], "/states"), ([0, 7], "/states/1")]
)
def test_starts_require_valid_nonterminal_state(restricted_learner, states, pointer):
    assert (
        expect_problem(try_get_starts(restricted_learner, 1, states=states))["pointer"] == pointer
    )


def test_open_state_starts_come_from_log_or_request(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp({"open": True}, 2), "mc_basic")
    expect_problem(try_get_starts(learner, 1))
    learner.post([make_episode(["seen"], [1], [0], legal_actions=[[1]])])
    assert get_starts(learner, 2) == [("seen", 1)] * 2
    pairs = get_starts(learner, 5, states=["x", "seen", "y", "x"])
    assert sorted(pairs) == [("seen", 1), ("x", 0), ("x", 1), ("y", 0), ("y", 1)]


def test_history_has_mean_return_per_batch_and_prediction_estimate(api):
    mdp = api.create_mdp(1, 1, gamma=0.5)
    prediction_learner, control_learner = (
        api.create_learner(mdp, "mc_prediction"),
        api.create_learner(mdp),
    )
    for learner in prediction_learner, control_learner:
        learner.post([make_episode([0, 0], [0, 0], [1, 2]), make_episode([0], [0], [4])])
        learner.post([make_episode([0], [0], [9])])
    curve = {"version": 2, "versions": [1, 2], "episodes": [2, 3], "mean_returns": [3, 9]}
    prediction_history, control_history = (
        prediction_learner.get("history"),
        control_learner.get("history"),
    )
    assert prediction_history.items() >= (curve | {"values": [3, 5]}).items()
    assert prediction_history["lower"][-1] == prediction_learner.get("evaluation")["lower"]
    assert control_history.items() >= (curve | {"values": [None, None]}).items()


def test_history_is_bounded_and_counts_all_episodes(sqlite_api):
    learner, batch_count = (
        sqlite_api.create_learner(sqlite_api.create_mdp(1, 1), "mc_prediction"),
        MAX_POINTS + 3,
    )
    for sequence in range(1, batch_count + 1):
        expect_success(learner.try_post([make_episode([0], [0], [sequence])]))
    curve = learner.get("history", min_version=batch_count, wait=120)
    assert curve["versions"] == curve["episodes"] == [*range(2, batch_count, 2), batch_count]
    assert curve["mean_returns"] == [
        *(last - 0.5 for last in range(2, batch_count, 2)),
        batch_count,
    ]
    assert curve["values"][-1] == pytest.approx((batch_count + 1) / 2)
