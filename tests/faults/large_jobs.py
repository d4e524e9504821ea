"""Soak scenarios with the largest learners and requests that the default limits allow."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection

import numpy as np
import psutil
import pyarrow as pa

from monteq.algorithms.q_lambda.cells import CELL_SIZE
from monteq.settings import MIB
from tests.faults.batch_tracker import TIMEOUT_SECONDS
from tests.faults.cluster import WorkerProcess
from tests.faults.flood import send_request
from tests.faults.soak_checks import check_result, check_timing
from tests.support.api import Api, expect_success, make_episode

STEPS, STATES, ACTIONS = 5_000_000, 5_000_000, 4
ACT_SECONDS, BATCH_SECONDS = 0.25, 1


class _PlainWorker(WorkerProcess):
    startup_hook = None


def run_large_jobs(cluster, _tracker, _options):
    """Measure a small learner's latency during each large job, in one process with a worker."""
    process = cluster.add_api()
    api, results = Api(process.client), []
    _restart_process(process)
    small = api.create_learner(api.create_mdp(), "mc_control")

    @contextmanager
    def measure_during(job):
        print(f"  {job}", flush=True)
        batch = [make_episode([0], [0], [1])]
        small.post(batch)
        probes = lambda: small.act([0]), lambda: small.post(batch), lambda: _get_rss(process)
        start_time = time.monotonic()
        with _poll_probes(*probes) as (acts, posts, memory_samples):
            yield
        peak_mib = max(size for size, _ in memory_samples) // MIB
        print(f"    took {time.monotonic() - start_time:.1f} s, peak memory {peak_mib:,} MiB")
        results.append(
            check_timing("  another learner's act", [duration for _, duration in acts], ACT_SECONDS)
        )
        results.append(
            check_timing(
                "  its batch, until applied", [duration for _, duration in posts], BATCH_SECONDS
            )
        )

    large, body = (
        api.create_learner(api.create_mdp(STATES, ACTIONS, 0.9), "mc_control"),
        _generate_upload(STATES),
    )
    with measure_during("5 million scattered steps into 20 million cells"):
        _post_upload(large, body)
    _restart_process(process)
    with measure_during("loading that table"):
        large.act([0])

    long_log, body = (
        api.create_learner(api.create_mdp(100, ACTIONS, 0.9), "mc_prediction"),
        _generate_upload(100),
    )
    while long_log.get()["stored_bytes"] < 1.1e9:
        _post_upload(long_log, body)
    with measure_during("deleting a learner of 1.1 GB"):
        assert api.http.delete(long_log.path).status_code == 204

    rules = [{"state": state, "actions": [0, 1]} for state in range(300_000)]
    restricted = api.create_learner(mdp := api.create_mdp(len(rules), 3, legal_actions=rules))
    _restart_process(process)
    with measure_during("listing, reading and loading an MDP with 300,000 rules"):
        for path in "/v1/mdps", f"/v1/mdps/{mdp}", f"{restricted.path}/q?limit=1":
            assert send_request(process.port, "GET", path).is_success

    grid = api.create_mdp(16**3, 6, 0.9999, transitions=_build_slippery_grid(16))
    with measure_during("32 exact solutions whose callers leave, and deleting their MDP"):
        with ExitStack() as callers:
            for number in range(32):
                caller = callers.enter_context(closing(HTTPConnection("127.0.0.1", process.port)))
                caller.request("GET", f"/v1/mdps/{grid}/solution?epsilon={number / 100}")
            time.sleep(1)
        assert api.http.delete(f"/v1/mdps/{grid}").status_code == 204
        time.sleep(1)
    return results


def run_memory_limit(cluster, _tracker, _options):
    """Kill the worker whenever it exceeds a memory limit, as a container would."""
    api = Api(cluster.add_api(no_worker=True).client)
    cluster.workers.append(worker := cluster.enter_context(_PlainWorker(cluster.database_url)))
    cluster.wait_until_ready()
    results, small = [], api.create_learner(api.create_mdp())

    def run_with_memory_limit(memory_limit, learner):
        """Run until the backlog is empty or set aside. Return the kill count and peak memory."""
        kill_count, peak_bytes = 0, 0
        while (status := learner.get())["backlog_steps"] and not status["set_aside"]:
            for _ in range(20):
                peak_bytes = max(peak_bytes, size := _get_rss(worker))
                if size > memory_limit:
                    kill_count += 1
                    worker.restart()
                time.sleep(0.01)
        return kill_count, peak_bytes

    cluster.suspend_outside_transaction(worker)
    large = api.create_learner(api.create_mdp(STATES, ACTIONS, 0.9), "mc_control")
    _post_upload(large, _generate_upload(STATES), wait=0)
    worker.restart()
    worker.wait_until_ready()
    kill_count, _ = run_with_memory_limit(600 * MIB, large)
    small.post([make_episode([0], [0], [1])])
    set_aside_reason = large.get()["set_aside"]
    results.append(
        check_result(
            "5 million steps under 600 MiB",
            f"{kill_count} kills, then: {set_aside_reason}",
            set_aside_reason,
        )
    )

    worker.restart()
    worker.wait_until_ready()
    idle_bytes = _get_rss(worker)
    expect_success(api.http.post(f"{large.path}/batches/1/retry"))
    kill_count, peak_bytes = run_with_memory_limit(
        idle_bytes + 1.5 * STATES * ACTIONS * CELL_SIZE * 8, large
    )
    with _poll_probes(lambda: _get_rss(worker)) as (later_samples,):
        time.sleep(5)  # the delta is applied to the cached state after its commit
    peak_bytes, table = (
        max(peak_bytes, *(size for size, _ in later_samples)) - idle_bytes,
        _get_rss(worker) - idle_bytes,
    )
    summary = f"{kill_count} kills; {peak_bytes // MIB:,} MiB for a table of {table // MIB:,} MiB"
    fits = not kill_count and peak_bytes <= 1.5 * table
    results.append(check_result("retried with room for 1.5 tables", summary, fits))

    cluster.suspend_outside_transaction(worker)
    labelled = api.create_learner(api.create_mdp({"open": True}))
    for batch in range(12):
        labels = [f"{batch}/{number}".ljust(4000, "x") for number in range(20_000)]
        expect_success(
            labelled.try_post([make_episode(labels, [0] * len(labels), [1] * len(labels))])
        )
    worker.restart()
    kill_count, peak_bytes = run_with_memory_limit(2e9, labelled)
    summary = f"{kill_count} kills; at most {peak_bytes // MIB:,} MiB"
    results.append(
        check_result("12 batches of 80 MB of labels under 2 GB", summary, not kill_count)
    )
    return results


def _restart_process(process):
    process.restart(from_scratch=True)
    process.wait_until_ready()
    for event in "working", "warmed up":
        process.wait_for_log_event(event)


def _get_rss(process):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process.popen.pid).memory_info().rss
    return 0


@contextmanager
def _poll_probes(*probes):
    """Yield a list for each probe, which collects (result, duration) pairs in the background."""
    done, samples = threading.Event(), [[] for _ in probes]

    def poll_probe(probe, results):
        while not (results and done.wait(0.02)):
            start_time = time.monotonic()
            results.append((probe(), time.monotonic() - start_time))

    with ThreadPoolExecutor(len(probes)) as pool:
        futures = [pool.submit(poll_probe, *pair) for pair in zip(probes, samples, strict=True)]
        try:
            yield samples
        finally:
            done.set()
    for future in futures:
        future.result()


def _generate_upload(states):
    """Return an Arrow stream of ten-step episodes over uniformly random states."""
    rng = np.random.default_rng(0)
    table = pa.table(
        {
            "episode": np.arange(STEPS, dtype=np.int32) // 10,
            "state": rng.integers(states, size=STEPS, dtype=np.int32),
            "action": rng.integers(ACTIONS, size=STEPS, dtype=np.int8),
            "reward": rng.normal(size=STEPS),
        }
    )
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as stream:
        stream.write(table)
    return sink.getvalue().to_pybytes()


def _post_upload(learner, body, wait=TIMEOUT_SECONDS / 2):
    query = {"format": "arrow", "ended": True, "wait": wait}
    receipt = expect_success(
        learner.http.post(f"{learner.path}/uploads", content=body, params=query)
    )
    assert receipt["status"] == ("applied" if wait else "accepted"), receipt


def _build_slippery_grid(side):
    """Build a cube in which a move slips with probability 1/4. The far corner is terminal."""
    shape, moves = (side,) * 3, np.concatenate([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
    states, actions, taken = np.indices((side**3, 6, 6)).reshape(3, -1)
    coordinates = np.stack(np.unravel_index(states, shape), axis=1) + moves[taken]
    next_states = np.ravel_multi_index(coordinates.T, shape, mode="clip")
    columns = {
        "states": states,
        "actions": actions,
        "probabilities": np.where(actions == taken, 0.75, 0.05),
        "next_states": next_states,
        "rewards": np.random.default_rng(0).normal(size=side**3)[next_states],
        "terminated": next_states == side**3 - 1,
    }
    return {name: column.tolist() for name, column in columns.items()}
