"""Adds this release's test databases: `python -m tests.storage.release_databases`.

Each has the responses that the release gave on opening it, and after one more batch.
The files of earlier releases never change.
"""

import gzip
import json
import sqlite3
import subprocess
import tempfile
import tomllib
from contextlib import closing
from pathlib import Path

import pyarrow as pa

from tests.faults.forkserver import ForkServerMixin
from tests.faults.startup_hooks import set_small_chunk_size
from tests.storage import sample_database
from tests.support.api import Api, Learner, expect_success
from tests.support.postgres import Postgres, find_postgres_bin_directory
from tests.support.processes import MONTEQ_EXECUTABLE, Server, build_environment

DATABASE_DIRECTORY = Path(__file__).with_name("databases")
LEARNED_ROUTES = "/q", "/values", "/policy", "/history", "/evaluation"


class _SmallChunkServer(ForkServerMixin, Server):
    startup_hook = set_small_chunk_size


def fetch_response(http, path):
    response = http.get(path)
    if path.endswith("/episodes"):
        table = pa.ipc.open_stream(response.content).read_all()
        return {name: json.dumps(column) for name, column in table.to_pydict().items()}
    return expect_success(response)


def wait_for_backlogs(http):
    for learner in expect_success(http.get("/v1/learners"))["learners"]:
        Learner(http, learner["name"]).get("history", min_version=learner["accepted"], wait=120)


def build_auth_header(key):
    return {"Authorization": f"Bearer {key}"}


def dump_database(url):
    if url.startswith("sqlite"):
        file = Path(url.removeprefix("sqlite:///"))
        with closing(sqlite3.connect(file)) as database:
            for table in "snapshots", "delta_pieces", "taught_batches":
                assert database.execute(f"SELECT count(*) FROM {table}").fetchone() > (0,), table
            database.execute("VACUUM")
        return file.read_bytes()
    script = subprocess.check_output([find_postgres_bin_directory() / "pg_dump", "--no-owner", url])
    # An older psql does not know these two commands.
    meta_commands = b"\\restrict", b"\\unrestrict"
    return b"".join(line for line in script.splitlines(True) if not line.startswith(meta_commands))


def restore_database(content, url):
    if url.startswith("sqlite"):
        Path(url.removeprefix("sqlite:///")).write_bytes(content)
    else:
        command = [
            find_postgres_bin_directory() / "psql",
            "--no-psqlrc",
            "--set=ON_ERROR_STOP=1",
            url,
        ]
        subprocess.run(command, input=content, stdout=subprocess.DEVNULL, check=True)


def _build_database(url):
    """Return the database's dump, and a record of its API keys and responses."""
    subprocess.run(
        [MONTEQ_EXECUTABLE, "migrate"], env=build_environment(database_url=url), check=True
    )
    keys = {
        role: subprocess.check_output(
            [MONTEQ_EXECUTABLE, "keys", "create", role, "--role", role],
            env=build_environment(database_url=url),
            text=True,
        ).strip()
        for role in ("read", "write", "admin")
    }
    with _SmallChunkServer(url) as server, server.create_http_client() as http:
        paths = sample_database.populate_database(Api(http))
    with Server(url, no_worker=True) as server, server.create_http_client() as http:
        sample_database.create_backlog(http)
    content = dump_database(url)

    with Server(url) as server, server.create_http_client() as http:
        wait_for_backlogs(http)
        learners = expect_success(http.get("/v1/learners"))["learners"]
        learner_paths = [f"/v1/learners/{learner['name']}" for learner in learners]
        learned_paths = [
            learner_path + route for learner_path in learner_paths for route in LEARNED_ROUTES
        ]
        behaviors = [f"{learner_path}/policy?kind=behavior" for learner_path in learner_paths]
        learned_paths += [path for path in behaviors if http.get(path).status_code != 422]
        paths += [
            *learner_paths,
            *(f"{learner_path}/batches?limit=3" for learner_path in learner_paths),
            *learned_paths,
        ]
        opened = {path: fetch_response(http, path) for path in paths}
        extra_batches = {
            learner["name"]: sample_database.generate_extra_batch(learner["mdp"])
            for learner in learners
        }
        for name, episodes in extra_batches.items():
            Learner(http, name).post(episodes)
        later = {path: fetch_response(http, path) for path in learned_paths}
    return content, {"keys": keys, "opened": opened, "more": extra_batches, "later": later}


def main():
    project = tomllib.loads((DATABASE_DIRECTORY.parents[2] / "pyproject.toml").read_text())[
        "project"
    ]
    with tempfile.TemporaryDirectory() as directory, Postgres() as postgres:
        urls = {
            "sqlite": f"sqlite:///{directory}/monteq.db",
            "postgres": postgres.create_database(),
        }
        databases = {dialect: _build_database(url) for dialect, url in urls.items()}
    for dialect, (content, record) in databases.items():
        for suffix, data in ("dump", content), ("json", json.dumps(record).encode()):
            with gzip.open(
                DATABASE_DIRECTORY / f"{project['version']}-{dialect}.{suffix}.gz", "xb"
            ) as file:
                file.write(data)


if __name__ == "__main__":
    main()
