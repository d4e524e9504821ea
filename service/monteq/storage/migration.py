"""Schema migration. Learner state is migrated by `services/state_migration.py`."""

from functools import cache
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, inspect

from monteq.errors import InvalidInput, Unavailable
from monteq.storage.database import Database, retry_while_locked
from monteq.storage.schema import cursors, metadata

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the migrations inside the package, and a checkout at the repository root.
_PACKAGED_MIGRATIONS_DIRECTORY = _PACKAGE_DIRECTORY / "_migrations"
MIGRATIONS_DIRECTORY = (
    _PACKAGED_MIGRATIONS_DIRECTORY
    if _PACKAGED_MIGRATIONS_DIRECTORY.is_dir()
    else _PACKAGE_DIRECTORY.parents[1] / "alembic"
)
_DEDICATED_DATABASE_HINT = "give Monteq a database of its own"


def migrate_database(database: Database) -> bool:
    """Upgrade the schema, and return whether it changed. Safe in many processes at once."""
    return retry_while_locked(lambda: _upgrade_schema(database))


def _upgrade_schema(database: Database) -> bool:
    with database.begin_read() as connection:
        if _get_current_revision(connection) == _list_revisions()[0]:
            return False
    with database.begin_exclusive_write() as connection:
        revision = _get_current_revision(connection)
        if revision is None:
            _check_can_create_tables(connection)
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY).replace("%", "%%"))
        command.upgrade(config, "head")
    return revision != _list_revisions()[0]


def check_schema_current(database: Database) -> None:
    with database.begin_read() as connection:
        revision = _get_current_revision(connection)
    if revision != _list_revisions()[0]:
        raise Unavailable(
            f"the schema is at {revision}, expected {_list_revisions()[0]}: run `monteq migrate`"
        )


def check_database_exists(database: Database) -> None:
    """Reject a missing database, so that a command does not create one at a mistaken location."""
    if database.sqlite_path is None or database.sqlite_path.is_file():
        with database.begin_read() as connection:
            if _get_current_revision(connection):
                return
    raise InvalidInput(
        f"there is no Monteq database at {database.location}: pass the service's URL as "
        "--database-url, or create one with `monteq migrate`"
    )


def _get_current_revision(connection: Connection) -> str | None:
    """Return the schema revision, or None if the database has no Monteq tables."""
    heads = MigrationContext.configure(connection).get_current_heads()
    if not heads:
        return None
    if len(heads) > 1 or not inspect(connection).has_table(cursors.name):
        raise Unavailable(
            f"the table alembic_version is another application's: {_DEDICATED_DATABASE_HINT}"
        )
    if heads[0] not in _list_revisions():
        raise Unavailable(f"the database is from a newer Monteq (schema {heads[0]}): upgrade")
    return heads[0]


def _check_can_create_tables(connection: Connection) -> None:
    if conflicting_names := sorted(metadata.tables.keys() & inspect(connection).get_table_names()):
        raise Unavailable(
            f"the table {conflicting_names[0]} is another application's: {_DEDICATED_DATABASE_HINT}"
        )
    if connection.dialect.name == "sqlite":
        return
    encoding, may_create = connection.exec_driver_sql(
        "SELECT current_setting('server_encoding'), has_schema_privilege(current_schema, 'CREATE')"
    ).one()
    # SQL_ASCII stores arbitrary bytes, including UTF-8.
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise Unavailable(
            f"the database's encoding is {encoding}, which cannot store every label: create one "
            "with `createdb --encoding=UTF8 --template=template0`"
        )
    if not may_create:
        raise Unavailable(
            "this role may not create tables: make it the database's owner, or "
            "`GRANT CREATE ON SCHEMA public` to it"
        )


@cache
def _list_revisions() -> list[str]:
    """List the known schema revisions, newest first."""
    return [script.revision for script in ScriptDirectory(MIGRATIONS_DIRECTORY).walk_revisions()]
