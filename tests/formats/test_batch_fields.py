"""Every batch field survives slicing, storage and the client's conversions."""

import gc
import json
import random

import lz4.block
import numpy as np
import pytest
import xxhash

from monteq.client.array_batches import build_batch_from_arrays
from monteq.errors import InvalidInput, Unavailable
from monteq.formats.batch_to_table import serialize_batch
from monteq.formats.json_episodes import read_episodes
from monteq.storage import blobs
from tests.support.api import make_episode
from tests.support.logs import (
    SPACES,
    get_batch_fields,
    make_validator,
    parse_json_fields,
    parse_upload_fields,
    sample_episodes,
)


def parse_episodes(episodes, validator):
    return read_episodes(json.dumps({"episodes": episodes}).encode(), validator)


@pytest.mark.parametrize("space", sorted(SPACES.keys() - {"open"}))
def test_slicing_packing_and_lean_table_preserve_all_fields(space):
    validator = make_validator(*SPACES[space])
    episodes = sample_episodes(random.Random(0), validator.mdp, 80)
    batch = parse_episodes(episodes, validator)
    assert get_batch_fields(batch.select_episodes(np.arange(80) % 2 == 0)) == parse_json_fields(
        episodes[::2], validator
    )
    assert get_batch_fields(blobs.unpack_batch(blobs.pack_batch(batch))) == get_batch_fields(batch)
    assert parse_upload_fields(
        serialize_batch(batch, validator.mdp), "arrow", validator
    ) == get_batch_fields(batch)


@pytest.mark.parametrize("as_column", [list, np.array])
def test_client_arrays_preserve_measurements_durations_and_continuations(as_column):
    states = {"dimensions": [{"name": "day", "size": 2}, {"name": "wear", "edges": [0.5]}]}
    validator = make_validator(states, {"edges": [1]})
    batch = build_batch_from_arrays(
        validator.mdp,
        lengths=[1, 1],
        states=as_column([[0, 0.1], [1, 0.7]]),
        actions=as_column([0.3, 4]),
        rewards=[1, 2],
        durations=as_column([1, 2.5]),
        truncated=[True, False],
        final_states=as_column([[1, 0.2], [9, 9]]),
        continued=[False, True],
    )
    episodes = [
        make_episode([[0, 0.1], [1, 0.2]], [0.3], [1], truncated=True),
        make_episode([[1, 0.7]], [4], [2], durations=[2.5], continued=True),
    ]
    assert get_batch_fields(batch) == parse_json_fields(episodes, validator)


def test_explicit_defaults_equal_omitted_fields():
    minimal, validator = make_episode([0], [0], [1]), make_validator()
    explicit = minimal | {"durations": [1], "continued": False, "legal_actions": [None]}
    assert parse_json_fields([explicit], validator) == parse_json_fields([minimal], validator)


@pytest.mark.parametrize(
    ("durations", "pointer_suffix"), [([1, -1], "/1"), ([1], ""), ([1, "2"], "/1")]
)
def test_invalid_duration_has_json_pointer(durations, pointer_suffix):
    with pytest.raises(InvalidInput) as caught:
        parse_episodes(
            [make_episode([0, 0], [0, 0], [1, 1], durations=durations)], make_validator()
        )
    assert caught.value.pointer == f"/episodes/0/durations{pointer_suffix}"


def test_dimension_may_be_named_duration():
    validator = make_validator({"dimensions": [{"name": "Duration", "size": 9}]})
    batch = parse_episodes([make_episode([[7]], [0], [1], durations=[2])], validator)
    body = "episode,duration,duration_,action,reward\n0,7,2,0,1"
    assert parse_upload_fields(body, "csv", validator, ended=True) == get_batch_fields(batch)
    assert parse_upload_fields(
        serialize_batch(batch, validator.mdp), "arrow", validator
    ) == get_batch_fields(batch)


def test_corrupt_format_byte_is_distinguished_from_newer_format():
    blob = blobs.pack_fields({"floats": np.arange(5.0)})
    for bit in range(8):
        with pytest.raises(blobs.DamagedBlob):
            blobs.unpack_fields(bytes([blob[0] ^ 1 << bit]) + blob[1:])
    block = lz4.block.compress(b"what a later release may write")
    with pytest.raises(Unavailable, match="newer Monteq"):
        blobs.unpack_fields(b"\x02" + xxhash.xxh3_64_digest(block, seed=1) + block)


@pytest.mark.parametrize("space", ["numbers", "labels", "dimensions"])
def test_single_episode_fast_path_matches_vectorized_path(space, monkeypatch):
    def parse_or_get_error(episode):
        try:
            return parse_json_fields([episode], validator)
        except InvalidInput as error:
            return str(error)

    rng, validator = random.Random(1), make_validator(*SPACES[space])
    episodes = sample_episodes(rng, validator.mdp, 40)
    for valid_episode in episodes[:]:
        field = rng.choice(
            [name for name, value in valid_episode.items() if isinstance(value, list)]
        )
        values = valid_episode[field]
        invalid_values = (
            None,
            [],
            values[1:],
            [*values, *values],
            [*values[1:], "x"],
            [*values[1:], -999],
        )
        episodes += [valid_episode | {field: value} for value in invalid_values]
    fast_path_results = list(map(parse_or_get_error, episodes))
    monkeypatch.setattr("monteq.formats.json_episodes.try_convert_episode", lambda *_: None)
    assert fast_path_results == list(map(parse_or_get_error, episodes))


def test_reading_episodes_does_not_configure_garbage_collector(monkeypatch):
    calls = []
    for name in "disable", "enable", "freeze", "set_threshold":
        monkeypatch.setattr(gc, name, lambda *_, name=name: calls.append(name))
    batch = parse_episodes([make_episode([0], [0], [1])] * 2, make_validator())
    assert (batch.steps, calls) == (2, [])
