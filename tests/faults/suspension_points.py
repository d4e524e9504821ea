"""Suspends a worker at a critical point. Each function leaves all workers suspended."""

import psutil

from tests.support.api import expect_success
from tests.support.processes import wait_until

LARGE_BATCH_STEPS = 20_000  # touches most of a table, so that a few batches cause a compaction


def build_learner_condition(learner):
    return f"learner_id = (SELECT id FROM learners WHERE name = '{learner.name}')"


def suspend_before_commit(cluster, tracker, worker, learner):
    """Suspend `worker` after it has read a new batch and before it begins to commit."""
    http = cluster.clients[0]
    cluster.suspend_outside_transaction(*cluster.workers)
    worker.resume()
    tracker.apply_new_batch(http, learner)
    cluster.suspend_outside_transaction(worker)
    sequence = tracker.post_new_batch(http, learner, LARGE_BATCH_STEPS)
    if cluster.is_sqlite:
        stored = expect_success(http.get(learner.path))["stored_bytes"]
        counters = psutil.Process(worker.popen.pid).io_counters
        min_read_count = counters().read_chars + stored * 0.9
        with cluster.open_scalar_reader() as query_scalar:
            while not (counters().read_chars > min_read_count and query_scalar("SELECT 1")):
                with cluster.open_transaction("BEGIN IMMEDIATE"):  # it may read, but not write
                    worker.resume()
                    wait_until(
                        lambda: counters().read_chars > min_read_count,
                        description="a read of the batch",
                    )
                    worker.suspend()
    else:
        blocked = "SELECT 1 FROM pg_locks WHERE relation = 'payloads'::regclass AND NOT granted"
        with (
            cluster.open_transaction("BEGIN", "LOCK payloads"),
            cluster.open_scalar_reader() as query_scalar,
        ):
            worker.resume()
            wait_until(lambda: query_scalar(blocked), description="the worker to ask for the batch")
            worker.suspend()
    assert expect_success(http.get(learner.path))["version"] == sequence - 1


def suspend_during_compaction(cluster, tracker, worker, learner):
    """Suspend `worker` after it has stored part of a snapshot that is not yet in effect."""
    http = cluster.clients[0]
    in_progress_query = f"""
        SELECT count(*) FROM snapshots JOIN cursors USING (learner_id)
        WHERE {build_learner_condition(learner)} AND snapshots.version > snapshot_version"""
    applied = f"SELECT version FROM cursors WHERE {build_learner_condition(learner)}"
    cluster.suspend_outside_transaction(*cluster.workers)
    with cluster.open_scalar_reader() as query_scalar:
        for _ in range(200):
            sequence = tracker.post_new_batch(http, learner, LARGE_BATCH_STEPS)
            worker.suspend_when(
                lambda last=sequence: (
                    query_scalar(in_progress_query) or query_scalar(applied) == last
                )
            )
            if query_scalar(in_progress_query):
                return
    raise AssertionError("the worker was never suspended during a compaction")
