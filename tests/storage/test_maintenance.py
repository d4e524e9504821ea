"""Migrations, backups, pruning and metrics."""

import random
import subprocess
import threading
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from prometheus_client.parser import text_string_to_metric_families

from monteq.errors import Unavailable
from monteq.storage.backup import create_backup
from monteq.storage.database import Database
from monteq.storage.migration import check_schema_current, migrate_database
from monteq.storage.schema import metadata
from tests.faults.cluster import ApiProcess
from tests.support.api import Api, Learner, expect_problem, expect_success, make_episode
from tests.support.postgres import find_postgres_bin_directory
from tests.support.processes import MONTEQ_EXECUTABLE, Server, build_environment, wait_until
from tests.support.random_logs import generate_episodes


@pytest.fixture
def database(database_url):
    opened = Database(database_url)
    yield opened
    opened.close()


def test_migrations_create_the_declared_schema(database):
    with pytest.raises(Unavailable, match="monteq migrate"):
        check_schema_current(database)
    assert migrate_database(database)
    assert not migrate_database(database)
    with database.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_database_of_newer_release_is_rejected(database):
    migrate_database(database)
    with database.begin_write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(Unavailable, match="newer Monteq"):
        migrate_database(database)


def back_up_and_restore(request, database_url, file):
    """Run the documented commands. Return the URL of the restored database."""
    if database_url.startswith("sqlite"):
        env = build_environment(database_url=database_url)
        subprocess.run(
            [MONTEQ_EXECUTABLE, "backup", file], env=env, check=True, capture_output=True
        )
        return f"sqlite:///{file}"
    copy = request.getfixturevalue("postgres").create_database()
    subprocess.run(
        [
            find_postgres_bin_directory() / "pg_dump",
            "--format=custom",
            "--file",
            file,
            database_url,
        ],
        check=True,
    )
    subprocess.run(
        [find_postgres_bin_directory() / "pg_restore", "--dbname", copy, file], check=True
    )
    return copy


def test_backup_under_load_restores_a_prefix_of_the_log(request, database_url, tmp_path):
    sent, done = [], threading.Event()

    def post_until_done():
        rng = random.Random(0)
        while not done.wait(0.01):
            batch = generate_episodes(rng, 2)
            wait_until(lambda batch=batch: learner.try_post(batch, key=str(len(sent))).is_success)
            sent.append(batch)

    with Server(database_url) as server, server.create_http_client() as http:
        api = Api(http)
        learner = api.create_learner(mdp := api.create_mdp(4, 3, 0.9))
        (poster := threading.Thread(target=post_until_done)).start()
        try:
            acknowledged = learner.get("q", min_version=5, wait=120)["version"]
            copy = back_up_and_restore(request, database_url, tmp_path / "backup")
        finally:
            done.set()
            poster.join()

    with Server(copy) as server, server.create_http_client() as http:
        restored, reference = Learner(http, learner.name), Api(http).create_learner(mdp)
        restored_count = restored.get()["accepted"]
        assert restored_count >= acknowledged
        reference.post([episode for batch in sent[:restored_count] for episode in batch])
        assert restored.get_tables(min_version=restored_count, wait=120) == reference.get_tables()


def test_pruning_frees_the_episodes_and_keeps_tables_receipts_and_keys(api):
    learner = api.create_learner(mdp := api.create_mdp())
    for number in range(3):
        learner.post([make_episode([0], [0], [number])], key=str(number))
    tables, size = learner.get_tables(), learner.get()["stored_bytes"]
    status = expect_success(api.http.post(f"{learner.path}/prune", json={"through": 2}))
    assert status["pruned_through"] == 2
    assert 0 < status["stored_bytes"] < size / 2
    assert learner.get_tables() == tables
    assert learner.post([make_episode([0], [0], [0])], key="0")["sequence"] == 1
    assert (
        "pruned"
        in expect_problem(api.http.get(f"{learner.path}/batches/2/episodes"), 404)["detail"]
    )
    assert (
        "1 to 2 were pruned"
        in expect_problem(api.try_create_learner(mdp, replay={"learner": learner.name}))["detail"]
    )
    rest = api.create_learner(mdp, replay={"learner": learner.name, "exclude": [[1, 2]]})
    assert rest.get("q")["q"][0][0] == 2


def test_pruning_shrinks_a_sqlite_file_spares_the_backlog_and_metrics_count_steps(tmp_path):
    rng, file = random.Random(0), Path(tmp_path, "monteq.db")
    incompressible_batch = [
        make_episode([0] * 50_000, [0] * 50_000, [rng.random() for _ in range(50_000)])
    ]
    with Server(f"sqlite:///{file}") as server, server.create_http_client() as http:
        learner = Api(http).create_learner(Api(http).create_mdp())
        for _ in range(4):
            learner.post(incompressible_batch)

        def get_metric_samples():
            families = text_string_to_metric_families(http.get("/metrics").text)
            return {sample.name: sample.value for family in families for sample in family.samples}

        wait_until(lambda: get_metric_samples()["monteq_steps_applied_total"] == 200_000)
        assert get_metric_samples()["monteq_steps_accepted_total"] == 200_000
        assert get_metric_samples()["monteq_backlog_age_seconds"] == 0

    with Server(f"sqlite:///{file}", no_worker=True) as server, server.create_http_client() as http:
        expect_success(Learner(http, learner.name).try_post([make_episode([0], [0], [1])]))
        assert get_metric_samples()["monteq_backlog_age_seconds"] > 0
        before = file.stat().st_size
        status = expect_success(http.post(f"{learner.path}/prune", json={"through": 99}))
        assert status["pruned_through"] == 4
        assert file.stat().st_size < before - 1_400_000


def test_etag_from_before_restore_does_not_match_another_batch(tmp_path):
    restored_url, headers = f"sqlite:///{tmp_path}/copy.db", []
    for url, action in (f"sqlite:///{tmp_path}/monteq.db", 0), (restored_url, 1):
        with ApiProcess(url) as process:
            process.wait_until_ready()
            api = Api(process.client)
            if not headers:
                name = api.create_learner(api.create_mdp()).name
                with closing(Database(url)) as database:
                    create_backup(database, tmp_path / "copy.db")
            Learner(api.http, name).post([make_episode([0], [action], [1])])
            response = api.http.get(f"/v1/learners/{name}/policy", headers=headers)
            assert expect_success(response)["greedy"][0] == action
            headers.append(("If-None-Match", response.headers["ETag"]))
