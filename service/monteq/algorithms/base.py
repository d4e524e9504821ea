"""The interface of a learning algorithm: its stored state, its updates and its reader.

An update leaves the state unchanged and produces a delta. The delta is applied only after it is
committed, so the worker and the readers of a process can share one instance.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from monteq.algorithms import totals
from monteq.algorithms.history import HistoryPoint, add_point
from monteq.algorithms.undo_log import Delta, Patch
from monteq.core.batch import Batch
from monteq.core.fixed_policy import FixedPolicy
from monteq.core.mdp import Mdp
from monteq.schemas.learners import LearnerSpec

SNAPSHOT_PART_BYTES = 4 * 2**20


class SizeLimits(NamedTuple):
    cells: int  # state-action pairs
    transitions: int  # distinct transitions of a model


class UpdateTransaction(Protocol):
    def add_batch(self, sequence: int, batch: Batch) -> None:
        """Learn from the whole batch, or raise TooLarge and learn nothing from it."""

    def finalize_update(self) -> tuple[dict[str, Patch], list[HistoryPoint]]:
        """Return the changed rows of each stored array, and a history point for each batch."""


class Algorithm(ABC):
    """A learner's state at one committed version. Hold `lock` to read or change it."""

    UPDATES_IN_PLACE = False  # if so, hold `lock` throughout an update transaction

    def __init__(self, mdp: Mdp, spec: LearnerSpec, input_policy: FixedPolicy | None) -> None:
        """`spec` has its defaults applied. `input_policy` is the table that it names."""
        self.mdp, self.spec, self.input_policy = mdp, spec, input_policy
        self.lock = threading.Lock()
        self.version = 0
        self.history: list[HistoryPoint] = []
        self.totals = np.zeros(totals.SIZE)

    def get_stored_arrays(self) -> dict[str, NDArray[Any]]:
        """Return a 2-D view of each array that deltas patch, by blob key. Subclasses add theirs."""
        return {"totals": self.totals[None]}

    @abstractmethod
    def begin_update(self, limits: SizeLimits) -> AbstractContextManager[UpdateTransaction]:
        """Begin an update transaction. The state is unchanged on exit."""

    @classmethod
    @abstractmethod
    def get_warmup_specs(cls) -> list[dict[str, Any]]:
        """Return the settings of a few learners that together call every kernel of this class."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """An estimate of the resident memory."""

    def apply_delta(self, delta: Delta, version: int) -> None:
        self.write_patches(dict(delta.patches))  # a subclass may remove the patches that it handles
        for point in delta.points:
            add_point(self.history, point)
        self.version = version

    def write_patches(self, patches: dict[str, Patch]) -> None:
        arrays = self.get_stored_arrays()
        for name, patch in patches.items():
            arrays[name][patch.ids] = patch.rows

    def iter_snapshot_deltas(self) -> Iterator[Delta]:
        """Yield small deltas that rebuild this state from an empty one. Hold `lock` for each."""
        yield Delta([], {}, list(self.history))
        yield from iter_array_deltas(self.get_stored_arrays())


def iter_array_deltas(arrays: dict[str, NDArray[Any]]) -> Iterator[Delta]:
    """Yield the nonzero rows of `arrays`, in parts of at most SNAPSHOT_PART_BYTES."""
    for name, array in arrays.items():
        stride = max(1, SNAPSHOT_PART_BYTES // (array.shape[1] * array.itemsize))
        for start in range(0, len(array), stride):
            ids = start + np.flatnonzero(array[start : start + stride].any(axis=1))
            if len(ids):
                yield Delta([], {name: Patch(ids, array[ids])}, [])
