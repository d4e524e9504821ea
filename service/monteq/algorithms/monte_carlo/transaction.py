"""The update transaction of algorithms that sweep a table of cells in place."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from monteq.algorithms import totals
from monteq.algorithms.audit import AuditedAlgorithm
from monteq.algorithms.episodes import BatchArrays, find_affected_rows
from monteq.algorithms.history import HistoryPoint
from monteq.algorithms.monte_carlo.cells import Q
from monteq.algorithms.tabular import TabularAlgorithm
from monteq.algorithms.undo_log import Patch, UndoLog
from monteq.core.arrays import Ints
from monteq.core.batch import Batch


@dataclass
class SweepTransaction:
    """Collects batches. `finalize_update` sweeps them all and rolls the state back."""

    algorithm: TabularAlgorithm
    # It must save in the undo log any rows that it writes beyond those of the batches' steps.
    sweep_batches: Callable[[dict[int, BatchArrays], UndoLog], list[HistoryPoint]]
    get_scratch: Callable[[], Ints]  # an element for each cell; new open states may reallocate it
    summary_keys: tuple[str, ...]  # the small arrays that a sweep writes, besides `totals`
    batches: dict[int, BatchArrays] = field(default_factory=dict)

    def add_batch(self, sequence: int, batch: Batch) -> None:
        steps = BatchArrays.from_batch(batch)
        self.batches[sequence] = steps

    def finalize_update(self) -> tuple[dict[str, Patch], list[HistoryPoint]]:
        undo_log = self._save_affected_rows()
        try:
            points = self.sweep_batches(self.batches, undo_log)
        finally:
            patches = undo_log.rollback()
        if not np.isfinite(patches["cells"].rows[:, Q]).all():
            patches["totals"].rows[0, totals.OVERFLOWED] = 1
        if isinstance(self.algorithm, AuditedAlgorithm):
            patches |= self.algorithm.compute_audit_patches(self.batches.values())
        return patches, points

    def _save_affected_rows(self) -> UndoLog:
        batches, arrays = self.batches.values(), self.algorithm.get_stored_arrays()
        has_state_column = self.algorithm.spec.evaluates
        cells, states = find_affected_rows(batches, self.get_scratch(), has_state_column)
        undo_log = UndoLog(lambda: arrays)  # a sweep never reallocates them
        undo_log.save_rows("cells", rows=cells)
        undo_log.save_rows("starts", rows=states)
        undo_log.save_rows(*self.summary_keys, "totals")
        if any(len(steps.legal_offsets) for steps in batches):
            undo_log.save_rows("illegal", rows=states)
        return undo_log
