from itertools import product

import numpy as np
import pytest

from monteq.planning.average_reward import GainBiasEvaluation, solve_average_reward
from monteq.planning.dynamics import Dynamics

TERMINAL = -1


def build_continuing_task(shape, rows, start=0):
    """Rows are (state, action, probability, next state or TERMINAL, reward, duration)."""
    states, actions, probabilities, next_states, rewards, durations = map(
        np.array, zip(*rows, strict=True)
    )
    columns = (
        probabilities * 1.0,
        next_states,
        rewards * 1.0,
        next_states == TERMINAL,
        durations * 1.0,
    )
    dynamics = Dynamics.from_transitions(shape, states, actions, *columns)
    return dynamics.to_continuing_task(np.eye(shape[0])[start])


def test_solution_accounts_for_durations():
    run, overhaul, swap = (0, 0, 1, 1, 300, 48), (1, 0, 1, 0, -20, 12), (1, 1, 1, 0, -60, 1)
    solution = solve_average_reward(build_continuing_task((2, 2), [run, overhaul, swap]))
    assert solution.greedy_actions[1] == 1
    assert solution.rates == pytest.approx(240 / 49, rel=1e-12)
    # The biases differ by the reward of `run` in excess of the rate, and have a mean of 0.
    assert solution.values[:2] == pytest.approx(np.array([1, -1]) * (300 - 48 * 240 / 49) / 2)


def test_gain_takes_precedence_over_bias():
    rows = [(0, 0, 1, 1, 1e6, 1), (0, 1, 1, 2, 0, 1), (1, 0, 1, 1, 1, 1), (2, 0, 1, 2, 1.001, 1)]
    solution = solve_average_reward(build_continuing_task((3, 2), rows))
    assert solution.greedy_actions[0] == 1
    assert solution.rates[:3] == pytest.approx([1.001, 1, 1.001], rel=1e-12)


def test_termination_restarts_episode():
    solution = solve_average_reward(
        build_continuing_task((1, 2), [(0, 0, 1, TERMINAL, 10, 5), (0, 1, 1, TERMINAL, 3, 1)])
    )
    assert (solution.greedy_actions[0], solution.rates[0]) == (1, pytest.approx(3))


def test_zero_duration_cycle_has_nan_rate_and_is_not_selected():
    dynamics = build_continuing_task((1, 2), [(0, 0, 1, 0, 0, 0), (0, 1, 1, 0, -1, 2)])
    assert np.isnan(
        GainBiasEvaluation(dynamics, dynamics.make_epsilon_greedy_policy(np.zeros(2, int))).rates[0]
    )
    assert solve_average_reward(dynamics).rates[0] == pytest.approx(-0.5)


@pytest.mark.parametrize("seed", range(4))
def test_solution_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet(np.ones(4), (4, 2))
    rewards, durations = rng.normal(size=(4, 2)), rng.exponential(size=(4, 2))
    rows = [
        (*pair, probabilities[*pair, next_state], next_state, rewards[pair], durations[pair])
        for pair in np.ndindex(4, 2)
        for next_state in range(4)
    ]

    def compute_visit_rates(greedy):
        stationary = np.linalg.matrix_power(probabilities[range(4), greedy], 500)[0]
        return stationary / (stationary @ durations[range(4), greedy])

    best_rate = max(
        compute_visit_rates(greedy) @ rewards[range(4), greedy]
        for greedy in product((0, 1), repeat=4)
    )
    dynamics = build_continuing_task((4, 2), rows)
    solution = solve_average_reward(dynamics)
    assert solution.rates == pytest.approx(best_rate, rel=1e-9)
    assert solution.values == pytest.approx(np.nanmax(solution.q, axis=1), abs=1e-9)
    evaluation = GainBiasEvaluation(
        dynamics, dynamics.make_epsilon_greedy_policy(solution.greedy_actions)
    )
    assert evaluation.compute_visit_rates(np.eye(5)[0])[:4] == pytest.approx(
        compute_visit_rates(solution.greedy_actions[:4])
    )
