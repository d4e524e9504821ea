"""Clients that retry, while processes are killed at random."""

import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import islice

from tests.faults.batch_tracker import CLIENT_COUNT, TIMEOUT_SECONDS
from tests.support.api import expect_success
from tests.support.processes import wait_until

BATCH_STEP_COUNTS = 3, 3, 40, 40, 300, 3000  # steps in a batch


def kill_under_load(cluster, tracker, learners, target_process, batch_count=50, from_scratch=False):
    """Return the seconds from the kill until all the batches are acknowledged and applied."""
    rng = tracker.random
    batches = [
        tracker.make_batch(rng.choice(learners), rng.choice(BATCH_STEP_COUNTS))
        for _ in range(batch_count)
    ]
    with ThreadPoolExecutor(CLIENT_COUNT) as clients, ThreadPoolExecutor(1) as watcher:
        futures = [
            clients.submit(tracker.post_with_retries, batch, *cluster.clients) for batch in batches
        ]
        list(islice(as_completed(futures), rng.randint(1, batch_count - CLIENT_COUNT)))
        time.sleep(rng.uniform(0, 0.01))
        kill_time = time.monotonic()
        target_process.restart(from_scratch)
        readiness = watcher.submit(target_process.wait_until_ready)
        for future in futures:
            future.result()
        wait_until(lambda: _is_backlog_empty(cluster, learners), TIMEOUT_SECONDS, "the workers")
        pause = time.monotonic() - kill_time
        readiness.result()
    _read_from_every_api(cluster, rng.sample(learners, len(learners) // 4))
    return pause


def _is_backlog_empty(cluster, learners):
    names = {learner.name for learner in learners}
    http = next((api.client for api in cluster.apis if api.port), None)
    if http is None:
        return False
    statuses = [
        row for row in expect_success(http.get("/v1/learners"))["learners"] if row["name"] in names
    ]
    return all(learner["version"] == learner["accepted"] for learner in statuses)


def _read_from_every_api(cluster, learners):
    """Make each API cache the state, so that it must apply later deltas to it."""
    for http in cluster.clients:
        for learner in learners:
            expect_success(http.get(f"{learner.path}/values", params={"limit": 1}))
