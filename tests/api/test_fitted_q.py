"""`fitted_q` through the HTTP API."""

import numpy as np
import pytest

from monteq.core.network import NetworkPolicy
from monteq.core.network_behavior import NetworkBehavior
from tests.support.api import Api, expect_problem, expect_success, make_episode, make_unique_name
from tests.support.offers import (
    CONTINUOUS_STATES,
    LOGGED_VALUE,
    OPTIMAL_VALUE,
    PROBE_STATES,
    sample_offers,
)

UNIFORM = {"probabilities": [[0.5, 0.5]]}
BINNED_STATES = {"dimensions": [{"name": "x", "low": -1, "high": 1, "bins": 4}]}
GRID_STATES = {"dimensions": [{"name": "x", "size": 4, "start": -2}, {"name": "y", "size": 2}]}


@pytest.fixture(scope="module")
def api(sqlite_server):
    with sqlite_server.create_http_client() as http:
        yield Api(http)


@pytest.fixture(scope="module")
def mdp(api):
    return api.create_mdp(CONTINUOUS_STATES)


@pytest.fixture(scope="module")
def episodes():
    return sample_offers(np.random.default_rng(0), 600)


@pytest.fixture(scope="module")
def trained(api, mdp, episodes):
    learner = api.create_learner(mdp, None)
    learner.post(episodes)
    return learner


@pytest.fixture(scope="module")
def saved(trained):
    return expect_success(try_save_policy(trained))["name"]


def try_save_policy(learner):
    spec = {"name": make_unique_name("policy"), "learner": learner.name}
    return learner.http.post("/v1/policies", json=spec)


def try_compare(learner, **candidates):
    return learner.http.post(f"{learner.path}/compare", json={"candidates": candidates})


def compare(learner, **candidates):
    comparison = expect_success(try_compare(learner, **candidates))
    return comparison | {score["name"]: score for score in comparison["candidates"]}


def try_step(learner, **body):
    return learner.http.post(f"{learner.path}/step", json=body)


@pytest.mark.parametrize(
    ("dimensions", "expected"),
    [
        ([{"continuous": True}], "fitted_q"),
        ([{"size": 10**5}] * 3, "fitted_q"),
        ([{"size": 200}] * 2, "fitted_q"),
        ([{"size": 100}] * 2, "empirical_model"),
        ([{"size": 40_000}], "empirical_model"),
        ([{"size": 200}, {"low": 0, "high": 1, "bins": 200}], "empirical_model"),
    ],
)
def test_default_algorithm_follows_from_the_mdp(api, dimensions, expected):
    named = [{"name": f"d{axis}"} | dimension for axis, dimension in enumerate(dimensions)]
    learner = api.create_learner(api.create_mdp({"dimensions": named}), None)
    assert learner.get()["algorithm"] == expected


def test_invalid_learners_are_refused(api, mdp):
    open_mdp, table_mdp = api.create_mdp({"open": True}), api.create_mdp()
    for response, pointer in (
        (api.try_create_learner(open_mdp, "fitted_q"), "/algorithm"),
        (api.try_create_learner(table_mdp, None, trace_decay=1), "/trace_decay"),
        (
            api.try_create_learner(table_mdp, None, baseline={"external": True}),
            "/baseline/external",
        ),
    ):
        assert expect_problem(response)["pointer"] == pointer
    expect_problem(api.try_create_learner(api.create_mdp(CONTINUOUS_STATES, 10**6), None), 413)
    expect_problem(api.http.get(f"{api.create_learner(table_mdp).path}/network"))


def test_learner_without_data_answers_null(api, mdp):
    learner = api.create_learner(mdp, None)
    answer = learner.act([[0, None]], include_q=True)
    assert (answer["actions"], answer["q"]) == ([None], [[None, None]])
    assert learner.act([[0, 0]], kind="behavior")["probabilities"] == [0.5]
    assert learner.get("evaluation")["value"] is None
    assert learner.get("history")["versions"] == []
    assert compare(learner, best={"learned": True})["best"]["value"] is None
    expect_problem(try_save_policy(learner), 409)


def test_act_agrees_with_the_network_and_the_saved_policy(api, trained, saved):
    answer = trained.act(PROBE_STATES, include_q=True)
    assert answer["actions"] == [0, 1]
    assert np.array(answer["q"]) == pytest.approx(np.array([[0, -0.75], [0, 0.75]]), abs=0.2)
    body = {"states": PROBE_STATES, "include_q": True}
    assert expect_success(api.http.post(f"/v1/policies/{saved}/act", json=body)) == answer
    exported = expect_success(api.http.get(f"/v1/policies/{saved}/export"))
    behavior = NetworkBehavior.from_document(trained.get("network")["behavior"])
    for network in behavior.served, NetworkPolicy.from_document(exported["network"]):
        assert network.compute_q(np.array(PROBE_STATES)).tolist() == answer["q"]

    assert trained.act([], include_q=True)["q"] == trained.act([], kind="behavior")["actions"] == []
    masked = trained.act(PROBE_STATES, legal_actions=[[1], [0]], include_q=True)
    assert masked["actions"] == [1, 0]
    assert masked["q"][0][0] is masked["q"][1][1] is None
    sampled = trained.act([PROBE_STATES[1]] * 50, kind="epsilon_greedy", epsilon=0.5, seed=0)
    assert set(zip(sampled["actions"], sampled["probabilities"], strict=True)) == {
        (0, 0.25),
        (1, 0.75),
    }


def test_network_has_an_etag(api, trained):
    etag = api.http.get(f"{trained.path}/network").headers["ETag"]
    assert (
        api.http.get(f"{trained.path}/network", headers={"If-None-Match": etag}).status_code == 304
    )


def test_tables_of_unlisted_states_are_refused_in_favor_of_act(api, trained):
    for route in "policy", "values", "q", "choices":
        assert "`act`" in api.http.get(f"{trained.path}/{route}").json()["detail"]


def test_saved_network_on_unlisted_states_has_metadata_and_no_rows(api, trained, saved):
    page = expect_success(api.http.get(f"/v1/policies/{saved}"))
    assert (page["learner"], page["episodes"], page["next_offset"]) == (trained.name, 600, None)
    assert page["states"] == page["greedy"] == page["values"] == page["standard_errors"] == []


@pytest.mark.parametrize("algorithm", ["fitted_q", "empirical_model", "mc_control"])
def test_tables_and_include_q_agree_with_act(api, algorithm):
    restriction = [{"state": [1, 1], "actions": [0]}]
    learner = api.create_learner(api.create_mdp(GRID_STATES, legal_actions=restriction), algorithm)
    visited = [[x, 0] for x in range(-2, 2)]
    learner.post([make_episode([s], [a], [a * (s[0] + 0.5)]) for s in visited for a in (0, 1)] * 20)
    policy, q = learner.get("policy"), learner.get("q")
    answer = learner.act(policy["states"], include_q=True)
    assert answer["actions"] == policy["greedy"]
    assert policy["greedy"][::2] == [0, 0, 1, 1]
    assert answer["q"] == q["q"]
    assert q["q"][-1][1] is None
    assert q["visits"] == [[20, 20], [0, 0]] * 4
    assert learner.get("choices", visited=True)["states"] == visited
    values = learner.get("values", visited=True)["values"]
    assert values == pytest.approx([0, 0, 0.5, 1.5], abs=0.25)
    name = expect_success(try_save_policy(learner))["name"]
    table = expect_success(api.http.get(f"/v1/policies/{name}"))
    assert table["greedy"] == policy["greedy"]
    page = expect_success(api.http.get(f"/v1/policies/{name}", params={"offset": 1, "limit": 2}))
    assert (page["states"], page["greedy"]) == (table["states"][1:3], table["greedy"][1:3])
    assert page["values"] == pytest.approx(table["values"][1:3])


def test_evaluation_from_a_log_agrees_with_compare(trained, episodes, saved):
    rule = [int(episode["states"][0][0] > 0) for episode in episodes]
    listed = {"logged_states": {"through": 1, "actions": rule}}
    scores = compare(
        trained, best={"learned": True}, rule=listed, own={"policy": saved}, coin=UNIFORM
    )
    evaluation = trained.get("evaluation")
    for field in "value", "lower", "upper", "difference":
        assert evaluation[field] == scores["best"][field]
    for name, expected in ("best", OPTIMAL_VALUE), ("rule", OPTIMAL_VALUE), ("coin", LOGGED_VALUE):
        assert scores[name]["lower"] < expected < scores[name]["upper"]
    assert [scores[name]["verdict"] for name in ("best", "coin")] == ["better", "undecided"]
    assert (evaluation["score"], evaluation["episode_length"]) == (evaluation["value"], 1)
    assert scores["own"]["value"] is None
    assert "learned from episodes of batch 1" in scores["own"]["reason"]
    short = {"logged_states": {"through": 1, "actions": rule[1:]}}
    assert "600 steps" in expect_problem(try_compare(trained, rule=short))["detail"]


def test_pruned_batches_leave_the_comparison_at_once(api, mdp, episodes):
    learner = api.create_learner(mdp, None)
    learner.post(episodes[:60])
    learner.post(episodes[60:100])
    assert expect_success(try_compare(learner, coin=UNIFORM))["episodes"] == 100
    expect_success(api.http.post(f"{learner.path}/prune", json={"through": 1}))
    assert expect_success(try_compare(learner, coin=UNIFORM))["episodes"] == 40


def test_saved_policies_are_scored_on_a_log_without_probabilities(api, mdp, trained, saved):
    binned = api.create_learner(
        api.create_mdp(BINNED_STATES), "off_policy_control", replay={"learner": trained.name}
    )
    assert binned.get("policy")["greedy"] == [0, 0, 1, 1]
    table = expect_success(try_save_policy(binned))["name"]
    learner = api.create_learner(mdp, None)
    later = sample_offers(np.random.default_rng(1), 500)
    learner.post([episode | {"behavior_probabilities": None} for episode in later])
    scores = compare(learner, network={"policy": saved}, table={"policy": table})
    for name in "network", "table":
        assert scores[name]["lower"] < OPTIMAL_VALUE < scores[name]["upper"]
    assert "were estimated" in scores["warnings"][0]


def test_saved_network_is_a_target_of_a_table(api):
    source = api.create_learner(
        api.create_mdp({"dimensions": CONTINUOUS_STATES["dimensions"][:1]}), None
    )
    source.post([make_episode([[x]], [a], [a * x]) for x in (-0.75, 0.75) for a in (0, 1)] * 20)
    target = {"policy": expect_success(try_save_policy(source))["name"]}
    learner = api.create_learner(api.create_mdp(BINNED_STATES), None, target_policy=target)
    learner.post([make_episode([[0.75]], [a], [2 * a]) for a in (0, 1)] * 20)
    assert learner.get("values")["values"][-1] == pytest.approx(2)


@pytest.mark.parametrize("gamma", [0.9, None])
def test_value_is_withheld_where_it_would_rest_on_the_network(api, gamma):
    objective = {} if gamma else {"objective": "average_reward"}
    learner = api.create_learner(api.create_mdp(CONTINUOUS_STATES, gamma=gamma, **objective), None)
    learner.post([make_episode(PROBE_STATES, [a], [a], [0.5], truncated=True) for a in (0, 1)] * 20)
    evaluation = learner.get("evaluation")
    assert evaluation["value"] is evaluation["reward_rate"] is None
    assert "simulator" in evaluation["reason"]


def test_known_dynamics_give_the_exact_value_of_the_served_policy(api):
    transitions = {
        "states": [0, 0],
        "actions": [0, 1],
        "probabilities": [1, 1],
        "next_states": [0, 0],
        "rewards": [1, 3],
        "terminated": [True, True],
    }
    learner = api.create_learner(api.create_mdp(1, transitions=transitions), "fitted_q")
    learner.post([make_episode([0], [action], [1 + 2 * action]) for action in (0, 1)] * 10)
    evaluation = learner.get("evaluation")
    assert (evaluation["exact_value"], evaluation["optimal_value"]) == (3, 3)
    assert evaluation["value"] is None
    assert "25 episodes" in evaluation["reason"]


def test_saved_network_is_followed_as_a_baseline(api, mdp, saved):
    learner = api.create_learner(mdp, None, baseline={"policy": saved})
    assert learner.act(PROBE_STATES)["actions"] == [0, 1]
    network = learner.get("network", baseline=True)
    assert network["behavior"]["follows_baseline"]
    baseline = NetworkPolicy.from_document(network["baseline"]["network"])
    assert baseline.select_actions(np.array(PROBE_STATES)).tolist() == [0, 1]
    assert expect_success(try_step(learner, state=PROBE_STATES[1]))["action"] in (0, 1)


def test_external_baseline_is_left_to_the_client(api, mdp):
    learner = api.create_learner(mdp, None, baseline={"external": True})
    assert learner.get()["baseline"] == {"external": True}
    for kind in "greedy", "behavior":
        assert learner.act(PROBE_STATES, kind=kind)["actions"] == [None, None]
    expect_problem(try_step(learner, state=PROBE_STATES[0]), 409)


def test_step_records_durations_and_measures_the_served_policy(api, mdp, episodes):
    """The second step of each episode has one legal action, and lasts two units of time."""
    learner = api.create_learner(mdp, None, gamma=0.5)
    learner.post(episodes[:200])
    for _ in range(60):
        first = expect_success(try_step(learner, state=[0.9, None]))
        outcome = {"trail": first["trail"], "reward": first["action"], "duration": 2}
        second = expect_success(try_step(learner, state=[0, 0], legal_actions=[0], **outcome))
        assert (second["action"], second["probability"]) == (0, 1)
        expect_success(try_step(learner, trail=second["trail"], reward=4, terminated=True))
        if (
            evaluation := learner.get("evaluation", min_version=learner.get()["accepted"], wait=60)
        )["evaluated_episodes"] and evaluation["episode_length"] == 2:
            break
    assert (evaluation["value"], evaluation["score"]) == (1 + 0.25 * 4, 5)
    assert learner.get("history")["values"][-1] == 2


def test_step_reports_the_probabilities_of_the_published_behavior(trained):
    """A first step stores nothing. Its action has the probability of the mixture of policies."""
    behavior, state = NetworkBehavior.from_document(trained.get("network")["behavior"]), [0.75, 0]
    draws = [
        behavior.select_action(behavior.start_segment(0.999), np.array(state), None, uniform)
        for uniform in (0, 0.9999)
    ]
    expected = {action: probability for action, probability, _ in draws}
    answers = [expect_success(try_step(trained, state=state)) for _ in range(200)]
    assert all(answer["probability"] == expected[answer["action"]] for answer in answers)
    frequency = np.mean([answer["action"] for answer in answers])
    assert frequency == pytest.approx(expected[1], abs=0.15)


def test_step_cuts_an_endless_run_and_a_retry_counts_once(api):
    mdp = api.create_mdp(CONTINUOUS_STATES, gamma=None, objective="average_reward")
    learner = api.create_learner(mdp, None)
    answer = expect_success(try_step(learner, state=[0, 0]))
    for index in range(1, 101):
        body = {"state": [index, 0], "trail": answer["trail"], "reward": answer["action"]}
        answer = expect_success(try_step(learner, **body))
    learner.get("history", min_version=1, wait=60)
    expect_success(try_step(learner, **body))
    info = learner.get()
    assert (info["accepted"], info["steps"], info["truncated_episodes"]) == (1, 100, 1)
