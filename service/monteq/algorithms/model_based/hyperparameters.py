"""Empirical Bayes: the priors for each pair, estimated from all pairs."""

import math
from typing import NamedTuple

import numpy as np

from monteq.algorithms import totals
from monteq.algorithms.model_based import constants, layout
from monteq.algorithms.model_based.counts import get_first_row
from monteq.algorithms.model_based.layout import NO_ROW, PlannerState
from monteq.algorithms.model_based.posterior import (
    ACTION_STATISTIC_COUNT,
    OUTCOME_MEAN,
    SAMPLE_COUNT,
    compute_action_statistics,
    compute_effective_count,
    compute_pair_weights,
)
from monteq.core.arrays import Ints
from monteq.jit import compile_function


class RewardSummary(NamedTuple):
    mean_magnitude: float  # P(reward ≠ 0) times the geometric mean of the nonzero |reward|
    max_magnitude: float
    max_reward_tie_count: int  # other transitions with the maximum reward, if that is positive
    mean_duration: float


class PairSummary(NamedTuple):
    legal_count: int
    stochastic_fraction: float  # of the pairs with at least two samples, under Jeffreys's prior
    q_standard_deviation: float
    greedy_variance: float
    optimistic_variance: float


def estimate_hyperparameters(
    planner: PlannerState, states: Ints, unvisited_fraction: float
) -> None:
    """Update `planner.priors` from the visited `states`."""
    plan, priors, settings = planner.plan, planner.priors, planner.settings
    rewards, pairs = _summarize_rewards(planner, states), _summarize_pairs(planner, states)
    values = plan[states[plan[states, layout.GREEDY_ACTION] > 0], layout.GREEDY]
    max_value, min_value = (values.max(), values.min()) if len(values) else (0.0, 0.0)

    step_count = planner.totals[totals.STEPS]
    horizon = step_count / max(planner.totals[totals.EPISODES], 1)
    if settings.average_reward:
        horizon = min(horizon, 1 / (1 - constants.MAX_PLANNING_GAMMA))
    elif (discount := settings.gamma**rewards.mean_duration) < 1:
        horizon = min(horizon, 1 / (1 - discount))
    # The last term is the width of the interval from −|max_value| to |max_value|.
    scale = max(horizon * rewards.mean_magnitude, max_value - min_value, 2 * abs(max_value)) or 1.0
    if not priors[layout.MAX_ABS_REWARD]:  # the bonuses so far had an arbitrary scale
        plan[states, layout.OPTIMISTIC] *= scale / priors[layout.RETURN_SCALE]
        plan[states, layout.OPTIMISTIC + layout.VARIANCE_OFFSET] = 0

    # Optimism is low while there are few steps per pair, and for longer if rewards seem bounded.
    pair_count, tie_count = max(pairs.legal_count, 1), rewards.max_reward_tie_count
    steps_per_pair = step_count / pair_count
    half_optimism_steps = constants.HALF_OPTIMISM_STEPS_PER_PAIR
    half_optimism_steps += constants.HALF_OPTIMISM_STEPS_PER_TIE * tie_count
    optimism = 1 / (1 + (half_optimism_steps / steps_per_pair) ** 2)
    confidence = (1 - optimism) * tie_count / (tie_count + constants.HALF_CONFIDENCE_TIE_COUNT)
    bonus = (constants.OPTIMISTIC_BONUS * optimism + constants.BACKUP_TOLERANCE) * scale
    untried_penalty = constants.UNTRIED_ACTION_PENALTY * confidence * pairs.q_standard_deviation
    exploration_scale = 1 - (1 - constants.MIN_EXPLORATION_SCALE) * confidence
    if settings.input_policy_role != layout.NO_INPUT_POLICY:
        exploration_scale *= constants.INPUT_POLICY_EXPLORATION_SCALE

    novelty = len(states) / planner.transition_count  # the fraction that found a new state
    novelty *= math.sqrt(1 + steps_per_pair / constants.NOVELTY_GROWTH_STEPS_PER_PAIR)
    novelty *= min(constants.SMALL_TABLE_PAIR_COUNT / pair_count + unvisited_fraction, 1)
    if settings.input_policy_role == layout.BASELINE:  # the search would cost as much as from cold
        novelty = 0.0

    priors[layout.RETURN_SCALE], priors[layout.HORIZON] = scale, horizon
    priors[layout.MAX_ABS_REWARD] = rewards.max_magnitude
    priors[layout.EXPLORATION_SCALE] = exploration_scale
    priors[layout.MEAN_STATE_VALUE] = values.mean() if len(values) else 0.0
    priors[layout.UNTRIED_ACTION_VALUE] = max_value + bonus - untried_penalty
    priors[layout.UNSEEN_OUTCOME_VALUE] = max_value + novelty * bonus
    priors[layout.UNSEEN_OUTCOME_PSEUDOCOUNT] = (
        exploration_scale * constants.UNSEEN_OUTCOME_PRIOR_SAMPLES * pairs.stochastic_fraction
    )
    priors[layout.GREEDY_POOLED_VARIANCE] = pairs.greedy_variance
    priors[layout.OPTIMISTIC_POOLED_VARIANCE] = pairs.optimistic_variance
    priors[layout.EXPLORES_LOCALLY] = (
        settings.input_policy_role == layout.BASELINE
        and steps_per_pair < constants.LOCAL_EXPLORATION_STEPS_PER_PAIR
    )


@compile_function
def _summarize_rewards(planner: PlannerState, states: Ints) -> RewardSummary:
    transitions, counts = planner.transitions, planner.transitions.counts
    log_sum, nonzero_mass, pair_count, total_duration, step_count = 0.0, 0.0, 0, 0.0, 0.0
    max_reward, max_magnitude, tie_count = 0.0, 0.0, 0
    for state in states:
        for action in range(transitions.pair_heads.shape[1]):
            row = get_first_row(transitions, state, action)
            if row == NO_ROW:
                continue
            pair, pair_count = compute_pair_weights(planner, row, False), pair_count + 1
            while row != NO_ROW:
                reward, count = counts[row, layout.REWARD_MEAN], counts[row, layout.COUNT]
                total_duration += count * (1 + transitions.times[row, layout.DURATION_OFFSET])
                step_count += count
                if reward:
                    effective_count = compute_effective_count(planner, pair, row)
                    probability = effective_count / pair.effective_sample_size
                    log_sum += probability * math.log(abs(reward))
                    nonzero_mass += probability
                    tie_count = 0 if reward > max_reward else tie_count + (reward == max_reward)
                    max_reward = max(max_reward, reward)
                    max_magnitude = max(max_magnitude, abs(reward))
                row = transitions.pair_links[row]
    geometric_mean = math.exp(log_sum / nonzero_mass) if nonzero_mass else 0.0
    mean_magnitude = nonzero_mass / pair_count * geometric_mean
    return RewardSummary(mean_magnitude, max_magnitude, tie_count, total_duration / step_count)


@compile_function
def _summarize_pairs(planner: PlannerState, states: Ints) -> PairSummary:
    transitions = planner.transitions
    action_statistics = np.zeros((transitions.pair_heads.shape[1], ACTION_STATISTIC_COUNT))
    legal_count, tried_count, repeated_count, stochastic_count = 0, 0, 0.0, 0
    q_mean, q_squared_deviations = 0.0, 0.0
    greedy_deviations, optimistic_deviations, degrees_of_freedom = 0.0, 0.0, 1.0
    for state in states:
        pooled = compute_action_statistics(planner, state, layout.OPTIMISTIC, action_statistics)
        optimistic_deviations += pooled.sum_squared_deviations
        pooled = compute_action_statistics(planner, state, layout.GREEDY, action_statistics)
        greedy_deviations += pooled.sum_squared_deviations
        degrees_of_freedom += pooled.degrees_of_freedom
        for action in range(len(action_statistics)):
            legal_count += not planner.illegal[state, action]
            n, q = action_statistics[action, SAMPLE_COUNT], action_statistics[action, OUTCOME_MEAN]
            if n == 0:
                continue
            tried_count, deviation = tried_count + 1, q - q_mean
            q_mean += deviation / tried_count
            q_squared_deviations += deviation * (q - q_mean)
            row = get_first_row(transitions, state, action)
            reward_deviations = transitions.counts[row, layout.REWARD_SQUARED_DEVIATIONS]
            is_stochastic = transitions.pair_links[row] != NO_ROW or reward_deviations > 0
            repeated_count += 1.0 if is_stochastic else min(n - 1, 1.0)
            stochastic_count += is_stochastic
    return PairSummary(
        legal_count,
        (stochastic_count + 0.5) / (repeated_count + 1),
        math.sqrt(q_squared_deviations / tried_count),
        greedy_deviations / degrees_of_freedom,
        optimistic_deviations / degrees_of_freedom,
    )
