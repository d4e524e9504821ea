"""Splitting of a stream of rows into batches at episode boundaries."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monteq.core.arrays import Bools
from monteq.errors import TooLarge
from monteq.formats.column import unpack_booleans
from monteq.formats.column_types import concatenate_tables
from monteq.formats.header import BATCH_COLUMN, ROW_NUMBER_COLUMN, Header
from monteq.formats.step_table import StepTable
from monteq.importer.sources import FILE_ROW_STRIDE

MAX_BATCH_ROWS = 50_000_000  # far above any service's batch limit


class UnsortedEpisodesError(Exception):
    """Episode ids are not ascending, so an episode's rows may be anywhere in the file."""


def split_into_batches(
    chunks: Iterable[pa.Table],
    header: Header,
    min_rows: int,
    *,
    by_file: bool,
    grouped: bool = False,
) -> Iterator[StepTable]:
    """Yield batches that end with the episode that reaches `min_rows`, or with an exported batch.

    With `by_file`, all episodes of a batch start in the same file of a directory.

    Ascending ids prove that no episode recurs, without storing the ids seen. Any other order raises
    UnsortedEpisodesError, unless the rows are known to be `grouped`.
    """
    pending: list[pa.Table] = []
    pending_rows, last_keys, file_index = 0, None, None
    for chunk in chunks:
        table = StepTable(chunk, header)
        ids = table["episode"].to_episode_ids()
        is_export = BATCH_COLUMN in table.roles
        keys = (ids, table[BATCH_COLUMN].to_episode_ids() if is_export else ids)
        previous_keys = last_keys or (ids[:1], keys[1][:1])
        last_keys = (ids[-1:], keys[1][-1:])
        if not grouped and not (
            _is_ordered_pairwise(previous_keys[0], ids[:1])
            and _is_ordered_pairwise(ids[:-1], ids[1:])
        ):
            raise UnsortedEpisodesError
        is_episode_start = _mark_changes(previous_keys[0], ids)
        is_boundary = is_episode_start & (is_export and _mark_changes(previous_keys[1], keys[1]))
        if by_file:
            file_indices = chunk[ROW_NUMBER_COLUMN].to_numpy() // FILE_ROW_STRIDE
            previous_file = file_indices[0] if file_index is None else file_index
            file_indices = np.append(previous_file, file_indices[is_episode_start])
            is_boundary[is_episode_start] |= np.diff(file_indices) != 0
            file_index = file_indices[-1]
        start = 0
        while True:
            min_end = len(chunk) if is_export else start + max(min_rows - pending_rows, 0)
            end = min(
                _find_first_true(is_episode_start, min_end),
                _find_first_true(is_boundary, start + (pending_rows == 0)),
            )
            if end == len(chunk):
                break
            yield StepTable.from_chunks([*pending, chunk[start:end]], header)
            pending, pending_rows, start = [], 0, end
        pending.append(chunk[start:])
        if (pending_rows := pending_rows + len(chunk) - start) > MAX_BATCH_ROWS:
            raise TooLarge(f"an episode exceeds {MAX_BATCH_ROWS:,} steps: check the episode column")
    yield StepTable.from_chunks(pending, header)


def _find_first_true(flags: Bools, start: int) -> int:
    """Return the first true index at or after `start`, or `len(flags)` if there is none."""
    return start + int(flags[start:].argmax()) if flags[start:].any() else len(flags)


def _mark_changes(previous: pa.Array, values: pa.Array) -> Bools:
    return np.append(
        previous[0] != values[0], unpack_booleans(pc.not_equal(values[:-1], values[1:]))
    )


def _is_ordered_pairwise(left: pa.Array, right: pa.Array) -> bool:
    """Test `left <= right` elementwise. Strings compare by length first: run-9 before run-10."""
    in_order = pc.less_equal(left, right)
    if left.type == pa.string():
        lengths = pc.binary_length(left), pc.binary_length(right)
        in_order = pc.if_else(pc.equal(*lengths), in_order, pc.less(*lengths))
    return bool(in_order.false_count == 0)


def merge_chunks(chunks: Iterable[pa.Table], min_rows: int) -> Iterator[pa.Table]:
    """Concatenate consecutive chunks into tables of at least `min_rows` rows, except the last."""
    pending, pending_rows = [], 0
    for chunk in chunks:
        pending.append(chunk)
        if (pending_rows := pending_rows + len(chunk)) >= min_rows:
            yield concatenate_tables(pending)
            pending, pending_rows = [], 0
    if pending:
        yield concatenate_tables(pending)
