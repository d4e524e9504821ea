"""Reading of a Minari dataset as step tables."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from monteq.client.connection import JsonObject
from monteq.errors import InvalidInput, MonteqError
from monteq.formats.budget import CHUNK_ROWS, limit_row_count, translate_read_errors
from monteq.schemas.mdps import MAX_DIMENSIONS

MAX_CHUNK_EPISODES = 4096


def read_minari_spaces(directory: Path, *, bin_states: bool) -> list[JsonObject | None]:
    """Return the state and action specs as `monteq train` builds them; None if bins are needed."""
    dataset = _open_dataset(directory)
    from monteq.client.gymnasium.spaces import build_space_spec

    return [
        None if is_binned and _has_continuous_dimensions(space) else build_space_spec(space, noun)
        for space, noun, is_binned in (
            (dataset.observation_space, "state", bin_states),
            (dataset.action_space, "action", True),
        )
    ]


def _has_continuous_dimensions(space: Any) -> bool:
    from gymnasium import spaces

    if isinstance(space, spaces.Tuple | spaces.Dict):
        subspaces = space.values() if isinstance(space, spaces.Dict) else space
        return any(map(_has_continuous_dimensions, subspaces))
    is_continuous = isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)
    return is_continuous and math.prod(space.shape) <= MAX_DIMENSIONS  # or else it is an image


def read_minari(directory: Path, progress: Callable[[float], None]) -> Iterator[pa.Table]:
    states, _ = read_minari_spaces(directory, bin_states=False)  # rejects images, text and graphs
    chunk_rows = limit_row_count(CHUNK_ROWS, 2 * len((states or {}).get("dimensions", ())))
    dataset = _open_dataset(directory)
    episodes, step_count = [], 0
    with translate_read_errors("Minari"):
        for episodes_read, episode in enumerate(dataset.iterate_episodes(), 1):
            episodes.append(episode)
            step_count += len(episode)
            is_full = step_count >= chunk_rows or len(episodes) == MAX_CHUNK_EPISODES
            if is_full or episodes_read == len(dataset):
                yield _build_step_table(episodes, dataset)
                episodes, step_count = [], 0
                progress(episodes_read / len(dataset))


def _open_dataset(directory: Path) -> Any:
    data_directory = directory / "data" if (directory / "data").is_dir() else directory
    try:
        from minari import MinariDataset
        from minari.dataset.minari_storage import MinariStorage

        with translate_read_errors("Minari"):
            metadata = MinariStorage.read_raw_metadata(data_directory)
            # Without these keys, Minari would import and run code that the dataset names.
            if {"observation_space", "action_space"} - metadata.keys():
                raise InvalidInput("the dataset's metadata.json does not state its spaces")
            return MinariDataset(data_directory)
    except ImportError:
        raise MonteqError(
            'Minari is not installed: run `pip install "minari[hdf5]" pillow`'
        ) from None


def _build_step_table(episodes: list[Any], dataset: Any) -> pa.Table:
    """Build one row per step. An episode has one more observation than it has steps."""
    state_space = dataset.observation_space
    states = [_to_matrix(state_space, episode.observations) for episode in episodes]
    actions = [_to_matrix(dataset.action_space, episode.actions) for episode in episodes]
    return pa.table(
        {
            "episode": np.repeat([episode.id for episode in episodes], list(map(len, episodes))),
            "state": _build_element_array(state_space, [matrix[:-1] for matrix in states]),
            "next_state": _build_element_array(state_space, [matrix[1:] for matrix in states]),
            "action": _build_element_array(dataset.action_space, actions),
            "reward": np.concatenate([episode.rewards for episode in episodes]),
            "terminated": np.concatenate([episode.terminations for episode in episodes]),
            "truncated": np.concatenate([episode.truncations for episode in episodes]),
        }
    )


def _to_matrix(space: Any, values: Any) -> NDArray[Any]:
    """Convert Minari's one array per component to shape (steps, dimensions)."""
    if isinstance(values, dict):
        return np.hstack([_to_matrix(subspace, values[key]) for key, subspace in space.items()])
    if isinstance(values, tuple):
        return np.hstack(list(map(_to_matrix, space, values, strict=True)))
    dtype = np.float64 if _has_continuous_dimensions(space) else np.int64
    return np.asarray(values, dtype).reshape(len(values), -1)


def _build_element_array(space: Any, matrices: list[NDArray[Any]]) -> pa.Array:
    from gymnasium.spaces import Discrete

    matrix = np.concatenate(matrices)
    if isinstance(space, Discrete):
        return pa.array(matrix.ravel())
    offsets = np.arange(len(matrix) + 1, dtype=np.int32) * matrix.shape[1]
    return pa.ListArray.from_arrays(offsets, matrix.ravel())
