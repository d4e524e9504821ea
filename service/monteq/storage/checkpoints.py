"""A learner's state in the database: a snapshot, and the deltas committed after it.

No transaction writes or reads more than a few megabytes, so a large state blocks no other learner
and no blob approaches a database's size limit.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Connection, Table, bindparam, exc, insert, select, update

from monteq.algorithms import totals
from monteq.algorithms.undo_log import Delta, Patch
from monteq.errors import MonteqError, NotFound
from monteq.storage.blobs import pack_delta, unpack_delta
from monteq.storage.catalog import Record
from monteq.storage.cursors import get_cursor
from monteq.storage.database import BINARY_RESULT_OPTIONS, Database
from monteq.storage.deletion import Condition, delete_in_chunks
from monteq.storage.inserts import build_insert_if_absent
from monteq.storage.schema import (
    STATE_FORMAT,
    batches,
    cursors,
    delta_pieces,
    deltas,
    generate_id,
    snapshots,
)

DELTA_OVERHEAD_BYTES = 4096  # the fixed cost of loading a delta, as an equivalent size
MIN_COMPACTION_BYTES = 2**21
DELTA_CHUNK_BYTES = 2**22
DELTAS_PER_QUERY = 8
MAX_SNAPSHOT_PARTS = 2**24

_LEARNER_ID_PARAMETER = bindparam("learner", type_=BigInteger)
_ADVANCE_CURSOR = (
    update(cursors)
    .where(
        cursors.c.learner_id == _LEARNER_ID_PARAMETER,
        cursors.c.version == bindparam("base"),
        cursors.c.deleted == 0,
    )
    .values(
        processed_steps=cursors.c.processed_steps + bindparam("new_steps"),
        failed_batches=cursors.c.failed_batches + bindparam("new_failures"),
        delta_bytes=cursors.c.delta_bytes + bindparam("new_bytes"),
        set_aside=None,
    )
)
_SELECT_NEXT_DELTAS = (
    select(deltas)
    .where(deltas.c.learner_id == _LEARNER_ID_PARAMETER, deltas.c.version > bindparam("after"))
    .order_by(deltas.c.version)
    .limit(DELTAS_PER_QUERY)
    .execution_options(**BINARY_RESULT_OPTIONS)
)
_TOTALS_INDEX_BY_COLUMN = {
    "episodes": totals.EPISODES,
    "steps": totals.STEPS,
    "truncated_episodes": totals.TRUNCATED,
    "skipped_episodes": totals.SKIPPED,
    "overflowed": totals.OVERFLOWED,
    "changed_at_step": totals.CHANGED_AT_STEP,
}


class CursorUpdate(NamedTuple):
    """Advances a learner's cursor from `base_version` to `version`."""

    learner_id: int
    base_version: int
    version: int
    step_count: int
    failures: dict[int, str]  # the reason for each failed batch, by sequence number
    attempt_count: int = 0  # after the commit


class CheckpointMissingError(Exception):
    """The rows being read have been compacted, or deleted with their learner."""


class _StaleCursorError(Exception):
    """Rolls back a commit because another worker has advanced the cursor."""


def commit_delta(database: Database, advance: CursorUpdate, delta: Delta) -> bool:
    """Store `delta` and advance the cursor atomically. Return False if the cursor has moved."""
    key = {"learner_id": advance.learner_id, "version": advance.version, "stamp": generate_id()}
    staged_rows = [delta_pieces.c[column] == value for column, value in key.items()]
    *leading_chunks, last_chunk = split_delta(delta)
    try:
        byte_count = _store_chunks(database, delta_pieces, key, "piece", leading_chunks)
    except MonteqError:
        _try_delete_rows(database, delta_pieces, *staged_rows)
        raise
    blob = pack_delta(last_chunk)
    parameters: dict[str, Any] = {
        "learner": advance.learner_id,
        "base": advance.base_version,
        "version": advance.version,
        "stamp": key["stamp"],
        "strikes": advance.attempt_count,
        "new_steps": advance.step_count,
        "new_failures": len(advance.failures),
        "new_bytes": byte_count + len(blob) + DELTA_OVERHEAD_BYTES,
    }
    for values in delta.patches["totals"].rows if "totals" in delta.patches else ():
        parameters |= {name: int(values[index]) for name, index in _TOTALS_INDEX_BY_COLUMN.items()}
    row = key | {"base_version": advance.base_version, "pieces": len(leading_chunks), "blob": blob}
    # After any other error the commit may have succeeded, so the chunks stay until a compaction.
    try:
        with _begin_learner_write(database) as connection:
            # Insert the blob first, so that a worker that stalls while sending it holds no lock.
            connection.execute(build_insert_if_absent(connection, deltas), row)
            if not connection.execute(_ADVANCE_CURSOR, parameters).rowcount:
                raise _StaleCursorError
            for sequence, reason in advance.failures.items():
                batch = update(batches).filter_by(learner_id=advance.learner_id, sequence=sequence)
                connection.execute(batch.values(failure=reason))
    except _StaleCursorError:
        if leading_chunks:
            _try_delete_rows(database, delta_pieces, *staged_rows)
        return False
    return True


def split_delta(delta: Delta) -> Iterator[Delta]:
    """Yield chunks of a few megabytes that, applied in order, equal `delta`. Copy no arrays."""
    sizes = {name: patch.ids.nbytes + patch.rows.nbytes for name, patch in delta.patches.items()}
    if sum(sizes.values()) + sum(map(len, delta.labels)) <= 2 * DELTA_CHUNK_BYTES:
        yield delta
        return
    stride = DELTA_CHUNK_BYTES // max(map(len, [" ", *delta.labels])) or 1
    for start in range(0, len(delta.labels), stride):
        yield Delta(delta.labels[start : start + stride], {}, [])
    for name, (ids, rows) in delta.patches.items():
        stride = DELTA_CHUNK_BYTES * len(ids) // max(sizes[name], 1) or 1
        for start in range(0, len(ids), stride):
            chunk = slice(start, start + stride)
            yield Delta([], {name: Patch(ids[chunk], rows[chunk])}, [])
    yield Delta([], {}, delta.points)


def iter_deltas_after(
    database: Database, learner_id: int, version: int
) -> Iterator[tuple[int, int, Iterator[Delta]]]:
    """Yield the base version, the version and the chunks of each delta after `version`."""
    while True:
        with database.connect() as connection:
            rows = connection.execute(
                _SELECT_NEXT_DELTAS, {"learner": learner_id, "after": version}
            ).all()
        for row in rows:
            yield row.base_version, (version := row.version), _iter_stored_chunks(database, row)
        if len(rows) < DELTAS_PER_QUERY:
            return


def read_state(database: Database, learner_id: int) -> tuple[Record, Iterator[tuple[int, Delta]]]:
    """Return the cursor, and the chunks that build the state, each with its version.

    The chunks are fetched lazily, with no transaction held between them. The iterator raises
    CheckpointMissingError if they do not reach the cursor's version without a gap.
    """
    with database.begin_read() as connection:
        cursor = get_cursor(connection, learner_id)
        key = {"learner_id": learner_id, "version": cursor.snapshot_version}
        query = select(snapshots.c.part).filter_by(**key)
        parts = sorted(connection.scalars(query.where(_match_parts(cursor.snapshot_first_part))))

    def iter_chunks() -> Iterator[tuple[int, Delta]]:
        version = cursor.snapshot_version
        for part in parts:
            yield version, _fetch_chunk(database, snapshots, key | {"part": part})
        for base_version, next_version, chunks in iter_deltas_after(database, learner_id, version):
            if base_version != version:
                raise CheckpointMissingError
            version = next_version
            for chunk in chunks:
                yield version, chunk
        if version < cursor.version:
            raise CheckpointMissingError

    return cursor, iter_chunks()


def needs_compaction(cursor: Record) -> bool:
    """Compact once the deltas outgrow the snapshot, which at most doubles the bytes written."""
    return bool(cursor.delta_bytes > max(cursor.snapshot_bytes, MIN_COMPACTION_BYTES))


def compact_deltas(
    database: Database, learner_id: int, version: int, parts: Iterable[Delta]
) -> None:
    """Replace the deltas by a snapshot, which takes effect once all of its parts are stored.

    The rows that an interrupted compaction leaves behind are deleted by the next one.
    """
    values = _store_snapshot(database, learner_id, version, parts, first_part=0)
    if _update_cursor(database, learner_id, values, cursors.c.snapshot_version < version):
        # The delta that led to `version` stays, for readers that are one commit behind.
        for table in snapshots, deltas, delta_pieces:
            delete_in_chunks(
                database, table, table.c.learner_id == learner_id, table.c.version < version
            )


def replace_state(database: Database, cursor: Record, version: int, parts: Iterable[Delta]) -> bool:
    """Atomically replace the state at `version` by a snapshot in the current state format.

    Return False if the learner's format is no longer `cursor`'s, or its version not `version`.
    """
    # The old snapshot and those of concurrent processes may have the same version, so this one
    # gets a random range of part numbers.
    learner_id, first_part = cursor.learner_id, generate_id() // 2
    staged_rows = snapshots.c.learner_id == learner_id, _match_parts(first_part)
    try:
        values = _store_snapshot(database, learner_id, version, parts, first_part)
    except Exception:
        _try_delete_rows(database, snapshots, *staged_rows)
        raise
    values["state_format"] = STATE_FORMAT
    unchanged = cursors.c.state_format == cursor.state_format, cursors.c.version == version
    if not _update_cursor(database, learner_id, values, *unchanged):
        _try_delete_rows(database, snapshots, *staged_rows)
        return False
    # The old rows are unreachable now. The next compaction deletes any that remain.
    for table in snapshots, deltas, delta_pieces:
        old_rows = [table.c.learner_id == learner_id, table.c.version <= version]
        if table is snapshots:
            old_rows.append(~_match_parts(first_part))
        _try_delete_rows(database, table, *old_rows)
    return True


def _match_parts(first_part: int) -> Condition:
    return snapshots.c.part.between(first_part, first_part + MAX_SNAPSHOT_PARTS - 1)


def _store_snapshot(
    database: Database, learner_id: int, version: int, parts: Iterable[Delta], first_part: int
) -> dict[str, int]:
    """Return the values of the cursor's columns that put the stored snapshot into effect."""
    key = {"learner_id": learner_id, "version": version}
    chunks = (chunk for part in parts for chunk in split_delta(part))
    return {
        "snapshot_version": version,
        "snapshot_first_part": first_part,
        "snapshot_bytes": _store_chunks(database, snapshots, key, "part", chunks, first_part),
        "delta_bytes": 0,
    }


def _update_cursor(
    database: Database, learner_id: int, values: dict[str, int], *conditions: Condition
) -> bool:
    statement = update(cursors).filter_by(learner_id=learner_id).where(*conditions).values(values)
    with database.begin_write() as connection:
        row_count = connection.execute(statement).rowcount
    return row_count > 0


def _store_chunks(
    database: Database,
    table: Table,
    key: dict[str, int],
    index_column: str,
    chunks: Iterable[Delta],
    first_index: int = 0,
) -> int:
    """Insert each chunk in its own transaction. Return their total size in bytes."""
    byte_count = 0
    for index, chunk in enumerate(chunks, first_index):
        blob = pack_delta(chunk)
        byte_count += len(blob)
        with _begin_learner_write(database) as connection:
            connection.execute(insert(table), key | {index_column: index, "blob": blob})
    return byte_count


def _try_delete_rows(database: Database, table: Table, *conditions: Condition) -> None:
    with suppress(MonteqError):
        delete_in_chunks(database, table, *conditions)


def _iter_stored_chunks(database: Database, row: Record) -> Iterator[Delta]:
    key = {"learner_id": row.learner_id, "version": row.version, "stamp": row.stamp}
    for index in range(row.pieces):
        yield _fetch_chunk(database, delta_pieces, key | {"piece": index})
    yield unpack_delta(row.blob)


def _fetch_chunk(database: Database, table: Table, key: dict[str, int]) -> Delta:
    with database.connect() as connection:
        blob = connection.scalar(
            select(table.c.blob).filter_by(**key), execution_options=BINARY_RESULT_OPTIONS
        )
    if blob is None:
        raise CheckpointMissingError
    return unpack_delta(blob)


@contextmanager
def _begin_learner_write(database: Database) -> Iterator[Connection]:
    try:
        with database.begin_write() as connection:
            yield connection
    except exc.IntegrityError:
        raise NotFound("the learner has been deleted") from None
