"""Creating, validating, listing and deleting MDPs and learners."""

import pytest

from tests.support.api import expect_problem, expect_success, make_episode, make_unique_name

SPEC = {"gamma": 0.9, "states": {"size": 3}, "actions": {"labels": ["a", "b"]}}


def test_mdp_creation_is_idempotent_and_spec_is_immutable(api):
    spec = SPEC | {"name": make_unique_name("m"), "reward_range": [0, 1]}
    first = api.http.post("/v1/mdps", json=spec)
    assert first.status_code == 201
    assert spec.items() <= first.json().items()
    second = api.http.post("/v1/mdps", json=spec | {"states": {"size": 3, "start": 0}})
    assert (second.status_code, second.json()) == (200, first.json())
    expect_problem(api.http.post("/v1/mdps", json=spec | {"gamma": 1}), 409)
    assert expect_success(api.http.get(f"/v1/mdps/{spec['name']}")) == first.json()


def test_mdp_in_use_cannot_be_deleted(api):
    mdp = api.create_mdp()
    learner = api.create_learner(mdp)
    assert learner.name in expect_problem(api.http.delete(f"/v1/mdps/{mdp}"), 409)["detail"]
    assert api.http.delete(learner.path).status_code == 204
    assert api.http.delete(f"/v1/mdps/{mdp}").status_code == 204
    expect_problem(api.http.get(f"/v1/mdps/{mdp}"), 404)


def make_dimensions(*names):
    return {"dimensions": [{"name": name, "size": 2} for name in names]}


@pytest.mark.parametrize(
    ("overrides", "pointer"),
    [
        ({"name": "a/b"}, "/name"),
        ({"name": "a\n"}, "/name"),
        ({"gamma": 1.1}, "/gamma"),
        ({"gamma": "0.9"}, "/gamma"),
        ({"gama": 1}, "/gama"),
        ({"states": {}}, "/states"),
        ({"states": {"size": 0}}, "/states/size"),
        ({"states": {"size": 2, "labels": ["x"]}}, "/states"),
        ({"states": {"labels": ["x"], "start": 1}}, "/states"),
        ({"states": {"labels": ["x", "y", "x"]}}, "/states/labels/2"),
        ({"states": make_dimensions("x", "reward")}, "/states/dimensions/1/name"),
        ({"states": make_dimensions("x", "X")}, "/states/dimensions/1/name"),
        ({"states": make_dimensions("x", "next_x")}, "/states/dimensions/1/name"),
        (
            {"states": make_dimensions("x"), "actions": make_dimensions("x")},
            "/actions/dimensions/0/name",
        ),
        ({"actions": {"open": True}}, "/actions/open"),
        ({"terminal_states": [1, 3]}, "/terminal_states/1"),
        ({"legal_actions": [{"state": 7, "actions": ["a"]}]}, "/legal_actions/0/state"),
        ({"legal_actions": [{"state": 1, "actions": ["a", "z"]}]}, "/legal_actions/0/actions/1"),
        ({"legal_actions": [{"state": 1, "actions": []}]}, "/legal_actions/0/actions"),
        ({"legal_actions": [{"state": 1, "actions": ["a"]}] * 2}, "/legal_actions/1"),
        ({"reward_range": [1, 0]}, "/reward_range"),
        ({"initial": {"states": [0, 1], "probabilities": [0.5, 0.4]}}, "/initial/probabilities"),
    ],
)
def test_invalid_spec_returns_pointer_and_is_not_stored(sqlite_api, overrides, pointer):
    name = make_unique_name("m")
    assert (
        expect_problem(sqlite_api.http.post("/v1/mdps", json=SPEC | {"name": name} | overrides))[
            "pointer"
        ]
        == pointer
    )
    expect_problem(sqlite_api.http.get(f"/v1/mdps/{name}"), 404)


def test_learner_creation_is_idempotent_and_returns_defaults(api):
    spec = {
        "name": make_unique_name("l"),
        "mdp": api.create_mdp(gamma=0.5),
        "algorithm": "mc_epsilon_greedy",
    }
    first = api.http.post("/v1/learners", json=spec)
    assert first.status_code == 201
    defaults = {"epsilon": 0.1, "gamma": 0.5, "visits": "first", "truncation": "bootstrap"}
    assert (spec | defaults | {"version": 0, "accepted": 0}).items() <= first.json().items()
    assert api.http.post("/v1/learners", json=spec | defaults).status_code == 200
    expect_problem(api.http.post("/v1/learners", json=spec | {"epsilon": 0.2}), 409)


def make_target_settings(**table):
    return {"algorithm": "off_policy_prediction", "target_policy": table}


@pytest.mark.parametrize(
    ("settings", "pointer"),
    [
        ({"algorithm": "q_learning"}, "/algorithm"),
        ({"algorithm": "mc_prediction", "epsilon": 0.1}, "/epsilon"),
        ({"algorithm": "mc_epsilon_greedy", "estimator": "weighted"}, "/estimator"),
        ({"algorithm": "off_policy_control", "step_size": 0.1}, "/step_size"),
        ({"algorithm": "mc_prediction", "step_size": 0.1, "recency": 2}, "/recency"),
        ({"algorithm": "off_policy_prediction"}, "/target_policy"),
        (make_target_settings(), "/target_policy"),
        (make_target_settings(policy="nobody"), "/target_policy/policy"),
        (make_target_settings(probabilities=[[1, 0]]), "/target_policy/probabilities"),
        (
            make_target_settings(probabilities=[[1, 0], [0.5, 0.4]]),
            "/target_policy/probabilities/1",
        ),
        (make_target_settings(probabilities=[[1, 0], [1]]), "/target_policy/probabilities/1"),
        (
            make_target_settings(probabilities=[[0, 1], [1, 0]]),
            "/target_policy/probabilities/0",
        ),  # illegal
        (make_target_settings(greedy=[0, 2]), "/target_policy/greedy/1"),
        (make_target_settings(greedy=[0, None]), "/target_policy"),
        (make_target_settings(greedy=[0], states=[1]), "/target_policy"),
        (make_target_settings(greedy=[0, 0], states=[1, 1]), "/target_policy/states/1"),
    ],
)
def test_invalid_settings_return_pointer(sqlite_api, settings, pointer):
    mdp = sqlite_api.create_mdp(legal_actions=[{"state": 0, "actions": [0]}])
    assert expect_problem(sqlite_api.try_create_learner(mdp, **settings))["pointer"] == pointer


def test_learner_requires_existing_mdp(api):
    assert expect_problem(api.try_create_learner("nowhere"))["pointer"] == "/mdp"


def test_target_policy_accepts_any_order_and_uniform_default(api):
    table = {
        "states": [1],
        "actions": [1, 0],
        "probabilities": [[0.75, 0.25]],
        "otherwise": "uniform",
    }
    learner = api.create_learner(api.create_mdp(), **make_target_settings(**table))
    learner.post([make_episode([s], [a], [a], [0.5]) for s in (0, 1) for a in (0, 1)])
    assert learner.get("values")["values"] == [0.5, 0.75]


def test_open_state_missing_from_target_policy_is_rejected(api):
    learner = api.create_learner(
        api.create_mdp({"open": True}), **make_target_settings(states=["x"], greedy=[1])
    )
    learner.post([make_episode(["x"], [1], [2], [0.5])])
    assert learner.get("values")["values"] == [2]
    problem = expect_problem(
        learner.try_post([make_episode(["x", "y"], [1, 1], [0, 0], [0.5, 0.5])])
    )
    assert problem["pointer"] == "/episodes/0/states/1"


def test_recreated_learner_has_no_previous_state(api):
    learner = api.create_learner(api.create_mdp())
    learner.post([make_episode([0], [0], [1])], key="k")
    etag = api.http.get(f"{learner.path}/q").headers["etag"]
    api.http.delete(learner.path)
    expect_problem(learner.try_post([make_episode([0], [0], [1])]), 404)

    second = api.create_learner(api.create_mdp(3), name=learner.name)
    assert second.act([2])["actions"] == [None]
    assert second.post([make_episode([2], [1], [5])], key="k")["sequence"] == 1
    response = api.http.get(f"{learner.path}/q", headers={"If-None-Match": etag})
    assert expect_success(response)["q"] == [[None, None], [None, None], [None, 5]]


def test_learner_list_is_paginated_by_name(api):
    mdp = api.create_mdp()
    created_names = {
        api.create_learner(mdp, name=make_unique_name(letter)).name for letter in "bAa"
    }
    names, offset = [], 0
    while offset is not None:
        page = expect_success(api.http.get("/v1/learners", params={"offset": offset, "limit": 97}))
        names += [learner["name"] for learner in page["learners"]]
        offset = page["next_offset"]
    assert names == sorted(set(names))
    assert created_names <= set(names)


@pytest.mark.parametrize(
    "path", ["/nothing", "/v1/learners/no", "/v1/learners/%00/q", "/v1/mdps/%ff"]
)
def test_unknown_path_returns_problem_document(api, path):
    assert expect_problem(api.http.get(path), 404)["type"] == "urn:monteq:problem:not-found"


def test_wrong_method_returns_problem_document(sqlite_api):
    assert expect_problem(sqlite_api.http.put("/v1/mdps"), 405)["type"].endswith(
        ":method-not-allowed"
    )
