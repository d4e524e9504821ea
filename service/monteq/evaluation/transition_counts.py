"""The first pass over a log: transition counts by masked state, action and fold."""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from monteq.algorithms.audit import accumulate_audit_statistics
from monteq.algorithms.base import SizeLimits
from monteq.algorithms.episodes import (
    BatchArrays,
    as_nonnegative_index,
    compute_step_discount,
    get_episode_bounds,
    get_step_duration,
    is_continued,
)
from monteq.algorithms.undo_log import grow_array
from monteq.core.arrays import Bools, Floats, Ints
from monteq.core.batch import FINAL_TERMINATED
from monteq.errors import TooLarge
from monteq.evaluation.cross_fitting import EpisodeLog, FoldedBatch
from monteq.evaluation.masked_states import MaskedStateIndex, MaskedStateIndices
from monteq.jit import compile_inline, compile_kernel
from monteq.statistics.intervals import Interval, compute_value_bounds

VISITS, REWARDS, TIME = range(3)  # the last axis of `sums`
PERIOD_COUNT = 16  # consecutive parts of the log with equal numbers of steps
_TRANSITION_BUFFER_SIZE, _TRANSITION_CACHE_SIZE = 1_000_000, 2**20


class LogStatistics(NamedTuple):
    """An episode's return includes the segments that are joined to it."""

    episode_count: int = 0
    terminated_count: int = 0
    tail_discount_sum: float = 0.0  # over truncated episodes, the discount of the missing tail
    return_sum: float = 0.0
    min_return: float = math.inf
    max_return: float = -math.inf


class _TransitionBuffer(NamedTuple):
    """Pending entries of the sparse transition matrix. They may contain duplicates."""

    entries: Floats  # each a row, a column and a discounted count
    entry_count: Ints  # has one element
    cache: Ints  # by a hash of the row and column: their last entry

    @classmethod
    def allocate(cls, capacity: int) -> _TransitionBuffer:
        cache = np.zeros(_TRANSITION_CACHE_SIZE, np.int32)
        return cls(np.empty((capacity, 3)), np.zeros(1, np.int64), cache)


class FoldTransitionCounts:
    def __init__(
        self, log: EpisodeLog, shape: tuple[int, int], gamma: float | None, limits: SizeLimits
    ) -> None:
        """Count `log`. `shape` is (states, actions). A `gamma` of None means the average reward."""
        self.state_index, self.action_count = MaskedStateIndex(shape[0]), shape[1]
        self.is_average_reward, self.gamma = gamma is None, 1.0 if gamma is None else float(gamma)
        self.fold_count, self._limits = log.fold_count, limits
        self.period_length = log.step_count // PERIOD_COUNT + 1
        self.sums: Floats = np.zeros((0, self.action_count, self.fold_count, 3))
        self.start_counts: Floats = np.zeros(0)
        self.propensity_sums: Floats = np.zeros((0, self.action_count + 1, 2))
        self.period_visits: Floats = np.zeros((0, self.action_count, PERIOD_COUNT))
        self.period_rewards = np.zeros((3, PERIOD_COUNT))  # n, Σ r and Σ r²
        self.transitions = csr_array((0, 0))  # discounted; a row for each state, action and fold
        self.statistics, self.step_count = LogStatistics(), 0
        self.has_masks = self.is_unordered = False
        self._buffer = _TransitionBuffer.allocate(0)
        # Of the nonterminal rewards, the terminal rewards, the reward rates and the durations.
        self._minimums, self._maximums = np.full(4, np.inf), np.full(4, -np.inf)
        for folded in log.iter_folded_batches():
            self._add_batch(folded)
        self._flush_buffer()
        self._resize_arrays(self.state_index.size)
        self.states, self.has_mixed_masks = self.state_index.decode_all()
        del self._buffer

    @property
    def is_single_step(self) -> bool:
        episode_count, _, tail_discount_sum, *_ = self.statistics
        return self.step_count == episode_count and not tail_discount_sum

    @property
    def reward_range(self) -> Interval:
        return Interval(float(self._minimums[:2].min()), float(self._maximums[:2].max()))

    @property
    def value_bounds(self) -> Interval:
        """The values that the logged rewards and durations allow."""
        minimums, maximums = self._minimums.tolist(), self._maximums.tolist()
        if self.is_average_reward:
            return Interval(minimums[2], maximums[2])
        lower, upper = compute_value_bounds(minimums[0], maximums[0], self.gamma ** minimums[3])
        return Interval(min(lower, minimums[1]), max(upper, maximums[1]))

    def get_periods(self, first_step: int, step_count: int) -> Ints:
        periods = np.arange(first_step, first_step + step_count) // self.period_length
        return np.minimum(periods, PERIOD_COUNT - 1)

    def _add_batch(self, folded: FoldedBatch) -> None:
        steps, rewards = folded.steps, folded.batch.rewards
        indices = self.state_index.index_steps(steps)
        if (size := self.state_index.size) * self.action_count > self._limits.cells:
            raise TooLarge(
                f"the log has {size:,} states or more, which for this many candidates exceeds "
                "MONTEQ_MAX_CELLS: compare fewer at a time"
            )
        if size > len(self.start_counts):
            self._resize_arrays(size + size // 2)
        if self._buffer.entry_count[0] + len(rewards) > len(self._buffer.entries):
            self._flush_buffer()
            self._buffer = _TransitionBuffer.allocate(len(rewards) + _TRANSITION_BUFFER_SIZE)
        arrays = self.sums, self.start_counts, self._buffer, self.statistics
        self.statistics = _count_transitions(
            steps, indices, folded.folds, folded.find_joined_segments(), self.gamma, *arrays
        )
        accumulate_audit_statistics(steps, indices.steps, self.propensity_sums)
        periods = self.get_periods(folded.first_step, len(rewards))
        _count_periods(steps, indices.steps, periods, self.period_visits, self.period_rewards)

        durations = steps.durations if len(steps.durations) else np.ones(1)
        rates = rewards / durations if len(steps.durations) else rewards  # 0 / 0 is ignored
        is_terminal = np.zeros(len(rewards), bool)
        is_terminal[steps.offsets[1:] - 1] = steps.finals < 0
        columns = rewards[~is_terminal], rewards[is_terminal], rates, durations
        for index, values in enumerate(columns):
            self._minimums[index] = np.fmin.reduce(values, initial=self._minimums[index])
            self._maximums[index] = np.fmax.reduce(values, initial=self._maximums[index])
        self.step_count += len(rewards)
        self.has_masks |= len(steps.legal_actions) > 0
        self.is_unordered |= folded.batch.is_unordered

    def _flush_buffer(self) -> None:
        rows, columns, counts = self._buffer.entries[: self._buffer.entry_count[0]].T
        shape = self.state_index.size * self.action_count * self.fold_count, self.state_index.size
        pending = csr_array((counts, (rows.astype(int), columns.astype(int))), shape=shape)
        self.transitions.resize(shape)  # type: ignore[arg-type]  # SciPy's stubs take no shape here
        self.transitions = self.transitions + pending
        if self.transitions.nnz > self.fold_count * self._limits.transitions:
            raise TooLarge(
                f"the log has more than {self._limits.transitions:,} distinct transitions "
                "(MONTEQ_MAX_MODEL_TRANSITIONS): replay it onto coarser states, and compare there"
            )

    def _resize_arrays(self, size: int) -> None:
        self.sums, self.start_counts, self.propensity_sums, self.period_visits = (
            grow_array(array, len(array), size) if size > len(array) else array[:size]
            for array in (self.sums, self.start_counts, self.propensity_sums, self.period_visits)
        )


@compile_kernel
def _count_transitions(
    steps: BatchArrays,
    indices: MaskedStateIndices,
    folds: Ints,
    is_joined: Bools,
    gamma: float,
    sums: Floats,
    start_counts: Floats,
    buffer: _TransitionBuffer,
    statistics: LogStatistics,
) -> LogStatistics:
    episode_count, terminated_count, tail_sum, return_sum, min_return, max_return = statistics
    total, tail, is_last = 0.0, 0.0, True
    for segment in range(len(folds) - 1, -1, -1):
        (start, stop), fold = get_episode_bounds(steps, segment), folds[segment]
        next_state = indices.finals[segment]
        if is_last:
            total, tail = 0.0, 1.0 if next_state >= 0 else 0.0
        for t in range(stop - 1, start - 1, -1):
            state = as_nonnegative_index(indices.steps[t])
            action, discount = steps.actions[t], compute_step_discount(steps, t, gamma)
            sums[state, action, fold, VISITS] += 1
            sums[state, action, fold, REWARDS] += steps.rewards[t]
            sums[state, action, fold, TIME] += get_step_duration(steps, t)
            if next_state >= 0 and discount > 0:
                row = (state * sums.shape[1] + action) * sums.shape[2] + fold
                _buffer_transition(buffer, row, next_state, discount)
            total, next_state = steps.rewards[t] + discount * total, state
            tail = tail * discount if tail > 1e-30 else 0.0  # denormal floats are slow
        terminated_count += steps.finals[segment] == FINAL_TERMINATED
        is_last = not is_joined[segment]
        if not is_continued(steps, segment):
            start_counts[indices.steps[start]] += 1
            episode_count, return_sum = episode_count + 1, return_sum + total
            tail_sum += tail
            min_return, max_return = min(min_return, total), max(max_return, total)
    return LogStatistics(
        episode_count, terminated_count, tail_sum, return_sum, min_return, max_return
    )


@compile_kernel
def _count_periods(
    steps: BatchArrays, states: Ints, periods: Ints, visits: Floats, reward_sums: Floats
) -> None:
    for t, reward in enumerate(steps.rewards):
        period = as_nonnegative_index(periods[t])
        visits[states[t], steps.actions[t], period] += 1
        reward_sums[0, period] += 1
        reward_sums[1, period] += reward
        reward_sums[2, period] += reward * reward


@compile_inline
def _buffer_transition(buffer: _TransitionBuffer, row: int, column: int, count: float) -> None:
    """Add to the transition's last entry if the cache has it, which avoids most of the sorting."""
    slot = ((row * 0x9E3779B1 + column) * 0x2545F4914F6CDD1D >> 40) & (_TRANSITION_CACHE_SIZE - 1)
    entries, last, size = (
        buffer.entries,
        as_nonnegative_index(buffer.cache[slot]),
        buffer.entry_count[0],
    )
    if last < size and entries[last, 0] == row and entries[last, 1] == column:
        entries[last, 2] += count
    else:
        entries[size, 0], entries[size, 1], entries[size, 2] = row, column, count
        buffer.cache[slot], buffer.entry_count[0] = size, size + 1
