"""Computing the delta that the next batches of a log make to a learner's state."""

from dataclasses import replace
from itertools import compress

import numpy as np

from monteq.algorithms.base import Algorithm, SizeLimits
from monteq.algorithms.tabular import TabularAlgorithm
from monteq.algorithms.undo_log import Delta
from monteq.core.batch import FINAL_TERMINATED, Batch
from monteq.core.mdp import Mdp, check_cell_count
from monteq.core.spaces import UNKNOWN_INDEX, Labels
from monteq.errors import TooLarge


def compute_delta(
    algorithm: Algorithm, batches: dict[int, Batch], limits: SizeLimits
) -> tuple[Delta, dict[int, str]]:
    """Learn from `batches` without changing the state of `algorithm`.

    Return the delta and the errors of the batches that exceed `limits`. Keys are sequence numbers.
    """
    new_states, failures = Labels(), {}
    with algorithm.begin_update(limits) as transaction:
        for sequence, batch in batches.items():
            batch = mark_terminal_episodes(algorithm.mdp, batch)
            labels: list[str] = []
            try:
                if isinstance(algorithm, TabularAlgorithm) and algorithm.mdp.open:
                    batch, labels = _reindex_states(algorithm, batch, new_states, limits.cells)
                    if labels:
                        start = algorithm.states.size + new_states.size
                        algorithm.allocate_state_rows(start, labels)
                transaction.add_batch(sequence, batch)
            except TooLarge as error:
                failures[sequence] = str(error)
            else:
                new_states.extend(labels)
        return Delta(new_states.labels, *transaction.finalize_update()), failures


def mark_terminal_episodes(mdp: Mdp, batch: Batch) -> Batch:
    """Mark the episodes that were truncated in a terminal state as terminated."""
    if not mdp.has_restrictions:
        return batch
    final_states = np.maximum(batch.finals, UNKNOWN_INDEX)
    if mdp.open:
        final_states = np.append(mdp.states.encode(batch.labels), UNKNOWN_INDEX)[final_states]
    finals = np.where(mdp.terminal[final_states], np.int32(FINAL_TERMINATED), batch.finals)
    return replace(batch, finals=finals)


def _reindex_states(
    algorithm: TabularAlgorithm, batch: Batch, new_states: Labels, max_cells: int
) -> tuple[Batch, list[str]]:
    """Return `batch` with the learner's indices for its open states, and the labels that it adds.

    `new_states` has the labels that earlier batches of this update added.
    """
    indices, positions = algorithm.states.encode(batch.labels), batch.get_label_order()
    uncommitted = positions[indices[positions] == UNKNOWN_INDEX]
    labels = [batch.labels[position] for position in uncommitted.tolist()]
    offsets = new_states.encode(labels)
    is_new = offsets == UNKNOWN_INDEX
    new_labels = list(compress(labels, is_new))
    state_count = algorithm.states.size + new_states.size + len(new_labels)
    check_cell_count(state_count, algorithm.mdp.actions.size, max_cells)
    offsets[is_new] = new_states.size + np.arange(len(new_labels))
    indices[uncommitted] = algorithm.states.size + offsets
    return batch.remap_states(indices, []), new_labels
