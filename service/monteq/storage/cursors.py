"""Each learner's position in its log, its attempt counts and its set-aside status."""

from collections.abc import Sequence

from sqlalchemy import BigInteger, Connection, Update, bindparam, func, select, update

from monteq.errors import NotFound
from monteq.storage.catalog import Record
from monteq.storage.schema import STATE_FORMAT, cursors, logs

_SELECT_CURSORS_WITH_LOGS = select(cursors, logs.c.accepted, logs.c.accepted_steps).join(
    logs, logs.c.learner_id == cursors.c.learner_id
)
_SELECT_CURSOR = _SELECT_CURSORS_WITH_LOGS.where(
    cursors.c.learner_id == bindparam("learner", type_=BigInteger), cursors.c.deleted == 0
)
_ACTIVE_CONDITIONS = cursors.c.deleted == 0, cursors.c.set_aside.is_(None)
_SELECT_VERSIONS = select(cursors.c.learner_id, cursors.c.version).where(
    cursors.c.learner_id.in_(bindparam("learners", expanding=True)), *_ACTIVE_CONDITIONS
)
_SELECT_LEARNERS_WITH_BACKLOG = _SELECT_CURSORS_WITH_LOGS.with_only_columns(
    cursors.c.learner_id
).where(logs.c.accepted > cursors.c.version, *_ACTIVE_CONDITIONS)


def get_cursor(connection: Connection, learner_id: int) -> Record:
    row = connection.execute(_SELECT_CURSOR, {"learner": learner_id}).first()
    if row is None:
        raise NotFound("the learner has been deleted")
    return row


def get_versions(connection: Connection, learner_ids: Sequence[int]) -> dict[int, int]:
    """Return the version by learner id, omitting learners that are deleted or set aside."""
    rows = connection.execute(_SELECT_VERSIONS, {"learners": learner_ids})
    return {row.learner_id: row.version for row in rows}


def list_learners_with_backlog(connection: Connection) -> Sequence[int]:
    return connection.scalars(_SELECT_LEARNERS_WITH_BACKLOG).all()


def list_outdated_learners(connection: Connection) -> Sequence[int]:
    """List the learners that are stored in an earlier state format, smallest first."""
    query = (
        select(cursors.c.learner_id)
        .where(cursors.c.state_format < STATE_FORMAT, cursors.c.deleted == 0)
        .order_by(cursors.c.snapshot_bytes + cursors.c.delta_bytes)
    )
    return connection.scalars(query).all()


def adjust_migration_attempts(connection: Connection, learner_id: int, increment: int) -> None:
    attempts = cursors.c.migration_attempts + increment
    statement = update(cursors).filter_by(learner_id=learner_id).where(attempts >= 0)
    connection.execute(statement.values(migration_attempts=attempts))


def count_set_aside(connection: Connection) -> int:
    query = select(func.count(cursors.c.set_aside)).filter_by(deleted=0)
    return connection.execute(query).scalar_one()


def adjust_attempt_count(
    connection: Connection, learner_id: int, version: int, increment: int
) -> None:
    statement = _build_cursor_update(learner_id, version).where(cursors.c.strikes + increment >= 0)
    connection.execute(statement.values(strikes=cursors.c.strikes + increment))


def update_set_aside_reason(
    connection: Connection, learner_id: int, version: int, reason: str | None
) -> None:
    """Set the learner aside, or resume it if `reason` is None. Reset its attempt count."""
    connection.execute(
        _build_cursor_update(learner_id, version).values(set_aside=reason, strikes=0)
    )


def _build_cursor_update(learner_id: int, version: int) -> Update:
    """Build an update that matches no row unless the learner is still at `version`."""
    return update(cursors).filter_by(learner_id=learner_id, version=version)
