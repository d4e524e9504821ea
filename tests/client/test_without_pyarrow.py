"""Without pyarrow, batches are sent as JSON, and must be stored exactly as Arrow batches are."""

import sqlite3
import sys
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest

from monteq.client.array_batches import build_batch_from_arrays
from monteq.errors import InvalidInput, MonteqError
from monteq.storage import blobs

MIXED_SPACE = {
    "dimensions": [
        {"name": "wear", "low": 0, "high": 1, "bins": 4},
        {"name": "crew", "labels": ["day", "007"]},
        {"name": "queue", "size": 3, "start": -1},
        {"name": "heat", "edges": [0]},
    ]
}
BINNED_ACTIONS = {"dimensions": [{"name": "gear", "size": 2}, {"name": "gas", "edges": [0.5]}]}
VALID_ARRAYS = {"lengths": [2], "states": [0, 1], "actions": [0, 1], "rewards": [0, 1]}


@contextmanager
def hide_pyarrow():
    with pytest.MonkeyPatch.context() as patch:
        for name in "pyarrow", "monteq.formats.batch_to_table":
            patch.setitem(sys.modules, name, None)
        yield


def read_stored_batches(server, learner):
    """Return the fields of each batch in the learner's log, read from the database."""
    query = "SELECT blob FROM payloads JOIN learners ON id = learner_id WHERE name = ?"
    with closing(sqlite3.connect(server.database_url.removeprefix("sqlite:///"))) as database:
        rows = database.execute(query, [learner.name]).fetchall()
    return [vars(blobs.unpack_batch(blob)) for (blob,) in rows]


@pytest.mark.parametrize("with_optional_columns", [False, True])
@pytest.mark.parametrize(
    ("state_space", "states", "action_space", "actions"),
    [
        (range(-3, 200), [-3, 0, 199], 2, [0, 1]),
        (["007", "NA", "=1"], ["007", "NA", "=1"], ["l", "r"], ["l", "r"]),
        ({"open": True}, ["c", "", "é"], 1, [0]),
        ({"edges": [0, 1]}, [-0.1, 1 / 3, 1e300], {"edges": [0]}, [-0.3, 0.7]),
        (
            MIXED_SPACE,
            [(0.1, "day", -1, 5.5), (0.9, "007", 1, -1e-9), (7.0, "day", 0, 0.0)],
            BINNED_ACTIONS,
            [(0, 0.1), (1, 0.6)],
        ),
    ],
)
def test_json_and_arrow_store_identical_batches(
    sqlite_server, create_learner, state_space, states, action_space, actions, with_optional_columns
):
    rng, episode_count = np.random.default_rng(0), 40
    lengths = rng.integers(1, 5, episode_count)
    step_count = lengths.sum()

    def sample_elements(elements, count):
        return [elements[index] for index in rng.integers(len(elements), size=count)]

    def sample_optional_column():
        is_missing = np.repeat(rng.random(episode_count) < 0.3, lengths)
        return np.where(is_missing, np.nan, rng.uniform(0.1, 1, step_count))

    arrays = {
        "lengths": lengths,
        "states": sample_elements(states, step_count),
        "actions": sample_elements(actions, step_count) if len(actions) > 1 else None,
        "rewards": rng.integers(-3, 3, step_count),
        "truncated": rng.random(episode_count) < 0.5,
    }
    if with_optional_columns:
        arrays |= {
            "rewards": rng.normal(size=step_count),
            "behavior_probabilities": sample_optional_column(),
            "durations": sample_optional_column(),
            "legal_actions": sample_elements([actions, []], step_count),
            "final_states": sample_elements(states, episode_count),
            "continued": rng.random(episode_count) < 0.5,
        }
    arrow_learner, json_learner = (
        create_learner(states=state_space, actions=action_space, truncation="terminal")
        for _ in range(2)
    )
    arrow_learner.send_arrays(**arrays)
    with hide_pyarrow():
        receipt = json_learner.send_arrays(**arrays, wait=60, tag="json", key="first")
    assert (receipt.status, receipt.tag, receipt.key) == ("applied", "json", "first")

    [expected] = read_stored_batches(sqlite_server, arrow_learner)
    [actual] = read_stored_batches(sqlite_server, json_learner)
    np.testing.assert_equal(actual, expected)
    assert json_learner.q().q.tobytes() == arrow_learner.q().q.tobytes()


@pytest.mark.parametrize(
    ("change", "pointer"),
    [
        ({"rewards": np.array([0, np.nan])}, "/episodes/0/rewards/1"),
        ({"probabilities": np.array([0.5, np.nan])}, "/episodes/0/behavior_probabilities/1"),
        ({"states": np.array([0, -1])}, "/episodes/0/states/1"),
        ({"actions": np.array([0, 2])}, "/actions"),
    ],
)
def test_invalid_batch_is_rejected_without_pyarrow(create_learner, change, pointer):
    learner = create_learner()
    batch = replace(build_batch_from_arrays(learner.mdp, **VALID_ARRAYS), **change)
    with hide_pyarrow(), pytest.raises(InvalidInput) as caught:
        learner.send_batch(batch)
    assert (caught.value.pointer, learner.info().accepted) == (pointer, 0)


def test_episodes_names_the_missing_dependency(create_learner):
    learner = create_learner()
    with hide_pyarrow(), pytest.raises(MonteqError, match="pip install pyarrow"):
        learner.episodes(learner.send_arrays(**VALID_ARRAYS).sequence)
