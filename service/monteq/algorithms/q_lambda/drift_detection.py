"""The input and the effects of the drift test of `statistics/drift_detection.py` in `mc_control`.

It tests rewards, since a pair's mean reward depends neither on the policy nor on other values.
An accepted change starts a regime, in which each pair counts as untried until its next visit. That
visit moves the pair's statistics to `discarded`, from which they are restored if the change is
undone.
"""

import math
from typing import NamedTuple

import numpy as np

from monteq.algorithms import totals
from monteq.algorithms.episodes import BatchArrays
from monteq.algorithms.q_lambda import task_statistics
from monteq.algorithms.q_lambda.cells import (
    LAST_REGIME_INDEX,
    MEAN_REWARD,
    MISSING_REWARD,
    OUTCOME,
    REGIME_VISITS,
    REWARD_VARIANCE,
    STOCHASTIC,
    VARIANCE,
    VISITS,
    C,
    Q,
)
from monteq.algorithms.q_lambda.constants import DRIFT_ALLOWANCE, RECENCY
from monteq.algorithms.q_lambda.task_statistics import (
    IS_REVERSAL_PENDING,
    REGIME_INDEX,
    WINDOW_START_STEP,
)
from monteq.algorithms.undo_log import UndoLog
from monteq.core.arrays import Floats, Ints
from monteq.jit import compile_inline, compile_kernel, square
from monteq.statistics.drift_detection import DriftDetector, Shift, detect_reversal

# Columns of `discarded`, which describes a pair's visits before its current regime:
_COUNT, _MEAN_REWARD, _REWARD_VARIANCE, _Q = range(4)
DISCARDED_SIZE = 4
# Columns of `window`. Each is a sum over a group's steps of a weight times this:
_PRECISION = 0  # 1
_RESIDUAL = 1  # reward − the pair's mean reward before the batch
_SQUARED_RESIDUAL = 2
_PAIR_VARIANCE = 3  # the pair's reward variance
_MEAN_ERROR = 4  # the standard error of the pair's mean reward, in standard deviations
WINDOW_SIZE = 5
_REGIME, _FULL_LOG = range(2)  # the steps that the mean rewards are taken over


class DriftArrays(NamedTuple):
    cells: Floats  # (pairs, fields)
    discarded: Floats  # (pairs, DISCARDED_SIZE)
    window: Floats  # (2, groups, WINDOW_SIZE)
    summary: Floats
    totals: Floats
    batch_visits: Ints  # scratch, (states, actions)


def check_drift(arrays: DriftArrays, steps: BatchArrays, undo_log: UndoLog) -> None:
    """Add a batch to the window before it is learned, and run the test if it is due."""
    summary, window = arrays.summary, arrays.window
    detector = DriftDetector(summary[task_statistics.DRIFT_DETECTOR :])
    total_steps, should_restart = arrays.totals[totals.STEPS] + len(steps.rewards), False
    _add_residuals(arrays, steps)
    if steps.is_unordered:
        detector.skip_window(total_steps)
        should_restart = True
        if _compute_shift(window, _REGIME, allowance=0).evidence > 1:
            summary[[task_statistics.HAS_SORTED_FILE, task_statistics.AVERAGES_REWARDS]] = 1
    elif detector.is_test_due(total_steps):
        # A change back is tested without the allowance: the whole log has steps of both regimes.
        is_reversal = summary[REGIME_INDEX] and detect_reversal(
            _compute_shift(window, _REGIME, None), _compute_shift(window, _FULL_LOG, None)
        )
        allowance = None if is_reversal or summary[IS_REVERSAL_PENDING] else DRIFT_ALLOWANCE
        decision = detector.test_window(
            _compute_shift(window, _REGIME, allowance),
            _compute_shift(window, _FULL_LOG, allowance) if is_reversal else None,
            total_steps - summary[WINDOW_START_STEP],
            total_steps,
        )
        should_restart = decision.restart_window
        if decision.undo_changes:
            pairs = np.flatnonzero(arrays.cells[:, LAST_REGIME_INDEX])
            undo_log.save_rows("cells", "discarded", rows=pairs)
            _restore_pairs(arrays, pairs)
            window[_REGIME], window[_FULL_LOG] = window[_FULL_LOG], 0
            summary[REGIME_INDEX] = arrays.totals[totals.CHANGED_AT_STEP] = 0
            summary[IS_REVERSAL_PENDING] = 1
        if decision.accept_change:
            summary[REGIME_INDEX] += 1
            summary[task_statistics.GREEDY_COUNT] = 0
            arrays.totals[totals.CHANGED_AT_STEP] = summary[WINDOW_START_STEP]
        if detector.has_transient_shifts:
            summary[task_statistics.AVERAGES_REWARDS] = 1
    if should_restart:
        window[:], summary[IS_REVERSAL_PENDING], summary[WINDOW_START_STEP] = 0, 0, total_steps


@np.errstate(all="ignore")
def _compute_shift(window: Floats, reference: int, allowance: float | None) -> Shift:
    """Test each group, and all of them pooled.

    The behavior policy selects pairs whose mean is overestimated, so the means' errors do not
    cancel. They are subtracted from the shift, like the `allowance`, unless that is None.
    """
    sums = np.concatenate([window, window.sum(axis=1, keepdims=True)], axis=1)
    means = sums / sums[..., _PRECISION, None]
    squared_shifts = means[..., _RESIDUAL] ** 2
    # The window's own variance allows for an outlier, and the pairs' for a window without any.
    variances = np.fmax(means[..., _SQUARED_RESIDUAL] - squared_shifts, means[..., _PAIR_VARIANCE])
    variance = np.fmax.reduce(np.fmax(variances, squared_shifts / 4))  # one for both references
    shifts = np.sqrt(squared_shifts[reference] / variance)
    if allowance is not None:
        shifts -= means[reference, :, _MEAN_ERROR] + allowance
    precisions = np.where(variance > 0, sums[reference, :, _PRECISION], 0)
    return Shift.from_groups(np.fmax(shifts, 0) ** 2 * precisions, precisions)


@compile_kernel
def _add_residuals(arrays: DriftArrays, steps: BatchArrays) -> None:
    """The sums do not depend on the order of the steps within the batch."""
    batch_visits, regime_index = arrays.batch_visits, arrays.summary[REGIME_INDEX]
    for t in range(len(steps.rewards)):
        batch_visits[steps.states[t], steps.actions[t]] = 0
    for t in range(len(steps.rewards)):
        batch_visits[steps.states[t], steps.actions[t]] += 1
    for t, reward in enumerate(steps.rewards):
        pair = steps.states[t] * batch_visits.shape[1] + steps.actions[t]
        cell, visits = arrays.cells[pair], batch_visits[steps.states[t], steps.actions[t]]
        if cell[VISITS] == 0 or cell[MEAN_REWARD] == MISSING_REWARD:
            continue
        group, mean, variance = (
            pair % arrays.window.shape[1],
            cell[MEAN_REWARD],
            cell[REWARD_VARIANCE],
        )
        if cell[LAST_REGIME_INDEX] == regime_index:
            count = cell[REGIME_VISITS] if cell[OUTCOME] == STOCHASTIC else cell[C]
            _add_residual(arrays.window[_REGIME, group], reward - mean, variance, count, visits)
        if regime_index:
            count, mean, variance, _ = _merge_regimes(cell, arrays.discarded[pair])
            _add_residual(arrays.window[_FULL_LOG, group], reward - mean, variance, count, visits)


@compile_inline
def _add_residual(
    sums: Floats, residual: float, variance: float, count: float, batch_visits: int
) -> None:
    weight = count / (count + batch_visits)  # a pair's weights sum to its two-sample precision
    sums[_PRECISION] += weight
    sums[_RESIDUAL] += weight * residual
    sums[_SQUARED_RESIDUAL] += weight * square(residual)
    sums[_PAIR_VARIANCE] += weight * variance
    sums[_MEAN_ERROR] += weight / math.sqrt(count)


@compile_inline
def _merge_regimes(cell: Floats, discarded: Floats) -> tuple[float, float, float, float]:
    """Return the columns of `discarded` over all of a visited pair's regimes."""
    count = discarded[_COUNT] + cell[REGIME_VISITS]
    fraction, difference = discarded[_COUNT] / count, discarded[_MEAN_REWARD] - cell[MEAN_REWARD]
    variance = (1 - fraction) * (cell[REWARD_VARIANCE] + fraction * square(difference))
    return (
        count,
        cell[MEAN_REWARD] + fraction * difference,
        variance + fraction * discarded[_REWARD_VARIANCE],
        cell[Q] + fraction * (discarded[_Q] - cell[Q]),
    )


@compile_inline
def start_pair_regime(cell: Floats, discarded: Floats, regime_index: float) -> None:
    if cell[VISITS] > 0 and cell[MEAN_REWARD] != MISSING_REWARD:
        for column, value in enumerate(_merge_regimes(cell, discarded)):
            discarded[column] = value
    cell[LAST_REGIME_INDEX] = regime_index
    cell[REGIME_VISITS] = cell[MEAN_REWARD] = cell[REWARD_VARIANCE] = 0


@compile_kernel
def _restore_pairs(arrays: DriftArrays, pairs: Ints) -> None:
    for pair in pairs:
        cell, discarded = arrays.cells[pair], arrays.discarded[pair]
        cell[LAST_REGIME_INDEX] = 0
        if discarded[_COUNT] == 0:
            continue
        count, cell[MEAN_REWARD], cell[REWARD_VARIANCE], cell[Q] = _merge_regimes(cell, discarded)
        cell[REGIME_VISITS] = count
        if cell[OUTCOME] == STOCHASTIC:
            cell[C] = max(cell[C], count / (1 + RECENCY))
        else:
            cell[C], cell[VARIANCE] = count, cell[REWARD_VARIANCE] * count / (count - 1)
        for column in range(DISCARDED_SIZE):
            discarded[column] = 0
