"""Concurrent requests, starts and reads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from tests.faults.batch_tracker import TIMEOUT_SECONDS
from tests.faults.cluster import Cluster
from tests.faults.forkserver import ForkServerMixin
from tests.faults.suspension_points import LARGE_BATCH_STEPS, build_learner_condition
from tests.support.api import Learner
from tests.support.processes import MONTEQ_EXECUTABLE, Process, build_environment, wait_until

MIGRATION_LOCK = 0x6D6F6E74, 0


class _ForkedProcess(ForkServerMixin, Process):
    pass


def test_fifty_posts_with_one_key_make_one_batch(cluster, tracker):
    learner, barrier = tracker.create_learner(cluster.clients[0]), threading.Barrier(50)
    batch = tracker.make_batch(learner)

    def post(number):
        barrier.wait(TIMEOUT_SECONDS)
        return tracker.post_with_retries(batch, cluster.clients[number % 2])

    with ThreadPoolExecutor(50) as clients:
        assert list(clients.map(post, range(50))) == [1] * 50
    tracker.assert_consistent(*cluster.clients)


def test_eight_first_starts_at_once_migrate_once(database_url):
    with Cluster(database_url) as cluster, ExitStack() as stack:
        # Hold the migration lock, or the first process would finish before the others start.
        lock = f"SELECT pg_advisory_lock{MIGRATION_LOCK}"
        with cluster.open_transaction("BEGIN IMMEDIATE" if cluster.is_sqlite else lock) as holder:
            command, env = (
                [MONTEQ_EXECUTABLE, "migrate"],
                build_environment(database_url=database_url),
            )
            processes = [stack.enter_context(_ForkedProcess(command, env)) for _ in range(8)]
            if cluster.is_sqlite:
                for process in processes:
                    process.wait_for_log_event("waiting for the database")
            else:
                waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
                wait_until(lambda: holder.execute(waiting).fetchone() == (8,), TIMEOUT_SECONDS)
        assert [process.popen.wait(TIMEOUT_SECONDS) for process in processes] == [0] * 8
        assert sum("migrated the database" in process.output for process in processes) == 1


def test_apis_agree_on_each_version_across_compactions(cluster, tracker):
    """One API applies deltas, then misses two compactions. The other reloads on every read."""
    follower, uncached = cluster.clients
    learner, done, tables_by_version = (
        tracker.create_learner(follower, variant=1),
        threading.Event(),
        {},
    )

    def read_version(http):
        table = Learner(http, learner.name).get("q", limit=100)
        assert tables_by_version.setdefault(table["version"], repr(table)) == repr(table)
        return table["version"]

    def read_until_done(http):
        versions = [read_version(http)]
        while not done.wait(0.02):
            versions.append(read_version(http))
        assert versions == sorted(versions)

    def compact_twice():
        query = f"SELECT snapshot_version FROM cursors WHERE {build_learner_condition(learner)}"
        snapshots = set()
        with cluster.open_scalar_reader() as query_scalar:
            for _ in range(200):
                tracker.apply_new_batch(uncached, learner, LARGE_BATCH_STEPS)
                snapshots.add(query_scalar(query))
                if len(snapshots - {None}) > 2:
                    return
        raise AssertionError("the deltas were not compacted")

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read_until_done, http) for http in (follower, follower, uncached)]
        try:
            compact_twice()
        finally:
            done.set()
    for reader in readers:
        reader.result()
    compact_twice()
    tracker.assert_consistent(follower, uncached)
