"""End-to-end benchmarks of training, import, export, replay, table reads and planning."""

import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet

from benchmarks.learning import tasks
from benchmarks.speed.harness import (
    REPEAT_COUNT,
    create_learner,
    format_throughput,
    measure_seconds,
    print_result,
    run_server,
)
from benchmarks.speed.workloads import Workload, create_random_access_workload, create_task_workload
from tests.support.api import make_unique_name
from tests.support.processes import MONTEQ_EXECUTABLE, Server, build_environment

MB = 1e6


def measure_training() -> None:
    """`monteq train`, from its first step until applied, beside the same environment alone."""
    with run_server() as (server, _):
        for name, episode_count in (
            ("Taxi-v4", 10_000),
            ("Blackjack-v1", 60_000),
            ("FrozenLake-v1", 20_000),
        ):
            relative_speeds = []
            for _ in range(REPEAT_COUNT):
                options = (
                    "--name",
                    make_unique_name("train"),
                    "--episodes",
                    str(episode_count),
                    "--json",
                )
                summary = json.loads(
                    subprocess.check_output(
                        [MONTEQ_EXECUTABLE, "train", name, *options],
                        env=build_environment(url=server.url),
                    )
                )
                environment_seconds = _time_environment_steps(
                    name, summary["episodes"], summary["steps"]
                )
                relative_speeds.append(environment_seconds / summary["seconds"])
            print_result(
                f"{name}, {episode_count:,} episodes",
                f"{statistics.median(relative_speeds):.0%} of its speed alone",
                "80%",
            )


def _time_environment_steps(name: str, episode_count: int, step_count: int) -> float:
    """Time `episode_count` resets and `step_count` steps, with actions sampled in advance."""
    with gymnasium.make(name) as env:
        actions = iter(
            np.random.default_rng(0)
            .integers(tasks.load_task(name).action_count, size=step_count)
            .tolist()
        )
        start_time, reset_count = time.perf_counter(), 1
        env.reset(seed=0)
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
                reset_count += 1
        step_seconds = time.perf_counter() - start_time
        reset_seconds = measure_seconds(lambda: [env.reset() for _ in range(2000)]) / 2000
        return step_seconds + (episode_count - reset_count) * reset_seconds


def measure_transfers() -> None:
    """Import, replay and export of Taxi logs, with the peak memory of command and server."""
    workload = create_task_workload("Taxi-v4")
    with run_server() as (server, client), tempfile.TemporaryDirectory() as directory:
        for batch_count in 1000, 100:
            path, learner = (
                Path(directory, f"{batch_count}.parquet"),
                create_learner(client, workload),
            )
            step_count = _write_log(path, workload, batch_count)
            start_time = time.perf_counter()
            peaks = _measure_command_memory(server, "import", learner.name, path)
            assert learner.wait().steps == step_count
            print_result(
                f"Import, Parquet, {step_count / 1e6:.0f} M steps",
                f"{format_throughput(step_count / (time.perf_counter() - start_time))}  {peaks}",
                "flat memory",
            )

        for label, share in ("Replay", [0, 1]), ("Replay of a share of 0.8", [0, 0.8]):
            start_time = time.perf_counter()
            create_learner(
                client, workload, replay={"learner": learner.name, "share": share}
            ).wait()
            print_result(
                f"{label}, {step_count / 1e6:.0f} M steps",
                format_throughput(step_count / (time.perf_counter() - start_time)),
            )
        for suffix in "parquet", "csv":
            path, reimport_learner = (
                Path(directory, f"export.{suffix}"),
                create_learner(client, workload),
            )
            for subcommand, *arguments in (
                ("export", learner.name, "episodes"),
                ("import", reimport_learner.name),
            ):
                start_time = time.perf_counter()
                peaks = _measure_command_memory(server, subcommand, *arguments, path)
                result = (
                    f"{format_throughput(step_count / (time.perf_counter() - start_time))}  {peaks}"
                )
                print_result(
                    f"{subcommand.capitalize()}, exported {suffix}, {step_count / 1e6:.0f} M steps",
                    result,
                )
            assert reimport_learner.wait().steps == step_count


def _write_log(path: Path, workload: Workload, batch_count: int) -> int:
    tables = [workload.to_arrow_table(batch) for batch in workload.batches]
    schema = tables[0].schema.set(0, pa.field("episode", pa.int64()))
    step_count = 0
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for index in range(batch_count):
            table = tables[index % len(tables)]
            writer.write_table(
                table.set_column(
                    0, "episode", pa.array(table["episode"].to_numpy() + np.int64(step_count))
                )
            )
            step_count += table.num_rows
    return step_count


def _measure_command_memory(server: Server, *arguments: Any) -> str:
    command = psutil.Popen(
        [MONTEQ_EXECUTABLE, *arguments],
        env=build_environment(url=server.url),
        stdout=subprocess.DEVNULL,
    )
    processes, peaks = [command, psutil.Process(server.popen.pid)], np.zeros(2)
    while command.poll() is None:
        peaks = np.maximum(peaks, [process.memory_info().rss for process in processes])
        time.sleep(0.05)
    assert command.returncode == 0
    return f"{peaks[0] / MB:.0f} and {peaks[1] / MB:.0f} MB"


def measure_table_reads() -> None:
    """Whole tables through the Python client."""
    with run_server() as (_, client):
        for workload in (
            create_task_workload("Taxi-v4"),
            create_random_access_workload(10_000, 10),
            create_random_access_workload(100_000, 10),
        ):
            learner, batch = create_learner(client, workload), workload.batches[0]
            learner.send_batch(batch, wait=60)
            cell_count = workload.mdp.states.size * workload.mdp.actions.size
            seconds = {
                read.__name__: min(measure_seconds(read) for _ in range(REPEAT_COUNT))
                for read in (learner.policy, learner.values, learner.q)
            }
            print_result(
                f"{cell_count:,} cells",
                ", ".join(f"{name} {duration * 1e3:.0f} ms" for name, duration in seconds.items()),
            )


def measure_planning() -> None:
    """Posting known dynamics, and the first `solution` for them."""
    with run_server() as (_, client):
        for name, target in ("FrozenLake-v1", ""), ("Taxi-v4", "under 1 s"), (tasks.SEPSIS, "0.88"):
            task = tasks.load_task(name)
            pairs = np.repeat(
                np.arange(task.state_count * task.action_count), np.diff(task.offsets)
            )
            columns = {"states": pairs // task.action_count, "actions": pairs % task.action_count}
            columns |= {
                field: getattr(task, field)
                for field in ("probabilities", "next_states", "rewards", "terminated")
            }
            start_time = time.perf_counter()
            client.create_mdp(
                name,
                states=task.state_count,
                actions=task.action_count,
                gamma=task.gamma,
                transitions=columns,
            )
            load_end_time = time.perf_counter()
            value = task.start_distribution @ client.solution(name).values
            solve_end_time = time.perf_counter()
            load_seconds, solve_seconds = load_end_time - start_time, solve_end_time - load_end_time
            result = f"load {load_seconds:.2f} s, solve {solve_seconds:.2f} s, V {value:.4f}"
            print_result(f"{name}, {len(pairs):,} transitions", result, target)
