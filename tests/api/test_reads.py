"""Reading policies and actions, pagination and ETags."""

import re
from collections import Counter

import pytest

from tests.support.api import expect_problem, expect_success, make_episode

GRID = {
    "dimensions": [{"name": "row", "size": 2, "start": 1}, {"name": "side", "labels": ["l", "r"]}]
}


@pytest.fixture
def learner(api):
    """Create a learner with three tried actions in state 0, one in state 1 and none in state 2."""
    learner = api.create_learner(api.create_mdp(3, 3), epsilon=0.3)
    learner.post(
        [make_episode([0], [a], [r]) for a, r in enumerate([1, 3, 2])]
        + [make_episode([1], [2], [-1])]
    )
    return learner


def test_policy_kinds_differ_on_untried_actions(learner):
    uniform = pytest.approx([1 / 3] * 3)
    assert learner.get("policy")["probabilities"] == [[0, 1, 0], [0, 0, 1], uniform]
    all_tried = pytest.approx([0.1, 0.8, 0.1])
    epsilon_greedy = learner.get("policy", kind="epsilon_greedy")["probabilities"]
    assert epsilon_greedy == [all_tried, pytest.approx([0.1, 0.1, 0.8]), uniform]
    behavior = learner.get("policy", kind="behavior")["probabilities"]
    assert behavior == [all_tried, pytest.approx([0.45, 0.45, 0.1]), uniform]


def test_greedy_act_is_null_without_data_and_respects_legal_actions(learner):
    assert learner.act([0, 2]) == {"version": 1, "actions": [1, None], "probabilities": [1, None]}
    assert learner.act([0, 1], legal_actions=[[0, 2], [0]])["actions"] == [2, None]


@pytest.mark.parametrize("kind", ["epsilon_greedy", "behavior"])
def test_sampled_actions_follow_policy_and_report_probabilities(learner, kind):
    probabilities = learner.get("policy", kind=kind)["probabilities"][1]
    sampled = learner.act([1] * 5000, kind=kind, seed=3)
    assert sampled["probabilities"] == [probabilities[action] for action in sampled["actions"]]
    counts = Counter(sampled["actions"])
    assert [counts[action] / 5000 for action in range(3)] == pytest.approx(probabilities, abs=0.03)
    assert learner.act([1] * 50, kind=kind, seed=3)["actions"] == sampled["actions"][:50]
    assert learner.act([1] * 200, kind=kind) != learner.act([1] * 200, kind=kind)


@pytest.mark.parametrize(
    ("body", "pointer"),
    [
        ({"states": [0, 3]}, "/states/1"),
        ({"states": [0], "epsilon": 0.5}, "/epsilon"),
        ({"states": [0], "legal_actions": []}, "/legal_actions"),
        ({"states": [0], "legal_actions": [[]]}, "/legal_actions/0"),
        ({"states": [0], "legal_actions": [[0, 7]]}, "/legal_actions/0/1"),
    ],
)
def test_invalid_act_request_returns_pointer(learner, body, pointer):
    assert expect_problem(learner.http.post(f"{learner.path}/act", json=body))["pointer"] == pointer


def test_prediction_learner_rejects_behavior_policy(api):
    learner = api.create_learner(api.create_mdp(), "mc_prediction")
    assert (
        expect_problem(api.http.get(f"{learner.path}/policy?kind=behavior"))["pointer"]
        == "/query/kind"
    )


def test_epsilon_decays_with_state_visits(api):
    learner = api.create_learner(api.create_mdp(1, 2), epsilon=0.5, epsilon_decay=2)
    learner.post([make_episode([0], [action], [action]) for action in (0, 1, 1)])  # ε = 0.5 · 2 / 5
    assert learner.get("policy", kind="behavior")["probabilities"] == [pytest.approx([0.1, 0.9])]
    assert learner.get("values")["values"] == pytest.approx([0.9])


@pytest.mark.parametrize("states", [{"labels": ["x", "y"]}, {"open": True}])
def test_initial_policy_applies_until_state_has_data(api, states):
    initial = {"states": ["x", "y"], "greedy": [0, 0]}
    learner = api.create_learner(
        api.create_mdp(states), "mc_exploring_starts", initial_policy=initial
    )
    learner.post([make_episode(["x"], [0], [1])])
    assert learner.act(["x", "y"], kind="behavior") == {
        "version": 1,
        "actions": [1, 0],
        "probabilities": [1, 1],
    }
    assert learner.act(["y"], kind="behavior", legal_actions=[[1]])["actions"] == [1]


def test_unseen_open_state_respects_declared_legal_actions(api):
    mdp = api.create_mdp({"open": True}, legal_actions=[{"state": "wall", "actions": [1]}])
    learner = api.create_learner(mdp)
    assert learner.act(["wall", "new"])["actions"] == [None, None]
    assert learner.act(["wall", "new"], kind="behavior")["probabilities"] == [1, 0.5]
    learner.post([make_episode(["wall"], [1], [0])])
    assert learner.get("policy", kind="behavior")["probabilities"] == [[0, 1]]


def test_multidimensional_states_are_arrays_in_row_major_order(api):
    learner = api.create_learner(
        api.create_mdp(GRID, {"dimensions": [{"name": "push", "size": 2}]})
    )
    learner.post([make_episode([[2, "l"]], [[1]], [1])])
    policy = learner.get("policy")
    assert policy["states"] == [[1, "l"], [1, "r"], [2, "l"], [2, "r"]]
    assert policy["greedy"] == [None, None, [1], None]
    for invalid_state in [2], [2, "l", 0], [3, "l"], "2l", 2:
        assert (
            expect_problem(learner.try_post([make_episode([invalid_state], [[1]], [1])]))["pointer"]
            == "/episodes/0/states/0"
        )


def test_pages_have_100000_cells_and_one_version(api):
    learner = api.create_learner(api.create_mdp(30_000, 4))
    learner.post([make_episode([29_999], [3], [7])])
    first = learner.get("values")
    assert (len(first["states"]), first["next_offset"]) == (25_000, 25_000)
    last = learner.get("values", offset=29_998, limit=5, version=1)
    assert (last["states"], last["values"], last["next_offset"]) == (
        [29_998, 29_999],
        [None, 7],
        None,
    )
    assert learner.get("q", offset=10**12)["q"] == []
    learner.post([make_episode([0], [0], [0])])
    expect_problem(api.http.get(f"{learner.path}/values?offset=25000&version=1"), 409)


def test_etag_is_valid_until_next_version(learner):
    path = f"{learner.path}/policy"
    conditional_headers = {"If-None-Match": learner.http.get(path).headers["etag"]}
    assert learner.http.get(path, headers=conditional_headers).status_code == 304
    assert learner.http.get(f"{path}?kind=behavior", headers=conditional_headers).status_code == 200
    learner.post([make_episode([2], [0], [0])])
    assert expect_success(learner.http.get(path, headers=conditional_headers))["version"] == 2


def test_docs_page_uses_only_local_assets(sqlite_api):
    assets = re.findall(r'(?:src|href)="([^"]+)"', sqlite_api.http.get("/docs").text)
    assert len(assets) == 3
    for asset in assets:
        assert "//" not in asset
        assert sqlite_api.http.get(asset).is_success
