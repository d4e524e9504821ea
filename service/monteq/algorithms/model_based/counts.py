"""Sufficient statistics of a log: one row per distinct transition, in order of first occurrence."""

import copy
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from monteq.algorithms import totals
from monteq.algorithms.episodes import (
    BatchArrays,
    EpisodeStatistics,
    compute_step_discount,
    get_episode_bounds,
    record_episode,
)
from monteq.algorithms.model_based import constants, layout
from monteq.algorithms.model_based.layout import (
    COUNT,
    DISCOUNT_OFFSET,
    DURATION_OFFSET,
    NEXT_STATE,
    NO_ROW,
    PAIR,
    REWARD_MEAN,
    TERMINAL_STATE,
    PlannerState,
    TransitionArrays,
)
from monteq.algorithms.undo_log import grow_array
from monteq.core.arrays import Floats, Ints
from monteq.errors import TooLarge
from monteq.jit import compile_inline, compile_kernel

_COLUMN_COUNTS = {"counts": 5, "recent": 5, "reweighted": 5, "undecayed": 5, "ages": 2, "times": 4}


class TransitionStatistics:
    """The first `size` rows of `arrays`, with a hash table and linked lists that are not stored."""

    def __init__(self, state_count: int, action_count: int) -> None:
        self.size = 0
        self._slots = np.full(1, NO_ROW, np.int32)  # open addressing, by (pair, next state)
        self.arrays = TransitionArrays(
            **{name: np.zeros((0, width)) for name, width in _COLUMN_COUNTS.items()},
            pair_heads=np.zeros((state_count, action_count), np.int32),
            pair_links=np.zeros(0, np.int32),
            predecessor_heads=np.zeros(state_count, np.int32),
            predecessor_links=np.zeros(0, np.int32),
        )

    @property
    def nbytes(self) -> int:
        head_bytes = min(self.arrays.pair_heads.nbytes, 4096 * self.size)
        return 8 * sum(_COLUMN_COUNTS.values()) * self.size + 2 * self._slots.nbytes + head_bytes

    def get_stored_arrays(self) -> dict[str, NDArray[Any]]:
        return {name: getattr(self.arrays, name)[: self.size] for name in _COLUMN_COUNTS}

    def copy(self) -> Self:
        """Return an independent copy, without the spare capacity."""
        duplicate = copy.copy(self)
        arrays = self.arrays._asdict() | self.get_stored_arrays()
        duplicate.arrays = TransitionArrays(*(array.copy() for array in arrays.values()))
        duplicate._slots = self._slots.copy()
        return duplicate

    def list_visited_states(self) -> Ints:
        """List the states in which an action was taken, the most recently discovered first."""
        states = self.arrays.counts[: self.size, PAIR] // self.arrays.pair_heads.shape[1]
        unique_states, first_rows = np.unique(states.astype(np.int32), return_index=True)
        return unique_states[np.argsort(-first_rows)]

    def assign_rows(self, steps: BatchArrays, bootstraps: bool, max_size: int) -> Ints:
        """Return each step's row. A new transition gets an empty row, which `truncate` removes."""
        pairs = steps.states * np.int32(self.arrays.pair_heads.shape[1]) + steps.actions
        next_states = np.empty_like(steps.states)
        next_states[:-1] = steps.states[1:]
        next_states[steps.offsets[1:] - 1] = (
            np.maximum(steps.finals, TERMINAL_STATE) if bootstraps else TERMINAL_STATE
        )
        step_rows, step, initial_size = np.empty(len(pairs), np.int32), 0, self.size
        while True:
            capacity = min(len(self.arrays.counts), max_size)
            step, self.size = _assign_rows(
                self.arrays, self._slots, self.size, capacity, pairs, next_states, step_rows, step
            )
            if step == len(step_rows):
                return step_rows
            if self.size >= max_size:
                self.truncate(initial_size)
                raise TooLarge(
                    f"with this batch the model would exceed {max_size:,} distinct transitions "
                    "(MONTEQ_MAX_MODEL_TRANSITIONS): use coarser states, or mc_control"
                )
            self._reserve_rows(self.size + 1)

    def truncate(self, size: int) -> None:
        if size < self.size:
            _remove_from_index(self.arrays, self._slots, size, self.size)
            for array in self.get_stored_arrays().values():
                nonzero_rows = np.flatnonzero(array[size:].any(axis=1))
                array[size + nonzero_rows] = 0
            self.size = size

    def write_rows(self, rows: Ints, counts: Floats) -> None:
        size = max(self.size, int(rows.max(initial=-1)) + 1)
        self._reserve_rows(size)
        self.arrays.counts[rows] = counts
        _add_to_index(self.arrays, self._slots, self.size, size)
        self.size = size

    def reserve_states(self, state_count: int) -> None:
        if state_count > (old_count := len(self.arrays.predecessor_heads)):
            self.arrays = self.arrays._replace(
                pair_heads=grow_array(self.arrays.pair_heads, old_count, state_count),
                predecessor_heads=grow_array(self.arrays.predecessor_heads, old_count, state_count),
            )

    def _reserve_rows(self, size: int) -> None:
        if size > len(self.arrays.counts):
            capacity = 1 << (size - 1).bit_length()
            grown_arrays = {}
            for name in *_COLUMN_COUNTS, "pair_links", "predecessor_links":
                array = getattr(self.arrays, name)
                grown_arrays[name] = grow_array(array, self.size if array.any() else 0, capacity)
            self.arrays = self.arrays._replace(**grown_arrays)
            self._slots = np.full(2 * capacity, NO_ROW, np.int32)
            _rehash_rows(self.arrays.counts, self._slots, self.size)


@compile_inline
def get_first_row(transitions: TransitionArrays, state: int, action: int) -> int:
    return int(transitions.pair_heads[state, action]) - 1


@compile_inline
def _find_slot(counts: Floats, slots: Ints, pair: Any, next_state: Any) -> np.int64:
    """Find the transition's slot, or the free slot for it, by linear probing."""
    digest = np.uint64((np.int64(pair) << 32) + np.int64(next_state))
    for _ in range(2):
        digest = (digest ^ (digest >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    slot = np.int64(digest >> np.uint64(33)) & (len(slots) - 1)
    while slots[slot] != NO_ROW:
        row = slots[slot]
        if counts[row, PAIR] == pair and counts[row, NEXT_STATE] == next_state:
            break
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@compile_kernel
def _assign_rows(
    transitions: TransitionArrays,
    slots: Ints,
    size: int,
    capacity: int,
    pairs: Ints,
    next_states: Ints,
    step_rows: Ints,
    first_step: int,
) -> tuple[int, int]:
    """Fill `step_rows` until `capacity` is reached. Return the next step and the new size."""
    counts = transitions.counts
    for step in range(first_step, len(step_rows)):
        slot = _find_slot(counts, slots, pairs[step], next_states[step])
        if slots[slot] == NO_ROW:
            if size >= capacity:
                return step, size
            counts[size, PAIR], counts[size, NEXT_STATE] = pairs[step], next_states[step]
            _add_to_index(transitions, slots, size, size + 1)
            size += 1
        step_rows[step] = slots[slot]
    return len(step_rows), size


@compile_kernel
def _rehash_rows(counts: Floats, slots: Ints, size: int) -> None:
    for row in range(size):
        slots[_find_slot(counts, slots, counts[row, PAIR], counts[row, NEXT_STATE])] = row


@compile_kernel
def _add_to_index(transitions: TransitionArrays, slots: Ints, start: int, stop: int) -> None:
    counts = transitions.counts
    for row in range(start, stop):
        pair, next_state = int(counts[row, PAIR]), int(counts[row, NEXT_STATE])
        slots[_find_slot(counts, slots, pair, next_state)] = row
        state, action = divmod(pair, transitions.pair_heads.shape[1])
        transitions.pair_links[row] = get_first_row(transitions, state, action)
        transitions.pair_heads[state, action] = row + 1
        if next_state != TERMINAL_STATE:
            transitions.predecessor_links[row] = transitions.predecessor_heads[next_state] - 1
            transitions.predecessor_heads[next_state] = row + 1


@compile_kernel
def _remove_from_index(transitions: TransitionArrays, slots: Ints, start: int, stop: int) -> None:
    counts = transitions.counts
    # Newest first needs no tombstones: no probe for an older row crosses a newer row's slot.
    for row in range(stop - 1, start - 1, -1):
        pair, next_state = int(counts[row, PAIR]), int(counts[row, NEXT_STATE])
        slots[_find_slot(counts, slots, pair, next_state)] = NO_ROW
        state, action = divmod(pair, transitions.pair_heads.shape[1])
        transitions.pair_heads[state, action] = transitions.pair_links[row] + 1
        if next_state != TERMINAL_STATE:
            transitions.predecessor_heads[next_state] = transitions.predecessor_links[row] + 1


@compile_inline
def compute_decay_factor(planner: PlannerState, row: int, total_steps: float) -> float:
    """Compute 2^(−age / half_life), for the steps since the row was last decayed."""
    if planner.settings.half_life == 0:
        return 1.0
    age = total_steps - planner.transitions.ages[row, layout.LAST_DECAY_STEP]
    return max(float(np.exp2(-age / planner.settings.half_life)), constants.MIN_DECAY_FACTOR)


@compile_inline
def decay_row(transitions: TransitionArrays, row: int, factor: float) -> None:
    transitions.ages[row, layout.DECAYED_COUNT] += (1 - factor) * transitions.counts[row, COUNT]
    transitions.counts[row, COUNT] *= factor
    transitions.counts[row, layout.REWARD_SQUARED_DEVIATIONS] *= factor
    if transitions.times[row, layout.DURATION_SQUARED_DEVIATIONS]:
        transitions.times[row, layout.DURATION_SQUARED_DEVIATIONS] *= factor
        transitions.times[row, layout.DURATION_REWARD_COMOMENT] *= factor


@compile_kernel
def count_steps(
    planner: PlannerState,
    statistics: EpisodeStatistics,
    steps: BatchArrays,
    step_rows: Ints,
    last_visits: Ints,
) -> float:
    """Add each step to its row, and return the sum of the episodes' logged returns.

    `last_visits` is scratch space by state. It needs no clearing, since each entry is verified
    against the step that it refers to.
    """
    transitions, priors, settings = planner.transitions, planner.priors, planner.settings
    if settings.half_life or not len(steps.probabilities):
        priors[layout.REWEIGHTING_DISABLED] = 1
    return_sum, revisit_count, times = 0.0, 0, transitions.times
    for episode in range(len(steps.finals)):
        start, stop = get_episode_bounds(steps, episode)
        step_offset = statistics.totals[totals.STEPS] - start
        return_sum += record_episode(steps, episode, settings.gamma, statistics)
        for t in range(start, stop):
            row, reward, state = step_rows[t], steps.rewards[t], steps.states[t]
            last_visit = last_visits[state]
            revisit_count += start <= last_visit < t and steps.states[last_visit] == state
            last_visits[state] = t
            if settings.half_life:
                decay_row(transitions, row, compute_decay_factor(planner, row, step_offset + t + 1))
                transitions.ages[row, layout.LAST_DECAY_STEP] = step_offset + t + 1
            else:
                _add_weighted_reward(transitions.recent[row], reward, 1.0)
            _add_reward(transitions.counts[row], reward, 1.0)
            if len(steps.durations) or times[row, DURATION_OFFSET] or times[row, DISCOUNT_OFFSET]:
                _add_duration(planner, steps, t, row)
            if not priors[layout.REWEIGHTING_DISABLED]:
                if steps.probabilities[t] > 0:  # false for NaN, a missing probability
                    weight = 1 / max(steps.probabilities[t], constants.MIN_BEHAVIOR_PROBABILITY)
                    _add_weighted_reward(transitions.reweighted[row], reward, weight)
                else:
                    priors[layout.REWEIGHTING_DISABLED] = 1
    priors[layout.REVISIT_CHECK_COUNT] += len(step_rows)
    priors[layout.REVISIT_COUNT] += revisit_count
    return return_sum


@compile_inline
def _add_reward(moments: Floats, reward: float, weight: float) -> None:
    """Apply Welford's weighted update to a row."""
    moments[COUNT] += weight
    deviation = reward - moments[REWARD_MEAN]
    if deviation:
        moments[REWARD_MEAN] += deviation / (moments[COUNT] / weight)
        residual = reward - moments[REWARD_MEAN]
        moments[layout.REWARD_SQUARED_DEVIATIONS] += weight * deviation * residual


@compile_inline
def _add_weighted_reward(moments: Floats, reward: float, weight: float) -> None:
    moments[layout.SUM_SQUARED_WEIGHTS] += weight * weight
    _add_reward(moments, reward, weight)


@compile_inline
def _add_duration(planner: PlannerState, steps: BatchArrays, t: int, row: int) -> None:
    """Add step t's duration to its row. Its reward must have been added already."""
    counts, times = planner.transitions.counts[row], planner.transitions.times[row]
    duration_offset = steps.durations[t] - 1 if len(steps.durations) else 0.0
    gamma, deviation = planner.settings.gamma, duration_offset - times[DURATION_OFFSET]
    discount_offset = compute_step_discount(steps, t, gamma) - gamma
    times[DURATION_OFFSET] += deviation / counts[COUNT]
    times[DISCOUNT_OFFSET] += (discount_offset - times[DISCOUNT_OFFSET]) / counts[COUNT]
    residual = duration_offset - times[DURATION_OFFSET]
    times[layout.DURATION_SQUARED_DEVIATIONS] += deviation * residual
    times[layout.DURATION_REWARD_COMOMENT] += deviation * (steps.rewards[t] - counts[REWARD_MEAN])
