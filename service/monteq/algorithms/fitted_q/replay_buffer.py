"""A ring buffer of the most recent transitions."""

import numpy as np

from monteq.algorithms.fitted_q import hyperparameters as hp
from monteq.algorithms.fitted_q.features import build_encoding
from monteq.algorithms.fitted_q.transitions import FIRST_COORDINATE, Transitions, count_mask_bytes
from monteq.algorithms.undo_log import Patch
from monteq.core.mdp import Mdp


def compute_capacity(mdp: Mdp, half_life_steps: float | None) -> int:
    row_bytes = 8 * (FIRST_COORDINATE + len(mdp.state_dimensions)) + count_mask_bytes(mdp)
    row_bytes += 4 * len(build_encoding(mdp).kinds)
    capacity = min(hp.MAX_BUFFER_ROWS, hp.MAX_BUFFER_BYTES // row_bytes)
    if half_life_steps:
        capacity = min(capacity, int(hp.BUFFER_HALF_LIVES * half_life_steps))
    return max(capacity, hp.MIN_BUFFER_ROWS)


def allocate_ring(mdp: Mdp, capacity: int) -> Transitions:
    """Zeros use no memory until they are written."""
    rows = np.zeros((capacity, FIRST_COORDINATE + len(mdp.state_dimensions)))
    return Transitions(rows, np.zeros((capacity, count_mask_bytes(mdp)), np.uint8))


class ReplayBuffer:
    """The committed `ring`, which is only read, and the rows that an update appends to it.

    The log's row i is at index i mod capacity.
    """

    def __init__(self, ring: Transitions, row_count: int) -> None:
        self._ring, self.capacity = ring, len(ring.rows)
        self._committed_count = self.row_count = row_count
        self._appended = [ring.select(slice(0))]

    def append(self, transitions: Transitions) -> None:
        self._appended.append(transitions.select(slice(-self.capacity, None)))
        self.row_count += len(transitions.rows)

    def read_rows(self) -> Transitions:
        """Return the most recent rows, oldest first."""
        appended = self._merge_appended()
        kept_count = min(self._committed_count, self.capacity - len(appended.rows))
        indices = np.arange(self._committed_count - kept_count, self._committed_count)
        return Transitions.concatenate([self._ring.select(indices % self.capacity), appended])

    def compute_patches(self) -> dict[str, Patch]:
        rows, masks = self._merge_appended()
        indices = np.arange(self.row_count - len(rows), self.row_count) % self.capacity
        return {"buffer": Patch(indices, rows), "buffer_masks": Patch(indices, masks)}

    def _merge_appended(self) -> Transitions:
        merged = Transitions.concatenate(self._appended).select(slice(-self.capacity, None))
        self._appended = [merged]
        return merged
