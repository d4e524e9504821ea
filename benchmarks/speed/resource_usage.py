"""Latency and memory of large learners, idle resource usage, and startup time."""

import statistics
import subprocess
import time
from dataclasses import replace
from functools import partial

import numpy as np
import psutil

from benchmarks.speed.harness import (
    create_learner,
    create_sender_factory,
    measure_ingest,
    measure_seconds,
    print_result,
    run_server,
)
from benchmarks.speed.workloads import create_random_access_workload, create_task_workload
from monteq import Client
from monteq.client import Learner
from monteq.core.batch import Batch
from tests.support.processes import MONTEQ_EXECUTABLE, Server

MB = 1e6


def measure_large_tables() -> None:
    """Post 1,000 steps, wait, act; and the memory of a table in which every cell is tried."""

    def run_round_trip(learner: Learner, batch: Batch) -> None:
        learner.send_batch(batch, wait=60)
        learner.act([0])

    for database in "sqlite", "postgres":
        with run_server(database) as (_, client):
            shapes = (500, 6), (1_000_000, 10), (10_000, 1000)
            workloads = [
                create_random_access_workload(*shape, step_count=1000, batch_count=200)
                for shape in shapes
            ]
            workloads = [
                replace(workload, name=f"table-{index}") for index, workload in enumerate(workloads)
            ]
            learners = [create_learner(client, workload) for workload in workloads]
            seconds = [
                [
                    measure_seconds(partial(run_round_trip, *pair))
                    for pair in zip(learners, batches, strict=True)
                ]
                for batches in zip(*(workload.batches for workload in workloads), strict=True)
            ]
            medians = np.median(seconds, axis=0)
            for (state_count, action_count), median in zip(shapes, medians, strict=True):
                result = f"{median * 1e3:5.1f} ms  {median / medians[0]:4.2f}×"
                print_result(
                    f"{database}, {state_count:,} states × {action_count:,} actions",
                    result,
                    "at most 2×",
                )

    with run_server() as (server, client):
        workload = create_random_access_workload(1_000_000, 10, batch_count=1)
        _warm_up_server(client)
        initial_rss = _get_rss_bytes(server)
        learner, batch = create_learner(client, workload), workload.batches[0]
        for cells in np.arange(10_000_000, dtype=np.int32).reshape(-1, batch.steps):
            learner.send_batch(replace(batch, states=cells // 10, actions=cells % 10), wait=60)
        result = f"{(_get_rss_bytes(server) - initial_rss) / 1e7:.0f} bytes a cell"
        print_result("10,000,000 cells, all tried", result, "at most 100")
        server.stop()
        server.start()
        with Client(server.url) as client:
            print_result(
                "Loading them after a start",
                f"{measure_seconds(lambda: client.learner(learner.name).act([0])):.1f} s",
            )


def measure_large_models() -> None:
    """`empirical_model` on random graphs, up to its limit: the first reads of a version."""
    for state_count, step_count in (
        (1000, 40_000),
        (10_000, 400_000),
        (100_000, 4_000_000),
        (1000, 4_000_000),
    ):
        with run_server() as (server, client):
            warmup_learner = create_learner(
                client,
                small_workload := create_random_access_workload(1000, 4, 5000, 1),
                "empirical_model",
            )
            warmup_learner.send_batch(small_workload.batches[0], wait=120)
            warmup_learner.values()  # imports SciPy and loads the kernels
            initial_rss = _get_rss_bytes(server)
            workload = replace(
                create_random_access_workload(state_count, 4, step_count, batch_count=1),
                name="model",
            )
            learner = create_learner(client, workload, "empirical_model")
            seconds = {
                "ingest": measure_seconds(
                    partial(learner.send_batch, workload.batches[0], wait=120)
                ),
                "act": measure_seconds(partial(learner.act, [0])),
                "values": measure_seconds(learner.values),
            }
            result = ", ".join(f"{label} {duration:.2f} s" for label, duration in seconds.items())
            memory = f"{(_get_rss_bytes(server) - initial_rss) / MB:.0f} MB"
            print_result(f"{state_count:,} states, {step_count:,} steps", f"{result}, {memory}")


def measure_idle_usage() -> None:
    """A service with nothing to do, and with 1,000 learners that have nothing to do."""
    workload, small_workload = (
        create_task_workload("Taxi-v4"),
        create_task_workload("Taxi-v4", step_count=200),
    )
    with run_server() as (server, client):
        _warm_up_server(client)
        print_result("Memory, idle", f"{_get_rss_bytes(server) / MB:.0f} MB", "under 400")
        measure_throughput = partial(
            measure_ingest, client, workload, create_sender_factory(server.url, workload, "arrow")
        )
        baseline = measure_throughput()
        for _ in range(1000):
            create_learner(client, small_workload).send_batch(small_workload.batches[0], wait=60)
        process = psutil.Process(server.popen.pid)
        print_result("1,000 idle learners", f"{process.cpu_percent(10):.1f}% of a core", "under 2%")
        print_result(
            "A busy learner among them",
            f"{measure_throughput() / baseline:.0%} of its rate alone",
            "no slowdown",
        )


def measure_startup() -> None:
    """With Numba's cache filled by an earlier start."""
    with run_server() as (server, client):
        _warm_up_server(client)
        seconds = []
        for _ in range(3):
            server.stop()
            start_time = time.perf_counter()
            server.start()
            with Client(server.url) as restarted_client:
                _warm_up_server(restarted_client)
            seconds.append(time.perf_counter() - start_time)
    print_result(
        "Start until the first batch is applied", f"{statistics.median(seconds):.2f} s", "3 s"
    )
    run_help = partial(subprocess.check_output, [MONTEQ_EXECUTABLE, "--help"])
    print_result(
        "monteq --help",
        f"{statistics.median(measure_seconds(run_help) for _ in range(9)):.2f} s",
        "0.3 s",
    )


def _warm_up_server(client: Client) -> None:
    workload = create_task_workload("Taxi-v4", step_count=10_000)
    create_learner(client, workload).send_batch(workload.batches[0], wait=120)


def _get_rss_bytes(server: Server) -> int:
    return int(psutil.Process(server.popen.pid).memory_info().rss)
