"""Long fault-injection runs with timings: `python -m tests.faults.soak [PART]`."""

import argparse
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count

import psutil

from monteq.settings import MIB, Settings
from tests.faults.batch_tracker import TIMEOUT_SECONDS, BatchTracker
from tests.faults.cluster import Cluster
from tests.faults.flood import open_stalled_upload, post_at_rate, send_request
from tests.faults.large_jobs import run_large_jobs, run_memory_limit
from tests.faults.random_kills import kill_under_load
from tests.faults.soak_checks import check_result, check_timing
from tests.support.api import Api, expect_success, make_unique_name
from tests.support.postgres import Postgres
from tests.support.processes import Server

LEARNERS, BATCHES_PER_KILL, TIMED_EVERY = 16, 50, 10
OVERLOAD_BATCH_STEPS = 100_000  # in a batch


def run_kills(cluster, tracker, options):
    cluster.add_api(no_worker=not cluster.is_sqlite)
    cluster.add_worker()
    if not cluster.is_sqlite:
        cluster.add_api(no_worker=True)
        for _ in range(3):
            cluster.add_worker()
    cluster.wait_until_ready()
    learners = [tracker.create_learner(cluster.clients[0], variant) for variant in range(LEARNERS)]
    for learner in learners:
        tracker.apply_new_batch(cluster.clients[0], learner)
    rng, roles = tracker.random, [cluster.apis, cluster.workers]
    target_processes = [rng.choice(rng.choice(roles)) for _ in range(options.kills)]
    pauses = []
    for number, target_process in enumerate(target_processes, 1):
        # Only a start without the fork server measures the real recovery time.
        timed = number % TIMED_EVERY == 0
        pause = kill_under_load(cluster, tracker, learners, target_process, BATCHES_PER_KILL, timed)
        if timed:
            pauses.append(pause)
            print(f"  kill {number}, {type(target_process).__name__}: {pause:.2f} s", flush=True)
    cluster.add_api(no_worker=True).wait_until_ready()  # reads only the stored state
    tracker.assert_consistent(*cluster.clients)
    with cluster.open_scalar_reader() as query_scalar:
        compacted_count = query_scalar("SELECT count(*) FROM cursors WHERE snapshot_version > 0")
    api_kill_count = sum(target_process in cluster.apis for target_process in target_processes)
    print(f"  {options.kills} kills, {api_kill_count} of an API; {compacted_count} snapshots")
    print(
        f"  {sum(map(len, tracker.acknowledged.values())):,} batches equal their fault-free replay"
    )
    print(f"  retries: {dict(tracker.retry_counts)}")
    return [check_timing("from a kill until all is applied", pauses, 10)]


def run_overload(cluster, tracker, options):
    """One process with its worker, and the default limits."""
    api = cluster.add_api()
    cluster.wait_until_ready()
    http, process = api.client, psutil.Process(api.popen.pid)
    busy, quiet = tracker.create_learner(http), tracker.create_learner(http, 2)
    samples = [tracker.make_batch(busy, OVERLOAD_BATCH_STEPS) for _ in range(8)]
    for sample in samples:
        tracker.post_with_retries(sample, http, wait=TIMEOUT_SECONDS)
    batches = (
        samples[number % len(samples)]._replace(key=make_unique_name("key")) for number in count()
    )
    rate = 2 * _measure_capacity(http, tracker, batches)
    print(f"  capacity {rate / 2 * OVERLOAD_BATCH_STEPS:,.0f} steps/s in JSON; offering twice that")

    def poll_probe(probe):
        results = []
        while not flooding.done():
            start_time = time.monotonic()
            results.append((probe(), time.monotonic() - start_time))
            time.sleep(0.05)
        return zip(*results, strict=True)

    probes = (
        lambda: expect_success(send_request(api.port, "GET", "/healthz")),
        lambda: tracker.apply_new_batch(http, quiet),
        lambda: expect_success(http.get(busy.path))["backlog_steps"],
        lambda: process.memory_info().rss,
    )
    with ThreadPoolExecutor(5) as pool:
        flooding = pool.submit(post_at_rate, api, tracker, batches, rate, options.seconds)
        (_, health), (_, apply_durations), (backlogs, _), (sizes, _) = pool.map(poll_probe, probes)
        flooding.result()
    print(f"  {int(rate * options.seconds):,} posts; refusals: {dict(tracker.retry_counts)}")

    with open_stalled_upload(api, tracker.make_batch(quiet)):
        start_time = time.monotonic()
        assert api.stop(signal.SIGTERM) == 0
        shutdown_seconds = time.monotonic() - start_time
    api.restart()
    api.wait_until_ready()
    tracker.assert_consistent(http)
    limits = Settings()
    return [
        check_result("429s", tracker.retry_counts[429], tracker.retry_counts[429] > 0),
        check_result(
            "largest backlog",
            f"{max(backlogs):,} steps",
            max(backlogs) < limits.max_backlog_steps + OVERLOAD_BATCH_STEPS,
        ),
        check_result(
            "resident memory",
            f"from {sizes[0] // MIB} to at most {max(sizes) // MIB} MiB",
            max(sizes) - sizes[0] < 2 * limits.max_incoming_bytes,
        ),
        check_timing("/healthz", health, 0.25),
        check_timing("another learner's batch, until applied", apply_durations, 10),
        check_timing("SIGTERM with a stalled upload", [shutdown_seconds], 10),
    ]


def _measure_capacity(http, tracker, batches):
    """Return the batches applied per second, with eight clients that each wait for theirs."""
    start_time, sent = time.monotonic(), [next(batches) for _ in range(300)]
    with ThreadPoolExecutor(8) as clients:
        list(
            clients.map(
                lambda batch: tracker.post_with_retries(batch, http, wait=TIMEOUT_SECONDS), sent
            )
        )
    return len(sent) / (time.monotonic() - start_time)


def main():
    scenarios = {
        "kills": run_kills,
        "overload": run_overload,
        "neighbours": run_large_jobs,
        "memory": run_memory_limit,
    }
    databases = ["sqlite", "postgres"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=scenarios, help="by default all")
    parser.add_argument("--database", choices=databases, help="by default both")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seconds", type=int, default=40, help="of overload")
    parser.add_argument("--seed", type=int, default=0)
    options, results = parser.parse_args(), []
    if options.kills < TIMED_EVERY:
        parser.error(f"at least {TIMED_EVERY} kills are needed")
    for scenario in [options.part] if options.part else scenarios:
        for database in [options.database] if options.database else databases:
            print(f"{scenario} on {database}", flush=True)
            with ExitStack() as stack:
                directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="monteq-soak-"))
                reference_server = stack.enter_context(
                    Server(f"sqlite:///{directory}/reference.db")
                )
                url = f"sqlite:///{directory}/monteq.db"
                if database == "postgres":
                    url = stack.enter_context(Postgres()).create_database()
                cluster = stack.enter_context(Cluster(url))
                tracker = BatchTracker(
                    Api(stack.enter_context(reference_server.create_http_client())), options.seed
                )
                results += scenarios[scenario](cluster, tracker, options)
                cluster.assert_no_tracebacks()
    raise SystemExit(0 if all(results) else "All data was consistent, but a target was missed.")


if __name__ == "__main__":
    main()
