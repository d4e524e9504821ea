"""Named resources: MDPs, learners, saved policies and API keys."""

import re
from collections.abc import Sequence
from typing import Any

from sqlalchemy import (
    Connection,
    Row,
    Select,
    Table,
    bindparam,
    case,
    delete,
    exc,
    func,
    insert,
    select,
    update,
)

from monteq.errors import Conflict, NotFound, format_value
from monteq.schemas.fields import NAME_PATTERN
from monteq.storage import provenance
from monteq.storage.inserts import build_insert_if_absent
from monteq.storage.schema import cursors, learner_policies, learners, logs, mdps, policies

Record = Row[*tuple[Any, ...]]
Query = Select[*tuple[Any, ...]]

MAX_LISTED_SPEC_CHARACTERS = 2**16  # longer specs are abridged in a list of MDPs

_SELECT_MDPS = select(*(column for column in mdps.c if column.name not in ("spec", "transitions")))
_SHORT_SPEC_COLUMN = case((func.length(mdps.c.spec) <= MAX_LISTED_SPEC_CHARACTERS, mdps.c.spec))
_SELECT_POLICIES = select(
    *(column for column in policies.c if column is not policies.c.blob), mdps.c.name.label("mdp")
).join(mdps)
_SELECT_LEARNERS = (
    select(learners, *list(logs.c)[1:], *list(cursors.c)[1:])
    .join_from(learners, logs)
    .join(cursors, cursors.c.learner_id == learners.c.id)
)
_RESOURCE_TYPES: dict[Table, tuple[str, Query]] = {
    mdps: ("MDP", _SELECT_MDPS),
    learners: ("learner", _SELECT_LEARNERS),
    policies: ("saved policy", _SELECT_POLICIES),
}
_SELECT_BY_NAME = {
    table: query.where(table.c.name == bindparam("name"))
    for table, (_, query) in _RESOURCE_TYPES.items()
}


def find_by_name(connection: Connection, table: Table, name: str) -> Record | None:
    """Return the row without blobs. A learner's row includes its log and cursor columns."""
    if not re.fullmatch(NAME_PATTERN, name):
        return None  # Postgres rejects a NUL character with an error
    return connection.execute(_SELECT_BY_NAME[table], {"name": name}).first()


def get_by_name(connection: Connection, table: Table, name: str) -> Record:
    row = find_by_name(connection, table, name)
    if row is None:
        raise NotFound(f"there is no {_RESOURCE_TYPES[table][0]} named {format_value(name)}")
    return row


def get_full_row(connection: Connection, table: Table, row_id: int) -> Record:
    row = connection.execute(select(table).where(table.c.id == row_id)).first()
    if row is None:
        raise NotFound(f"the {_RESOURCE_TYPES[table][0]} has been deleted")
    return row


def list_rows(connection: Connection, table: Table, offset: int, limit: int) -> Sequence[Record]:
    """List rows in bytewise name order, which is the same on SQLite and Postgres."""
    name = table.c.name if connection.dialect.name == "sqlite" else table.c.name.collate("C")
    query = _RESOURCE_TYPES[table][1].where(table.c.name.is_not(None)).order_by(name)
    if table is mdps:
        query = query.add_columns(_SHORT_SPEC_COLUMN.label("short_spec"))
    return connection.execute(query.offset(offset).limit(limit)).all()


def insert_row(connection: Connection, table: Table, **values: Any) -> bool:
    """Return False if the name already exists."""
    statement = build_insert_if_absent(connection, table).values(values).returning(table.c.name)
    try:
        return connection.execute(statement).first() is not None
    except exc.IntegrityError:
        raise Conflict("its MDP has just been deleted") from None


def get_mdp_column(connection: Connection, mdp_id: int, column: str) -> Any:
    row = connection.execute(select(mdps.c[column]).filter_by(id=mdp_id)).first()
    if row is None:
        raise NotFound("the MDP has been deleted")
    return row[0]


def replace_mdp_spec(connection: Connection, mdp_id: int, text: str) -> list[int]:
    """Return the ids of the MDP and its learners, or no ids if the spec already equals `text`."""
    statement = update(mdps).filter_by(id=mdp_id).where(mdps.c.spec != text)
    if not connection.execute(statement, {"spec": text}).rowcount:
        return []
    return [mdp_id, *connection.scalars(select(learners.c.id).filter_by(mdp_id=mdp_id))]


def insert_learner(connection: Connection, policy: dict[str, Any] | None, **values: Any) -> bool:
    if not insert_row(connection, learners, **values):
        return False
    connection.execute(insert(logs).values(learner_id=values["id"]))
    connection.execute(insert(cursors).values(learner_id=values["id"]))
    if policy:
        connection.execute(insert(learner_policies).values(learner_id=values["id"], **policy))
    return True


def set_learner_name(connection: Connection, learner_id: int, name: str) -> None:
    """Make a learner visible by name, once its replay is complete."""
    undeleted_id = select(cursors.c.learner_id).filter_by(learner_id=learner_id, deleted=0)
    try:
        result = connection.execute(
            update(learners).where(learners.c.id.in_(undeleted_id)), {"name": name}
        )
    except exc.IntegrityError:
        raise Conflict(
            f"a learner named {format_value(name)} was created during the replay"
        ) from None
    if not result.rowcount:
        raise Conflict("its MDP was deleted during the replay")


def get_learner_policy_column(connection: Connection, learner_id: int, column: str) -> Any:
    return connection.scalar(select(learner_policies.c[column]).filter_by(learner_id=learner_id))


def remove_resource(connection: Connection, table: Table, row_id: int) -> None:
    """Remove a learner or saved policy. `deletion.purge_deleted_resources` deletes its data."""
    if table is learners:
        connection.execute(update(learners).filter_by(id=row_id).values(name=None))
        connection.execute(update(cursors).filter_by(learner_id=row_id).values(deleted=1))
    else:
        connection.execute(delete(table).filter_by(id=row_id))
    provenance.delete_lineage(connection, row_id)


def remove_unnamed_learners(connection: Connection, *conditions: Any) -> None:
    """Remove the learners that interrupted replays left without a name."""
    query = select(learners.c.id).where(learners.c.name.is_(None), *conditions)
    for learner_id in connection.scalars(query).all():
        remove_resource(connection, learners, learner_id)


def check_mdp_unused(connection: Connection, mdp_id: int) -> None:
    for table in learners, policies:
        names = select(table.c.name).filter_by(mdp_id=mdp_id).where(table.c.name.is_not(None))
        if name := connection.scalar(names.limit(1)):
            resource = f"{_RESOURCE_TYPES[table][0]} {format_value(name)}"
            raise Conflict(f"the {resource} uses this MDP: delete it first")


def remove_mdp(connection: Connection, mdp_id: int) -> None:
    try:
        connection.execute(delete(mdps).filter_by(id=mdp_id))
    except exc.IntegrityError:
        raise Conflict(
            "a learner or saved policy that uses this MDP has just been created"
        ) from None
