"""Batches sampled under the uniform policy, and their wire formats."""

import io
import json
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.learning import simulator, tasks
from benchmarks.synthetic_logs import sample_task_batch
from monteq.core.batch import FINAL_TERMINATED, Batch
from monteq.core.mdp import Mdp
from monteq.formats.batch_to_table import serialize_batch, serialize_table
from monteq.schemas.mdps import MdpSpec

STEPS_PER_BATCH = 100_000
DISTINCT_BATCH_COUNT = 4  # sent in rotation
BLACKJACK_DIMENSIONS = [
    {"name": "sum", "size": 32},
    {"name": "dealer", "size": 11},
    {"name": "ace", "size": 2},
]


@dataclass(frozen=True)
class Workload:
    name: str
    spec: dict[str, Any]
    batches: list[Batch]

    @cached_property
    def mdp(self) -> Mdp:
        return Mdp(MdpSpec(name=self.name, **self.spec))

    def to_json_episodes(self, batch: Batch) -> list[dict[str, Any]]:
        """Convert `batch` to JSON episodes. Integral rewards become integers, as in Gymnasium."""
        states, actions = self.mdp.states.decode(batch.states), batch.actions.tolist()
        has_integer_rewards = np.array_equal(batch.rewards, batch.rewards.round())
        rewards = (batch.rewards.astype(int) if has_integer_rewards else batch.rewards).tolist()
        final_states = self.mdp.states.decode(np.maximum(batch.finals, 0))
        episodes = []
        for index, (start, stop) in enumerate(pairwise(batch.offsets.tolist())):
            steps = slice(start, stop)
            episode = {
                "states": states[steps],
                "actions": actions[steps],
                "rewards": rewards[steps],
            }
            if batch.finals[index] != FINAL_TERMINATED:
                episode |= {"states": [*states[steps], final_states[index]], "truncated": True}
            episodes.append(episode)
        return episodes

    def to_arrow_table(self, batch: Batch) -> pa.Table:
        """Convert `batch` to a table with the narrow column types that the Python client uses."""
        return pa.ipc.open_stream(serialize_batch(batch, self.mdp)).read_all()

    def encode_body(self, batch: Batch, wire_format: str) -> tuple[str, bytes]:
        """Return the route, relative to the learner's URL, and the request body."""
        if wire_format == "json":
            return "episodes", json.dumps(
                {"episodes": self.to_json_episodes(batch)}, separators=(",", ":")
            ).encode()
        table, file = self.to_arrow_table(batch), io.BytesIO()
        if wire_format.startswith("arrow"):
            return "uploads?format=arrow", serialize_table(
                cast_to_64_bit(table) if wire_format == "arrow64" else table
            )
        if wire_format == "jsonl":
            file.writelines(f"{json.dumps(row)}\n".encode() for row in table.to_pylist())
        else:
            {"parquet": pyarrow.parquet.write_table, "csv": pyarrow.csv.write_csv}[wire_format](
                table, file
            )
        return f"uploads?format={wire_format}", file.getvalue()


def cast_to_64_bit(table: pa.Table) -> pa.Table:
    """Cast integer columns to 64-bit types, the default of pandas and NumPy."""
    types = {"reward": pa.float64()}
    fields = [
        field.with_type(types.get(field.name, pa.int64()))
        if pa.types.is_integer(field.type)
        else field
        for field in table.schema
    ]
    return table.cast(pa.schema(fields))


@cache
def create_task_workload(
    name: str,
    with_probabilities: bool = False,
    step_count: int = STEPS_PER_BATCH,
    batch_count: int = DISTINCT_BATCH_COUNT,
) -> Workload:
    """Sample a Gymnasium task under the uniform policy, in batches of about `step_count` steps."""
    task, rng = tasks.load_task(name), np.random.default_rng(0)
    pilot = simulator.simulate_episodes(task, task.build_uniform_policy(), 2000, rng)
    episode_count = max(1, round(step_count * 2000 / len(pilot.rewards)))
    batches = []
    for _ in range(batch_count):
        batch = sample_task_batch(task, task.build_uniform_policy(), episode_count, rng)
        batches.append(batch if with_probabilities else replace(batch, probabilities=np.empty(0)))
    states = (
        {"dimensions": BLACKJACK_DIMENSIONS}
        if name == "Blackjack-v1"
        else {"size": task.state_count}
    )
    spec = {"gamma": task.gamma, "states": states, "actions": {"size": task.action_count}}
    return Workload(name.partition("-")[0], spec, batches)


def create_random_access_workload(
    state_count: int,
    action_count: int,
    step_count: int = STEPS_PER_BATCH,
    batch_count: int = DISTINCT_BATCH_COUNT,
) -> Workload:
    """Create the worst case for caches: 50-step episodes of random states and Gaussian rewards."""
    rng = np.random.default_rng(0)
    batches = [
        Batch(
            np.arange(0, step_count + 1, 50),
            rng.integers(state_count, size=step_count, dtype=np.int32),
            rng.integers(action_count, size=step_count, dtype=np.int32),
            rng.normal(size=step_count),
            np.full(step_count // 50, FINAL_TERMINATED, np.int32),
        )
        for _ in range(batch_count)
    ]
    spec = {"gamma": 0.99, "states": {"size": state_count}, "actions": {"size": action_count}}
    return Workload(f"scattered-{state_count * action_count}", spec, batches)


def create_ring_workload(state_count: int, first_batch_steps: int, episode_count: int) -> Workload:
    """Create a random walk on a ring, with a drift per action and a mean reward per state.

    The first batch covers the ring. Each later batch is one episode of 50 steps.
    """
    rng = np.random.default_rng(0)
    mean_rewards, drifts = rng.normal(size=state_count), np.array([-7, -1, 1, 7])

    def sample_batch(walk_count: int) -> Batch:
        actions = rng.integers(4, size=(walk_count, 50))
        moves = drifts[actions] + rng.integers(-1, 2, size=actions.shape)
        path = np.cumsum(
            np.column_stack([rng.integers(state_count, size=walk_count), moves]), axis=1
        )
        path = (path % state_count).astype(np.int32)
        visited = path[:, :-1].ravel()
        rewards = rng.normal(mean_rewards[visited])
        offsets = np.arange(0, visited.size + 1, 50)
        return Batch(
            offsets, visited, actions.ravel().astype(np.int32), rewards, path[:, -1].copy()
        )

    spec = {"gamma": 0.99, "states": {"size": state_count}, "actions": {"size": 4}}
    return Workload(
        f"ring-{state_count}",
        spec,
        list(map(sample_batch, [first_batch_steps // 50] + [1] * episode_count)),
    )
