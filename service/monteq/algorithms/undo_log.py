"""Deltas between versions of a learner's state, and the undo log that computes them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from monteq.algorithms.history import HistoryPoint
from monteq.core.arrays import Bools, Ints

_ROLLBACK_CHUNK_ROWS = 65_536


class Patch(NamedTuple):
    """The contents of the rows `ids` of a stored array."""

    ids: Ints
    rows: NDArray[Any]


class Delta(NamedTuple):
    labels: list[str]  # new open states
    patches: dict[str, Patch]
    points: list[HistoryPoint]


class UndoLog:
    """The original rows of named arrays, each saved once, before an in-place update writes it."""

    def __init__(self, get_arrays: Callable[[], dict[str, NDArray[Any]]]) -> None:
        """`get_arrays` is a callback because an update may reallocate the arrays."""
        self._get_arrays = get_arrays
        self._original_rows: dict[str, list[Patch]] = {}
        self._is_saved: dict[str, Bools] = {}

    def save_rows(self, *names: str, rows: Ints | None = None) -> None:
        """Save `rows` of each array before they are written. They are distinct; None means all."""
        arrays = self._get_arrays()
        for name in names:
            array = arrays[name]
            ids = np.arange(len(array)) if rows is None else rows.copy()  # `rollback` overwrites it
            if patches := self._original_rows.setdefault(name, []):
                ids = ids[self._mark_unsaved_rows(name, ids, len(array))]
            patches.append(Patch(ids, array.take(ids, axis=0)))

    def add_original_rows(self, name: str, original: Patch) -> None:
        """Save the previous contents of rows that have already been written."""
        patches = self._original_rows.setdefault(name, [])
        is_new = self._mark_unsaved_rows(name, original.ids, len(self._get_arrays()[name]))
        patches.append(Patch(original.ids[is_new], original.rows[is_new]))

    def get_original_rows(self) -> dict[str, Patch]:
        for patches in self._original_rows.values():
            if len(patches) > 1:
                patches[:] = [Patch(*map(np.concatenate, zip(*patches, strict=True)))]
        return {name: patches[0] for name, patches in self._original_rows.items()}

    def compute_patches(self) -> dict[str, Patch]:
        """Return the current contents of the changed rows, sorted by index, without a rollback."""
        originals, patches = self.get_original_rows(), {}
        for name, array in self._get_arrays().items():
            if name in originals:
                ids, original = originals[name]
                changed_ids = np.sort(ids[(array.take(ids, axis=0) != original).any(axis=1)])
                patches[name] = Patch(changed_ids, array.take(changed_ids, axis=0))
        return patches

    def rollback(self) -> dict[str, Patch]:
        """Restore the saved rows, empty the log and return the changes that were undone.

        The patches reuse the log's buffers, so a large change is in memory only once.
        """
        arrays, patches = self._get_arrays(), self.get_original_rows()
        self._original_rows, self._is_saved = {}, {}
        for name, (ids, rows) in patches.items():
            count = 0
            for start in range(0, len(ids), _ROLLBACK_CHUNK_ROWS):
                chunk = slice(start, start + _ROLLBACK_CHUNK_ROWS)
                chunk_ids, original = ids[chunk], rows[chunk]
                updated = arrays[name].take(chunk_ids, axis=0)
                arrays[name][chunk_ids] = original
                is_changed = (updated != original).any(axis=1)
                stop = count + int(np.count_nonzero(is_changed))
                ids[count:stop], rows[count:stop] = chunk_ids[is_changed], updated[is_changed]
                count = stop
            patches[name] = Patch(ids[:count], rows[:count])
        return patches

    def _mark_unsaved_rows(self, name: str, ids: Ints, row_count: int) -> Bools:
        """Mark `ids` as saved, and return which of them were not saved before."""
        is_saved = self._is_saved.get(name, np.zeros(0, bool))
        if len(is_saved) < row_count:
            is_saved = self._is_saved[name] = grow_array(is_saved, len(is_saved), 2 * row_count)
            # The first `save_rows` marks nothing, since most arrays are saved only once.
            for first_patch in self._original_rows[name][:1]:
                is_saved[first_patch.ids] = True
        is_new = ~is_saved[ids]
        is_saved[ids] = True
        return is_new


def grow_array(array: NDArray[Any], used_row_count: int, row_count: int) -> NDArray[Any]:
    grown = np.zeros((row_count, *array.shape[1:]), array.dtype)
    grown[:used_row_count] = array[:used_row_count]
    return grown
