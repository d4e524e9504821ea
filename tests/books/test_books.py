"""Reproduces the textbooks' results with scaled-down runs of examples/books/."""

import numpy as np
import pytest

from examples.books import blackjack, coin, grid, infinite_variance
from examples.books.experiment import Experiment, get_log_spaced_counts

OPTIMAL_VALUES = [
    [3.5, 3.9, 4.3, 4.8, 5.3],
    [3.1, 3.5, 4.8, 5.3, 5.9],
    [2.8, 2.5, 10.0, 5.9, 6.6],
    [2.5, 10.0, 10.0, 10.0, 7.3],
    [2.3, 9.0, 10.0, 9.0, 8.1],
]
EPSILON_GREEDY_TOP_ROWS = {
    0.2: [[-1.1, -1.5, -1.1, -0.6, -0.6], [-1.5, -2.2, -2.3, -1.0, -0.6]],
    0.5: [[-4.3, -5.5, -4.5, -2.6, -2.3], [-5.6, -7.7, -7.7, -4.1, -2.4]],
}


@pytest.fixture
def experiment(sqlite_server):
    with Experiment(sqlite_server.url) as experiment:
        yield experiment


def to_rounded_grid(values):
    return values.reshape(5, 5).round(1).tolist()


def test_coin_estimate_is_running_mean(experiment):
    flips, means, errors = coin.flip_coins(experiment, 20)
    assert means == pytest.approx(flips.cumsum() / np.arange(1, 21))
    assert np.isnan(errors[0])
    assert errors[-1] == pytest.approx(flips.std(ddof=1) / 20**0.5)


def test_blackjack_soft_13_against_2_has_exact_value(experiment):
    exact = blackjack.compute_exact_value(
        experiment, blackjack.STICK_ON_20, blackjack.SOFT_13_AGAINST_2
    )
    assert round(exact, 6) == -0.277204


def test_blackjack_values_rise_at_20_and_converge(experiment):
    early, late = blackjack.estimate_values(experiment, [10_000, 150_000])
    # Each assertion pools at least ten states: one with a usable ace has only about 150 hands.
    by_sum = late.mean(axis=2)
    assert (by_sum[:, -2:] > 0.4).all()
    assert (by_sum[:, :-2] < -0.1).all()
    assert (by_sum[0, :-2] - by_sum[1, :-2]).mean() > 0.2  # a usable ace helps
    early_roughness, late_roughness = (
        np.nanstd(np.diff(surface[0, :-2], axis=0)) for surface in (early, late)
    )
    assert late_roughness < early_roughness / 2


def test_exploring_starts_find_optimal_blackjack_policy_except_small_action_gaps(experiment):
    learner = blackjack.train_exploring_starts(experiment, [4_000] * 10 + [60_000] * 5)
    solution = experiment.client.solution(learner.mdp_name)
    highest_hits = 11 + np.reshape(solution.greedy, blackjack.SHAPE).sum(axis=1)
    assert highest_hits.tolist() == [
        [18, 17, 17, 17, 17, 17, 17, 17, 18, 18],
        [16, 12, 12, 11, 11, 11, 16, 16, 16, 16],
    ]
    is_suboptimal = np.not_equal(learner.policy().greedy, solution.greedy)
    assert is_suboptimal.sum() <= 12
    assert (np.ptp(solution.q[is_suboptimal], axis=1) < 0.1).all()


def test_weighted_importance_sampling_has_lower_initial_error_and_both_converge(experiment):
    errors = blackjack.compute_squared_errors(experiment, 100, [3, 10, 2000])
    assert (errors["weighted"][:2] < errors["ordinary"][:2]).all()
    assert max(errors["weighted"][-1], errors["ordinary"][-1]) < 0.01


def test_infinite_variance_weighted_estimate_is_1_and_ordinary_does_not_converge(experiment):
    curves = infinite_variance.compute_estimates(experiment, 10, get_log_spaced_counts(10_000, 9))
    weighted = curves["weighted"]
    assert (np.isnan(weighted) | (weighted == 1)).all()
    assert (weighted[-1] == 1).all()
    assert np.abs(curves["ordinary"][-1] - 1).max() > 0.3


def test_infinite_variance_evaluation_is_1_without_standard_error(experiment):
    loop, target = infinite_variance.LOOP, {"probabilities": infinite_variance.ALWAYS_LEFT}
    learner = experiment.create_learner(
        experiment.create_mdp(**loop.get_spec()), "off_policy_prediction", target_policy=target
    )
    arrays = loop.sample_episodes(np.full((1, 2), 0.5), [0] * 20_000, experiment.rng)
    learner.send_arrays(**arrays, behavior_probabilities=np.full(len(arrays["states"]), 0.5))
    evaluation = learner.evaluation()
    assert (evaluation.value, evaluation.standard_error) == (1, None)
    assert evaluation.exact_value == pytest.approx(1)


def test_mc_basic_with_length_1_values_only_cells_adjacent_to_target(experiment):
    values = grid.train_mc_basic(experiment, length=1, rounds=2).values().values
    adjacent_cells = [(4, 3), (3, 3), (5, 3), (4, 2), (4, 4)]
    assert values.tolist() == [float(cell in adjacent_cells) for cell in grid.CELLS]


def test_mc_basic_with_length_100_finds_optimal_values(experiment):
    assert (
        to_rounded_grid(grid.train_mc_basic(experiment, length=100).values().values)
        == OPTIMAL_VALUES
    )


def test_exploring_starts_with_recency_find_optimal_values(experiment):
    learner = grid.train_exploring_starts(experiment, rounds=60, recency=8)
    assert learner.values().values == pytest.approx(np.ravel(OPTIMAL_VALUES), abs=0.1)


@pytest.mark.parametrize("epsilon", EPSILON_GREEDY_TOP_ROWS)
def test_optimal_epsilon_greedy_values_match_textbook(experiment, epsilon):
    solution = experiment.client.solution(
        experiment.create_mdp(**grid.GRID.get_spec()), epsilon=epsilon
    )
    assert to_rounded_grid(solution.values)[:2] == EPSILON_GREEDY_TOP_ROWS[epsilon]


def test_mc_epsilon_greedy_converges_to_optimal_epsilon_greedy_values(experiment):
    learner = grid.train_epsilon_greedy(experiment, 0.5, rounds=20)
    solution = experiment.client.solution(learner.mdp_name, epsilon=0.5)
    # Rarely visited cells make the maximum error noisy. The mean error is about 0.12.
    assert np.abs(learner.values().values - solution.values).mean() < 0.3
