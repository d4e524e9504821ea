"""Processes that are suspended for a while and then resume."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from monteq.storage import leases
from monteq.storage.database import Database
from tests.faults.batch_tracker import TIMEOUT_SECONDS, create_tracked_learner
from tests.faults.cluster import ApiProcess
from tests.faults.stalling_proxy import StallingProxy
from tests.faults.suspension_points import (
    LARGE_BATCH_STEPS,
    suspend_before_commit,
    suspend_during_compaction,
)
from tests.support.api import expect_success
from tests.support.processes import wait_until


def test_worker_resumed_after_takeover_commits_nothing_stale(cluster, tracker):
    http, (suspended_worker, successor) = cluster.clients[0], cluster.workers
    learner, other = tracker.create_learner(http), tracker.create_learner(http)
    suspend_before_commit(cluster, tracker, suspended_worker, learner)
    # The successor takes both batches at once, so the stale delta's key is still free.
    tracker.post_new_batch(http, learner)
    successor.resume()
    tracker.apply_new_batch(http, learner)
    cluster.suspend_outside_transaction(successor)
    before = expect_success(http.get(learner.path))

    suspended_worker.resume()
    tracker.apply_new_batch(http, other)  # it has finished its stale job
    assert expect_success(http.get(learner.path)) == before
    tracker.apply_new_batch(http, learner)
    tracker.assert_consistent(*cluster.clients)


def test_lease_is_renewed_during_long_job(postgres, monkeypatch):
    monkeypatch.setattr(leases, "POSTGRES_BEGIN", leases.POSTGRES_BEGIN.replace("5s", "2s"))
    monkeypatch.setattr(leases, "RENEWAL_INTERVAL_SECONDS", 0.2)
    with closing(Database(postgres.create_database())) as database:
        with leases.acquire_lease(database, 1) as first, first.keep_alive():
            time.sleep(2.5)
            with leases.acquire_lease(database, 1) as second:
                assert second is None
        with leases.acquire_lease(database, 1) as third:
            assert third


def _recreate_learner(cluster, tracker, learner):
    http = cluster.clients[0]
    cluster.clients[1].delete(learner.path).raise_for_status()
    del tracker.acknowledged[learner]
    create_tracked_learner(cluster.clients[1], learner)
    assert tracker.post_new_batch(http, learner) == 1
    cluster.workers[0].resume()
    tracker.apply_new_batch(http, learner)
    tracker.assert_consistent(*cluster.clients)


def test_learner_recreated_during_job_starts_empty(cluster, tracker):
    learner = tracker.create_learner(cluster.clients[0], variant=1)
    suspend_before_commit(cluster, tracker, cluster.workers[0], learner)
    expect_success(cluster.clients[0].get(f"{learner.path}/q"))
    _recreate_learner(cluster, tracker, learner)


def test_learner_recreated_during_compaction_starts_empty(sqlite_cluster, tracker):
    learner = tracker.create_learner(sqlite_cluster.clients[0])
    suspend_during_compaction(sqlite_cluster, tracker, sqlite_cluster.workers[0], learner)
    _recreate_learner(sqlite_cluster, tracker, learner)


def test_process_stalled_while_sending_blocks_no_learner(postgres_cluster, tracker):
    cluster, http = postgres_cluster, postgres_cluster.clients[0]
    ingested, applied = tracker.create_learner(http), tracker.create_learner(http)
    cluster.suspend_outside_transaction(*cluster.workers)
    tracker.post_new_batch(http, applied, LARGE_BATCH_STEPS)
    stalled_batch = tracker.make_batch(ingested, LARGE_BATCH_STEPS)

    with ThreadPoolExecutor(1) as caller, StallingProxy(cluster.postgres.port) as proxy:
        url = cluster.database_url.replace(f":{cluster.postgres.port}/", f":{proxy.port}/")
        with ApiProcess(url) as remote:
            remote.wait_until_ready()
            call = caller.submit(stalled_batch.post, remote.client)
            wait_until(
                lambda: proxy.stall_count == 2, TIMEOUT_SECONDS, "a batch and a delta to get stuck"
            )
            cluster.wait_until_ready()
            assert tracker.apply_new_batch(http, ingested) == 1
            tracker.apply_new_batch(http, applied)

            proxy.released.set()
            assert not tracker.record_response(stalled_batch, call.result())
            tracker.post_with_retries(stalled_batch, remote.client)
            tracker.assert_consistent(http, remote.client)
            remote.assert_no_traceback()
