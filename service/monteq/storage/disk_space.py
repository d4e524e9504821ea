"""Checks, reserves and releases space on the database's disk."""

import sqlite3
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from sqlalchemy import Connection

from monteq.errors import Unavailable
from monteq.storage.database import JOURNAL_BYTES, PAGE_BYTES, Database

MIN_FREE_BYTES = 2**20  # with less, the disk counts as full
# Pages released per transaction. Moving a page writes two to the journal, so the second count is
# the fallback for a full disk, on which the journal cannot grow.
_VACUUM_PAGE_COUNTS = 1024, JOURNAL_BYTES // PAGE_BYTES // 3


def check_writable(database: Database) -> None:
    """Raise Unavailable unless a test write succeeds. The write is rolled back."""
    with database.connect() as connection:
        if database.sqlite_path:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            connection.exec_driver_sql("UPDATE alembic_version SET version_num = 'trial'")
            _allocate_journal(database.sqlite_path)
            _check_free_space(connection, database.sqlite_path)
        else:
            connection.exec_driver_sql("UPDATE logs SET accepted = 0 WHERE false")
            # Postgres does not report free space, and a test write is too costly for every probe.
            if database.is_disk_full:
                connection.exec_driver_sql(
                    "BEGIN; CREATE TABLE monteq_trial AS "
                    f"SELECT repeat('x', 1000) FROM generate_series(1, {MIN_FREE_BYTES // 1000})"
                )
                database.is_disk_full = False


def _allocate_journal(path: Path) -> None:
    """Preallocate the persistent journal, which SQLite needs even for a DELETE.

    The caller holds the write lock and has written, so the journal exists and is not shared.
    """
    with suppress(OSError), Path(f"{path}-journal").open("r+b") as journal:
        journal.write(bytes(max(0, JOURNAL_BYTES - journal.seek(0, 2))))


def _check_free_space(connection: Connection, path: Path) -> None:
    if _count_free_pages(connection) * PAGE_BYTES < MIN_FREE_BYTES:
        try:
            with TemporaryFile(dir=path.parent) as test_file:
                test_file.write(bytes(MIN_FREE_BYTES))
        except OSError as error:
            raise Unavailable(f"the database cannot grow: {error.strerror}") from None


def release_free_pages(database: Database) -> None:
    """Return SQLite's free pages to the file system. Postgres has autovacuum."""
    for page_count in _VACUUM_PAGE_COUNTS if database.sqlite_path else ():
        with suppress(sqlite3.OperationalError):  # locked or full: the pages are still reused
            while _run_incremental_vacuum(database, page_count):
                pass


def _run_incremental_vacuum(database: Database, page_count: int) -> bool:
    """Release up to `page_count` pages. Return whether another call could release more."""
    with database.connect() as connection:
        initial_count = _count_free_pages(connection)
        # The driver's `execute` would release only one page.
        driver: Any = connection.connection.driver_connection
        driver.executescript(f"PRAGMA incremental_vacuum({page_count})")
        return _count_free_pages(connection) not in (0, initial_count)


def _count_free_pages(connection: Connection) -> int:
    return int(connection.exec_driver_sql("PRAGMA freelist_count").scalar_one())
