"""Ingest throughput of large batches, by format, algorithm and database."""

from contextlib import ExitStack
from functools import partial
from typing import Any, get_args

from benchmarks.speed import baselines
from benchmarks.speed.harness import (
    CLIENT_COUNT,
    BatchSender,
    create_learner,
    create_sender_factory,
    create_temporary_database,
    format_throughput,
    measure_ingest,
    measure_seconds,
    print_result,
    run_server,
    send_for_duration,
)
from benchmarks.speed.workloads import (
    Workload,
    cast_to_64_bit,
    create_random_access_workload,
    create_task_workload,
)
from monteq import Client
from monteq.schemas.algorithms import AlgorithmName
from monteq.schemas.learners import Estimator
from tests.support.processes import Server, Worker

TASKS = "Taxi-v4", "Blackjack-v1"
TARGETS = {
    ("sqlite", "Taxi", "arrow"): "11× loop, 0.6× Reverb",
    ("sqlite", "Taxi", "arrow64"): "1.1× Reverb",
    ("postgres", "Taxi", "arrow"): "8× loop",
    ("sqlite", "Taxi", "json"): "2× loop",
    ("sqlite", "Blackjack", "json"): "0.6× loop",
}


def measure_arrow_ingest() -> None:
    """Arrow ingest beside the baselines. arrow64 has 64-bit columns, arrow narrow ones."""
    for workload in map(create_task_workload, TASKS):
        table = workload.to_arrow_table(workload.batches[0])
        reverb_throughputs = {}
        for wire_format, columns in ("arrow", table), ("arrow64", cast_to_64_bit(table)):
            reverb_throughput = reverb_throughputs[wire_format] = baselines.measure_reverb(
                baselines.to_numpy_columns(columns)
            )
            result = format_throughput(reverb_throughput) if reverb_throughput else "not installed"
            print_result(f"{workload.name}, Reverb, columns as in {wire_format}", result)
        _measure_formats(
            workload, {"sqlite": ["arrow", "arrow64"], "postgres": ["arrow"]}, reverb_throughputs
        )


def measure_format_ingest() -> None:
    """Ingest through the Python client, and of JSON and Parquet."""
    for workload in map(create_task_workload, TASKS):
        _measure_formats(
            workload, {"sqlite": ["client", "json", "parquet"], "postgres": ["json"]}, {}
        )


def _measure_formats(
    workload: Workload,
    formats_by_database: dict[str, list[str]],
    reverb_throughputs: dict[str, float | None],
) -> None:
    loop_throughput = baselines.measure_python_loop(workload)
    print_result(f"{workload.name}, plain Python loop", format_throughput(loop_throughput))
    for database in formats_by_database:
        with run_server(database) as (server, client):
            for wire_format in formats_by_database[database]:
                create_sender = (
                    partial(_create_client_sender, workload)
                    if wire_format == "client"
                    else create_sender_factory(server.url, workload, wire_format)
                )
                throughput = measure_ingest(client, workload, create_sender)
                result = (
                    f"{format_throughput(throughput)}  {throughput / loop_throughput:5.2f}× loop"
                )
                if reverb_throughput := reverb_throughputs.get(wire_format):
                    result += f"  {throughput / reverb_throughput:4.2f}× Reverb"
                target = TARGETS.get((database, workload.name, wire_format), "")
                print_result(f"{workload.name}, {database}, {wire_format}", result, target)


def _create_client_sender(workload: Workload) -> BatchSender:
    """Create a sender that uses the Python client, which encodes and keys each batch."""
    return lambda learner, batch_index: learner.send_batch(workload.batches[batch_index])


def measure_algorithm_ingest() -> None:
    """Arrow ingest by method, with behaviour probabilities, as a share of mc_epsilon_greedy's."""
    with run_server() as (server, client):
        for task in TASKS:
            workload = create_task_workload(task, with_probabilities=True)
            measure = partial(
                measure_ingest,
                client,
                workload,
                create_sender_factory(server.url, workload, "arrow"),
            )
            baseline = measure()
            print_result(f"{workload.name}, mc_epsilon_greedy", format_throughput(baseline))
            for name, settings in _build_algorithm_settings(workload).items():
                throughput = measure(**settings)
                print_result(
                    f"{workload.name}, {name}",
                    f"{format_throughput(throughput)}  {throughput / baseline:4.0%}",
                    "50%",
                )


def _build_algorithm_settings(workload: Workload) -> dict[str, dict[str, Any]]:
    action_count = workload.mdp.actions.size
    biased_row = [2 / (action_count + 1)] + [1 / (action_count + 1)] * (action_count - 1)
    target = {"probabilities": [biased_row] * workload.mdp.states.size}
    default_algorithms = set(get_args(AlgorithmName)) - {
        "mc_epsilon_greedy",
        "off_policy_prediction",
    }
    return (
        {"every visit": {"visits": "every"}}
        | {algorithm: {"algorithm": algorithm} for algorithm in sorted(default_algorithms)}
        | {
            estimator: {
                "algorithm": "off_policy_prediction",
                "estimator": estimator,
                "target_policy": target,
            }
            for estimator in get_args(Estimator)
        }
    )


def measure_ingest_by_size() -> None:
    """Arrow ingest by the size of the batch and of the table, and what the log takes."""
    with run_server() as (server, client):
        batch_workloads = {
            f"Taxi, batches of {size:,} steps": create_task_workload("Taxi-v4", step_count=size)
            for size in (10**3, 10**4, 10**5, 10**6)
        }
        table_workloads = {
            f"Noise scattered over {10 * size:,} cells": create_random_access_workload(size, 10)
            for size in (10**3, 10**5, 10**6)
        }
        for label, workload in (batch_workloads | table_workloads).items():
            print_result(
                label,
                format_throughput(
                    measure_ingest(
                        client, workload, create_sender_factory(server.url, workload, "arrow")
                    )
                ),
            )
        for with_probabilities in False, True:
            workload = create_task_workload("Taxi-v4", with_probabilities)
            learner = create_learner(client, workload)
            learner.send_batch(workload.batches[0])
            info = learner.wait()
            label = "Stored log, Taxi" + ", with probabilities" * with_probabilities
            print_result(label, f"{info.stored_bytes / info.steps:.2f} bytes a step", "4 or fewer")


def measure_worker_scaling() -> None:
    """Lone workers on Postgres draining one backlog, spread over four learners."""
    workload = create_task_workload("Blackjack-v1")
    for worker_count in 1, 2:
        with (
            create_temporary_database("postgres") as url,
            Server(url, no_worker=True) as server,
            ExitStack() as stack,
        ):
            client = stack.enter_context(Client(server.url))
            learners = [
                create_learner(client, workload, "mc_prediction") for _ in range(CLIENT_COUNT)
            ]
            send_for_duration(
                5, learners, workload, create_sender_factory(server.url, workload, "arrow")
            )
            for _ in range(worker_count):
                stack.enter_context(Worker(url))
            learners[0].history(min_version=1)  # the workers have started
            backlog_steps = sum(info.backlog_steps for info in client.learners())
            seconds = measure_seconds(
                lambda learners=learners: [learner.wait() for learner in learners]
            )
            print_result(
                f"{worker_count} worker" + "s" * (worker_count > 1),
                format_throughput(backlog_steps / seconds),
            )
