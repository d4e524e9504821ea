"""Server and database fixtures. Tests that use `api` or `database_url` run on both databases."""

import os
from contextlib import contextmanager

import pytest
from hypothesis import settings

from tests.support.api import Api
from tests.support.postgres import Postgres, find_postgres_bin_directory
from tests.support.processes import Server
from tests.support.programs import require_program

# Servers inherit these variables. Numba does no bounds checking by default.
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

DATABASES = ["sqlite", "postgres"]


@pytest.fixture(scope="session")
def postgres():
    require_program(find_postgres_bin_directory(), "Postgres")
    with Postgres() as cluster:
        yield cluster


@pytest.fixture(params=DATABASES)
def database_url(request, tmp_path):
    """An empty database, for tests that start their own processes."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres").create_database()
    return f"sqlite:///{tmp_path}/monteq.db"


@contextmanager
def _run_shared_server(database_url):
    with Server(database_url) as server:
        server.wait_for_log_event("listening")
        yield server
        assert "Traceback" not in server.output, server.output[-5000:]


@pytest.fixture(scope="session")
def sqlite_server(tmp_path_factory):
    with _run_shared_server(f"sqlite:///{tmp_path_factory.mktemp('shared')}/monteq.db") as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server(postgres):
    with _run_shared_server(postgres.create_database()) as server:
        yield server


@pytest.fixture(params=DATABASES)
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture
def api(server):
    with server.create_http_client() as http:
        yield Api(http)


@pytest.fixture
def sqlite_api(sqlite_server):
    """An SQLite-only `api`, for slow numerical tests that do not depend on the database."""
    with sqlite_server.create_http_client() as http:
        yield Api(http)
