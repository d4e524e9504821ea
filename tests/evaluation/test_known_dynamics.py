"""Known `transitions`, exact solutions and exact policy values."""

import gymnasium
import numpy as np
import pytest

from benchmarks.learning import tasks
from tests.support.api import expect_problem, expect_success, make_episode, make_unique_name

COLUMNS = "states", "actions", "probabilities", "next_states", "rewards", "terminated"
# In state 0, action 0 terminates with reward 1. Action 1 leads to state 1, where action 0 has
# reward 10 or 0.
TRANSITIONS = [
    (0, 0, 1, 0, 1, True),
    (0, 1, 1, 1, 0, False),
    (1, 0, 0.5, 1, 10, True),
    (1, 0, 0.5, 1, 0, True),
    (1, 1, 1, 1, -3, True),
]


def to_columns(rows):
    return dict(zip(COLUMNS, map(list, zip(*rows, strict=True)), strict=True))


def get_solution(api, mdp, **query):
    return expect_success(api.http.get(f"/v1/mdps/{mdp}/solution", params=query))


def create_gymnasium_mdp(api, environment, gamma):
    model = environment.unwrapped.P
    rows = [
        (state, action, float(probability), int(next_state), float(reward), bool(terminated))
        for state in model
        for action in model[state]
        for probability, next_state, reward, terminated in model[state][action]
    ]
    return api.create_mdp(len(model), len(model[0]), gamma, transitions=to_columns(rows))


def run_episode(environment, greedy, gamma, seed):
    """Return the start state and the discounted return of one episode."""
    start = state = environment.reset(seed=seed)[0]
    episode_return, discount, done = 0.0, 1.0, False
    while not done:
        state, reward, terminated, truncated, _ = environment.step(greedy[state])
        episode_return, discount, done = (
            episode_return + discount * reward,
            discount * gamma,
            terminated or truncated,
        )
    return start, episode_return


def test_small_mdp_is_solved_and_transitions_round_trip(api):
    mdp = api.create_mdp(2, 2, 0.5, transitions=to_columns(TRANSITIONS))
    solution = get_solution(api, mdp)
    assert (solution["greedy"], solution["values"], solution["q"]) == (
        [1, 0],
        [2.5, 5],
        [[1, 2.5], [5, -3]],
    )
    assert expect_success(api.http.get(f"/v1/mdps/{mdp}"))["transitions"] == to_columns(TRANSITIONS)
    assert get_solution(api, mdp, offset=1)["values"] == [5]


def test_epsilon_greedy_solution_avoids_costly_exploration(sqlite_api):
    mdp = sqlite_api.create_mdp(2, 2, 0.5, transitions=to_columns(TRANSITIONS))
    solution = get_solution(sqlite_api, mdp, epsilon=0.8)
    assert solution["greedy"] == [0, 0]
    assert solution["values"] == pytest.approx([0.6 * 1 + 0.4 * 0.9, 0.6 * 5 - 0.4 * 3])


def test_taxi_solution_values_match_gymnasium_returns(sqlite_api):
    taxi = gymnasium.make("Taxi-v4")
    solution = get_solution(sqlite_api, create_gymnasium_mdp(sqlite_api, taxi, 0.99))
    for seed in range(30):
        start, episode_return = run_episode(taxi, solution["greedy"], 0.99, seed)
        assert episode_return == pytest.approx(solution["values"][start], rel=1e-9)
    task = tasks.load_task("Taxi-v4")
    assert task.start_distribution @ solution["values"] == pytest.approx(
        task.optimal_value, rel=1e-9
    )


def test_undiscounted_ties_do_not_create_loops_in_frozen_lake(sqlite_api):
    lake = gymnasium.make("FrozenLake-v1", is_slippery=False)
    solution = get_solution(sqlite_api, create_gymnasium_mdp(sqlite_api, lake, 1))
    assert solution["values"][0] == 1
    assert run_episode(lake, solution["greedy"], 1, seed=0) == (0, 1)


def test_icu_sepsis_loads_and_solves_to_its_published_value(sqlite_api):
    task = tasks.load_task(tasks.SEPSIS)
    pairs = np.repeat(np.arange(task.state_count * task.action_count), np.diff(task.offsets))
    arrays = *np.divmod(pairs, task.action_count), *(getattr(task, name) for name in COLUMNS[2:])
    transitions = {name: array.tolist() for name, array in zip(COLUMNS, arrays, strict=True)}
    assert len(pairs) > 1_500_000
    mdp = sqlite_api.create_mdp(task.state_count, task.action_count, transitions=transitions)
    assert round(task.start_distribution @ get_solution(sqlite_api, mdp)["values"], 2) == 0.88


def test_divergent_value_is_null(sqlite_api):
    rows = [(0, 0, 1, 0, 1, False), (1, 0, 1, 1, 2, True)]
    mdp = sqlite_api.create_mdp(2, 1, transitions=to_columns(rows))
    assert get_solution(sqlite_api, mdp)["values"] == [None, 2]


def test_solution_respects_terminal_states_and_legal_actions(sqlite_api):
    rows = [(0, 0, 1, 1, 1, False), (0, 1, 1, 1, 9, False), (1, 0, 1, 1, 5, False)]
    rules = {"terminal_states": [1], "legal_actions": [{"state": 0, "actions": [0]}]}
    solution = get_solution(
        sqlite_api, sqlite_api.create_mdp(3, 2, transitions=to_columns(rows), **rules)
    )
    assert (solution["greedy"], solution["values"]) == ([0, None, None], [1, 0, None])
    assert solution["q"][0] == [1, None]


def test_mdp_without_transitions_has_no_solution_or_exact_value(sqlite_api):
    mdp = sqlite_api.create_mdp()
    problem = expect_problem(sqlite_api.http.get(f"/v1/mdps/{mdp}/solution"), 404)
    assert "no transitions" in problem["detail"]
    evaluation = sqlite_api.create_learner(mdp).get("evaluation")
    assert evaluation["exact_value"] is evaluation["optimal_value"] is None


@pytest.mark.parametrize(
    ("changes", "pointer", "expected_detail"),
    [
        ({"rewards": [0]}, "rewards", "1 rows"),
        ({"states": [0, 0, 1, 1, 3]}, "states/4", "3"),
        ({"actions": [0, 1, 0, 0, 2]}, "actions/4", "2"),
        ({"next_states": [0, 7, 1, 1, 1]}, "next_states/1", "7"),
        ({"next_states": [0, 2, 1, 1, 1]}, "next_states/1", "has no transitions"),
        ({"probabilities": [1, 1, 0.5, 0.4, 1]}, "probabilities/2", "add up to 0.9"),
        ({"probabilities": [1, 1, 1.5, -0.5, 1]}, "probabilities/2", "1"),
        ({"rewards": [1, 0, 11, 0, -3]}, "rewards/2", "outside the range"),
    ],
)
def test_invalid_transitions_are_rejected_with_row_pointer(
    sqlite_api, changes, pointer, expected_detail
):
    spec = {
        "name": make_unique_name("mdp"),
        "gamma": 1,
        "states": {"size": 3},
        "actions": {"size": 2},
    }
    spec |= {"reward_range": [-3, 10], "transitions": to_columns(TRANSITIONS) | changes}
    error = expect_problem(sqlite_api.http.post("/v1/mdps", json=spec))
    assert error["pointer"] == f"/transitions/{pointer}"
    assert expected_detail in error["detail"]
    expect_problem(sqlite_api.http.get(f"/v1/mdps/{spec['name']}"), 404)


def test_terminal_next_state_outside_space_round_trips(sqlite_api):
    mdp = sqlite_api.create_mdp(1, 1, transitions=to_columns([(0, 0, 1, 5, 1, True)]))
    transitions = expect_success(sqlite_api.http.get(f"/v1/mdps/{mdp}"))["transitions"]
    assert get_solution(sqlite_api, sqlite_api.create_mdp(1, 1, transitions=transitions))[
        "values"
    ] == [1]


def get_exact_values(learner):
    evaluation = learner.get("evaluation")
    return evaluation["exact_value"], evaluation["optimal_value"]


def test_exact_value_uses_greedy_policy_and_learner_gamma(api):
    initial = {"states": [0], "probabilities": [1]}
    learner = api.create_learner(
        api.create_mdp(2, 2, 0.5, transitions=to_columns(TRANSITIONS), initial=initial), gamma=1
    )
    assert get_exact_values(learner) == (0.5 * 1 + 0.25 * 5 - 0.25 * 3, 5)  # uniform without data
    learner.post([make_episode([0, 1], [1, 1], [0, -3])])
    assert get_exact_values(learner) == (-3, 5)
    learner.post([make_episode([1], [0], [0])])
    assert get_exact_values(learner) == (5, 5)


def test_exact_value_defaults_to_logged_start_distribution(sqlite_api):
    mdp = sqlite_api.create_mdp(2, 2, transitions=to_columns(TRANSITIONS))
    learner = sqlite_api.create_learner(
        mdp, "off_policy_prediction", target_policy={"greedy": [0, 0]}
    )
    assert get_exact_values(learner) == (None, None)
    learner.post([make_episode([state], [0], [1], [1]) for state in (0, 0, 0, 1)])
    assert get_exact_values(learner) == (0.75 * 1 + 0.25 * 5, 5)


def test_open_states_are_matched_by_name(api):
    rows = [("ab"[row[0]], *row[1:3], "ab"[row[3]], *row[4:]) for row in TRANSITIONS]
    initial = {"states": ["a"], "probabilities": [1]}
    mdp = api.create_mdp({"open": True}, 2, transitions=to_columns(rows), initial=initial)
    solution = get_solution(api, mdp)
    assert (solution["states"], solution["greedy"], solution["values"]) == (
        ["a", "b"],
        [1, 0],
        [5, 5],
    )
    learner = api.create_learner(mdp)
    learner.post([make_episode(["other", "b", "a"], [0, 1, 1], [0, 0, 0])])
    assert get_exact_values(learner) == (-3, 5)
    target = {"states": ["b", "a"], "greedy": [1, 0]}
    assert get_exact_values(
        api.create_learner(mdp, "off_policy_prediction", target_policy=target)
    ) == (
        1,
        5,
    )
