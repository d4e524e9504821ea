"""Connections and transactions, on SQLite and on Postgres."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import structlog
from sqlalchemy import URL, Connection, create_engine, event, exc, func, select

from monteq.errors import InvalidInput, Unavailable
from monteq.storage.database_url import parse_postgres_options, parse_sqlite_path

TIMEOUT_SECONDS = 5  # for a lock, a connection, or a peer that stalls inside a transaction
PAGE_BYTES, JOURNAL_BYTES = 2**13, 2**22  # of SQLite

_SQLITE_PRAGMAS = (
    f"page_size = {PAGE_BYTES}",
    # The SQLite versions bundled with most Python builds can lose commits in WAL mode.
    "journal_mode = PERSIST",
    f"journal_size_limit = {JOURNAL_BYTES}",
    "temp_store = MEMORY",  # so that a DELETE needs no temporary file on a full disk
    "synchronous = FULL",
    "fullfsync = ON",
    "foreign_keys = ON",
    # Debian's build would otherwise write zeros over every blob that is deleted.
    "secure_delete = FAST",
)
# LOCAL, because a pooler assigns the session to another client after each transaction.
POSTGRES_BEGIN = (
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = on; "
    f"SET LOCAL idle_in_transaction_session_timeout = '{TIMEOUT_SECONDS}s'; "
    f"SET LOCAL lock_timeout = '{TIMEOUT_SECONDS + 2}s'"
)
_POSTGRES_REQUIRED_OPTIONS = {
    "prepare_threshold": None,  # poolers lose prepared statements
    "client_encoding": "utf8",  # regardless of the server's encoding
}
_POSTGRES_DEFAULT_OPTIONS = {
    "fallback_application_name": "monteq",
    # Without these, an unreachable host is detected only after up to two hours.
    "keepalives_idle": TIMEOUT_SECONDS,
    "keepalives_interval": TIMEOUT_SECONDS,
    "keepalives_count": 2,
    "tcp_user_timeout": 3000 * TIMEOUT_SECONDS,
}
# A peer that stalls while sending a statement does not count as idle, so no Postgres timeout ever
# releases its locks.
_TERMINATE_STALLED_WRITERS = f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user
        AND application_name = current_setting('application_name')
        AND backend_xid IS NOT NULL AND wait_event = 'ClientRead'
        AND query_start < now() - interval '{TIMEOUT_SECONDS} s'
"""
# Execution options for queries of large blobs, which Postgres otherwise sends in hexadecimal.
BINARY_RESULT_OPTIONS = {"binary": True}
_LOCK_NOT_AVAILABLE, _DISK_FULL = "55P03", "53100"
_INSUFFICIENT_PRIVILEGE, _UNTRANSLATABLE_CHARACTER = "42501", "22P05"
_CONNECTION_ERRORS = exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError


class DatabaseLockedError(Unavailable):
    """Another process holds a lock on the SQLite file."""


class Database:
    """A connection pool in autocommit mode. Transactions begin and end by explicit SQL."""

    def __init__(self, url: str) -> None:
        self.sqlite_path = parse_sqlite_path(url)
        self.is_sqlite = self.sqlite_path is not None
        self.is_disk_full = False
        self._checkout_lock = threading.Lock()
        engine_options: dict[str, Any] = {
            "isolation_level": "AUTOCOMMIT",
            "pool_timeout": TIMEOUT_SECONDS,
            "hide_parameters": True,
        }
        if self.sqlite_path:
            self.location = str(self.sqlite_path)
            # With one connection, threads queue for it instead of polling the file lock.
            self._engine = create_engine(
                URL.create("sqlite", database=self.location),
                pool_size=1,
                max_overflow=0,
                connect_args={"timeout": 2},
                **engine_options,
            )
            event.listen(self._engine, "connect", _configure_sqlite)
        else:
            url_options = parse_postgres_options(url)
            self.location = (
                f"{url_options.get('dbname', '')} on {url_options.get('host', 'the default host')}"
            )
            timeout = {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", TIMEOUT_SECONDS)}
            self._engine = create_engine(
                "postgresql+psycopg://",
                pool_size=4,
                max_overflow=12,
                connect_args=_POSTGRES_DEFAULT_OPTIONS
                | timeout
                | url_options
                | _POSTGRES_REQUIRED_OPTIONS,
                **engine_options,
            )
            event.listen(self._engine, "do_execute", _request_binary_results)

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        """Yield an autocommit connection. An explicit transaction left open is rolled back."""
        try:
            with (
                self._connect_with_lock()
                if self.is_sqlite
                else self._engine.connect() as connection
            ):
                yield connection
        except (exc.DBAPIError, exc.TimeoutError) as error:
            cause = getattr(error, "orig", "all connections are busy")
            sqlstate, summary = getattr(cause, "sqlstate", None), str(cause).strip().split("\n")[0]
            if sqlstate == _UNTRANSLATABLE_CHARACTER:
                raise InvalidInput(f"the database cannot store this text: {summary}") from None
            if not isinstance(error, _CONNECTION_ERRORS) and sqlstate != _INSUFFICIENT_PRIVILEGE:
                raise
            if sqlstate == _LOCK_NOT_AVAILABLE:
                with suppress(*_CONNECTION_ERRORS), self._engine.connect() as connection:
                    connection.exec_driver_sql(_TERMINATE_STALLED_WRITERS)
            self.is_disk_full |= sqlstate == _DISK_FULL
            is_locked = getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            error_class = DatabaseLockedError if is_locked else Unavailable
            raise error_class(
                f"the database is not available: {summary} ({self.location})"
            ) from None

    def _connect_with_lock(self) -> Connection:
        """Check out fairly: the pool alone lets the releasing thread reacquire the connection."""
        if not self._checkout_lock.acquire(timeout=TIMEOUT_SECONDS):
            raise exc.TimeoutError
        try:
            return self._engine.connect()
        finally:
            self._checkout_lock.release()

    @contextmanager
    def begin_read(self) -> Iterator[Connection]:
        """Begin a read transaction with snapshot isolation."""
        with self.connect() as connection:
            mode = "" if self.is_sqlite else " ISOLATION LEVEL REPEATABLE READ READ ONLY"
            connection.exec_driver_sql(f"BEGIN{mode}")
            yield connection

    @contextmanager
    def begin_write(self) -> Iterator[Connection]:
        """Begin a write transaction that is committed durably on exit."""
        with self.connect() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if self.is_sqlite else POSTGRES_BEGIN)
            yield connection
            connection.exec_driver_sql("COMMIT")

    @contextmanager
    def begin_exclusive_write(self) -> Iterator[Connection]:
        """Begin a write transaction that excludes every other exclusive one, in any process."""
        with self.begin_write() as connection:
            if not self.is_sqlite:
                connection.exec_driver_sql(
                    "SET LOCAL lock_timeout = 0; "
                    "SET LOCAL idle_in_transaction_session_timeout = '60s'"
                )
                connection.execute(select(func.pg_advisory_xact_lock(0x6D6F6E74, 0)))
            yield connection


def retry_while_locked[Result](operation: Callable[[], Result]) -> Result:
    """Call `operation` until the SQLite file is not locked, as it is while a peer migrates."""
    while True:
        try:
            return operation()
        except DatabaseLockedError as error:
            structlog.get_logger().warning("waiting for the database", reason=str(error))
            time.sleep(0.1)


def _configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    for pragma in _SQLITE_PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")
    if connection.execute("PRAGMA page_count").fetchone() == (0,):
        connection.execute("PRAGMA auto_vacuum = INCREMENTAL")  # only possible in an empty database


def _request_binary_results(cursor: Any, _sql: str, _values: object, context: Any) -> None:
    if context is not None and context.execution_options.get("binary"):
        cursor.format = 1  # psycopg.pq.Format.BINARY
