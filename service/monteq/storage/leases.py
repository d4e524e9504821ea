"""Per-learner leases, which exclude other workers until the holder finishes, dies or stalls.

A lease only avoids duplicate work: the commit's condition on the cursor ensures correctness.
SQLite has one host and usually one worker, so there every lease is granted.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sqlalchemy import Connection, exc, func, select

from monteq.storage.database import POSTGRES_BEGIN, TIMEOUT_SECONDS, Database

RENEWAL_INTERVAL_SECONDS = TIMEOUT_SECONDS / 4


class Lease:
    """An advisory lock that expires when its connection has been idle for TIMEOUT_SECONDS."""

    def __init__(self, connection: Connection | None) -> None:
        self._connection = connection

    @contextmanager
    def keep_alive(self) -> Iterator[None]:
        """Renew the lease during a computation. Do not wrap queries, which could hang forever."""
        if self._connection is None:
            yield
            return
        stopped = threading.Event()
        thread = threading.Thread(
            target=_renew_lease, args=(self._connection, stopped), daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()


@contextmanager
def acquire_lease(database: Database, learner_id: int) -> Iterator[Lease | None]:
    """Yield the lease, or None if another worker holds it."""
    if database.is_sqlite:
        yield Lease(None)
        return
    with database.connect() as connection:
        connection.exec_driver_sql(POSTGRES_BEGIN)
        is_acquired = connection.scalar(select(func.pg_try_advisory_xact_lock(learner_id)))
        yield Lease(connection) if is_acquired else None
        with suppress(exc.DBAPIError):  # an expired lease does not invalidate the job
            connection.rollback()


def _renew_lease(connection: Connection, stopped: threading.Event) -> None:
    with suppress(exc.DBAPIError):
        while not stopped.wait(RENEWAL_INTERVAL_SECONDS):
            connection.exec_driver_sql("SELECT 1")
