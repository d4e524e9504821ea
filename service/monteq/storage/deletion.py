"""Bulk deletion in small transactions, so that other writers can run between them."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, product

from sqlalchemy import ColumnElement, Connection, Table, delete, func, literal, select, tuple_

from monteq.storage import disk_space, provenance
from monteq.storage.database import Database
from monteq.storage.schema import (
    batches,
    cursors,
    delta_pieces,
    deltas,
    learners,
    payloads,
    snapshots,
    taught_batches,
)

# A chunk also fits SQLite's preallocated journal, which cannot grow on a full disk.
MAX_CHUNK_ROWS, MAX_CHUNK_BYTES = 200, 2**23

Condition = ColumnElement[bool]


def build_first_chunk_condition(
    connection: Connection, table: Table, *where: Condition
) -> Condition | None:
    """Match the first chunk of the rows of one owner that satisfy `where`, or return None."""
    _, *key_columns = table.primary_key
    size = func.length(table.c.blob) if "blob" in table.c else literal(0)
    query = select(size, *key_columns).where(*where).order_by(*key_columns).limit(MAX_CHUNK_ROWS)
    if not (rows := connection.execute(query).all()):
        return None
    row_count = sum(total <= MAX_CHUNK_BYTES for total in accumulate(row[0] for row in rows))
    return tuple_(*key_columns) <= tuple(rows[max(row_count - 1, 0)][1:])


def delete_in_chunks(
    database: Database,
    table: Table,
    *where: Condition,
    before_delete: Callable[[Connection, Condition], None] | None = None,
) -> None:
    """Call `before_delete` with each chunk's condition, in the transaction that deletes it."""
    while True:
        with database.begin_write() as connection:
            if (in_chunk := build_first_chunk_condition(connection, table, *where)) is None:
                return
            if before_delete:
                before_delete(connection, in_chunk)
            connection.execute(delete(table).where(*where, in_chunk))


def purge_deleted_resources(database: Database) -> None:
    """Delete the data of removed learners and policies. Resume an interrupted purge."""
    with database.connect() as connection:
        deleted_ids = connection.scalars(select(cursors.c.learner_id).filter_by(deleted=1)).all()
    # Delete blobs first: on a full disk, that frees space for the copied origins.
    for learner_id, table in product(deleted_ids, [payloads, delta_pieces, deltas, snapshots]):
        delete_in_chunks(database, table, table.c.learner_id == learner_id)
    for learner_id in deleted_ids:
        copy_origins = partial(provenance.copy_referenced_origins, source_id=learner_id)
        delete_in_chunks(
            database, batches, batches.c.learner_id == learner_id, before_delete=copy_origins
        )
        with database.begin_write() as connection:
            connection.execute(delete(learners).filter_by(id=learner_id))
    with database.connect() as connection:
        unreferenced_ids = provenance.list_unreferenced_source_learners(connection)
    for source_id in unreferenced_ids:
        delete_in_chunks(database, taught_batches, taught_batches.c.teacher_id == source_id)
    if deleted_ids or unreferenced_ids:
        disk_space.release_free_pages(database)
