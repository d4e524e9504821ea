"""One cluster on each database, shared because processes are slow to start."""

import shutil
from contextlib import contextmanager

import psycopg
import pytest

from tests.faults.batch_tracker import BatchTracker
from tests.faults.cluster import MAX_BACKLOG_BATCHES, MAX_INCOMING_BYTES, Cluster
from tests.faults.disk import Disk
from tests.support.postgres import USER, Postgres, find_postgres_bin_directory
from tests.support.programs import require_program


@contextmanager
def _start_cluster(database_url, disk):
    """Two workers and two APIs. The second API has no cache, so it reads the stored state."""
    with Cluster(database_url) as cluster:
        cluster.disk = disk
        cluster.add_api(no_worker=True, stalled_body_seconds=3600)
        cluster.add_api(
            no_worker=True,
            stalled_body_seconds=3600,
            cache_bytes=1,
            max_backlog_batches=MAX_BACKLOG_BATCHES,
            max_incoming_bytes=MAX_INCOMING_BYTES,
        )
        cluster.add_worker()
        cluster.add_worker()
        yield cluster


@contextmanager
def _use_cluster(cluster):
    cluster.wait_until_ready()
    yield cluster
    cluster.wait_until_ready()
    cluster.assert_no_tracebacks()


@pytest.fixture(scope="package")
def shared_sqlite():
    with Disk() as disk, _start_cluster(f"sqlite:///{disk.directory}/monteq.db", disk) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def shared_postgres():
    """On a Postgres of its own, which tests may stop."""
    require_program(find_postgres_bin_directory(), "Postgres")
    with Disk() as disk, Postgres() as postgres:
        if USER:
            shutil.chown(disk.directory, USER)
        with psycopg.connect(postgres.get_url(), autocommit=True) as connection:
            connection.execute(f"CREATE TABLESPACE small LOCATION '{disk.directory}'")
            connection.execute("CREATE DATABASE faults TABLESPACE small")
        with _start_cluster(postgres.get_url("faults"), disk) as cluster:
            cluster.postgres = postgres
            yield cluster


@pytest.fixture
def sqlite_cluster(shared_sqlite):
    with _use_cluster(shared_sqlite) as cluster:
        yield cluster


@pytest.fixture
def postgres_cluster(shared_postgres):
    with _use_cluster(shared_postgres) as cluster:
        yield cluster


@pytest.fixture(params=["sqlite", "postgres"])
def cluster(request):
    return request.getfixturevalue(f"{request.param}_cluster")


@pytest.fixture
def tracker(sqlite_api):
    return BatchTracker(sqlite_api)
