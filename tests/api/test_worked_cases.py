"""Small inputs with closed-form results, covering common bugs in Monte Carlo methods."""

import math

import pytest

from tests.support.api import expect_problem, make_episode

UNIFORM_PROBABILITY = 0.5


def approximate_rows(*rows):
    return [pytest.approx(row, rel=1e-12) for row in rows]


def make_one_step_episodes(*pairs, **extra_fields):
    """Make one-step episodes in state 0 from (action, reward) pairs."""
    return [make_episode([0], [action], [reward], **extra_fields) for action, reward in pairs]


def test_first_visit_uses_earliest_occurrence(api):
    learner = api.create_learner(api.create_mdp(1, 1), "mc_prediction")
    learner.post([make_episode([0, 0], [0, 0], [1, 2])])
    assert (learner.get("q")["q"], learner.get("q")["c"]) == ([[3]], [[1]])
    assert learner.get("values")["values"] == [3]


def test_every_visit_averages_all_returns(api):
    learner = api.create_learner(api.create_mdp(1, 1), "mc_prediction", visits="every")
    learner.post([make_episode([0, 0], [0, 0], [1, 2])])
    assert (learner.get("q")["q"], learner.get("q")["c"]) == ([[2.5]], [[2]])


def test_first_visit_is_per_pair_for_q_and_per_state_for_v(api):
    learner = api.create_learner(api.create_mdp(1, 2), "mc_prediction")
    learner.post([make_episode([0, 0], [0, 1], [1, 2])])
    assert learner.get("q")["q"] == [[3, 2]]
    assert learner.get("values")["values"] == [3]


def test_actions_are_optional_with_one_action(api):
    learner = api.create_learner(api.create_mdp(1, 1), "mc_prediction")
    learner.post([{"states": [0], "rewards": [reward]} for reward in (1, -1, 1, 1)])
    assert learner.get("values")["values"] == [0.5]


def test_final_state_is_not_counted_as_visit(api):
    learner = api.create_learner(api.create_mdp(3, 1, gamma=0.5), "mc_prediction")
    learner.post([make_episode([0, 1, 2], [0, 0], [0, 1]), make_episode([0, 1], [0, 0], [0, 1])])
    values = learner.get("values")
    assert (values["values"], values["visits"]) == ([0.5, 1, None], [2, 2, 0])


def test_truncated_episode_bootstraps_from_final_state(api):
    learner = api.create_learner(api.create_mdp(4, 1), "mc_prediction")
    truncated_episode = make_episode([0, 1, 2, 3], [0, 0, 0], [-1, -1, -1], truncated=True)
    learner.post([make_episode([3], [0], [-5]), truncated_episode])
    assert learner.get("values")["values"] == [-8, -7, -6, -5]


def test_truncated_episode_without_final_state_is_rejected(api):
    learner = api.create_learner(api.create_mdp(2, 1), "mc_prediction")
    truncated_episode = make_episode([0, 1], [0, 0], [1, 1], truncated=True)
    problem = expect_problem(learner.try_post([make_episode([0], [0], [1]), truncated_episode]))
    assert problem["pointer"] == "/episodes/1/states"


def test_tied_actions_share_probability_and_first_is_greedy(api):
    learner = api.create_learner(api.create_mdp(1, 3))
    learner.post(make_one_step_episodes((0, 4), (1, 0), (2, 4)))
    epsilon_greedy = learner.get("policy", kind="epsilon_greedy", epsilon=0.3)
    assert epsilon_greedy["probabilities"] == approximate_rows([0.45, 0.1, 0.45])
    greedy = learner.get("policy")
    assert (greedy["greedy"], greedy["probabilities"]) == ([0], [[1, 0, 0]])


def test_declared_illegal_action_is_never_explored(api):
    learner = api.create_learner(
        api.create_mdp(1, 3, legal_actions=[{"state": 0, "actions": [1, 2]}])
    )
    learner.post(make_one_step_episodes((1, 4), (2, 1)))
    epsilon_greedy = learner.get("policy", kind="epsilon_greedy", epsilon=0.2)
    assert epsilon_greedy["probabilities"] == approximate_rows([0, 0.9, 0.1])


def test_reported_illegal_action_is_never_explored(api):
    learner = api.create_learner(api.create_mdp(1, 3), epsilon=0.2)
    learner.post(make_one_step_episodes((1, 4), (2, 1), legal_actions=[[1, 2]]))
    assert learner.get("policy", kind="behavior")["probabilities"] == approximate_rows(
        [0, 0.9, 0.1]
    )


def test_untried_action_is_explored_but_not_greedy(api):
    learner = api.create_learner(api.create_mdp(2, 2), epsilon=0.2)
    learner.post(make_one_step_episodes((1, -3)))
    assert learner.get("policy")["greedy"] == [1, None]
    assert learner.get("q")["q"] == [[None, -3], [None, None]]
    assert learner.get("policy", kind="behavior")["probabilities"] == approximate_rows(
        [0.9, 0.1], [0.5, 0.5]
    )


def test_epsilon_greedy_value_includes_exploration_cost(api):
    learner = api.create_learner(api.create_mdp(1, 2), epsilon=0.2)
    learner.post(make_one_step_episodes((0, 0), (1, 10)))
    assert learner.get("values")["values"] == [9]


def test_true_is_parsed_as_state_1(api):
    state_space = {
        "dimensions": [{"name": "sum", "size": 1, "start": 14}, {"name": "ace", "size": 2}]
    }
    learner = api.create_learner(
        api.create_mdp(state_space, {"labels": ["stick"]}), "mc_prediction"
    )
    learner.post(
        [make_episode([[14, True]], ["stick"], [1]), make_episode([[14, 1]], ["stick"], [0])]
    )
    q = learner.get("q")
    assert (q["states"], q["q"], q["visits"]) == ([[14, 0], [14, 1]], [[None], [0.5]], [[0], [2]])


def test_actions_keep_declared_start_offset(api):
    learner = api.create_learner(api.create_mdp(1, {"size": 3, "start": 5}))
    learner.post(make_one_step_episodes((5, 0), (7, 1)))
    policy = learner.get("policy")
    assert (policy["greedy"], policy["actions"]) == ([7], [5, 6, 7])


def test_open_states_are_ordered_by_first_occurrence(api):
    learner = api.create_learner(api.create_mdp({"open": True}, 1), "mc_prediction")
    learner.post([make_episode(["x..", "xo."], [0, 0], [0, 1]), make_episode(["..."], [0], [2])])
    values = learner.get("values")
    assert (values["states"], values["values"]) == (["x..", "xo.", "..."], [1, 1, 2])


def create_evaluating_learner(api, rows):
    mdp = api.create_mdp(len(rows), 2)
    return api.create_learner(mdp, "off_policy_prediction", target_policy={"probabilities": rows})


def test_ratio_of_step_weights_v_but_not_q(api):
    learner = create_evaluating_learner(api, [[0.2, 0.8]])
    learner.post(make_one_step_episodes((0, 1), (1, 0), probabilities=[UNIFORM_PROBABILITY]))
    assert (learner.get("q")["q"], learner.get("q")["c"]) == ([[1, 0]], [[1, 1]])
    assert learner.get("values")["values"] == pytest.approx([0.2], rel=1e-12)


def test_episode_weight_is_product_of_all_ratios(api):
    learner = create_evaluating_learner(api, [[0.1, 0.9], [1, 0]])
    learner.post(
        [
            make_episode([0], [0], [1], [UNIFORM_PROBABILITY]),
            make_episode([0, 1], [1, 0], [1, 1], [UNIFORM_PROBABILITY, 1]),
        ]
    )
    assert learner.get("values")["values"] == pytest.approx([1.9, 1], rel=1e-12)


def test_overflowing_weights_give_correct_mean(api):
    learner, steps = create_evaluating_learner(api, [[1, 0], [1, 0]]), 1100
    states, actions, probabilities = (
        [0] + [1] * (steps - 1),
        [0] * steps,
        [UNIFORM_PROBABILITY] * steps,
    )
    learner.post(
        [
            make_episode(states, actions, [0] * (steps - 1) + [reward], probabilities)
            for reward in (1, 3)
        ]
    )
    q = learner.get("q")
    assert learner.get("values")["values"] == [2, 2]
    assert q["c"] == [[None, None], [None, None]]
    assert q["log_c"][0][0] == pytest.approx(steps * math.log(2), rel=1e-14)


def test_off_policy_control_ignores_steps_before_non_greedy_action(api):
    learner = api.create_learner(api.create_mdp(2, 2), "off_policy_control")
    greedy_steps, non_greedy_steps = (
        ([0, 0], [0, 5], [UNIFORM_PROBABILITY, 0.25]),
        ([0, 1], [0, 1], [UNIFORM_PROBABILITY, 0.75]),
    )
    learner.post([make_episode([0, 1], *greedy_steps), make_episode([0, 1], *non_greedy_steps)])
    q = learner.get("q")
    assert (q["q"], q["c"]) == ([[5, None], [5, 1]], [[4, None], [1, 1]])


def test_importance_sampling_requires_behavior_probabilities(api):
    learner = api.create_learner(api.create_mdp(1, 2), "off_policy_control")
    problem = expect_problem(learner.try_post(make_one_step_episodes((0, 1))))
    assert problem["pointer"] == "/episodes/0/behavior_probabilities"
