"""The form of a batch that kernels read, and the episode statistics that every algorithm keeps."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from monteq.algorithms import totals
from monteq.core.arrays import Bools, Floats, Ints, ensure_c_array
from monteq.core.batch import FINAL_TERMINATED, Batch
from monteq.jit import compile_function, compile_inline, compile_kernel


class BatchArrays(NamedTuple):
    """The arrays of a `Batch`, with `states` as indices into the learner's state space."""

    offsets: Ints
    states: Ints
    actions: Ints
    rewards: Floats
    finals: Ints
    probabilities: Floats
    legal_offsets: Ints
    legal_actions: Ints
    durations: Floats
    continued: Bools
    is_unordered: bool = False

    @classmethod
    def from_batch(cls, batch: Batch) -> BatchArrays:
        arrays: list[Any] = [ensure_c_array(getattr(batch, name)) for name in cls._fields[:-1]]
        return cls(*arrays)._replace(is_unordered=batch.is_unordered)

    @property
    def started_episode_count(self) -> int:
        """The number of episodes, excluding segments that continue an earlier one."""
        return len(self.finals) - int(np.count_nonzero(self.continued))


class EpisodeStatistics(NamedTuple):
    illegal: Bools  # (states, actions + 1); the last column flags states with a logged mask
    starts: Floats  # (states,): the number of episodes that started in each
    totals: Floats  # indexed by the constants of the `totals` module


@compile_inline
def as_nonnegative_index(index: int) -> int:
    """Return `index` unchanged, in a form that lets the compiler omit negative-index handling."""
    return index & 0x7FFFFFFF


@compile_inline
def get_episode_bounds(steps: BatchArrays, episode: int) -> tuple[int, int]:
    """Return the half-open range of the episode's step indices."""
    start, stop = steps.offsets[episode], steps.offsets[episode + 1]
    return as_nonnegative_index(start), as_nonnegative_index(stop)


@compile_inline
def get_step_duration(steps: BatchArrays, t: int) -> float:
    return steps.durations[t] if len(steps.durations) else 1.0


@compile_inline
def compute_step_discount(steps: BatchArrays, t: int, gamma: float) -> float:
    """Return γ^duration, the discount that step t applies to all later rewards."""
    return gamma ** steps.durations[t] if len(steps.durations) else gamma


@compile_inline
def is_continued(steps: BatchArrays, episode: int) -> bool:
    return len(steps.continued) > 0 and bool(steps.continued[episode])


@compile_inline
def record_episode(
    steps: BatchArrays, episode: int, gamma: float, statistics: EpisodeStatistics
) -> float:
    """Count the episode, record its legal actions and return its discounted logged return.

    A segment that continues an episode adds only to the step count, and its return is 0.
    """
    start, stop = get_episode_bounds(steps, episode)
    if len(steps.legal_offsets):
        _record_legal_actions(steps, statistics.illegal, start, stop)
    if is_continued(steps, episode):
        statistics.totals[totals.STEPS] += stop - start
        return 0.0
    logged_return = 0.0
    for t in range(stop - 1, start - 1, -1):
        logged_return = steps.rewards[t] + compute_step_discount(steps, t, gamma) * logged_return
    is_truncated = steps.finals[episode] != FINAL_TERMINATED
    totals.add_episode(statistics.totals, stop - start, is_truncated, logged_return)
    statistics.starts[steps.states[start]] += 1
    return logged_return


@compile_kernel
def _record_legal_actions(steps: BatchArrays, illegal: Bools, start: int, stop: int) -> None:
    """Make each state's legal actions the union of its logged masks."""
    has_mask_column = illegal.shape[1] - 1
    for t in range(start, stop):
        row = illegal[steps.states[t]]
        for position in range(steps.legal_offsets[t], steps.legal_offsets[t + 1]):
            if not row[has_mask_column]:
                for column in range(len(row)):
                    row[column] = True
            row[steps.legal_actions[position]] = False


def find_affected_rows(
    batches: Collection[BatchArrays], scratch: Ints, has_state_column: bool
) -> tuple[Ints, Ints]:
    """Return the flat indices of the cells that `batches` may change, and the visited states.

    The table has the shape of `scratch`, (states, columns). With `has_state_column`, each step
    also changes its state's last column. A table with no more cells than steps is returned whole.
    """
    state_count, width = scratch.shape
    if scratch.size <= sum(len(steps.states) for steps in batches):
        return np.arange(scratch.size), np.arange(state_count)
    empty, scratch = np.empty(0, np.int32), scratch.reshape(-1)
    states = np.concatenate([empty, *(steps.states for steps in batches)])
    actions = np.concatenate([empty, *(steps.actions for steps in batches)])
    cells = deduplicate_indices(states * width + actions, scratch)
    states = deduplicate_indices(states, scratch)
    if has_state_column:
        cells = np.concatenate([cells, (states + 1) * width - 1])
    return cells, states


@compile_function
def deduplicate_indices(indices: Ints, scratch: Ints) -> Ints:
    """Return the distinct indices in linear time. `scratch` may be uninitialized."""
    for position, index in enumerate(indices):
        scratch[index] = position
    distinct, count = np.empty(len(indices) + 1, np.int64), 0
    for position, index in enumerate(indices):
        distinct[count] = index
        count += scratch[index] == position
    return distinct[:count].copy()
