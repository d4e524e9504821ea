"""Posterior statistics of a pair's outcomes r + γ V(s′): sample count, mean and variance.

A few samples that agree are weak evidence of a low variance. So a pair's variance is shrunk toward
its state's, and a state's toward that of the whole model.
"""

import math
from typing import NamedTuple

import numpy as np

from monteq.algorithms import totals
from monteq.algorithms.model_based import constants, layout
from monteq.algorithms.model_based.counts import compute_decay_factor, get_first_row
from monteq.algorithms.model_based.layout import (
    COUNT,
    GREEDY,
    NO_ROW,
    REWARD_MEAN,
    REWARD_SQUARED_DEVIATIONS,
    PlannerState,
)
from monteq.core.arrays import Floats, Ints
from monteq.jit import compile_function, compile_inline, compile_kernel

# Columns of `action_statistics`, a scratch array for one state with a row for each action:
SAMPLE_COUNT = 0  # the effective sample size; 0 for an untried action
OUTCOME_MEAN = 1
OUTCOME_SQUARED_DEVIATIONS = 2
PROPAGATED_VARIANCE = 3  # the variance contributed by the values of the next states
ADJUSTED_Q = 4  # the mean with a plan's penalty or bonus, which the plan maximizes
STANDARD_ERROR = 5
DECAYED_WEIGHT = 6  # SAMPLE_COUNT before its floor at 1
ACTION_STATISTIC_COUNT = 7


class RewardMoments(NamedTuple):
    weight: float
    mean: float
    sum_squared_deviations: float


class PairWeights(NamedTuple):
    """The factors that convert the weights of a pair's rows into effective sample counts."""

    effective_sample_size: float
    samples_per_weight: float
    posterior_sample_count: int  # the n of `posterior_table`, or 0 for no shrinkage
    posterior_normalizer: float
    decayed_weight: float  # the effective sample size before its floor at 1


class PooledStatistics(NamedTuple):
    """Statistics pooled over the tried actions of a state."""

    sum_squared_deviations: float
    degrees_of_freedom: float
    rows_read: int


@compile_inline
def shrink_variance(squared_deviations: float, degrees_of_freedom: float, prior: float) -> float:
    """Compute the posterior variance under a conjugate prior of VARIANCE_PRIOR_SAMPLES."""
    weight = constants.VARIANCE_PRIOR_SAMPLES
    return (squared_deviations + weight * prior) / (degrees_of_freedom + weight)


@compile_inline
def _get_reward_moments(planner: PlannerState, row: int) -> RewardMoments:
    is_reweighted = planner.priors[layout.REWEIGHTING_ACTIVE]
    moments = planner.transitions.reweighted if is_reweighted else planner.transitions.counts
    return RewardMoments(
        moments[row, COUNT], moments[row, REWARD_MEAN], moments[row, REWARD_SQUARED_DEVIATIONS]
    )


@compile_inline
def _get_decayed_weight(planner: PlannerState, row: int) -> float:
    decay_factor = compute_decay_factor(planner, row, planner.totals[totals.STEPS])
    return float(_get_reward_moments(planner, row).weight * decay_factor)


@compile_inline
def compute_pair_weights(planner: PlannerState, first_row: int, use_shrinkage: bool) -> PairWeights:
    """Compute Kish's effective sample size, with a floor of 1.

    Decay can take a pair's weight arbitrarily near 0, but its mean is never noisier than one
    sample. Without the floor, every term in σ / √n would grow without bound.
    """
    transitions, row = planner.transitions, first_row
    weight, squared_weights, outcome_count = 0.0, 0.0, 0
    while row != NO_ROW:
        weight, outcome_count = weight + _get_decayed_weight(planner, row), outcome_count + 1
        if planner.priors[layout.REWEIGHTING_ACTIVE]:
            squared_weights += transitions.reweighted[row, layout.SUM_SQUARED_WEIGHTS]
        row = transitions.pair_links[row]
    decayed_weight = weight * (weight / squared_weights) if squared_weights else weight
    n = max(decayed_weight, 1.0)
    can_shrink = 1 < outcome_count <= n / constants.MIN_SAMPLES_PER_OUTCOME
    can_shrink &= n <= constants.MAX_SHRINKAGE_SAMPLES and len(planner.posterior_table) > 0
    if not (use_shrinkage and can_shrink):
        return PairWeights(n, n / weight, 0, 1.0, decayed_weight)
    pair, normalizer, row = PairWeights(n, n / weight, int(n + 0.5), 1.0, n), 0.0, first_row
    while row != NO_ROW:
        normalizer += _get_posterior(planner, pair, row, layout.POSTERIOR_MEAN)
        row = transitions.pair_links[row]
    return PairWeights(n, n / weight, pair.posterior_sample_count, normalizer, n)


@compile_inline
def _get_posterior(planner: PlannerState, pair: PairWeights, row: int, column: int) -> float:
    count = int(_get_decayed_weight(planner, row) * pair.samples_per_weight + 0.5)
    n = pair.posterior_sample_count
    return float(planner.posterior_table[n, max(1, min(count, n)), column])


@compile_inline
def compute_effective_count(planner: PlannerState, pair: PairWeights, row: int) -> float:
    """Compute the row's share of its pair's effective sample size."""
    if pair.posterior_sample_count:
        probability = _get_posterior(planner, pair, row, layout.POSTERIOR_MEAN)
        return pair.effective_sample_size * probability / pair.posterior_normalizer
    return _get_decayed_weight(planner, row) * pair.samples_per_weight


@compile_inline
def _compute_discount(planner: PlannerState, row: int, plan: int) -> float:
    settings, factor = planner.settings, 1 - planner.priors[layout.EXTRA_DISCOUNT]
    if plan == layout.OPTIMISTIC and settings.gamma > constants.MAX_PLANNING_GAMMA:
        factor = min(factor, constants.MAX_PLANNING_GAMMA / settings.gamma)
    return float(factor * (settings.gamma + planner.transitions.times[row, layout.DISCOUNT_OFFSET]))


@compile_inline
def compute_continuation_value(planner: PlannerState, row: int, plan: int) -> tuple[float, float]:
    """Compute γ V(s′) − reward rate · duration for a transition, and its variance."""
    priors, next_state = planner.priors, int(planner.transitions.counts[row, layout.NEXT_STATE])
    value, variance = priors[layout.RESTART_VALUE], 0.0
    if next_state != layout.TERMINAL_STATE:
        is_optimistic = plan != GREEDY and not priors[layout.EXPLORES_LOCALLY]
        value = priors[layout.UNTRIED_ACTION_VALUE if is_optimistic else layout.MEAN_STATE_VALUE]
        if planner.plan[next_state, layout.GREEDY_ACTION]:
            value = planner.plan[next_state, plan]
            variance = planner.plan[next_state, plan + layout.VARIANCE_OFFSET]
    discount = _compute_discount(planner, row, plan)
    duration = 1 + planner.transitions.times[row, layout.DURATION_OFFSET]
    return discount * value - priors[layout.REWARD_RATE] * duration, discount * discount * variance


@compile_inline
def _compute_transition_variance(planner: PlannerState, row: int, continuation: float) -> float:
    """Compute the variance of one transition's outcomes, from its rewards and durations."""
    moments, times = _get_reward_moments(planner, row), planner.transitions.times[row]
    variance = moments.sum_squared_deviations / moments.weight
    duration_deviations = times[layout.DURATION_SQUARED_DEVIATIONS]
    if duration_deviations:
        gamma, reward_rate = planner.settings.gamma, planner.priors[layout.REWARD_RATE]
        time_cost = reward_rate - (math.log(gamma) * continuation if gamma > 0 else 0.0)
        comoment = times[layout.DURATION_REWARD_COMOMENT]
        extra_deviations = time_cost * (time_cost * duration_deviations - 2 * comoment)
        variance = max(variance + extra_deviations / planner.transitions.counts[row, COUNT], 0.0)
    return float(variance)


@compile_kernel
def compute_action_statistics(
    planner: PlannerState, state: int, plan: int, action_statistics: Floats
) -> PooledStatistics:
    """Fill all columns of `action_statistics` but ADJUSTED_Q and STANDARD_ERROR."""
    transitions, rows_read = planner.transitions, len(action_statistics)
    pooled_deviations, degrees_of_freedom = 0.0, 0.0
    for action in range(len(action_statistics)):
        action_statistics[action, SAMPLE_COUNT] = 0
        first_row = get_first_row(transitions, state, action)
        if first_row == NO_ROW:
            continue
        pair = compute_pair_weights(planner, first_row, True)
        n, row = pair.effective_sample_size, first_row
        mean, propagated_variance, squared_deviations = 0.0, 0.0, 0.0
        while row != NO_ROW:
            continuation, variance = compute_continuation_value(planner, row, plan)
            count = compute_effective_count(planner, pair, row)
            outcome = _get_reward_moments(planner, row).mean + continuation
            mean += count / n * outcome
            squared_deviations += count * _compute_transition_variance(planner, row, continuation)
            propagated_variance += count / n * variance
            row, rows_read = transitions.pair_links[row], rows_read + 1
        row = first_row if transitions.pair_links[first_row] != NO_ROW else NO_ROW
        while row != NO_ROW:
            continuation, _ = compute_continuation_value(planner, row, plan)
            deviation = _get_reward_moments(planner, row).mean + continuation - mean
            count = compute_effective_count(planner, pair, row)
            if pair.posterior_sample_count:
                count *= _get_posterior(planner, pair, row, layout.POSTERIOR_VARIANCE_RATIO)
            squared_deviations += count * deviation * deviation
            row = transitions.pair_links[row]
        action_statistics[action, SAMPLE_COUNT] = n
        action_statistics[action, DECAYED_WEIGHT] = pair.decayed_weight
        action_statistics[action, OUTCOME_MEAN] = mean
        action_statistics[action, OUTCOME_SQUARED_DEVIATIONS] = squared_deviations
        action_statistics[action, PROPAGATED_VARIANCE] = propagated_variance
        if n > 1:  # capped, so that the most sampled action does not dominate its state's variance
            pooled_count = min(n - 1, constants.VARIANCE_PRIOR_SAMPLES)
            pooled_deviations += squared_deviations * (pooled_count / (n - 1))
            degrees_of_freedom += pooled_count
    return PooledStatistics(pooled_deviations, degrees_of_freedom, rows_read)


@compile_inline
def compute_standard_error(entry: Floats, state_variance: float) -> float:
    """Compute the standard error of a tried action's mean, with next-state values held fixed."""
    n = entry[SAMPLE_COUNT]
    return math.sqrt(shrink_variance(entry[OUTCOME_SQUARED_DEVIATIONS], n - 1, state_variance) / n)


@compile_function
def compute_effective_counts(planner: PlannerState, use_shrinkage: bool) -> Floats:
    """Return a copy of `counts` with decay, reweighting and optional shrinkage applied."""
    transitions = planner.transitions
    counts = transitions.counts[: planner.transition_count].copy()
    for first_row in range(len(counts)):
        state, action = divmod(int(counts[first_row, layout.PAIR]), transitions.pair_heads.shape[1])
        if get_first_row(transitions, state, action) == first_row:
            pair, row = compute_pair_weights(planner, first_row, use_shrinkage), first_row
            while row != NO_ROW:
                weight, mean, squared_deviations = _get_reward_moments(planner, row)
                count = compute_effective_count(planner, pair, row)
                counts[row, COUNT], counts[row, REWARD_MEAN] = count, mean
                counts[row, REWARD_SQUARED_DEVIATIONS] = squared_deviations * (count / weight)
                row = transitions.pair_links[row]
    return counts


@compile_function
def compute_visits_and_weights(planner: PlannerState, states: Ints) -> tuple[Floats, Floats]:
    """Compute each pair's undecayed visit count and its weight after decay."""
    transitions, counts = planner.transitions, planner.transitions.counts
    visits, weights = np.zeros((2, len(states), transitions.pair_heads.shape[1]))
    for index, state in enumerate(states):
        for action in range(visits.shape[1]):
            row = get_first_row(transitions, state, action)
            if row != NO_ROW:
                pair = compute_pair_weights(planner, row, False)
                weights[index, action] = pair.decayed_weight
            while row != NO_ROW:
                decayed_count = transitions.ages[row, layout.DECAYED_COUNT]
                visits[index, action] += counts[row, COUNT] + decayed_count
                row = transitions.pair_links[row]
    return np.rint(visits), weights
