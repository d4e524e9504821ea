"""The server's memory, and its CPU time for each new step, while a lost-sales log grows."""

import argparse

import numpy as np
import psutil

from benchmarks.features.lost_sales import MAX_ORDER, MEAN_DEMAND, PENALTY
from benchmarks.features.registry import TASKS
from benchmarks.features.runs import fetch_served_policy
from benchmarks.speed.harness import run_server
from monteq.client import Learner

TASK = TASKS["lost_sales_4"]
RUN_COUNT, RUN_STEPS, EPSILON = 250, 1000, 0.2
BATCH_STEPS = RUN_COUNT * RUN_STEPS
REPORT_STEPS = 1_000_000


def send_runs(learner: Learner, rng: np.random.Generator) -> None:
    """Send one batch of runs of the ε-greedy base-stock policy."""
    states, columns = np.full((RUN_COUNT, 4), MEAN_DEMAND), []
    for _ in range(RUN_STEPS):
        random_actions = rng.integers(MAX_ORDER + 1, size=RUN_COUNT)
        is_random = rng.random(RUN_COUNT) < EPSILON
        actions = np.where(is_random, random_actions, TASK.rule.policy(states, None))
        surplus = states[:, 0] - rng.poisson(MEAN_DEMAND, RUN_COUNT)
        columns.append((states, actions, -np.maximum(surplus, -PENALTY * surplus)))
        states = np.column_stack([np.maximum(surplus, 0) + states[:, 1], states[:, 2:], actions])
    visited, actions, rewards = (np.stack(column, axis=1) for column in zip(*columns, strict=True))
    learner.send_arrays(
        lengths=np.full(RUN_COUNT, RUN_STEPS),
        states=visited.reshape(-1, 4),
        actions=actions.ravel(),
        rewards=rewards.ravel().astype(float),
        truncated=np.ones(RUN_COUNT, bool),
        final_states=states,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000_000)
    total_steps, rng = parser.parse_args().steps, np.random.default_rng(0)
    with run_server() as (server, client):
        client.create_mdp(TASK.name, **TASK.spec)
        learner = client.create_learner(TASK.name, mdp=TASK.name)
        process = psutil.Process(server.popen.pid)
        start_time = sum(process.cpu_times()[:2])
        for step_count in range(BATCH_STEPS, total_steps + 1, BATCH_STEPS):
            send_runs(learner, rng)
            assert learner.wait().steps == step_count
            if step_count % REPORT_STEPS == 0:
                previous_time, start_time = start_time, sum(process.cpu_times()[:2])
                score = TASK.score_policy(fetch_served_policy(server, TASK.name).select_actions)
                print(
                    f"{step_count:>10,} steps: {process.memory_info().rss / 1e6:.0f} MB,",
                    f"{1e6 * (start_time - previous_time) / REPORT_STEPS:.0f} µs per step,",
                    f"cost {-score.mean:.2f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
