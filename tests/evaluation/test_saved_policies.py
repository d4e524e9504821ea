"""Saved policies, and detection of data leakage when evaluating them."""

import numpy as np
import pytest

from tests.support.api import expect_problem, expect_success, make_episode, make_unique_name


def try_save_policy(learner, name):
    return learner.http.post("/v1/policies", json={"name": name, "learner": learner.name})


def save_policy(learner):
    return expect_success(try_save_policy(learner, make_unique_name("policy")))["name"]


def generate_bandit_episodes(seed, count=200):
    """Generate episodes of a two-armed bandit whose rewards are pure noise."""
    rng = np.random.default_rng(seed)
    return [make_episode([0], [int(rng.integers(2))], [rng.normal()], [0.5]) for _ in range(count)]


def test_saved_policy_has_greedy_actions_and_values_of_its_version(api):
    learner = api.create_learner(
        api.create_mdp(2, {"labels": ["stay", "go"]}), "mc_exploring_starts"
    )
    learner.post(
        [
            make_episode([0], [action], [reward])
            for action, reward in (("go", 1), ("go", 3), ("stay", 0))
        ]
    )
    name = save_policy(learner)
    learner.post([make_episode([0], ["stay"], [99]), make_episode([1], ["stay"], [1])])
    saved = expect_success(api.http.get(f"/v1/policies/{name}"))
    assert (saved["learner"], saved["version"], saved["episodes"]) == (learner.name, 1, 3)
    assert (saved["greedy"], saved["values"]) == (["go", None], [2, None])
    assert saved["standard_errors"] == [1, None]
    page = expect_success(api.http.get(f"/v1/policies/{name}", params={"limit": 1}))
    assert (page["states"], page["next_offset"]) == ([0], 1)


def test_saving_again_succeeds_only_for_same_version(api):
    learner, name = api.create_learner(api.create_mdp()), make_unique_name("policy")
    assert [try_save_policy(learner, name).status_code for _ in range(2)] == [201, 200]
    learner.post([make_episode([0], [0], [1])])
    assert "never change" in expect_problem(try_save_policy(learner, name), 409)["detail"]


def test_save_with_min_version_is_idempotent_after_further_batches(api):
    learner = api.create_learner(api.create_mdp())
    learner.post([make_episode([0], [1], [1])])
    spec = {"name": learner.name, "learner": learner.name}
    expect_problem(api.http.post("/v1/policies", json=spec | {"min_version": 2}), 409)
    first = expect_success(api.http.post("/v1/policies", json=spec | {"min_version": 1}))
    learner.post([make_episode([0], [0], [5])])
    assert expect_success(api.http.post("/v1/policies", json=spec | {"min_version": 1})) == first
    expect_problem(api.http.post("/v1/policies", json=spec | {"min_version": 2}), 409)


def test_saving_unknown_learner_is_rejected(api):
    response = api.http.post(
        "/v1/policies", json={"name": make_unique_name("policy"), "learner": "nobody"}
    )
    assert expect_problem(response)["pointer"] == "/learner"


def test_saved_policy_blocks_deletion_of_its_mdp(api):
    mdp = api.create_mdp()
    learner = api.create_learner(mdp)
    name = save_policy(learner)
    api.http.delete(learner.path)
    assert name in [
        policy["name"] for policy in expect_success(api.http.get("/v1/policies"))["policies"]
    ]
    assert name in expect_problem(api.http.delete(f"/v1/mdps/{mdp}"), 409)["detail"]
    assert api.http.delete(f"/v1/policies/{name}").status_code == 204
    expect_problem(api.http.post(f"/v1/policies/{name}/act", json={"states": [0]}), 404)
    assert api.http.delete(f"/v1/mdps/{mdp}").status_code == 204


def test_saved_policy_respects_legal_actions_and_returns_null_without_data(api):
    learner = api.create_learner(api.create_mdp({"open": True}, 3))
    learner.post([make_episode(["a"], [action], [reward]) for action, reward in ((0, 1), (1, 2))])
    request = {"states": ["a", "a", "a", "new"], "legal_actions": [[0, 1], [0, 2], [2], [0]]}
    response = expect_success(
        api.http.post(f"/v1/policies/{save_policy(learner)}/act", json=request)
    )
    assert response["actions"] == [1, 0, None, None]
    assert response["probabilities"] == [1, 1, None, None]


def test_saved_policy_initializes_learner_on_compatible_mdp(api):
    mdp = api.create_mdp(2, 2)
    learner = api.create_learner(mdp)
    learner.post([make_episode([0], [1], [1])])
    initial = {"policy": save_policy(learner)}
    new_learner = api.create_learner(mdp, initial_policy=initial)
    assert new_learner.get("policy", kind="behavior")["probabilities"] == [[0, 1], [0.5, 0.5]]
    larger_policy = api.create_learner(api.create_mdp(3, 4), initial_policy=initial).get(
        "policy", kind="behavior"
    )
    assert (larger_policy["probabilities"][0], larger_policy["probabilities"][2]) == (
        [0, 1, 0, 0],
        [0.25] * 4,
    )
    product_space = {"dimensions": [{"name": "x", "size": 2}, {"name": "y", "size": 2}]}
    error = expect_problem(
        api.try_create_learner(api.create_mdp(product_space, 2), initial_policy=initial)
    )
    assert error["pointer"] == "/initial_policy/policy"


class LeakageScenario:
    """A source learner trained on one batch, and a factory of evaluators on the same MDP."""

    def __init__(self, api):
        self.api, self.mdp = api, api.create_mdp(1, 2)
        self.source = api.create_learner(self.mdp)
        self.source.post(generate_bandit_episodes(0))

    def create_evaluator(self, target, algorithm="off_policy_prediction", **replay):
        settings = {"replay": {"learner": self.source.name} | replay} if replay else {}
        return self.api.create_learner(self.mdp, algorithm, target_policy=target, **settings)


@pytest.fixture
def scenario(api):
    return LeakageScenario(api)


def is_leakage_detected(evaluator):
    evaluation = evaluator.get("evaluation")
    assert (evaluation["value"] is None) == ("learned from" in (evaluation["reason"] or ""))
    return evaluation["value"] is None


@pytest.mark.parametrize("algorithm", ["off_policy_prediction", "empirical_model"])
def test_saved_policy_is_evaluated_only_on_batches_after_its_version(scenario, algorithm):
    target = {"policy": save_policy(scenario.source)}
    scenario.source.post(generate_bandit_episodes(1))
    assert is_leakage_detected(scenario.create_evaluator(target, algorithm, exclude=[]))
    assert not is_leakage_detected(scenario.create_evaluator(target, algorithm, exclude=[[1, 1]]))


def test_leakage_is_detected_for_policy_response_used_as_target(scenario):
    target = scenario.source.get("policy")
    scenario.source.post(generate_bandit_episodes(1))
    assert is_leakage_detected(scenario.create_evaluator(target, exclude=[[2, 2]]))
    assert not is_leakage_detected(scenario.create_evaluator(target, exclude=[[1, 1]]))


def test_leakage_is_detected_after_policy_and_source_are_deleted(api, scenario):
    name = save_policy(scenario.source)
    evaluator = scenario.create_evaluator({"policy": name}, exclude=[])
    for path in f"/v1/policies/{name}", scenario.source.path:
        assert api.http.delete(path).status_code == 204
    assert is_leakage_detected(evaluator)


def test_leakage_is_detected_for_resent_batch(scenario):
    evaluator = scenario.create_evaluator({"policy": save_policy(scenario.source)})
    evaluator.post(generate_bandit_episodes(1))
    assert not is_leakage_detected(evaluator)
    evaluator.post(generate_bandit_episodes(0))
    assert is_leakage_detected(evaluator)
    assert "batch 2" in evaluator.get("evaluation")["reason"]


def test_leakage_is_detected_across_shares_of_duplicated_batch(scenario):
    scenario.source.post(generate_bandit_episodes(0))
    replay = {"learner": scenario.source.name, "share": [0, 0.5]}
    learner = scenario.api.create_learner(scenario.mdp, replay=replay)
    assert is_leakage_detected(
        scenario.create_evaluator({"policy": save_policy(learner)}, share=[0.5, 1])
    )


def test_tiny_duplicate_batch_is_not_leakage(scenario):
    scenario.source.post([make_episode([0], [0], [99], [0.5])])
    evaluator = scenario.create_evaluator({"policy": save_policy(scenario.source)})
    evaluator.post([make_episode([0], [0], [99], [0.5])])
    assert evaluator.get("evaluation")["value"] == 99
