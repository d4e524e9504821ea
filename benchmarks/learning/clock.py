"""Wall-clock time to 5% regret: `monteq train` against bettermdptools' Q-learning.

Both train on the Gymnasium environment with their defaults, from scratch for each episode budget,
until the median seed reaches the threshold. Two times are reported: training (from the created
environment to the final policy) and the whole command (with interpreter startup and imports).
Monteq's server is already running, and its training time includes creating the MDP and the learner.
"""

import argparse
import compileall
import json
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

import monteq
from benchmarks.learning.costs import generate_episode_budgets
from benchmarks.learning.dynamics import NO_ACTION, Ints
from benchmarks.learning.tasks import GYMNASIUM_TRIALS, load_task
from monteq.client import Client
from tests.support.processes import MONTEQ_EXECUTABLE, Server


class TimedRun(NamedTuple):
    training_seconds: float
    command_seconds: float
    greedy_actions: Ints


Trainer = Callable[[str, int, int], TimedRun]  # (task name, episode count, seed)


def _time_command(*command: str) -> tuple[float, Any]:
    """Run `command` and return its duration in seconds and its last line of output as JSON."""
    start_time = time.perf_counter()
    output = subprocess.run(command, check=True, capture_output=True).stdout
    return time.perf_counter() - start_time, json.loads(output.splitlines()[-1])


def run_monteq_train(url: str, name: str, episode_count: int, seed: int) -> TimedRun:
    task, learner_name = load_task(name), uuid.uuid4().hex
    options = {"url": url, "name": learner_name, "episodes": episode_count, "seed": seed}
    options |= {"gamma": task.gamma, "max-steps": task.time_limit}
    flags = (f"--{key}={value}" for key, value in options.items())
    command_seconds, summary = _time_command(MONTEQ_EXECUTABLE, "train", name, "--json", *flags)
    with Client(url) as client:
        greedy_actions = [
            NO_ACTION if action is None else action
            for action in client.learner(learner_name).policy().greedy
        ]
    return TimedRun(summary["seconds"], command_seconds, np.array(greedy_actions))


def run_q_learning(python: str, name: str, episode_count: int, seed: int) -> TimedRun:
    script = str(Path(__file__).with_name("bettermdptools_run.py"))
    arguments = json.dumps(
        [name, load_task(name).gamma, load_task(name).time_limit, episode_count, seed]
    )
    command_seconds, (training_seconds, greedy_actions) = _time_command(python, script, arguments)
    return TimedRun(training_seconds, command_seconds, np.array(greedy_actions))


def measure_time_to_threshold(
    train: Trainer, name: str, seed_count: int
) -> tuple[int, float, float]:
    """Return the first sufficient episode budget, and the median training and command seconds."""
    task = load_task(name)
    for episode_count in generate_episode_budgets(4 * GYMNASIUM_TRIALS[name].episode_count):
        training_seconds, command_seconds, policies = zip(
            *(train(name, episode_count, seed) for seed in range(seed_count)), strict=True
        )
        if median(map(task.compute_regret, policies)) <= task.tolerance:
            return episode_count, median(training_seconds), median(command_seconds)
    return episode_count, np.inf, np.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tasks", nargs="*", default=list(GYMNASIUM_TRIALS), help=", ".join(GYMNASIUM_TRIALS)
    )
    parser.add_argument("--rival-python", required=True, help="one that has bettermdptools")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    # Precompile like an installed package (as the peer is), even if bytecode writing is disabled.
    compileall.compile_dir(Path(monteq.__file__).parent, quiet=1)
    with (
        tempfile.TemporaryDirectory() as directory,
        Server(f"sqlite:///{directory}/monteq.db") as server,
    ):
        for name in options.tasks:
            monteq_result = measure_time_to_threshold(
                partial(run_monteq_train, server.url), name, options.seeds
            )
            peer_result = measure_time_to_threshold(
                partial(run_q_learning, options.rival_python), name, options.seeds
            )
            print(f"{name}: {monteq_result[0]:,} episodes, and Q-learning {peer_result[0]:,}")
            for phase, monteq_seconds, peer_seconds in zip(
                ("training", "command"), monteq_result[1:], peer_result[1:], strict=True
            ):
                print(
                    f"  {phase:9}{monteq_seconds:6.2f} s and {peer_seconds:5.2f} s: "
                    f"{monteq_seconds / peer_seconds:.2f}×",
                    flush=True,
                )


if __name__ == "__main__":
    main()
