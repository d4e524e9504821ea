"""The stored state of a `fitted_q` learner, and its update transaction."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monteq.algorithms.base import Algorithm, SizeLimits, UpdateTransaction
from monteq.algorithms.fitted_q.learner_state import LearnerState, allocate_state_arrays
from monteq.algorithms.fitted_q.replay_buffer import ReplayBuffer, allocate_ring, compute_capacity
from monteq.algorithms.fitted_q.segment_statistics import SegmentStatistics
from monteq.algorithms.fitted_q.transitions import Transitions
from monteq.algorithms.history import HistoryPoint
from monteq.algorithms.undo_log import Patch
from monteq.core.arrays import Floats
from monteq.core.batch import Batch
from monteq.core.fixed_policy import FixedPolicy
from monteq.core.mdp import Mdp
from monteq.core.network import NetworkPolicy
from monteq.schemas.learners import LearnerSpec


class FittedQAlgorithm(Algorithm):
    """Each delta replaces `state` and `behavior`, so a reader of either needs no lock."""

    def __init__(self, mdp: Mdp, spec: LearnerSpec, input_policy: FixedPolicy | None) -> None:
        super().__init__(mdp, spec, input_policy)
        self._arrays = allocate_state_arrays(mdp) | super().get_stored_arrays()
        self._ring = allocate_ring(mdp, compute_capacity(mdp, spec.half_life_steps))
        self._publish_state()

    @property
    def served_policy(self) -> NetworkPolicy | None:
        """None before the first fit, and while the baseline is followed."""
        return self.behavior.served

    @property
    def served_statistics(self) -> SegmentStatistics:
        """Of the segments that the served policy, or the followed baseline, played once chosen."""
        return self.state.selector.served_statistics

    @property
    def baseline_statistics(self) -> SegmentStatistics:
        return self.state.selector.baseline_statistics

    @property
    def rejected_fit_count(self) -> int:
        """The number of fits that diverged and were discarded."""
        return int(self.state.counters.rejected_fit_count)

    @property
    def is_interactive(self) -> bool:
        return self.state.is_interactive

    def get_buffer_rows(self) -> Transitions:
        """Return a view of the replay buffer's written rows, in no order. Hold `lock` to read."""
        return self._ring.select(slice(int(self.state.counters.row_count)))

    @property
    def nbytes(self) -> int:
        buffer_bytes = sum(array.nbytes for array in self.get_buffer_rows())
        state_bytes = 2 * sum(array.nbytes for array in self._arrays.values())
        return buffer_bytes + state_bytes + 200 * len(self.history)

    def get_stored_arrays(self) -> dict[str, NDArray[Any]]:
        return {"buffer": self._ring.rows, "buffer_masks": self._ring.masks, **self._arrays}

    def begin_update(self, limits: SizeLimits) -> AbstractContextManager[UpdateTransaction]:
        return nullcontext(_Transaction(self.mdp, self.spec, self._arrays, self._ring))

    @classmethod
    def get_warmup_specs(cls) -> list[dict[str, Any]]:
        return [{"algorithm": "fitted_q", "trace_decay": 1.0}]  # the cheapest fit

    def write_patches(self, patches: dict[str, Patch]) -> None:
        super().write_patches(patches)
        if patches.keys() & self._arrays.keys():
            self._publish_state()

    def _publish_state(self) -> None:
        self.state = LearnerState.from_arrays(self.mdp, self.spec, self._arrays)
        self.behavior = self.state.build_behavior()


class _Transaction:
    """Learns on a copy of the state, so it only reads the algorithm's arrays."""

    def __init__(
        self, mdp: Mdp, spec: LearnerSpec, arrays: dict[str, Floats], ring: Transitions
    ) -> None:
        self._arrays, self._state = arrays, LearnerState.from_arrays(mdp, spec, arrays)
        self._buffer = ReplayBuffer(ring, int(self._state.counters.row_count))
        self._points: list[HistoryPoint] = []

    def add_batch(self, sequence: int, batch: Batch) -> None:
        return_sum = self._state.add_batch(batch, self._buffer) if batch.steps else 0.0
        started_count = batch.episodes - int(np.count_nonzero(batch.continued))
        self._points.append(HistoryPoint(sequence, started_count, return_sum, self._state.value))

    def finalize_update(self) -> tuple[dict[str, Patch], list[HistoryPoint]]:
        patches = self._buffer.compute_patches()
        for name, array in self._state.to_arrays(self._arrays["networks"].shape[1]).items():
            if len(rows := np.flatnonzero((array != self._arrays[name]).any(axis=1))):
                patches[name] = Patch(rows, array[rows])
        return patches, self._points
