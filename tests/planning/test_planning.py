from dataclasses import replace
from itertools import product

import gymnasium
import numpy as np
import pytest
from scipy.sparse import csr_array

from monteq.planning import policy_iteration
from monteq.planning.dynamics import Dynamics
from monteq.planning.policy_iteration import evaluate_policy, solve_mdp

TERMINAL = -1


def build_dynamics(shape, rows):
    """Rows are (state, action, probability, next state or TERMINAL, reward)."""
    states, actions, probabilities, next_states, rewards = map(np.array, zip(*rows, strict=True))
    return Dynamics.from_transitions(
        shape,
        states,
        actions,
        probabilities.astype(float),
        next_states,
        rewards * 1.0,
        next_states == TERMINAL,
    )


def load_gymnasium_dynamics(name, **options):
    table = gymnasium.make(name, **options).unwrapped.P
    rows = [
        (state, action, probability, TERMINAL if terminated else next_state, reward)
        for state, actions in table.items()
        for action, outcomes in actions.items()
        for probability, next_state, reward, terminated in outcomes
    ]
    return build_dynamics((len(table), len(table[0])), rows)


def generate_dynamics(seed, states, actions, outcomes, termination_probability):
    rng = np.random.default_rng(seed)
    pairs = np.repeat(np.arange(states * actions), outcomes)
    return Dynamics.from_transitions(
        (states, actions),
        *np.divmod(pairs, actions),
        rng.random(len(pairs)),
        rng.integers(states, size=len(pairs)),
        rng.normal(size=len(pairs)),
        rng.random(len(pairs)) < termination_probability,
    )


def build_zhao_grid():
    rewards = dict.fromkeys([(1, 1), (1, 2), (2, 2), (3, 1), (3, 3), (4, 1)], -10) | {(3, 2): 1}
    rows = []
    for row, column in product(range(5), repeat=2):
        for action, (down, right) in enumerate([(-1, 0), (0, 1), (1, 0), (0, -1), (0, 0)]):
            cell, state = (row + down, column + right), 5 * row + column
            if min(cell) < 0 or max(cell) > 4:
                rows.append((state, action, 1, state, -1))
            else:
                rows.append((state, action, 1, 5 * cell[0] + cell[1], rewards.get(cell, 0)))
    return build_dynamics((25, 5), rows)


def test_from_transitions_sums_duplicates_and_omits_terminations():
    dynamics = build_dynamics(
        (2, 2), [(0, 1, 0.25, 1, 4), (0, 1, 0.25, 1, 8), (0, 1, 0.5, TERMINAL, 2)]
    )
    assert dynamics.transition_matrix.toarray().tolist() == [[0, 0], [0, 0.5], [0, 0], [0, 0]]
    assert dynamics.rewards.tolist() == [[0, 4], [0, 0]]
    assert dynamics.available.tolist() == [[False, True], [False, False]]


def test_state_without_actions_has_zero_value_and_unavailable_pairs_are_not_selected():
    solution = solve_mdp(build_dynamics((2, 2), [(0, 1, 1, 1, -3)]), 0.9)
    assert solution.greedy_actions.tolist() == [1, -1]
    assert solution.values.tolist() == [-3, 0]
    np.testing.assert_equal(solution.q, [[np.nan, -3], [np.nan, np.nan]])


@pytest.mark.parametrize(
    ("epsilon", "top_rows"),
    [
        (0.0, [3.5, 3.9, 4.3, 4.8, 5.3, 3.1, 3.5, 4.8, 5.3, 5.9]),
        (0.2, [-1.1, -1.5, -1.1, -0.6, -0.6, -1.5, -2.2, -2.3, -1.0, -0.6]),
        (0.5, [-4.3, -5.5, -4.5, -2.6, -2.3, -5.6, -7.7, -7.7, -4.1, -2.4]),
    ],
)
def test_zhao_grid_values_match_textbook(epsilon, top_rows):
    assert solve_mdp(build_zhao_grid(), 0.9, epsilon).values[:10] == pytest.approx(
        top_rows, abs=0.06
    )


@pytest.mark.parametrize(("gamma", "epsilon"), list(product([0.0, 0.9, 1.0], [0.0, 0.3])))
def test_solution_matches_exhaustive_search(gamma, epsilon):
    for seed in range(5):
        dynamics = generate_dynamics(
            seed, states=4, actions=3, outcomes=6, termination_probability=0.3
        )
        transitions = dynamics.transition_matrix.toarray().reshape(4, 3, 4)
        best_values = np.full(4, -np.inf)
        for greedy in product(range(3), repeat=4):
            policy = epsilon / 3 + (1 - epsilon) * np.eye(3)[list(greedy)]
            system = np.eye(4) - gamma * np.einsum("sa,sat->st", policy, transitions)
            best_values = np.maximum(
                best_values, np.linalg.solve(system, (policy * dynamics.rewards).sum(1))
            )
        assert solve_mdp(dynamics, gamma, epsilon).values == pytest.approx(best_values, rel=1e-10)


def test_ties_select_first_action_despite_rounding():
    rows = [(0, 0, 1, TERMINAL, 0.3), (0, 1, 1, TERMINAL, 0.1 + 0.2)]
    assert solve_mdp(build_dynamics((1, 2), rows), 0.9).greedy_actions.tolist() == [0]


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_policy_is_invariant_to_reward_scale(scale):
    lake = load_gymnasium_dynamics("FrozenLake8x8-v1")
    unscaled, scaled = (
        solve_mdp(lake, 0.99),
        solve_mdp(replace(lake, rewards=lake.rewards * scale), 0.99),
    )
    assert scaled.greedy_actions.tolist() == unscaled.greedy_actions.tolist()
    assert scaled.values / scale == pytest.approx(unscaled.values)


@pytest.mark.parametrize(("slippery", "value"), [(False, 1), (True, 14 / 17)])
def test_undiscounted_ties_do_not_select_cycle(slippery, value):
    lake = load_gymnasium_dynamics("FrozenLake-v1", is_slippery=slippery)
    solution = solve_mdp(lake, 1.0)
    assert solution.values[0] == pytest.approx(value, rel=1e-12)
    assert evaluate_policy(lake, 1.0, np.eye(4)[solution.greedy_actions])[0] == pytest.approx(
        value, rel=1e-12
    )


def test_undiscounted_solution_ignores_time_to_reward():
    rows = [(0, 0, 1, TERMINAL, 0.99), (0, 1, 1 - 1e-5, 0, 0), (0, 1, 1e-5, TERMINAL, 1)]
    assert solve_mdp(build_dynamics((1, 2), rows), 1.0).values == pytest.approx([1])


@pytest.mark.parametrize(
    ("reward", "greedy", "value"), [(0, 0, 0), (-1e-9, 1, -5), (-1, 1, -5), (1e-9, 0, np.nan)]
)
def test_cycle_is_selected_unless_its_reward_is_negative(reward, greedy, value):
    solution = solve_mdp(
        build_dynamics((1, 2), [(0, 0, 1, 0, reward), (0, 1, 1, TERMINAL, -5)]), 1.0
    )
    np.testing.assert_equal((solution.greedy_actions[0], solution.values[0]), (greedy, value))


def test_only_states_that_reach_rewarding_cycle_diverge():
    rows = [(0, 0, 0.5, 1, 0), (0, 0, 0.5, TERMINAL, 0), (1, 0, 1, 1, -1), (2, 0, 1, 3, 7)]
    dynamics = build_dynamics((4, 1), [*rows, (3, 0, 1, 3, 0)])
    np.testing.assert_equal(evaluate_policy(dynamics, 1.0, np.ones((4, 1))), [np.nan, np.nan, 7, 0])


def test_rounded_probabilities_do_not_terminate_cycle():
    dynamics = build_dynamics((1, 1), [(0, 0, 0.3333333, 0, 1)] * 3)
    assert np.isnan(evaluate_policy(dynamics, 1.0, np.ones((1, 1))))


@pytest.mark.parametrize("slip", [0.0, 0.3])
@pytest.mark.parametrize("gamma", [0.9999, 1.0])
def test_long_corridor_needs_few_evaluations(gamma, slip, monkeypatch):
    length, rows = 3000, []
    for state in range(length):
        previous, is_last = max(state - 1, 0), state == length - 1
        rows += [
            (state, 0, 1, TERMINAL, 0.1),
            (state, 1, 1, previous, 0),
            (state, 2, slip, previous, 0),
        ]
        rows.append((state, 2, 1 - slip, TERMINAL if is_last else state + 1, is_last))
    evaluations, compute_returns = [], policy_iteration._compute_returns
    monkeypatch.setattr(
        policy_iteration,
        "_compute_returns",
        lambda *args: evaluations.append(1) or compute_returns(*args),
    )
    assert set(solve_mdp(build_dynamics((length, 3), rows), gamma).greedy_actions) == {2}
    assert len(evaluations) < 15


@pytest.mark.parametrize(("gamma", "termination_probability"), [(0.999, 0.0), (1.0, 0.4)])
def test_random_graph_solution_satisfies_bellman_equation(gamma, termination_probability):
    solution = solve_mdp(
        generate_dynamics(
            0, states=5000, actions=3, outcomes=4, termination_probability=termination_probability
        ),
        gamma,
    )
    assert solution.values == pytest.approx(solution.q.max(axis=1), rel=1e-10, abs=1e-10)


def test_corridor_into_random_graph_is_evaluated_exactly():
    random_graph, length = (
        generate_dynamics(0, states=3000, actions=1, outcomes=4, termination_probability=0.1),
        3000,
    )
    graph_matrix = random_graph.transition_matrix.tocoo()
    corridor = np.arange(3000, 3000 + length)
    coordinates = (np.r_[graph_matrix.row, corridor], np.r_[graph_matrix.col, corridor - 1])
    matrix = csr_array((np.r_[graph_matrix.data, np.ones(length)], coordinates), shape=(6000, 6000))
    ones = np.ones((6000, 1))
    values = evaluate_policy(Dynamics(matrix, ones, ones > 0), 1.0, ones)
    assert values[-1] - values[2999] == pytest.approx(length, rel=1e-10)


def build_stochastic_cube(side):
    """Build a 3D grid with rewards of both signs, in which a third of the moves slip."""
    rng, shape = np.random.default_rng(0), (side,) * 3
    cells = np.indices(shape).reshape(3, -1)
    moves = np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
    states, actions, actual_moves = np.indices((side**3, 6, 6)).reshape(3, -1)
    next_states = np.ravel_multi_index(cells[:, states] + moves[actual_moves].T, shape, mode="clip")
    probabilities = np.where(actual_moves == actions, 10.0, 1.0)
    rewards = rng.normal(-0.5, 1, side**3)[next_states]
    return Dynamics.from_transitions(
        (side**3, 6),
        states,
        actions,
        probabilities,
        next_states,
        rewards,
        next_states == side**3 - 1,
    )


def test_stochastic_cube_solution_satisfies_bellman_equation():
    solution = solve_mdp(build_stochastic_cube(16), 0.9999)
    assert solution.values == pytest.approx(solution.q.max(axis=1), rel=1e-9, abs=1e-9)


def test_next_value_is_discounted_by_duration():
    states, rewards, durations = np.array([0, 1]), np.array([1.0, 8.0]), np.array([3.0, 0.0])
    dynamics = Dynamics.from_transitions(
        (2, 1), states, 0 * states, np.ones(2), 1 - states, rewards, states < 0, durations, 0.5
    )
    # V₀ = 1 + V₁ / 8 and V₁ = 8 + V₀.
    assert solve_mdp(dynamics, 1.0).values == pytest.approx([16 / 7, 8 + 16 / 7], rel=1e-12)
