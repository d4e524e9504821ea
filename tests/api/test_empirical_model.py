import sqlite3
from contextlib import closing

import numpy as np
import pytest

from benchmarks.learning import simulator, tasks
from tests.support.api import Api, expect_problem, expect_success, make_episode, make_unique_name
from tests.support.processes import Server

ALGORITHM = "empirical_model"


def make_one_step_episodes(action, rewards, state=0):
    return [make_episode([state], [action], [reward]) for reward in rewards]


def simulate_episodes(task, policy, count, rng):
    steps = simulator.simulate_episodes(task, np.array(policy), count, rng)
    return [
        make_episode(
            [*steps.states[start:stop].tolist(), int(final)],
            steps.actions[start:stop].tolist(),
            steps.rewards[start:stop].tolist(),
            truncated=bool(truncated),
        )
        for start, stop, final, truncated in zip(
            steps.offsets[:-1], steps.offsets[1:], steps.final_states, steps.truncated, strict=True
        )
    ]


def train_learner(api, task, batch_count):
    learner = api.create_learner(
        api.create_mdp(task.state_count, task.action_count, task.gamma), ALGORITHM
    )
    rng = np.random.default_rng(0)
    for _ in range(batch_count):
        behavior = learner.get("policy", kind="behavior")["probabilities"]
        learner.post(simulate_episodes(task, behavior, 10, rng))
    return learner


def test_values_combine_transitions_from_different_episodes(api):
    learner = api.create_learner(api.create_mdp(4, 2, gamma=0.5), ALGORITHM)
    learner.post([make_episode([0, 1], [0, 0], [1, 0]), make_episode([2, 1], [1, 1], [0, 8])])
    learner.post(make_one_step_episodes(1, [3]))
    q = learner.get("q")
    assert q["q"] == [[5, 3], [0, 8], [None, 4], [None, None]]
    assert q["c"] == [[1, 1], [1, 1], [None, 1], [None, None]]
    assert learner.get("values")["values"] == [5, 8, 4, None]
    assert learner.get("policy")["greedy"] == [0, 1, 1, None]
    assert learner.act([0, 3])["actions"] == [0, None]


def test_empty_learner_has_null_values_and_uniform_behavior(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(1, 2), ALGORITHM)
    assert learner.get("values")["values"] == [None]
    assert learner.get("q")["standard_errors"] == [[None, None]]
    assert learner.get("policy", kind="behavior")["probabilities"] == [[0.5, 0.5]]


@pytest.mark.parametrize(("truncation", "value"), [("bootstrap", 100), ("terminal", 1 / 0.505)])
def test_truncated_episode_bootstraps_unless_truncation_is_terminal(sqlite_api, truncation, value):
    learner = sqlite_api.create_learner(
        sqlite_api.create_mdp(1, 1, gamma=0.99), ALGORITHM, truncation=truncation
    )
    learner.post([make_episode([0, 0, 0], [0, 0], [1, 1], truncated=True)])
    assert learner.get("values")["values"] == pytest.approx([value])


def test_undiscounted_tie_selects_terminating_action(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(1, 2), ALGORITHM)
    learner.post([make_episode([0, 0], [0, 1], [0, 1])])
    assert learner.get("q")["q"] == [[1, 1]]
    assert learner.get("policy")["greedy"] == [1]


def test_divergent_value_is_null_and_policy_is_available(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(1, 2), ALGORITHM)
    learner.post([make_episode([0, 0], [0], [-1], truncated=True)])
    values = learner.get("values")
    assert values["values"] == [None]
    assert "loop for ever" in values["reason"]
    policy = learner.get("policy", kind="behavior")
    assert policy["greedy"] == [0]
    assert policy["probabilities"][0][1] > 0.5


def test_greedy_action_changes_only_with_enough_samples(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(1, 2), ALGORITHM)
    learner.post(make_one_step_episodes(0, [0, 1] * 50) + make_one_step_episodes(1, [1]))
    assert learner.get("q")["q"] == [[0.5, 1]]
    assert learner.get("policy")["greedy"] == [0]
    learner.post(make_one_step_episodes(1, [1] * 9))
    assert learner.get("policy")["greedy"] == [1]


def test_standard_errors_accumulate_along_trajectory(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(2, 2, gamma=0.5), ALGORITHM)
    rewards = [(1e9 - 3, 0), (1e9 + 3, 16)] * 1250
    learner.post([make_episode([0, 1], [0, 0], list(pair)) for pair in rewards])
    # The first reward has a standard deviation of 3, and the discounted second one of 4.
    errors = [pytest.approx(5 / 50, rel=0.01), pytest.approx(8 / 50, rel=0.01)]
    assert learner.get("values")["standard_errors"] == errors
    assert learner.get("q")["standard_errors"] == [[error, None] for error in errors]


def test_behavior_policy_leads_to_untried_action(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(3, 2, gamma=0.9), ALGORITHM)
    short_episodes = [make_episode([0], [0], [1]), make_episode([0, 1], [1, 0], [0, 1])]
    learner.post([*short_episodes, make_episode([0, 1, 2], [1, 1, 0], [0, 0, 0])] * 50)
    policy = learner.get("policy", kind="behavior")
    assert policy["greedy"] == [0, 0, 0]
    assert min(row[1] for row in policy["probabilities"]) > 0.8


def test_behavior_policy_keeps_probability_of_leaving_cycle(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(1, 3, gamma=0.95), ALGORITHM)
    learner.post([make_episode([0] * 5, [0, 0, 0, 0, 1], [-1] * 5)] * 20)
    # The self-loop leads back to the untried action, which may be a self-loop too.
    _, exit_probability, untried_probability = learner.get("policy", kind="behavior")[
        "probabilities"
    ][0]
    assert untried_probability > 0.5
    assert exit_probability > 0.03


def test_behavior_policy_excludes_illegal_actions(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp({"open": True}, 3), ALGORITHM)
    learner.post([make_episode(["a"], [0], [1], legal_actions=[[0, 2]])])
    assert learner.get("policy", kind="behavior")["probabilities"][0][1] == 0
    result = learner.act(["a", "new"], kind="behavior", legal_actions=[[1], [2]])
    assert (result["actions"], result["probabilities"]) == ([1, 2], [1, 1])


def test_policy_is_invariant_to_reward_scale(sqlite_api):
    task = tasks.load_task("noisy-grid")
    unscaled, *scaled_policies = (
        train_learner(sqlite_api, task.scale_rewards(scale), 5).get("policy", kind="behavior")
        for scale in (1, 1000, 0.001)
    )
    for scaled in scaled_policies:
        assert scaled["greedy"] == unscaled["greedy"]
        np.testing.assert_allclose(scaled["probabilities"], unscaled["probabilities"], atol=1e-6)


def test_replay_is_identical_under_any_batch_grouping(api):
    original = train_learner(api, tasks.load_task("machine"), 12)
    replayed = api.create_learner(
        original.get()["mdp"], ALGORITHM, replay={"learner": original.name}
    )
    assert replayed.get_tables() == original.get_tables()
    assert replayed.get("history") == original.get("history")
    assert replayed.act(list(range(12)), kind="behavior", seed=1) == (
        original.act(list(range(12)), kind="behavior", seed=1)
    )


def test_default_algorithm_applies_only_to_new_learners(sqlite_api):
    mdp = sqlite_api.create_mdp()
    assert expect_success(sqlite_api.try_create_learner(mdp, None))["algorithm"] == ALGORITHM
    existing_name = sqlite_api.create_learner(mdp, "mc_control").name
    response = sqlite_api.http.post("/v1/learners", json={"name": existing_name, "mdp": mdp})
    assert (response.status_code, response.json()["algorithm"]) == (200, "mc_control")


def test_baseline_is_kept_until_significantly_outperformed(sqlite_api):
    baseline = {"states": ["seen", "unseen"], "greedy": [1, 1], "otherwise": "uniform"}
    learner = sqlite_api.create_learner(
        sqlite_api.create_mdp({"open": True}, 2), ALGORITHM, baseline=baseline
    )
    assert learner.act(["seen", "unseen"])["actions"] == [1, 1]
    assert learner.act(["unseen"], kind="behavior")["actions"] == [1]
    learner.post(make_one_step_episodes(0, [9, 11], "seen"))
    assert learner.act(["seen"])["actions"] == [1]
    learner.post(make_one_step_episodes(1, [4, 13] * 10, "seen"))
    assert learner.act(["seen"])["actions"] == [1]
    learner.post(
        make_one_step_episodes(0, [9, 11] * 100, "seen")
        + make_one_step_episodes(1, [4, 13] * 100, "seen")
    )
    assert learner.act(["seen", "unseen"])["actions"] == [0, 1]
    assert learner.get()["baseline"]["greedy"] == [1, 1]


def test_sample_weight_halves_after_one_half_life(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(1, 1), ALGORITHM, half_life_steps=100)
    learner.post(make_one_step_episodes(0, [0] * 100 + [3] * 100))
    q = learner.get("q")
    assert (q["q"], q["visits"]) == ([[pytest.approx(2)]], [[200]])
    assert q["c"] == [[pytest.approx(0.75 / (1 - 0.5**0.01))]]


def test_status_reports_drift(api):
    learner = api.create_learner(api.create_mdp(1, 2), ALGORITHM)
    for _ in range(5):
        learner.post(
            make_one_step_episodes(0, [1, 2] * 100) + make_one_step_episodes(1, [0, 1] * 100)
        )
    assert learner.get()["warnings"] == []
    learner.post(make_one_step_episodes(0, [-1, 0] * 100) + make_one_step_episodes(1, [0, 1] * 100))
    status = learner.get()
    assert status["changed_at_step"] == 2000
    assert "the world changed" in status["warnings"][0]
    assert learner.act([0])["actions"] == [1]
    assert learner.get("q")["visits"] == [[1200, 1200]]


def test_average_reward_accounts_for_durations(api):
    spec = {"name": make_unique_name("mdp"), "objective": "average_reward"}
    spec |= {"states": {"size": 2}, "actions": {"size": 2}}
    spec["legal_actions"] = [{"state": 0, "actions": [0]}]
    spec["transitions"] = {
        "states": [0, 1, 1],
        "actions": [0, 0, 1],
        "probabilities": [1, 1, 1],
        "next_states": [1, 0, 0],
        "rewards": [300, -20, -60],
        "durations": [48, 12, 1],
        "terminated": [False] * 3,
    }
    expect_success(api.http.post("/v1/mdps", json=spec))
    assert (
        "average reward"
        in expect_problem(api.try_create_learner(spec["name"], "mc_control"))["detail"]
    )
    learner = api.create_learner(spec["name"], ALGORITHM)
    steps = [0, 1] * 40 + [0], [0, 0, 0, 1] * 20, [300, -20, 300, -60] * 20
    learner.post([make_episode(*steps, durations=[48, 12, 48, 1] * 20, truncated=True)])
    evaluation, expected_rate = learner.get("evaluation"), pytest.approx(240 / 49, rel=1e-12)
    assert learner.get("policy")["greedy"] == [0, 1]
    assert (evaluation["reward_rate"], evaluation["exact_value"], evaluation["optimal_value"]) == (
        expected_rate,
    ) * 3
    assert (
        evaluation["reward_rate_lower"]
        < evaluation["reward_rate"]
        < evaluation["reward_rate_upper"]
    )
    assert (
        expect_success(api.http.get(f"/v1/mdps/{spec['name']}/solution"))["reward_rate"]
        == expected_rate
    )


def test_next_value_is_discounted_by_duration(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(2, 2, gamma=0.5), ALGORITHM)
    slow = [make_episode([0, 1], [0, 0], [3, 16], durations=[duration, 1]) for duration in (2, 4)]
    learner.post([*slow, make_episode([0, 1], [1, 0], [0, 16], durations=[0, 1])] * 50)
    assert learner.get("q")["q"][0] == pytest.approx([3 + (4 + 1) / 2, 16])
    assert learner.act([0])["actions"] == [1]


def test_state_value_is_null_when_legal_actions_vary(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(1, 2), ALGORITHM)
    cases = [([0], 0, 0), ([0, 1], 0, 1), ([0, 1], 1, 1)]
    learner.post([make_episode([0], [a], [r], legal_actions=[legal]) for legal, a, r in cases] * 50)
    values = learner.get("values")
    assert (values["values"], "different legal actions" in values["reason"]) == ([None], True)
    assert learner.get("evaluation")["value"] == pytest.approx(2 / 3)  # as for every policy


@pytest.mark.parametrize("scale", [1e-200, 1e90])
def test_extreme_reward_scales_give_valid_policy(sqlite_api, scale):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(1, 3), ALGORITHM)
    learner.post(
        make_one_step_episodes(0, [scale, 2 * scale] * 9)
        + make_one_step_episodes(1, [5 * scale, 6 * scale] * 9)
    )
    policy = learner.get("policy", kind="behavior")
    assert (policy["greedy"], sum(policy["probabilities"][0])) == ([1], pytest.approx(1))


def test_model_is_restored_from_snapshot_and_deltas(tmp_path):
    url, rng = f"sqlite:///{tmp_path}/monteq.db", np.random.default_rng(0)

    def generate_episodes():
        states, actions = (rng.integers(size, size=60_000).tolist() for size in (150, 4))
        return [make_episode(states, actions, rng.normal(size=60_000).tolist())]

    with Server(url) as server, server.create_http_client() as http:
        learner = Api(http).create_learner(Api(http).create_mdp(150, 4, gamma=0.9), ALGORITHM)
        for _ in range(5):
            learner.post(generate_episodes())
        expected = learner.get("policy", kind="behavior")
    with closing(sqlite3.connect(tmp_path / "monteq.db")) as database:
        assert database.execute("SELECT snapshot_version FROM cursors").fetchone()[0] > 0
    with Server(url) as server, server.create_http_client() as learner.http:
        assert learner.get("policy", kind="behavior") == expected


def test_batch_over_transition_limit_fails_and_is_rolled_back(tmp_path):
    limited_server = Server(f"sqlite:///{tmp_path}/monteq.db", max_model_transitions=3)
    with limited_server as server, server.create_http_client() as http:
        learner = Api(http).create_learner(Api(http).create_mdp({"open": True}, 1), ALGORITHM)
        learner.post([make_episode(["a", "b"], [0, 0], [1, 2])])
        before = learner.get_tables()
        receipt = expect_success(
            learner.try_post([make_episode(["c", "d", "a"], [0] * 3, [5] * 3)], wait=120)
        )
        assert receipt["status"] == "failed"
        assert "MONTEQ_MAX_MODEL_TRANSITIONS" in receipt["reason"]
        assert learner.get_tables() == before
        learner.post([make_episode(["d", "a", "b"], [0] * 3, [4, 1, 2])])
        values = learner.get("values")
        assert (values["states"], values["values"]) == (["a", "b", "d"], [3, 2, 7])


def create_evaluating_learner(api, rows, gamma=1.0):
    mdp = api.create_mdp(len(rows), len(rows[0]), gamma)
    return api.create_learner(mdp, ALGORITHM, target_policy={"probabilities": rows})


def test_target_policy_is_evaluated_without_behavior_probabilities(sqlite_api):
    learner = create_evaluating_learner(sqlite_api, [[0.25, 0.75]])
    episodes = make_one_step_episodes(0, [0, 8]) + make_one_step_episodes(1, [8, 8])
    learner.post(episodes)
    assert learner.get("evaluation")["value"] is None  # its interval would span all rewards
    learner.post(49 * episodes)
    evaluation = learner.get("evaluation")
    figures = [evaluation[name] for name in ("value", "logged_value", "difference", "coverage")]
    assert figures == pytest.approx([7, 6, 1, 1])
    assert evaluation["standard_error"] == pytest.approx(0.25 * 4 / 100**0.5, rel=0.02)
    assert learner.get("values")["values"] == [7]


def test_unsupported_target_policy_has_null_value(sqlite_api):
    learner = create_evaluating_learner(sqlite_api, [[1, 0], [0.5, 0.5], [1, 0]])
    learner.post([make_episode([0, 1, 2], [0, 0, 0], [0, 0, reward]) for reward in (1, 3)] * 20)
    evaluation, values = learner.get("evaluation"), learner.get("values")
    assert (evaluation["value"], evaluation["coverage"]) == (None, pytest.approx(5 / 6))
    assert "leaves the data" in evaluation["reason"]
    assert values["values"] == [None, None, 2]
    assert "log lacks" in values["reason"]
    assert learner.get("q")["q"] == [[None, None], [2, None], [2, None]]
