"""The service behind PgBouncer in transaction pooling mode."""

import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tests.faults.cluster import Cluster
from tests.faults.random_kills import kill_under_load
from tests.faults.suspension_points import LARGE_BATCH_STEPS
from tests.support.postgres import PASSWORD, USER
from tests.support.processes import Process, find_free_port, wait_until
from tests.support.programs import require_program

SESSIONS = 3  # far fewer than the connections to the pooler, and one more than the workers


@contextmanager
def _run_pgbouncer(postgres):
    """Start PgBouncer and yield its port."""
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
    program, port = (
        require_program(shutil.which("pgbouncer", path=path), "PgBouncer"),
        find_free_port(),
    )
    with tempfile.TemporaryDirectory() as directory:
        if USER:
            shutil.chown(directory, USER)
        Path(directory, "users").write_text(f'"monteq" "{PASSWORD}"\n')
        Path(directory, "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\n"
            f"pool_mode = transaction\ndefault_pool_size = {SESSIONS}\nserver_round_robin = 1\n"
        )
        as_user = ["--user", USER] if USER else []
        with Process([program, *as_user, "pgbouncer.ini"], cwd=directory) as pooler:
            wait_until(lambda: "process up" in pooler.output or pooler.popen.poll() is not None)
            assert pooler.popen.poll() is None, pooler.output
            yield port


def test_migration_ingest_compaction_and_kills_work_in_transaction_mode(postgres, tracker):
    direct = postgres.create_database()
    with (
        _run_pgbouncer(postgres) as port,
        Cluster(direct.replace(f":{postgres.port}/", f":{port}/")) as cluster,
    ):
        cluster.add_api()
        cluster.add_api(no_worker=True)
        cluster.add_worker()
        cluster.wait_until_ready()
        assert sum("migrated the database" in process.output for process in cluster.processes) == 1
        learners = [tracker.create_learner(cluster.clients[0], variant) for variant in range(3)]
        for _ in range(12):
            tracker.apply_new_batch(cluster.clients[1], learners[0], LARGE_BATCH_STEPS)
        for target_process in cluster.processes:
            kill_under_load(cluster, tracker, learners, target_process)
        tracker.assert_consistent(*cluster.clients)
        cluster.assert_no_tracebacks()

        with psycopg.connect(direct) as connection:
            assert connection.execute("SELECT max(snapshot_version) FROM cursors").fetchone()[0]
        # No setting or prepared statement outlives its transaction and leaks to the next client.
        for _ in range(SESSIONS):
            with cluster.connect() as connection:
                leaked = connection.execute(
                    "SELECT name FROM pg_settings WHERE source = 'session' AND name ~ 'timeout' "
                    "UNION SELECT name FROM pg_prepared_statements"
                )
                assert leaked.fetchall() == []
