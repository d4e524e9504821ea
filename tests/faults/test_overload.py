"""Overload and shutdown. The soak test measures their timings."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.faults.batch_tracker import TIMEOUT_SECONDS
from tests.faults.cluster import MAX_BACKLOG_BATCHES, MAX_INCOMING_BYTES
from tests.faults.flood import open_stalled_upload
from tests.faults.suspension_points import LARGE_BATCH_STEPS
from tests.support.api import expect_problem, expect_success
from tests.support.processes import wait_until


def test_a_full_backlog_refuses_only_new_batches_of_its_own_learner(cluster, tracker):
    http = cluster.clients[1]
    busy, quiet = tracker.create_learner(http), tracker.create_learner(http)
    cluster.suspend_outside_transaction(*cluster.workers)
    batches = [tracker.make_batch(busy) for _ in range(2 * MAX_BACKLOG_BATCHES)]
    with ThreadPoolExecutor(8) as clients:
        is_accepted = list(
            clients.map(lambda batch: tracker.record_response(batch, batch.post(http)), batches)
        )
    assert sum(is_accepted) == tracker.retry_counts[429] == MAX_BACKLOG_BATCHES
    assert batches[is_accepted.index(True)].post(http).status_code == 202
    assert tracker.post_new_batch(http, quiet) == 1

    cluster.wait_until_ready()
    tracker.post_all(batches, http)
    tracker.assert_consistent(*cluster.clients)


def test_busy_learner_starves_no_other(cluster, tracker):
    http, served = cluster.clients[0], threading.Event()
    busy, quiet = tracker.create_learner(http), tracker.create_learner(http)
    cluster.suspend_outside_transaction(cluster.workers[1])

    def post_until_served():
        while not served.is_set():
            tracker.post_new_batch(http, busy, 500)

    with ThreadPoolExecutor(4) as clients:
        posting = [clients.submit(post_until_served) for _ in range(4)]
        try:
            for _ in range(3):
                tracker.apply_new_batch(http, quiet)
        finally:
            served.set()
    for client in posting:
        client.result()
    tracker.assert_consistent(http)


def test_incoming_byte_limit_rejects_only_large_bodies(sqlite_cluster, tracker):
    api = sqlite_cluster.apis[1]
    learner = tracker.create_learner(api.client)
    oversized, large = (
        tracker.make_batch(learner, 4 * LARGE_BATCH_STEPS),
        tracker.make_batch(learner, LARGE_BATCH_STEPS),
    )
    with open_stalled_upload(api, oversized, sent_bytes=MAX_INCOMING_BYTES):
        for _ in range(20):  # the event loop reads part of the upload during each request
            expect_success(api.client.get("/healthz"))
        expect_problem(large.post(api.client), 429)
        small = tracker.make_batch(learner)
        tracker.record_response(small, small.post(api.client))
        expect_success(api.client.post(f"{learner.path}/act", json={"states": [0]}))
        assert not tracker.retry_counts[429]
    tracker.post_with_retries(large, api.client)
    tracker.assert_consistent(api.client)


def test_sigterm_completes_long_polls_and_closes_stalled_upload(sqlite_cluster, tracker):
    cluster, api = sqlite_cluster, sqlite_cluster.apis[0]
    learner = tracker.create_learner(api.client)
    cluster.suspend_outside_transaction(*cluster.workers)
    waiting, stalled = tracker.make_batch(learner), tracker.make_batch(learner)
    with ThreadPoolExecutor(1) as caller, open_stalled_upload(api, stalled) as upload:
        call = caller.submit(waiting.post, api.client, wait=3600)
        wait_until(lambda: expect_success(api.client.get(learner.path))["accepted"])
        assert api.stop(signal.SIGTERM, TIMEOUT_SECONDS) == 0
        assert call.result().status_code == 202
        tracker.record_response(waiting, call.result())
        with pytest.raises(ConnectionError):
            upload.getresponse()

    cluster.workers[0].resume()
    assert cluster.workers[0].stop(signal.SIGTERM, TIMEOUT_SECONDS) == 0
    api.restart()
    cluster.workers[0].restart()
    cluster.wait_until_ready()
    assert tracker.post_with_retries(stalled, api.client) == 2
    tracker.assert_consistent(*cluster.clients)
