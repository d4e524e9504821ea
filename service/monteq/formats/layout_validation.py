"""Rejection of tables that parse as episodes but probably hold transitions or decisions."""

import numpy as np

from monteq.core.batch import Batch
from monteq.core.columns import normalize_column_name
from monteq.errors import InvalidInput
from monteq.formats.header import Header
from monteq.formats.step_table import StepTable

# Libraries disagree on whether these flags include truncation by a time limit.
_AMBIGUOUS_FLAG_COLUMNS = {"done", "dones", "is_done", "terminal", "terminals", "is_terminal"}
_MIN_DECISION_COUNT = 20  # with fewer episodes, consecutive steps may be equal by coincidence


def reject_ambiguous_flags(header: Header, hint: str) -> None:
    for name in header.unrecognized_columns:
        if normalize_column_name(name) in _AMBIGUOUS_FLAG_COLUMNS:
            raise InvalidInput(
                "this flag is ambiguous between termination and truncation: name the column "
                f"terminated or truncated{hint}",
                column=name,
            )


def validate_row_layout(table: StepTable, batch: Batch) -> None:
    """Check a table without a `terminated` column, which would have exposed either mistake."""
    if batch.episodes == batch.steps > 1 and "truncated" not in table.roles:
        _reject_transition_rows(table)
    elif _MIN_DECISION_COUNT <= batch.episodes < batch.steps:
        _reject_duplicate_decisions(table, batch)


def _reject_transition_rows(table: StepTable) -> None:
    names = table.header.unrecognized_next_state_columns
    if table.has_element_columns("next_state"):
        columns = table.get_element_columns("next_state")
        names = [column.name for column in columns if not column.get_missing_mask().all()]
    if names:
        raise InvalidInput(
            "each row would be a terminated episode, but the rows have a next state. If they are "
            "transitions, use `monteq import --rows transitions`. If they all terminated, add a "
            "terminated column, or --ignore this column",
            column=names[0],
        )


def _reject_duplicate_decisions(table: StepTable, batch: Batch) -> None:
    """Raise if most episodes have one row and every other episode only repeats its first row."""
    lengths, starts = np.diff(batch.offsets), batch.offsets[:-1]
    if 2 * np.count_nonzero(lengths == 1) <= batch.episodes:
        return
    step_arrays = [batch.states, batch.actions, batch.rewards]
    if "states" in batch.measurements:  # compare bits, so that missing values are equal
        step_arrays.append(batch.measurements["states"].view(np.int64))
    if any((array != np.repeat(array[starts], lengths, axis=0)).any() for array in step_arrays):
        return
    if all((array == array[0]).all() for array in step_arrays):
        return  # all rows are equal, so duplicates are no evidence
    if "step" in table.roles and np.ptp(table["step"].to_sort_keys()[starts]) == 0:
        return  # `step` is a counter with the same start in each episode
    index = int(starts[np.argmax(lengths > 1)])
    table["episode"].reject_cell(
        index + 1,
        f"is also the id of row {table.get_row_number(index)}, which this row duplicates, and no "
        "episode has two distinct rows. If each row is one decision, `monteq import --rows "
        "decisions` counts it once. If the rows are steps, add a terminated column",
    )
