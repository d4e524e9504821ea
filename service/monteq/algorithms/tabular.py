"""The state that every algorithm with a row for each state shares."""

import copy
import threading
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from monteq.algorithms.base import SNAPSHOT_PART_BYTES, Algorithm, iter_array_deltas
from monteq.algorithms.episodes import EpisodeStatistics
from monteq.algorithms.readers import LearnerReader
from monteq.algorithms.undo_log import Delta, grow_array
from monteq.core.arrays import Floats
from monteq.core.fixed_policy import FixedPolicy
from monteq.core.mdp import Mdp
from monteq.core.spaces import Labels, Space
from monteq.schemas.learners import LearnerSpec

LABELS_PER_PART = 50_000
_PAGE_BYTES = 4096


class TabularAlgorithm(Algorithm):
    """An algorithm that updates its tables in place, and rolls them back.

    Arrays indexed by state have an extra last row of zeros, so that UNKNOWN_INDEX reads as no
    data. They are allocated as zeros, which use no memory until they are written.
    """

    UPDATES_IN_PLACE = True
    PER_STATE_ARRAYS: tuple[str, ...] = ("illegal", "starts")  # they grow with an open space
    SCRATCH_ARRAYS: tuple[str, ...] = ()  # only updates use them
    HAS_EXPENSIVE_VALUES = False  # if so, read values from a `copy` to avoid blocking updates

    def __init__(self, mdp: Mdp, spec: LearnerSpec, input_policy: FixedPolicy | None) -> None:
        super().__init__(mdp, spec, input_policy)
        self.states: Space = Labels() if mdp.open else mdp.states
        self._max_touched_bytes = 0  # of the pages that deltas may have written
        self._label_bytes = 0

        row_count, action_count = self.states.size + 1, mdp.actions.size
        self.illegal = np.zeros((row_count, action_count + 1), bool)
        self.starts = np.zeros(row_count)
        self.given_probabilities: Floats = np.zeros(
            (row_count if input_policy else 0, action_count)
        )
        if not mdp.open:
            if mdp.has_restrictions:
                self.illegal[:, :-1] = mdp.illegal
            if input_policy:
                self.given_probabilities = input_policy.probabilities

    def get_stored_arrays(self) -> dict[str, NDArray[Any]]:
        arrays = {"illegal": self.illegal, "starts": self.starts[:, None]}
        return arrays | super().get_stored_arrays()

    @abstractmethod
    def create_reader(self) -> LearnerReader:
        """Return a reader that is valid until the state changes."""

    def copy(self) -> Self:
        """Return an independent copy for reading, with its own lock. Hold `lock` while copying.

        Its SCRATCH_ARRAYS are empty, so it cannot learn.
        """
        duplicate = copy.copy(self)
        duplicate.lock, duplicate.history = threading.Lock(), list(self.history)
        if self.mdp.open and isinstance(self.states, Labels):
            duplicate.states = Labels(self.states.labels)
        for name, array in vars(self).items():
            if name in self.SCRATCH_ARRAYS:
                setattr(duplicate, name, array[:0].copy())
            # The input policy is shared: the row of a listed state never changes.
            elif isinstance(array, np.ndarray) and array is not self.given_probabilities:
                setattr(duplicate, name, self._copy_array(array))
        return duplicate

    def _copy_array(self, array: NDArray[Any]) -> NDArray[Any]:
        """Skip the zero rows of a sparsely written array, so that their pages stay unallocated."""
        if array.nbytes <= max(SNAPSHOT_PART_BYTES, self._max_touched_bytes):
            return array.copy()
        duplicate = np.zeros(array.shape, array.dtype)
        rows = np.flatnonzero(array.reshape(len(array), -1).view(np.uint8).max(axis=1))
        duplicate[rows] = array[rows]
        return duplicate

    @property
    def episode_statistics(self) -> EpisodeStatistics:
        return EpisodeStatistics(self.illegal, self.starts, self.totals)

    @property
    def nbytes(self) -> int:
        array_bytes = sum(getattr(self, name).nbytes for name in self.PER_STATE_ARRAYS)
        return int(
            min(array_bytes, self._max_touched_bytes)
            + (self.illegal.nbytes if self.mdp.has_restrictions else 0)
            + self.given_probabilities.nbytes
            + self._label_bytes
            + 200 * len(self.history)
        )

    def apply_delta(self, delta: Delta, version: int) -> None:
        if delta.labels:
            assert isinstance(self.states, Labels)
            self.allocate_state_rows(self.states.size, delta.labels)
            self.states.extend(delta.labels)
            self._label_bytes += 180 * len(delta.labels) + sum(map(len, delta.labels))
        row_count = sum(len(patch.ids) for patch in delta.patches.values())
        self._max_touched_bytes += 2 * _PAGE_BYTES * row_count
        super().apply_delta(delta, version)

    def allocate_state_rows(self, start: int, labels: list[str]) -> None:
        """Initialize rows for new open states. Readers see them once `states` has the labels."""
        stop = start + len(labels)
        if stop >= len(self.starts):
            policy_arrays = ("given_probabilities",) if self.input_policy else ()
            for name in self.PER_STATE_ARRAYS + policy_arrays:
                setattr(self, name, grow_array(getattr(self, name), start, stop + stop // 2 + 1))
        self.illegal[start:stop, :-1] = self.mdp.illegal[self.mdp.states.encode(labels)]
        if self.input_policy:
            self.given_probabilities[start:stop] = self.input_policy.get_rows(labels, self.mdp)

    def iter_snapshot_deltas(self) -> Iterator[Delta]:
        yield Delta([], {}, list(self.history))
        if self.mdp.open:
            for start in range(0, self.states.size, LABELS_PER_PART):
                stop = min(start + LABELS_PER_PART, self.states.size)
                yield Delta(self.states.decode(np.arange(start, stop)), {}, [])
        # The later rows of `illegal` may belong to uncommitted states.
        committed = {"illegal": self.illegal[: self.states.size]}
        yield from iter_array_deltas(self.get_stored_arrays() | committed)
