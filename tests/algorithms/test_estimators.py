"""Each estimator on a three-step episode, against explicit arithmetic."""

import numpy as np
import pytest

from monteq.algorithms.monte_carlo import estimators
from monteq.algorithms.monte_carlo.cells import BASE_CELL_SIZE, C, Q, update_cell
from monteq.algorithms.monte_carlo.config import SweepConfig
from monteq.algorithms.monte_carlo.importance_weights import UNIT_WEIGHT, multiply_weight, to_float
from monteq.algorithms.policies import NO_ACTION, select_greedy_actions
from monteq.schemas.learners import LearnerSpec

REWARDS = [1.0, 2.0, 4.0]
TARGET_PROBABILITIES, BEHAVIOR_PROBABILITIES = (
    [1.0, 0.25, 0.75],
    [0.5, 0.5, 0.25],
)  # the ratios are 2, 1/2 and 3
REVERSED_STEPS = list(zip(REWARDS, TARGET_PROBABILITIES, BEHAVIOR_PROBABILITIES, strict=True))[::-1]


def compute_return_and_weight(gamma):
    g, weight = 0.0, UNIT_WEIGHT
    for reward, pi, b in REVERSED_STEPS:
        g = estimators.compute_discounted_return(reward, gamma, g)
        weight = multiply_weight(weight, pi, b)
    return g, weight


def compute_discounting_aware_sample(gamma):
    g, weight = 0.0, UNIT_WEIGHT
    for reward, pi, b in REVERSED_STEPS:
        g, weight = estimators.compute_discounting_aware_return(reward, gamma, g, weight)
        weight = multiply_weight(weight, pi, b)
    return g, to_float(weight)


def compute_doubly_robust_target(gamma, q, v):
    g = 0.0
    for reward, pi, b in REVERSED_STEPS:
        g = estimators.compute_doubly_robust_return(
            estimators.compute_discounted_return(reward, gamma, g), pi, b, q, v
        )
    return g


def test_the_return_discounts_each_later_reward():
    assert compute_return_and_weight(0.5)[0] == 1 + 0.5 * 2 + 0.25 * 4


def test_weighted_sampling_weights_the_return_and_ordinary_sampling_scales_it():
    assert estimators.make_weighted_sample(*compute_return_and_weight(1.0)) == (7, (3, 0))
    assert estimators.make_ordinary_sample(*compute_return_and_weight(1.0)) == (21, UNIT_WEIGHT)


def test_per_decision_gives_each_reward_the_ratios_up_to_its_step():
    g = 0.0
    for reward, pi, b in REVERSED_STEPS:
        g = estimators.compute_per_decision_return(
            estimators.compute_discounted_return(reward, 0.5, g), pi, b
        )
    assert g == 2 * 1 + 1 * 0.5 * 2 + 3 * 0.25 * 4


def test_zero_target_probability_zeroes_even_an_infinite_return():
    assert estimators.compute_per_decision_return(np.inf, 0.0, 0.5) == 0


def test_doubly_robust_without_predictions_is_per_decision():
    assert compute_doubly_robust_target(0.5, q=0.0, v=0.0) == 6


def test_doubly_robust_corrects_its_predictions_by_the_weighted_residuals():
    # From the end: 1 + 3 (4 − 2) = 7, then 1 + (2 + 7 − 2) / 2 = 4.5, then 1 + 2 (1 + 4.5 − 2).
    assert compute_doubly_robust_target(1.0, q=2.0, v=1.0) == 8


def test_discounting_aware_sampling_weights_the_flat_partial_returns():
    weights, flat_returns = np.array([0.5 * 2, 0.25 * 1, 0.25 * 3]), np.array([1, 3, 7])
    g, weight = compute_discounting_aware_sample(0.5)
    assert (g * weight, weight) == pytest.approx((weights @ flat_returns, weights.sum()))


def test_discounting_aware_sampling_without_a_discount_is_weighted_sampling():
    assert compute_discounting_aware_sample(1.0) == (7, 3)


def test_product_of_ratios_does_not_overflow():
    weight = UNIT_WEIGHT
    for _ in range(2000):
        weight = multiply_weight(weight, 1.0, 0.5)
    assert np.log2(weight[0]) + weight[1] == 2000
    assert to_float(weight) == np.inf


def test_the_running_mean_is_the_weighted_mean():
    spec = LearnerSpec(name="l", mdp="m", algorithm="mc_prediction").apply_defaults(1)
    cell = np.zeros(BASE_CELL_SIZE)
    for target, weight in (2.0, 1.0), (6.0, 3.0), (9.0, 0.0):
        update_cell(cell, (target, (weight, 0)), 0.0, SweepConfig.from_spec(spec))
    assert (cell[Q], cell[C]) == (5, 4)


def test_greedy_action_is_the_first_maximum_among_tried_legal_actions():
    preferences = np.array([[1, 3, 3], [np.nan, -2, 5], [np.nan, np.nan, 1]])
    illegal = np.array([[0, 0, 0], [0, 0, 1], [0, 0, 1]], bool)
    assert select_greedy_actions(preferences, illegal).tolist() == [1, 1, NO_ACTION]
