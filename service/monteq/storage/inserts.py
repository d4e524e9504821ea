"""INSERT statements that differ between SQLite and Postgres."""

from functools import cache
from typing import Any

from sqlalchemy import ARRAY, Connection, Insert, Table, bindparam, func, insert, select
from sqlalchemy.dialects import postgresql, sqlite

_MIN_ROWS_FOR_ARRAY_INSERT = 6


def insert_rows(
    connection: Connection, table: Table, rows: list[dict[str, Any]], *, small: bool
) -> None:
    """Insert rows that have a value for every column.

    Postgres plans one statement per row unless it gets arrays. Arrays are sent as text, so they
    are used only if the values are `small`.
    """
    if small and len(rows) >= _MIN_ROWS_FOR_ARRAY_INSERT and connection.dialect.name != "sqlite":
        arrays = {f"{column.name}s": [row[column.name] for row in rows] for column in table.columns}
        connection.execute(_build_array_insert(table), arrays)
    else:
        connection.execute(_build_insert(table), rows)


_build_insert = cache(insert)


@cache
def _build_array_insert(table: Table) -> Insert:
    arrays = (bindparam(f"{column.name}s", type_=ARRAY(column.type)) for column in table.columns)
    return insert(table).from_select(table.columns.keys(), select(*map(func.unnest, arrays)))


def build_insert_if_absent(connection: Connection, table: Table) -> Insert:
    return _build_dialect_insert_if_absent(connection.dialect.name, table)


@cache
def _build_dialect_insert_if_absent(dialect_name: str, table: Table) -> Insert:
    dialect = sqlite if dialect_name == "sqlite" else postgresql
    statement: Insert = dialect.insert(table).on_conflict_do_nothing()
    return statement
