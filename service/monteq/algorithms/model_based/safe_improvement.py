"""The greedy plan: pessimistic Q-values, so that one high sample never selects an action."""

import math

import numpy as np

from monteq.algorithms.model_based import constants, layout
from monteq.algorithms.model_based.layout import GREEDY_ACTION, PlannerState
from monteq.algorithms.model_based.posterior import (
    ACTION_STATISTIC_COUNT,
    ADJUSTED_Q,
    OUTCOME_MEAN,
    PROPAGATED_VARIANCE,
    SAMPLE_COUNT,
    STANDARD_ERROR,
    compute_action_statistics,
    compute_standard_error,
    shrink_variance,
)
from monteq.algorithms.policies import NO_ACTION, find_best_action
from monteq.core.arrays import Floats, Ints
from monteq.jit import compile_function, compile_inline, compile_kernel


@compile_kernel
def compute_pessimistic_q(planner: PlannerState, state: int, action_statistics: Floats) -> int:
    """Fill `action_statistics` for the greedy plan, and return the number of rows read.

    Penalties are relative to the most sampled action. Absolute ones would accumulate along a
    trajectory and favor early termination.
    """
    priors = planner.priors
    pooled = compute_action_statistics(planner, state, layout.GREEDY, action_statistics)
    model_variance = priors[layout.GREEDY_POOLED_VARIANCE]
    variance = shrink_variance(
        pooled.sum_squared_deviations, pooled.degrees_of_freedom, model_variance
    )
    max_n = 0.0
    for action in range(len(action_statistics)):
        max_n = max(max_n, action_statistics[action, SAMPLE_COUNT])
    for action in range(len(action_statistics)):
        entry = action_statistics[action]
        n = entry[SAMPLE_COUNT]
        if n:
            penalty = constants.PESSIMISM_WEIGHT * math.sqrt(variance) * (1 / n - 1 / max_n)
            entry[ADJUSTED_Q] = entry[OUTCOME_MEAN] - penalty
            entry[STANDARD_ERROR] = compute_standard_error(entry, variance)
    if planner.settings.input_policy_role == layout.BASELINE:
        _apply_baseline_margin(planner, state, action_statistics)
    return pooled.rows_read


@compile_inline
def _apply_baseline_margin(planner: PlannerState, state: int, action_statistics: Floats) -> None:
    """Penalize leaving the baseline (after Laroche, Trichelair and Tachet des Combes, 2019).

    An action with at least half of the baseline's largest probability is not a departure.
    """
    probabilities = planner.input_policy[state]
    baseline_action, _ = find_best_action(probabilities, probabilities, planner.illegal[state])
    if baseline_action == NO_ACTION:
        return
    baseline = action_statistics[baseline_action]
    tolerance = constants.TIE_TOLERANCE * planner.priors[layout.RETURN_SCALE]
    is_untried = baseline[SAMPLE_COUNT] == 0
    if is_untried:  # no action may outrank it until it has data
        baseline[SAMPLE_COUNT], baseline[STANDARD_ERROR], baseline[PROPAGATED_VARIANCE] = 1, 0, 0
        baseline[OUTCOME_MEAN] = planner.priors[layout.MEAN_STATE_VALUE]
    baseline[ADJUSTED_Q] = baseline[OUTCOME_MEAN]
    for action in range(len(action_statistics)):
        entry = action_statistics[action]
        if entry[SAMPLE_COUNT] and probabilities[action] < probabilities[baseline_action] / 2:
            variance = entry[STANDARD_ERROR] ** 2 + baseline[STANDARD_ERROR] ** 2
            variance += abs(entry[PROPAGATED_VARIANCE] - baseline[PROPAGATED_VARIANCE])
            n = min(entry[SAMPLE_COUNT], baseline[SAMPLE_COUNT])
            entry[ADJUSTED_Q] -= constants.BASELINE_MARGIN * math.sqrt(variance / n) + tolerance
            if is_untried:
                entry[ADJUSTED_Q] = min(entry[ADJUSTED_Q], baseline[ADJUSTED_Q] - tolerance)


@compile_inline
def select_greedy_action(planner: PlannerState, state: int, action_statistics: Floats) -> int:
    """Select the best action after `compute_pessimistic_q`.

    At γ = 1 a step toward the goal ties with a step into a cycle, so ties keep the current action.
    """
    q, sample_counts = action_statistics[:, ADJUSTED_Q], action_statistics[:, SAMPLE_COUNT]
    best_action, best_q = find_best_action(q, sample_counts, planner.illegal[state])
    action = int(planner.plan[state, GREEDY_ACTION]) - 1
    if planner.settings.gamma < 1 or action == NO_ACTION or sample_counts[action] == 0:
        return best_action
    is_tied = q[action] >= best_q - constants.TIE_TOLERANCE * planner.priors[layout.RETURN_SCALE]
    return action if is_tied and not planner.illegal[state, action] else best_action


@compile_function
def compute_q_and_penalties(planner: PlannerState, states: Ints) -> tuple[Floats, Floats]:
    """Compute pessimistic Q-values and the penalties in them. Untried actions get NaN."""
    action_statistics = np.zeros((planner.transitions.pair_heads.shape[1], ACTION_STATISTIC_COUNT))
    q, penalties = np.full((2, len(states), len(action_statistics)), np.nan)
    for index, state in enumerate(states):
        if planner.plan[state, GREEDY_ACTION]:
            compute_pessimistic_q(planner, state, action_statistics)
            for action in range(len(action_statistics)):
                if action_statistics[action, SAMPLE_COUNT]:
                    q[index, action] = value = action_statistics[action, ADJUSTED_Q]
                    penalties[index, action] = action_statistics[action, OUTCOME_MEAN] - value
    return q, penalties


@compile_function
def compute_greedy_preferences(planner: PlannerState, states: Ints) -> Floats:
    """Compute pessimistic Q-values, capped so that the plan's action is each row's only maximum."""
    q, _ = compute_q_and_penalties(planner, states)
    for index, state in enumerate(states):
        greedy_action = int(planner.plan[state, GREEDY_ACTION]) - 1
        for action in range(q.shape[1]):
            if action != greedy_action and q[index, action] >= q[index, greedy_action]:
                q[index, action] = np.nextafter(q[index, greedy_action], -np.inf)
    return q
