"""The optimistic plan, and the behavior policy that follows it.

Three exploration bonuses propagate through the plan, and direct it to rarely sampled pairs:
- An untried action has an optimistic value (R-max; Brafman and Tennenholtz, 2002).
- A tried action may have a better outcome than any observed, with a probability of order 1 / n.
- Its sample mean may be too low. These variances accumulate along a trajectory, as in the
  uncertainty Bellman equation (O'Donoghue, Osband, Munos and Mnih, 2018).

With a baseline, exploration is local at first: only the last bonus applies, half of the steps take
the greedy action, and untried actions are sampled mostly next to it, as in unimodal bandits
(Combes and Proutiere, 2014).
"""

import math

import numpy as np

from monteq.algorithms.model_based import constants, layout
from monteq.algorithms.model_based.layout import PlannerState
from monteq.algorithms.model_based.posterior import (
    ACTION_STATISTIC_COUNT,
    ADJUSTED_Q,
    DECAYED_WEIGHT,
    OUTCOME_MEAN,
    OUTCOME_SQUARED_DEVIATIONS,
    PROPAGATED_VARIANCE,
    SAMPLE_COUNT,
    STANDARD_ERROR,
    compute_action_statistics,
    compute_standard_error,
    shrink_variance,
)
from monteq.algorithms.policies import NO_ACTION, find_best_action
from monteq.core.arrays import Bools, Floats, Ints
from monteq.jit import compile_function, compile_inline, compile_kernel


@compile_kernel
def compute_optimistic_q(planner: PlannerState, state: int, action_statistics: Floats) -> int:
    """Fill `action_statistics` for the optimistic plan, and return the number of rows read.

    OUTCOME_MEAN then includes the unseen-outcome bonus, and PROPAGATED_VARIANCE the pair's own.
    """
    priors = planner.priors
    pooled = compute_action_statistics(planner, state, layout.OPTIMISTIC, action_statistics)
    model_variance = priors[layout.OPTIMISTIC_POOLED_VARIANCE]
    state_variance = shrink_variance(
        pooled.sum_squared_deviations, pooled.degrees_of_freedom, model_variance
    )
    variance = max(state_variance, _get_most_sampled_variance(action_statistics))
    bonus_weight = constants.STANDARD_ERROR_BONUS * priors[layout.EXPLORATION_SCALE]
    pseudocount = priors[layout.UNSEEN_OUTCOME_PSEUDOCOUNT] * (1 - priors[layout.EXPLORES_LOCALLY])
    for action in range(len(action_statistics)):
        entry = action_statistics[action]
        if entry[SAMPLE_COUNT]:
            n = entry[DECAYED_WEIGHT]
            unseen_probability = pseudocount / (n + pseudocount)
            unseen_probability /= 1 + n / constants.NOVELTY_DECAY_SAMPLES
            unseen_gain = max(priors[layout.UNSEEN_OUTCOME_VALUE] - entry[OUTCOME_MEAN], 0.0)
            novelty = unseen_probability * unseen_gain
            error = compute_standard_error(entry, variance)
            entry[OUTCOME_MEAN] += novelty
            entry[PROPAGATED_VARIANCE] += error * error
            total_error = math.sqrt(entry[PROPAGATED_VARIANCE])
            entry[ADJUSTED_Q] = entry[OUTCOME_MEAN] + bonus_weight * total_error
            # Without `novelty` here, a whole batch would cycle through the few largest bonuses.
            entry[STANDARD_ERROR] = error + novelty
        else:
            entry[ADJUSTED_Q] = entry[OUTCOME_MEAN] = priors[layout.UNTRIED_ACTION_VALUE]
            entry[PROPAGATED_VARIANCE] = 0
    return pooled.rows_read


@compile_inline
def _get_most_sampled_variance(action_statistics: Floats) -> float:
    """Get a floor for the state's variance: an equally good action would vary as much."""
    max_count, variance = 0.0, 0.0
    for entry in action_statistics:
        if entry[SAMPLE_COUNT] > max_count:
            max_count = entry[SAMPLE_COUNT]
            variance = entry[OUTCOME_SQUARED_DEVIATIONS] / max_count
    return variance


@compile_inline
def select_optimistic_action(planner: PlannerState, state: int, action_statistics: Floats) -> int:
    """Select the best legal action, tried or not, after `compute_optimistic_q`."""
    q, sample_counts = action_statistics[:, ADJUSTED_Q], action_statistics[:, SAMPLE_COUNT]
    illegal = planner.illegal[state]
    best_action, best_q = find_best_action(q, sample_counts, illegal)
    if planner.priors[layout.EXPLORES_LOCALLY] and best_action != NO_ACTION:
        return best_action
    for action in range(len(q)):
        if sample_counts[action] == 0 and not illegal[action] and q[action] > best_q:
            return action
    return best_action


@compile_function
def compute_behavior_policy(planner: PlannerState, states: Ints, illegal: Bools) -> Floats:
    """Compute a softmax over the optimistic Q-values; uniform where no legal action has data."""
    action_statistics = np.zeros((illegal.shape[1], ACTION_STATISTIC_COUNT))
    q, sample_counts = action_statistics[:, ADJUSTED_Q], action_statistics[:, SAMPLE_COUNT]
    policy = np.zeros(illegal.shape)
    for index, state in enumerate(states):
        best_action, mask, probabilities = NO_ACTION, illegal[index], policy[index]
        if planner.plan[state, layout.GREEDY_ACTION]:
            compute_optimistic_q(planner, state, action_statistics)
            best_action, _ = find_best_action(q, sample_counts, mask)
        if best_action == NO_ACTION:
            for action in range(len(probabilities)):
                probabilities[action] = not mask[action]
            _normalize_probabilities(probabilities, 1.0)
        else:
            _fill_softmax(planner.priors, action_statistics, best_action, mask, probabilities)
            if planner.priors[layout.EXPLORES_LOCALLY]:
                _explore_locally(planner, state, sample_counts, mask, probabilities)
            else:
                _explore_globally(
                    planner, state, action_statistics, best_action, mask, probabilities
                )
            if planner.settings.input_policy_role != layout.NO_INPUT_POLICY:
                _mix_input_policy(planner.input_policy[state], sample_counts, mask, probabilities)
    return policy


@compile_inline
def _fill_softmax(
    priors: Floats, action_statistics: Floats, best_action: int, illegal: Bools, weights: Floats
) -> None:
    """Weight each tried action by exp(−z − z²), if it is z temperatures below `best_action`."""
    temperature = constants.TEMPERATURE_PER_INVERSE_HORIZON / priors[layout.HORIZON]
    temperature = priors[layout.EXPLORATION_SCALE] * (constants.TEMPERATURE + temperature)
    best = action_statistics[best_action]
    min_temperature = constants.TIE_TOLERANCE * priors[layout.RETURN_SCALE]
    for action in range(len(weights)):
        entry = action_statistics[action]
        if not illegal[action] and entry[SAMPLE_COUNT]:
            error = math.hypot(entry[STANDARD_ERROR], best[STANDARD_ERROR])
            z = (best[ADJUSTED_Q] - entry[ADJUSTED_Q]) / (temperature * error + min_temperature)
            weights[action] = _compute_softmax_weight(-z - z * z)


@compile_inline
def _compute_softmax_weight(logit: float) -> float:
    """Compute exp(logit) for a logit ≤ 0, or 0 where it is negligible."""
    weight = math.exp(logit)
    return weight if weight > constants.TIE_TOLERANCE else 0.0


@compile_inline
def _explore_globally(
    planner: PlannerState,
    state: int,
    action_statistics: Floats,
    best_tried_action: int,
    illegal: Bools,
    probabilities: Floats,
) -> None:
    """Add the untried actions to the softmax. Mix in the greedy action, which leaves any cycle."""
    priors, tried_weight, untried_count = planner.priors, 0.0, 0
    scale, checked_steps = priors[layout.RETURN_SCALE], priors[layout.REVISIT_CHECK_COUNT]
    revisit_rate = priors[layout.REVISIT_COUNT] / checked_steps if checked_steps else 1.0
    for action in range(len(probabilities)):
        tried_weight += probabilities[action]
        untried_count += not illegal[action] and action_statistics[action, SAMPLE_COUNT] == 0
    untried_probability = 0.0
    if untried_count:
        advantage = (
            priors[layout.UNTRIED_ACTION_VALUE] - action_statistics[best_tried_action, ADJUSTED_Q]
        )
        logit = advantage / (constants.UNTRIED_TEMPERATURE * scale)
        untried_weight = untried_count * _compute_softmax_weight(min(logit, 0.0))
        tried_weight *= _compute_softmax_weight(min(-logit, 0.0))
        untried_probability = min(
            untried_weight / (untried_weight + tried_weight),
            1 - constants.MIN_TRIED_PROBABILITY * revisit_rate,
        )
    _normalize_probabilities(probabilities, 1 - untried_probability)
    for action in range(len(probabilities)):
        if not illegal[action] and action_statistics[action, SAMPLE_COUNT] == 0:
            probabilities[action] = untried_probability / untried_count
    greedy_action = int(planner.plan[state, layout.GREEDY_ACTION]) - 1
    if not illegal[greedy_action]:
        bonus = max(
            planner.plan[state, layout.OPTIMISTIC] - planner.plan[state, layout.GREEDY], 0.0
        )
        cycle_risk = revisit_rate * min(bonus / scale, 1.0)
        probabilities[greedy_action] += constants.GREEDY_MIXTURE_WEIGHT * cycle_risk
    _normalize_probabilities(probabilities, 1.0)


@compile_inline
def _explore_locally(
    planner: PlannerState, state: int, sample_counts: Floats, illegal: Bools, probabilities: Floats
) -> None:
    """Give an untried action the weight A^−distance, and mix in the greedy action.

    The distance is in indices from the greedy action, or 1 if the A actions have no order.
    """
    greedy_action = int(planner.plan[state, layout.GREEDY_ACTION]) - 1
    _normalize_probabilities(probabilities, 1.0)
    for action in range(len(probabilities)):
        if not illegal[action] and sample_counts[action] == 0:
            distance = abs(action - greedy_action) if planner.settings.has_ordered_actions else 1
            probabilities[action] = _compute_softmax_weight(-distance * math.log(len(illegal)))
    greedy_weight = 0.0 if illegal[greedy_action] else constants.LOCAL_GREEDY_PROBABILITY
    _normalize_probabilities(probabilities, 1 - greedy_weight)
    probabilities[greedy_action] += greedy_weight


@compile_inline
def _mix_input_policy(
    input_policy: Floats, sample_counts: Floats, illegal: Bools, probabilities: Floats
) -> None:
    """Mix in `input_policy` with weight 1 / (1 + visit_count ** INPUT_POLICY_DECAY_EXPONENT).

    The weight decays slowly because the greedy plan needs samples of a baseline's actions too.
    """
    visit_count, legal_mass = 0.0, 0.0
    for action in range(len(probabilities)):
        visit_count += sample_counts[action]
        legal_mass += 0.0 if illegal[action] else input_policy[action]
    if legal_mass > 0:
        weight = 1 / (1 + visit_count**constants.INPUT_POLICY_DECAY_EXPONENT)
        for action in range(len(probabilities)):
            if not illegal[action]:
                difference = input_policy[action] / legal_mass - probabilities[action]
                probabilities[action] += weight * difference


@compile_inline
def _normalize_probabilities(probabilities: Floats, target_sum: float) -> None:
    total = 0.0
    for probability in probabilities:
        total += probability
    for action in range(len(probabilities)):
        probabilities[action] = probabilities[action] / total * target_sum
