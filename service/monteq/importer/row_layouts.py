"""Row layouts of a log: steps of episodes, single decisions or single transitions."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from monteq.core.batch import Batch, drop_if_all_false
from monteq.formats.column import Column
from monteq.formats.header import ROW_NUMBER_COLUMN, Header
from monteq.formats.layout_validation import reject_ambiguous_flags
from monteq.formats.step_table import StepTable

# "consecutive" rows are ordered steps without ids: each true flag ends an episode.
RowLayout = Literal["steps", "consecutive", "decisions", "transitions"]


def add_episode_columns(
    chunks: Iterable[pa.Table], header: Header, row_layout: RowLayout
) -> Iterator[pa.Table]:
    """Add the `episode` and `terminated` columns that `row_layout` implies."""
    episode_count = 0
    for chunk in chunks:
        if row_layout in ("decisions", "transitions"):
            unused = {"step", "episode"} if row_layout == "transitions" else {"step"}
            chunk = chunk.drop_columns(unused & set(chunk.column_names))
        table = StepTable(chunk, header)
        if row_layout == "transitions":
            chunk = _add_terminated_column(table)
        if "episode" not in table.roles:
            if row_layout == "steps":
                raise header.build_missing_column_error("episode")
            is_last = np.ones(len(chunk), bool)
            if row_layout == "consecutive":
                if table.roles.isdisjoint({"terminated", "truncated"}):
                    raise header.build_missing_column_error("terminated")
                is_last = table.read_flags("terminated") | table.read_flags("truncated")
            episode_ids = episode_count + is_last.cumsum() - is_last
            chunk = chunk.append_column("episode", pa.array(episode_ids))
            episode_count += int(is_last.sum())
        yield chunk


def _add_terminated_column(table: StepTable) -> pa.Table:
    """Add `terminated` if it is absent: true where the next state is missing, unless truncated."""
    if not table.has_element_columns("next_state"):
        hint = ": name it with --column next_state=NAME"
        raise table.header.build_missing_column_error("next_state", hint)
    if "terminated" in table.roles:
        return table.arrow_table
    reject_ambiguous_flags(table.header, ", as in --column terminated=done")
    columns = table.get_element_columns("next_state")
    # NA may be a label, but not in a column of numbers.
    are_numbers = table.header.number_roles.issuperset(
        table.header.dimension_roles["next_state"] or ["next_state"]
    )
    mark_missing = Column.mark_missing_tokens if are_numbers else Column.get_missing_mask
    terminated = np.logical_and.reduce(list(map(mark_missing, columns)))
    terminated &= ~table.read_flags("truncated")
    return table.arrow_table.append_column("terminated", pa.array(terminated))


def deduplicate_decisions(table: StepTable) -> StepTable:
    """Drop rows that repeat an earlier row's id. Raise if their values differ."""
    detail = "means that the episode continues, unlike a decision: use --rows transitions"
    for role, mask_index in ("terminated", 1), ("truncated", 0):
        if role in table.roles:
            table[role].reject_if_any(table[role].to_boolean_masks()[mask_index], detail)
    ordinals = table["episode"].to_episode_ordinals()
    _, first_rows, inverse = np.unique(ordinals, return_index=True, return_inverse=True)
    if len(first_rows) == len(ordinals):
        return table
    originals = first_rows[inverse]
    duplicates = np.flatnonzero(originals != np.arange(len(ordinals)))
    for role in sorted(table.roles - {"episode", ROW_NUMBER_COLUMN}):
        column = table[role].array
        pairs = (
            map(repr, column.take(rows).to_pylist()) for rows in (duplicates, originals[duplicates])
        )
        for row, value, original_value in zip(duplicates.tolist(), *pairs, strict=True):
            if value != original_value:
                detail = f"is also the id of row {table.get_row_number(originals[row])}, whose "
                detail += f"{role} differs: give each decision a unique id, or --ignore this column"
                table["episode"].reject_cell(row, detail)
    return table.take_rows(first_rows)


class ContinuationDetector:
    """Marks a transition as continued if it starts in the previous transition's final state."""

    def __init__(self) -> None:
        self._last_state: list[Any] | None = None  # the final state of the previous batch

    def mark_continuations(self, batch: Batch, table: StepTable) -> Batch:
        if table.header.role_by_standard_column["continued"] in table.roles:
            return batch
        can_continue = (batch.finals >= 0) & ~table.read_flags("truncated")
        follows = can_continue[:-1] & (batch.finals[:-1] == batch.states[1:])
        if "states" in batch.measurements:
            finals, states = batch.measurements["finals"][:-1], batch.measurements["states"][1:]
            follows &= ((finals == states) | (np.isnan(finals) & np.isnan(states))).all(axis=1)
        continued = np.append(self._last_state == _get_state_key(batch, "states", 0), follows)
        self._last_state = _get_state_key(batch, "finals", -1) if can_continue[-1] else None
        return replace(batch, continued=drop_if_all_false(continued))


def _get_state_key(batch: Batch, field: str, row: int) -> list[Any]:
    """Return a representation of a state that is comparable across batches."""
    index = int(getattr(batch, field)[row])
    values = batch.measurements[field][row] if field in batch.measurements else ()
    return [batch.labels[index] if batch.labels else index, *np.nan_to_num(values, nan=np.inf)]
