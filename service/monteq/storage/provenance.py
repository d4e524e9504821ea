"""Records which episodes a policy was trained on, so that they are never used to evaluate it.

A policy's lineage names its source learner (column `teacher_id`) and that learner's version. The
source's receipts identify the episodes. When the source is deleted, their origin columns are
copied to `taught_batches`, once for all of its policies.
"""

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import ColumnElement, Connection, delete, exists, func, insert, select, union_all

from monteq.errors import NotFound
from monteq.storage.inserts import build_insert_if_absent
from monteq.storage.schema import batches, learners, lineages, logs, taught_batches

ORIGIN_DTYPE = np.dtype(
    [
        ("sequence", np.int64),
        ("origin", np.int64),
        ("origin_first", np.int64),
        ("share_low", np.float64),
        ("share_high", np.float64),
    ]
)
_ORIGIN_COLUMNS = [column.name for column in taught_batches.c][1:]

type Origins = NDArray[np.void]  # with dtype ORIGIN_DTYPE


def record_lineage(connection: Connection, owner_id: int, source_id: int, version: int) -> None:
    """Record the source of `owner_id`: a saved policy, or a learner with one as its target."""
    # The shared lock delays the source's deletion until the new row is visible.
    query = select(logs.c.accepted).join(learners).filter_by(id=source_id)
    query = query.where(learners.c.name.is_not(None)).with_for_update(read=True, of=learners)
    if (accepted := connection.scalar(query)) is None:
        raise NotFound("the learner has been deleted")
    row = {"owner_id": owner_id, "teacher_id": source_id, "version": min(version, accepted)}
    connection.execute(insert(lineages), row)


def copy_lineage(connection: Connection, owner_id: int, policy_id: int) -> None:
    """Copy a saved policy's lineage, because the policy may be deleted before `owner_id` is."""
    query = select(lineages).filter_by(owner_id=policy_id).with_for_update(read=True)
    if row := connection.execute(query).first():
        connection.execute(insert(lineages), row._asdict() | {"owner_id": owner_id})


def delete_lineage(connection: Connection, owner_id: int) -> None:
    connection.execute(delete(lineages).filter_by(owner_id=owner_id))


def get_source_learner(connection: Connection, owner_id: int) -> tuple[int, int] | None:
    """Return the source learner's id and version, if `owner_id` has a lineage."""
    row = connection.execute(select(lineages).filter_by(owner_id=owner_id)).first()
    return (row.teacher_id, row.version) if row else None


def fetch_origins(connection: Connection, learner_id: int, first: int, last: int) -> Origins:
    """Fetch the origins of batches `first` to `last`, except failed ones, even after deletion."""
    live = select(*(batches.c[name] for name in _ORIGIN_COLUMNS)).filter_by(
        learner_id=learner_id, failure=None
    )
    copied = select(*(taught_batches.c[name] for name in _ORIGIN_COLUMNS)).filter_by(
        teacher_id=learner_id
    )
    query = union_all(
        live.where(batches.c.sequence.between(first, last)),
        copied.where(taught_batches.c.sequence.between(first, last)),
    )
    return np.array(list(map(tuple, connection.execute(query))), ORIGIN_DTYPE)


def copy_referenced_origins(
    connection: Connection, receipts: ColumnElement[bool], source_id: int
) -> None:
    """Copy the origins that policies still reference, before `receipts` are deleted."""
    max_version = select(func.max(lineages.c.version)).filter_by(teacher_id=source_id)
    if last_sequence := connection.scalar(max_version):
        origins = select(batches.c.learner_id, *(batches.c[name] for name in _ORIGIN_COLUMNS))
        origins = origins.filter_by(learner_id=source_id, failure=None)
        origins = origins.where(receipts, batches.c.sequence <= last_sequence)
        copy = build_insert_if_absent(connection, taught_batches)
        connection.execute(copy.from_select(list(taught_batches.c), origins))


def list_unreferenced_source_learners(connection: Connection) -> list[int]:
    """List the deleted learners whose copied origins no policy references any more."""
    unreferenced_ids: list[int] = []
    source_id: int | None = -(2**63)
    # Skip from one id to the next through the index. DISTINCT would read every row.
    column = taught_batches.c.teacher_id
    next_id = select(func.min(column))
    while (source_id := connection.scalar(next_id.where(column > source_id))) is not None:
        if not connection.scalar(select(exists().where(lineages.c.teacher_id == source_id))):
            unreferenced_ids.append(source_id)
    return unreferenced_ids
