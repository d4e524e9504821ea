"""Latency of a post-wait-act round trip with the default learner, and of `compare`."""

import statistics
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.speed.harness import (
    REPEAT_COUNT,
    create_learner,
    measure_seconds,
    print_result,
    run_server,
)
from benchmarks.speed.workloads import (
    STEPS_PER_BATCH,
    Workload,
    create_ring_workload,
    create_task_workload,
)
from benchmarks.synthetic_logs import sample_uniform_decisions
from monteq.client import Client, Learner
from monteq.core.batch import Batch

ROUND_COUNT = 30
# Batches are distinct: duplicates would fail the probability check and halve `compare`'s work.
BATCH_COUNT = 100


def measure_round_trips() -> None:
    """Post one episode, wait and act: `empirical_model` beside a plain table, 4 actions each."""

    def run_round_trip(learner: Learner, episode: Batch) -> None:
        learner.send_batch(episode, wait=120)
        learner.act([int(episode.states[0])], "behavior")

    with run_server() as (_, client):
        for state_count in 500, 10_000, 100_000:
            workload = create_ring_workload(
                state_count, first_batch_steps=20 * state_count, episode_count=ROUND_COUNT
            )
            first_batch, *episodes = workload.batches
            means = []
            for algorithm in "empirical_model", "mc_epsilon_greedy":
                run_round_trip(learner := create_learner(client, workload, algorithm), first_batch)
                seconds = [
                    measure_seconds(partial(run_round_trip, learner, episode))
                    for episode in episodes
                ]
                means.append(statistics.mean(seconds))
                learner.delete()
            model_seconds, table_seconds = means
            result = f"{model_seconds * 1e3:6.1f} ms against {table_seconds * 1e3:4.1f} ms"
            result += f"  {model_seconds / table_seconds:4.1f}×"
            print_result(f"{state_count:,} states", result, "at most 3×")


def measure_comparisons() -> None:
    """`compare` with five candidates on 10 million steps, beside one replay of them."""
    with run_server() as (_, client):
        _measure_comparison(
            client,
            create_task_workload("Taxi-v4", with_probabilities=True, batch_count=BATCH_COUNT),
        )
        _measure_comparison(client, _create_bandit_workload(state_count=200, action_count=10))


def _measure_comparison(client: Client, workload: Workload) -> None:
    state_count, action_count = workload.mdp.states.size, workload.mdp.actions.size
    policies = np.random.default_rng(0).dirichlet([200] * action_count, (5, state_count))
    fixed_candidates = {
        f"given-{index}": {"probabilities": rows} for index, rows in enumerate(policies)
    }
    with_learned = fixed_candidates | {"given-4": {"learned": True}}

    learner = create_learner(client, workload, "empirical_model")
    learner.send_batch(workload.batches[0])
    learner.compare(with_learned)  # triggers JIT compilation
    for batch in workload.batches[1:]:
        learner.send_batch(batch)
    assert not learner.compare(fixed_candidates).warnings

    def replay_log() -> None:
        create_learner(client, workload, "empirical_model", replay={"learner": learner.name}).wait()

    replay_seconds = _measure_median_seconds(replay_log)
    for label, candidates in (
        ("five given policies", fixed_candidates),
        ("four, and `learned`", with_learned),
    ):
        seconds = _measure_median_seconds(partial(learner.compare, candidates))
        result = (
            f"{seconds:5.2f} s against {replay_seconds:4.2f} s  {seconds / replay_seconds:4.1f}×"
        )
        print_result(f"{workload.name}: {label}", result, "at most 3×")


def _measure_median_seconds(function: Callable[[], object]) -> float:
    return statistics.median(measure_seconds(function) for _ in range(REPEAT_COUNT))


def _create_bandit_workload(state_count: int, action_count: int) -> Workload:
    """Create one-step episodes under the uniform policy, with a success rate for each pair."""
    rng = np.random.default_rng(0)
    success_rates = rng.uniform(0.2, 0.5, (state_count, action_count))
    spec = {"gamma": 1.0, "states": {"size": state_count}, "actions": {"size": action_count}}
    batches = [
        sample_uniform_decisions(STEPS_PER_BATCH, success_rates, rng) for _ in range(BATCH_COUNT)
    ]
    return Workload("One-step", spec, batches)
