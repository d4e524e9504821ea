"""A cell: a running weighted mean Q of targets y, and the sums for its standard error.

A cell is a row of floats, all 0 until its first sample. Episode e has the weight fraction
W_e = Σ w / C and the residual R_e = Σ (w / C)(y − Q), and the standard error needs Σ R_e². Every
update changes Q and scales all fractions, so Σ W_e R_e and Σ W_e² are maintained too. These sums
are relative to C and centered on Q, which avoids overflow and cancellation.
"""

import math

import numpy as np

from monteq.algorithms.monte_carlo.config import (
    OFF_POLICY_CONTROL,
    OFF_POLICY_PREDICTION,
    SweepConfig,
)
from monteq.algorithms.monte_carlo.estimators import WeightedSample
from monteq.algorithms.monte_carlo.importance_weights import align_exponents, multiply_weight
from monteq.algorithms.policies import NO_ACTION, decay_epsilon, find_best_action
from monteq.core.arrays import Bools, Floats
from monteq.jit import compile_inline, square

Q = 0
C = 1  # the sum of the weights
VISITS = 2  # samples of positive weight
EPISODES = 3  # episodes with such a sample
TAIL_DISCOUNT = 4  # the mean of γ^(T−t) over the samples, with 0 for a terminated episode
RESIDUAL_SQUARES = 5  # Σ R_e²; under a constant step size, the variance of the episodes' means
CROSS_PRODUCTS = 6  # Σ W_e R_e; under a constant step size, the mean of those means
FRACTION_SQUARES = 7  # Σ W_e², the inverse of the effective number of episodes
BASE_CELL_SIZE = 8  # the fields above; off-policy variants append those below

EXPONENT = 8  # the sum of the weights is C · 2^EXPONENT
# Off-policy prediction only. The moments of the product of importance ratios, over first visits:
RATIO_COUNT, RATIO_SUM, RATIO_SQUARES, RATIO_FOURTH_POWERS = 9, 10, 11, 12
STEP_RATIO = 13  # the latest π / b of the pair's own step

MAX_TAIL_RECENCY = 1000.0


@compile_inline
def update_tail_recency(cell: Floats, sample: WeightedSample, tail_discount: float) -> float:
    """Return the minimum `recency` of a cell: returns bootstrapped from old values must decay."""
    if sample[1][0] == 0 or (tail_discount == 0 and cell[TAIL_DISCOUNT] == 0):
        return 0.0
    cell[TAIL_DISCOUNT] += (tail_discount - cell[TAIL_DISCOUNT]) / (cell[VISITS] + 1)
    return min(np.float64(cell[TAIL_DISCOUNT] / (1 - cell[TAIL_DISCOUNT])), MAX_TAIL_RECENCY)


@compile_inline
def update_cell(
    cell: Floats, sample: WeightedSample, min_recency: float, config: SweepConfig
) -> tuple[float, float]:
    """Apply C ← C + w and Q ← Q + (w / C)(y − Q) (5.8). Return w / C and the change of Q."""
    target, (weight, exponent) = sample
    if weight == 0:
        return 0.0, 0.0
    previous_visits = cell[VISITS]
    cell[VISITS] = previous_visits + 1

    recency = max(min_recency, config.recency)
    weight_sum = cell[C]
    if recency > 0 and config.step_size == 0:
        weight_sum *= previous_visits / (previous_visits + recency)
    if config.variant == OFF_POLICY_PREDICTION or config.variant == OFF_POLICY_CONTROL:
        normalized = multiply_weight((weight_sum, int(cell[EXPONENT])), 1.0, 1.0)
        weight_sum, weight, cell[EXPONENT] = align_exponents(normalized, (weight, exponent))

    cell[C] = weight_sum + weight
    fraction = (
        config.step_size if config.step_size > 0 and previous_visits > 0 else weight / cell[C]
    )
    q_change = fraction * (target - cell[Q])
    cell[Q] += q_change

    scale = (1 - fraction) * (1 - fraction)
    if config.step_size == 0:
        cross = cell[CROSS_PRODUCTS] - q_change * cell[FRACTION_SQUARES]
        cell[RESIDUAL_SQUARES] = scale * (
            cell[RESIDUAL_SQUARES] - q_change * (cell[CROSS_PRODUCTS] + cross)
        )
        cell[CROSS_PRODUCTS] = scale * cross
    cell[FRACTION_SQUARES] *= scale
    return fraction, q_change


@compile_inline
def add_episode_residual(
    cell: Floats, fraction: float, residual: float, config: SweepConfig
) -> None:
    """Add an episode's W_e and R_e to the sums for the standard error."""
    cell[EPISODES] += 1
    cell[FRACTION_SQUARES] += fraction * fraction
    if config.step_size == 0:
        cell[RESIDUAL_SQUARES] += residual * residual
        cell[CROSS_PRODUCTS] += fraction * residual
    else:
        deviation = cell[Q] + residual / fraction - cell[CROSS_PRODUCTS]
        step_size = 1 / cell[EPISODES]
        cell[CROSS_PRODUCTS] += step_size * deviation
        cell[RESIDUAL_SQUARES] = (1 - step_size) * (
            cell[RESIDUAL_SQUARES] + step_size * square(deviation)
        )


@compile_inline
def record_ratio(cell: Floats, ratio: float) -> None:
    cell[RATIO_COUNT] += 1
    cell[RATIO_SUM] += ratio
    cell[RATIO_SQUARES] += ratio * ratio
    cell[RATIO_FOURTH_POWERS] += square(ratio * ratio)


@compile_inline
def get_estimate(cell: Floats) -> float:
    """Return Q, or NaN if the cell has no sample or has overflowed."""
    return cell[Q] if cell[VISITS] > 0 and math.isfinite(cell[Q]) else math.nan


@compile_inline
def get_greedy_action(row: Floats, illegal: Bools) -> tuple[int, float]:
    """Return the best action in a state's `row` of cells, and its Q."""
    return find_best_action(row[:, Q], row[:, VISITS], illegal)


@compile_inline
def compute_state_value(row: Floats, illegal: Bools, config: SweepConfig) -> float:
    """Return V: the state's own cell in prediction, else the ε-greedy mean of the tried Q."""
    if config.is_prediction:
        return get_estimate(row[len(row) - 1])
    greedy_action, best_q = get_greedy_action(row, illegal)
    if greedy_action == NO_ACTION:
        return math.nan
    if config.epsilon == 0:
        return best_q
    legal_count, tried_count, advantage_sum, visits = 0, 0, 0.0, 0.0
    for action in range(len(row)):
        visits += row[action, VISITS]
        if not illegal[action]:
            legal_count += 1
            if row[action, VISITS] > 0:
                tried_count += 1
                advantage_sum += row[action, Q] - best_q
    epsilon = decay_epsilon(config.epsilon, config.epsilon_decay, visits)
    return best_q + epsilon * advantage_sum / (legal_count - epsilon * (legal_count - tried_count))
