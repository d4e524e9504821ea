"""The behavior policy of `mc_control`, an approximation of Thompson sampling.

Each action's probability is about the probability that it is optimal. The policy converges to the
greedy one as the standard errors and the novelty decay.
"""

import math

import numpy as np

from monteq.algorithms.q_lambda.backups import find_max_q_action
from monteq.algorithms.q_lambda.cells import (
    OUTCOME,
    REGIME_VISITS,
    compute_exploration_bonus,
    compute_optimistic_advantage,
    compute_q_variance,
    is_tried_in_regime,
)
from monteq.algorithms.q_lambda.constants import (
    BEST_ACTION_ERROR_WEIGHT,
    BONUS_WEIGHT,
    CYCLE_WEIGHT,
    PRIOR_DECAY_VISITS,
    SMALL_SAMPLE_SPREAD_WEIGHT,
    SPREAD_WEIGHT,
    TAIL_EXPONENT,
)
from monteq.algorithms.q_lambda.task_statistics import TaskStatistics, compute_task_statistics
from monteq.core.arrays import Bools, Floats, Ints
from monteq.jit import compile_function, compile_inline, square


@compile_function
def compute_exploration_policy(
    cells: Floats, summary: Floats, states: Ints, illegal: Bools
) -> Floats:
    probabilities, task = np.zeros(illegal.shape), compute_task_statistics(summary)
    for index, state in enumerate(states):
        _fill_action_weights(cells[state], illegal[index], task, probabilities[index])
        weight_sum = 0.0
        for weight in probabilities[index]:  # NumPy's sum() rounds differently from Numba's
            weight_sum += weight
        probabilities[index] /= weight_sum
    return probabilities


@compile_inline
def _fill_action_weights(
    row: Floats, illegal: Bools, task: TaskStatistics, weights: Floats
) -> None:
    best_q, max_advantage, best_variance = find_max_q_action(row, illegal)[1], -math.inf, 0.0
    for action in range(len(row)):
        if is_tried_in_regime(row[action], task) and not illegal[action]:
            advantage = compute_optimistic_advantage(row[action], best_q, task.bonus_scale, 1.0)
            if advantage > max_advantage:
                max_advantage = advantage
                best_variance = compute_q_variance(row[action], task.target_variance)
    for action in range(len(row)):
        cell = row[action]
        if illegal[action]:
            continue
        if not is_tried_in_regime(cell, task):
            weights[action] = 1.0  # as for the most optimistic tried action
            continue
        advantage = compute_optimistic_advantage(cell, best_q, task.bonus_scale, 1.0)
        squared_gap, weights[action] = square(max_advantage - advantage), 1.0
        if squared_gap > 0:
            variance = _compute_exploration_variance(cell, task)
            variance += square(BEST_ACTION_ERROR_WEIGHT) * best_variance
            weights[action] = (1 + squared_gap / (TAIL_EXPONENT * variance)) ** -TAIL_EXPONENT


@compile_inline
def _compute_exploration_variance(cell: Floats, task: TaskStatistics) -> float:
    cycle_weight = CYCLE_WEIGHT * task.cycle_risk if cell[OUTCOME] >= 0 else 0.0
    visits: float = cell[REGIME_VISITS]
    return (
        square((BONUS_WEIGHT + cycle_weight) * compute_exploration_bonus(cell, task.bonus_scale))
        + square((1 - task.cycle_risk) * SMALL_SAMPLE_SPREAD_WEIGHT * task.spread / visits)
        + square(SPREAD_WEIGHT * task.spread) / visits
    )


def apply_policy_prior(policy: Floats, initial_policy: Floats, visits: Floats) -> Floats:
    """Multiply `policy` by `initial_policy` as a prior, which flattens as `visits` grow."""
    uniform_weight = (1 + visits / policy.shape[1]) / PRIOR_DECAY_VISITS
    weights = policy * (initial_policy + uniform_weight[:, None])
    probabilities: Floats = weights / weights.sum(axis=1, keepdims=True)
    return probabilities
