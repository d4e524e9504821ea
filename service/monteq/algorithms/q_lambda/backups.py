"""The greedy action of a state, and the bootstrap target that it gives the preceding step."""

import math
from typing import NamedTuple

from monteq.algorithms.policies import NO_ACTION, find_best_action
from monteq.algorithms.q_lambda.cells import (
    NOVELTY,
    REMAINING_STEPS,
    VISITS,
    C,
    Q,
    compute_optimistic_advantage,
    compute_q_variance,
    is_tried_in_regime,
)
from monteq.algorithms.q_lambda.constants import (
    RELATIVE_TOLERANCE,
    TIE_BREAK_GAMMA_THRESHOLD,
    TIE_BREAK_STEP_SCALE,
    TIE_Z_SCORE,
)
from monteq.algorithms.q_lambda.task_statistics import TaskStatistics
from monteq.core.arrays import Bools, Floats
from monteq.jit import compile_inline, square


class BootstrapTarget(NamedTuple):
    value: float
    remaining_steps: float
    novelty: float
    exploration_cost: float


@compile_inline
def find_max_q_action(row: Floats, illegal: Bools) -> tuple[int, float]:
    """Return the tried legal action with the highest Q and that Q, or (NO_ACTION, −∞)."""
    return find_best_action(row[:, Q], row[:, VISITS], illegal)


@compile_inline
def _is_tied(cell: Floats, best_q: float, best_variance: float, pooled_variance: float) -> bool:
    variance = best_variance + compute_q_variance(cell, pooled_variance)
    threshold = square(TIE_Z_SCORE) * variance + square(RELATIVE_TOLERANCE * best_q)
    return square(best_q - cell[Q]) <= threshold


@compile_inline
def select_greedy_action(
    row: Floats, illegal: Bools, best_action: int, pooled_variance: float, gamma: float
) -> int:
    """Return `best_action`, or for γ near 1 the tied action that earns its value fastest.

    If Q ≤ 0 no tie is broken: a cycle then either has a cost or is as good as any other path.
    """
    if gamma <= TIE_BREAK_GAMMA_THRESHOLD or best_action == NO_ACTION or row[best_action, Q] <= 0:
        return best_action
    best_q = row[best_action, Q]
    best_variance = compute_q_variance(row[best_action], pooled_variance)
    greedy_action = best_action
    max_rate = best_q / (TIE_BREAK_STEP_SCALE + row[best_action, REMAINING_STEPS])
    for action in range(len(row)):
        cell = row[action]
        rate = cell[Q] / (TIE_BREAK_STEP_SCALE + cell[REMAINING_STEPS])
        is_candidate = rate > max_rate and cell[VISITS] > 0 and not illegal[action]
        if is_candidate and _is_tied(cell, best_q, best_variance, pooled_variance):
            greedy_action, max_rate = action, rate
    return greedy_action


@compile_inline
def compute_bootstrap_target(
    row: Floats, illegal: Bools, best_action: int, task: TaskStatistics, gamma: float
) -> BootstrapTarget:
    """Return the bootstrap target of a state, given the action with its highest Q.

    The maximum of noisy Q is biased upward, so the value is the C-weighted mean of the Q that tie
    with it: the T-estimator of Waltz and Okhrin. The novelty is the most optimistic action's.
    """
    best_q = row[best_action, Q]
    best_variance = compute_q_variance(row[best_action], task.target_variance)
    tied_count, gap_sum, max_advantage, novelty = 0.0, 0.0, -math.inf, 0.0
    for action in range(len(row)):
        cell = row[action]
        if illegal[action]:
            continue
        advantage, action_novelty = task.bonus_scale, 1.0
        if is_tried_in_regime(cell, task):
            increase_weight, action_novelty = 1 - task.cycle_risk, cell[NOVELTY]
            advantage = compute_optimistic_advantage(
                cell, best_q, task.bonus_scale, increase_weight
            )
        if cell[VISITS] > 0 and _is_tied(cell, best_q, best_variance, task.target_variance):
            tied_count += cell[C]
            gap_sum += cell[C] * (best_q - cell[Q])
        if advantage > max_advantage:
            max_advantage, novelty = advantage, action_novelty
    greedy_action = select_greedy_action(row, illegal, best_action, task.target_variance, gamma)
    # Capped at 0, or the value increase of every state along a path would be counted again.
    cost = min(max_advantage - novelty * task.bonus_scale, 0.0)
    value = best_q - gap_sum / tied_count
    return BootstrapTarget(value, row[greedy_action, REMAINING_STEPS], novelty, cost)
