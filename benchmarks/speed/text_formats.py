"""Cost of text uploads in wall-clock time, and in CPU time, which other load does not affect."""

import timeit
from functools import partial
from time import process_time

import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.json

from benchmarks.speed.harness import (
    create_learner,
    create_sender_factory,
    format_throughput,
    measure_ingest,
    print_result,
    run_server,
    verify_learner_counts,
)
from benchmarks.speed.workloads import create_task_workload

TASKS = "Taxi-v4", "Blackjack-v1"
# (pyarrow reader, its options, batches to send, target)
FORMAT_SETTINGS = {
    "csv": (pyarrow.csv.read_csv, pyarrow.csv.ReadOptions(use_threads=False), 40, "35%"),
    "jsonl": (pyarrow.json.read_json, pyarrow.json.ReadOptions(use_threads=False), 16, "50%"),
}


def measure_text_formats() -> None:
    """CSV and JSON Lines until applied, as a share of pyarrow's speed at parsing the same bytes."""
    with run_server() as (server, client):
        process = psutil.Process(server.popen.pid)
        for workload in map(create_task_workload, TASKS):
            batch = workload.batches[0]
            for wire_format, (
                parse,
                options,
                measured_batch_count,
                target,
            ) in FORMAT_SETTINGS.items():
                body = pa.py_buffer(workload.encode_body(batch, wire_format)[1])
                parse_seconds = timeit.repeat(
                    partial(parse, body, options), timer=process_time, number=1
                )
                send = create_sender_factory(server.url, workload, wire_format)()
                for batch_count in 1, measured_batch_count:  # the first run is a warm-up
                    learner = create_learner(client, workload)
                    initial_cpu_seconds = sum(process.cpu_times()[:2])
                    for _ in range(batch_count):
                        send(learner, 0)
                    learner.wait()
                    seconds = (sum(process.cpu_times()[:2]) - initial_cpu_seconds) / batch_count
                verify_learner_counts(learner, workload, [batch] * measured_batch_count)
                result = f"{batch.steps / seconds / 1e6:5.2f} M steps a CPU second"
                result += f"  {min(parse_seconds) / seconds:4.0%}"
                print_result(
                    f"{workload.name}, {wire_format}, CPU time, against one thread", result, target
                )

                throughput = measure_ingest(
                    client, workload, create_sender_factory(server.url, workload, wire_format)
                )
                parse_throughput = batch.steps / min(
                    timeit.repeat(partial(parse, body), number=1, repeat=15)
                )
                result = f"{format_throughput(throughput)}  {throughput / parse_throughput:4.0%}"
                print_result(
                    f"{workload.name}, {wire_format}, on the clock, against its threads",
                    result,
                    target,
                )
