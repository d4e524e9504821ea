"""Two-sample tests for two causes of bias in unweighted counts.

Nonstationarity: the environment has changed. Recent steps then differ from the rest, and the old
steps are decayed. `undecayed` keeps them, for `statistics/drift_detection.py` to undo the change.

Confounding: the behavior policy depended on more than the state, so its actions correlate with the
outcomes. Steps weighted by 1 / behavior probability then differ from the unweighted ones, and
replace them. Without confounding the weights only add variance, and are not used.
"""

from typing import Protocol

import numpy as np

from monteq.algorithms import totals
from monteq.algorithms.model_based import layout
from monteq.algorithms.model_based.counts import TransitionStatistics, decay_row, get_first_row
from monteq.algorithms.model_based.layout import (
    COUNT,
    GREEDY,
    NO_ROW,
    REWARD_MEAN,
    REWARD_SQUARED_DEVIATIONS,
    SUM_SQUARED_WEIGHTS,
    PlannerState,
)
from monteq.algorithms.model_based.posterior import compute_continuation_value
from monteq.algorithms.undo_log import UndoLog
from monteq.core.arrays import Floats, Ints
from monteq.core.mdp import Mdp
from monteq.jit import compile_function, compile_inline, compile_kernel
from monteq.schemas.learners import LearnerSpec
from monteq.statistics.drift_detection import (
    SIGNIFICANT_Z_SQUARED,
    STATE_SIZE,
    DriftDecision,
    DriftDetector,
    Shift,
)

_SEVERE_SQUARED_SHIFT = 0.05  # a larger shift is reported in the learner's status
_SEVERE_SHIFT_FACTOR = 10  # such a shift is underestimated, as part of the window precedes it
_MAX_TESTED_TRANSITIONS = 1_000_000  # at this size, tests are one step per transition apart
_MOMENTS = slice(COUNT, REWARD_SQUARED_DEVIATIONS + 1)


class ModelLearner(Protocol):
    mdp: Mdp
    spec: LearnerSpec
    counts: TransitionStatistics

    def get_planner_state(self) -> PlannerState: ...


def check_drift(learner: ModelLearner, undo_log: UndoLog, is_unordered: bool) -> bool:
    """Run both tests after a batch if they are due, and return whether the model has changed.

    A drifting behavior policy also looks like a changed environment. Reweighting corrects it
    without discarding data, so it takes precedence.
    """
    planner = learner.get_planner_state()
    priors, total_steps = planner.priors, planner.totals[totals.STEPS]
    detector = DriftDetector(priors[layout.DRIFT_DETECTOR :][:STATE_SIZE])
    is_due = detector.is_test_due(total_steps, learner.counts.size**2 / _MAX_TESTED_TRANSITIONS)
    if learner.spec.half_life_steps or not (is_due or is_unordered):
        return False
    arrays, states = learner.counts.get_stored_arrays(), learner.counts.list_visited_states()
    # The distribution within a bin shifts as the policy improves, so all counts drift slightly.
    expects_stationarity = learner.spec.evaluates or not learner.mdp.binned_axes

    def compute_shift(counts: Floats, weighted_counts: Floats) -> Shift:
        z_squared, precisions = _compare_pairs(planner, states, counts, weighted_counts)
        if not expects_stationarity:
            precisions *= z_squared > SIGNIFICANT_Z_SQUARED
        return Shift.from_groups(z_squared, precisions)

    shift = compute_shift(arrays["counts"], arrays["recent"])
    was_reweighted, priors[layout.REWEIGHTING_ACTIVE] = priors[layout.REWEIGHTING_ACTIVE], 0
    if expects_stationarity and not (
        priors[layout.REWEIGHTING_DISABLED] or priors[layout.HAS_ACCEPTED_CHANGE]
    ):
        confounding = compute_shift(arrays["counts"], arrays["reweighted"])
        explains_shift = is_unordered or confounding.excess > shift.excess / _SEVERE_SHIFT_FACTOR
        priors[layout.REWEIGHTING_ACTIVE] = _is_severe(confounding) and explains_shift

    full_counts = full_shift = None
    if priors[layout.HAS_ACCEPTED_CHANGE]:
        full_counts = _merge_moments(arrays["undecayed"], arrays["recent"])
        full_shift = compute_shift(full_counts, arrays["recent"])
    if is_unordered or priors[layout.REWEIGHTING_ACTIVE] or learner.spec.evaluates:
        decision = DriftDecision(restart_window=True)
        detector.skip_window(total_steps)
    else:
        window_steps = total_steps - priors[layout.LAST_DRIFT_CHECK_STEP]
        decision = detector.test_window(shift, full_shift, window_steps, total_steps)

    if decision.undo_changes or decision.accept_change:
        undo_log.save_rows("counts", "ages", "times", "undecayed")
    if decision.undo_changes:
        assert full_counts is not None
        assert full_shift is not None
        _restore_counts(arrays, full_counts)
        shift, full_counts = full_shift, None
        priors[layout.HAS_ACCEPTED_CHANGE] = planner.totals[totals.CHANGED_AT_STEP] = 0
    if decision.accept_change:
        if full_counts is None:
            arrays["undecayed"][:, _MOMENTS] = arrays["counts"][:, _MOMENTS]
        squared_shift = shift.squared_size if expects_stationarity else 0.0
        # After a reversal, `shift` is diluted: the whole log has steps of both regimes.
        if expects_stationarity and (_is_severe(shift) or detector.has_reversed):
            squared_shift *= _SEVERE_SHIFT_FACTOR
            planner.totals[totals.CHANGED_AT_STEP] = priors[layout.LAST_DRIFT_CHECK_STEP]
        _decay_old_steps(planner, states, squared_shift)
        priors[layout.HAS_ACCEPTED_CHANGE] = 1
    if decision.restart_window:
        rows = np.flatnonzero(arrays["recent"][:, COUNT])
        if full_counts is not None:
            undo_log.save_rows("undecayed", rows=rows)
            arrays["undecayed"][rows] = full_counts[rows]
        undo_log.save_rows("recent", rows=rows)
        arrays["recent"][rows] = 0
        priors[layout.LAST_DRIFT_CHECK_STEP] = total_steps
    is_toggled = was_reweighted != priors[layout.REWEIGHTING_ACTIVE]
    return bool(decision.undo_changes or decision.accept_change or is_toggled)


def _is_severe(shift: Shift) -> bool:
    return (
        shift.squared_size > _SEVERE_SQUARED_SHIFT
        or shift.max_z_squared > 2 * SIGNIFICANT_Z_SQUARED
    )


def _merge_moments(left: Floats, right: Floats) -> Floats:
    """Return the count, mean and squared deviations of both samples of each row."""
    merged, difference = left.copy(), right[:, REWARD_MEAN] - left[:, REWARD_MEAN]
    merged[:, COUNT] += right[:, COUNT]
    fraction = right[:, COUNT] / np.maximum(merged[:, COUNT], 1)
    merged[:, REWARD_MEAN] += fraction * difference
    between_samples = difference**2 * fraction * left[:, COUNT]
    merged[:, REWARD_SQUARED_DEVIATIONS] += right[:, REWARD_SQUARED_DEVIATIONS] + between_samples
    return merged


def _restore_counts(arrays: dict[str, Floats], full_counts: Floats) -> None:
    """Replace the decayed counts. Durations keep their current mean and variance."""
    restored = full_counts[:, COUNT] - arrays["counts"][:, COUNT]
    arrays["ages"][:, layout.DECAYED_COUNT] -= restored
    duration_moments = arrays["times"][:, layout.DURATION_SQUARED_DEVIATIONS :]
    duration_moments *= (full_counts[:, COUNT] / arrays["counts"][:, COUNT])[:, None]
    arrays["counts"][:, _MOMENTS] = full_counts[:, _MOMENTS]
    arrays["undecayed"][:] = 0


@compile_function
def _compare_pairs(
    planner: PlannerState, states: Ints, counts: Floats, weighted_counts: Floats
) -> tuple[Floats, Floats]:
    """Test `counts` against `weighted_counts`, which has the same steps under other weights.

    Return the z² and the precision of each pair's rewards and of its continuation values.
    """
    z_squared, precisions = np.zeros((2, 2 * planner.transition_count))
    index = 0
    for state in states:
        for action in range(planner.transitions.pair_heads.shape[1]):
            row = get_first_row(planner.transitions, state, action)
            if row != NO_ROW:
                for use_reward in True, False:
                    z_squared[index], precisions[index] = _compute_z_squared(
                        planner, row, counts, weighted_counts, use_reward
                    )
                    index += 1
    return z_squared[:index], precisions[:index]


@compile_kernel
def _compute_z_squared(
    planner: PlannerState, first_row: int, counts: Floats, weighted_counts: Floats, use_reward: bool
) -> tuple[float, float]:
    """Compute z² for the difference of a pair's two means, and its precision σ² / Var(difference).

    σ² is the larger of the two variances, so that one rare outcome is not significant.
    """
    n, _, mean, variance = _compute_moments(planner, first_row, counts, use_reward)
    weight, squared_weights, weighted_mean, weighted_variance = _compute_moments(
        planner, first_row, weighted_counts, use_reward
    )
    if n < 6 or weight * weight < 2 * squared_weights or weight == 0:
        return 0.0, 0.0
    variance_factor, difference = squared_weights / weight**2 - 1 / n, weighted_mean - mean
    variance = max(variance, weighted_variance, difference * difference / 4)
    if variance_factor < 1e-9 / n or variance <= 1e-18 * mean * mean:
        return 0.0, 0.0
    return difference * difference / (variance * variance_factor), 1 / variance_factor


@compile_inline
def _compute_moments(
    planner: PlannerState, row: int, counts: Floats, use_reward: bool
) -> tuple[float, float, float, float]:
    """Compute Σ w, Σ w², the mean and the variance of a pair's rewards or continuation values.

    Σ w² is meaningful only for the arrays that have a SUM_SQUARED_WEIGHTS column.
    """
    weight_sum, squared_weights, mean, squared_deviations = 0.0, 0.0, 0.0, 0.0
    while row != NO_ROW:
        weight = counts[row, COUNT]
        if weight:
            if use_reward:
                value = counts[row, REWARD_MEAN]
            else:
                value, _ = compute_continuation_value(planner, row, GREEDY)
            weight_sum, deviation = weight_sum + weight, value - mean
            mean += deviation * (weight / weight_sum)
            within_row = use_reward * counts[row, REWARD_SQUARED_DEVIATIONS]
            squared_deviations += weight * deviation * (value - mean) + within_row
            squared_weights += counts[row, SUM_SQUARED_WEIGHTS]
        row = planner.transitions.pair_links[row]
    return weight_sum, squared_weights, mean, squared_deviations / weight_sum if weight_sum else 0.0


@compile_kernel
def _decay_old_steps(planner: PlannerState, states: Ints, squared_shift: float) -> None:
    """Decay each pair's old steps to at most 1 / squared_shift samples, given their bias.

    A pair that has drifted significantly uses its own squared shift if that is larger.
    """
    transitions, recent = planner.transitions, planner.transitions.recent
    for state in states:
        for action in range(transitions.pair_heads.shape[1]):
            row, pair_shift = get_first_row(transitions, state, action), squared_shift
            n = _compute_moments(planner, row, transitions.counts, True)[0]
            old_count = n - _compute_moments(planner, row, recent, True)[0]
            for use_reward in True, False:
                z_squared, precision = _compute_z_squared(
                    planner, row, transitions.counts, recent, use_reward
                )
                if z_squared > SIGNIFICANT_Z_SQUARED:
                    pair_shift = max(pair_shift, z_squared / precision)
            decay_factor = 1 / (1 + old_count * pair_shift) if old_count > 0 else 1.0
            while row != NO_ROW and decay_factor < 1:
                _decay_old_steps_in_row(planner, row, decay_factor)
                row = transitions.pair_links[row]


@compile_inline
def _decay_old_steps_in_row(planner: PlannerState, row: int, factor: float) -> None:
    """Decay all of a row's steps by `factor`, then restore the recent ones to full weight."""
    counts, recent = planner.transitions.counts[row], planner.transitions.recent[row]
    retained, restored = factor * counts[COUNT], (1 - factor) * recent[COUNT]
    total, difference = retained + restored, recent[REWARD_MEAN] - counts[REWARD_MEAN]
    within_groups = factor * counts[REWARD_SQUARED_DEVIATIONS]
    within_groups += (1 - factor) * recent[REWARD_SQUARED_DEVIATIONS]
    decay_row(planner.transitions, row, max(total / counts[COUNT], 1e-12 / counts[COUNT]))
    if restored:
        between_groups = difference * difference * retained * restored / total
        counts[REWARD_MEAN] += difference * restored / total
        counts[REWARD_SQUARED_DEVIATIONS] = within_groups + between_groups
