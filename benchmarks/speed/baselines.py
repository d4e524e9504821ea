"""Throughput baselines: a plain Python Monte Carlo loop, and DeepMind's Reverb."""

import os
import statistics
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.speed.harness import CLIENT_COUNT, REPEAT_COUNT, SEND_SECONDS, measure_seconds
from benchmarks.speed.workloads import Workload

REVERB_PYTHON = Path(os.environ.get("REVERB_PYTHON", ".venv-reverb/bin/python"))


def measure_python_loop(workload: Workload) -> float:
    """Measure steps per second of first-visit Monte Carlo in plain Python, on in-memory data."""
    batch = workload.batches[0]
    episodes = [
        (
            [tuple(state) if isinstance(state, list) else state for state in episode["states"]],
            episode["actions"],
            episode["rewards"],
        )
        for episode in workload.to_json_episodes(batch)
    ]
    q: dict[Any, float] = defaultdict(float)
    counts: dict[Any, int] = defaultdict(int)

    def update_q(gamma: float = workload.mdp.gamma) -> None:
        for states, actions, rewards in episodes:
            returns, episode_return = {}, 0.0
            for t in range(len(rewards) - 1, -1, -1):
                episode_return = rewards[t] + gamma * episode_return
                returns[states[t], actions[t]] = episode_return
            for pair, episode_return in returns.items():
                counts[pair] += 1
                q[pair] += (episode_return - q[pair]) / counts[pair]

    return batch.steps / statistics.median(measure_seconds(update_q) for _ in range(7))


def to_numpy_columns(table: pa.Table) -> dict[str, Any]:
    """Convert `table` to arrays, without the final-state columns: Reverb has no nulls."""
    names = (name for name in table.column_names if not name.startswith("next_"))
    return {name: table[name].to_numpy() for name in names}


def measure_reverb(columns: dict[str, Any], writer_count: int = CLIENT_COUNT) -> float | None:
    """Measure steps per second through a Reverb queue, or return None if it is not installed.

    Each item holds all of `columns`.
    """
    if not REVERB_PYTHON.exists():
        return None
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, **columns)
        peer_command = [
            REVERB_PYTHON,
            Path(__file__).with_name("reverb_peer.py"),
            file.name,
            writer_count,
            SEND_SECONDS,
            REPEAT_COUNT,
        ]
        # Reverb listens on every interface, so run it in a loopback-only network namespace.
        isolation_command = [
            "unshare",
            "--map-root-user",
            "--net",
            "sh",
            "-c",
            'ip link set lo up && exec "$@"',
            "sh",
        ]
        result = subprocess.run(
            [*isolation_command, *map(str, peer_command)],
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert result.returncode == 0, result.stderr
    return float(result.stdout)
