"""Fuzz tests: a reader returns a well-formed batch, or raises InvalidInput or TooLarge."""

import json
import random
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pytest

from monteq.core.batch import FINAL_MISSING, FINAL_TERMINATED
from monteq.errors import InvalidInput, TooLarge
from monteq.formats.batch_to_table import serialize_table
from monteq.formats.json_episodes import read_episodes
from tests.support.logs import (
    FORMATS,
    SPACES,
    encode_rows,
    make_validator,
    parse_upload,
    sample_episodes,
    to_step_rows,
)

TRIAL_COUNT = 50
EDGE_CASE_VALUES = [None, True, -1, 0.5, 2**63, 1e308, float("nan"), "", "x", "[", "2026-01-31"]
EDGE_CASE_VALUES += [[], [None], [[0]], [0, "+"], [[[[[[0]]]]]], {"a": 1}]
EDGE_CASE_TYPES = [
    *map(pa.type_for_alias, ["bool", "uint64", "float16", "date32", "time64[ns]", "duration[s]"]),
    *(
        pa.timestamp("s", "No/Where"),
        pa.month_day_nano_interval(),
        pa.decimal128(9, 2),
        pa.binary(3),
    ),
]


def assert_valid_or_rejected(body, format, validator):
    with suppress(InvalidInput, TooLarge):
        json_batch = read_episodes(body, validator) if format == "json" else None
        batch, mdp = json_batch or parse_upload(body, format, validator)[0], validator.mdp
        state_count = len(batch.labels) if mdp.open else mdp.states.size
        assert batch.offsets[0] == 0 and (np.diff(batch.offsets) > 0).all()
        assert batch.offsets[-1] == batch.steps == len(batch.states) == len(batch.actions)
        assert len(batch.offsets) == batch.episodes + 1
        assert set(batch.states) <= set(range(state_count))
        assert set(batch.finals) <= {FINAL_TERMINATED, FINAL_MISSING, *range(state_count)}
        assert {*batch.actions, *batch.legal_actions} <= set(range(mdp.actions.size))
        assert np.isfinite(batch.rewards).all()
        assert len(batch.probabilities) in (0, batch.steps)
        assert len(batch.legal_offsets) in (0, batch.steps + 1)
        assert len(batch.legal_actions) == batch.legal_offsets[-1:].sum()


def iter_trials(seed):
    rng = random.Random(seed)
    validators = [make_validator(*spaces, max_steps=1000) for spaces in SPACES.values()]
    for validator in rng.choices(validators, k=TRIAL_COUNT):
        yield rng, validator, sample_episodes(rng, validator.mdp, 3)


@pytest.mark.parametrize("format", [*FORMATS, "json"])
def test_corrupt_bytes_do_not_crash_reader(format):
    for rng, validator, episodes in iter_trials(format):
        json_body = json.dumps({"episodes": episodes}).encode()
        valid_body = json_body if format == "json" else encode_rows(to_step_rows(episodes), format)
        for _ in range(4):
            body = bytearray(valid_body)
            for _ in range(rng.randint(1, 3)):
                noise = rng.choice(
                    [rng.randbytes(1), b"\xff" * 4, b"\0", b"\x7f", b'"', b"\n", b","]
                )
                start = rng.randrange(len(body))
                body[start : start + rng.choice([len(noise)] * 8 + [0, 9])] = noise
            assert_valid_or_rejected(bytes(body), format, validator)


@pytest.mark.parametrize("format", ["csv", "jsonl", "json"])
def test_edge_case_value_does_not_crash_reader(format):
    for rng, validator, episodes in iter_trials(format):
        rows = episodes if format == "json" else to_step_rows(episodes)
        row = rng.choice(rows)
        row[rng.choice(list(row))] = rng.choice(EDGE_CASE_VALUES)
        json_body = json.dumps({"episodes": episodes}).encode()
        assert_valid_or_rejected(
            json_body if format == "json" else encode_rows(rows, format), format, validator
        )


def sample_edge_case_column(rng, row_count):
    data_type = rng.choice(EDGE_CASE_TYPES)
    data = rng.choice([rng.randbytes, bytes])(16 * row_count)
    column = pa.Array.from_buffers(data_type, row_count, [None, pa.py_buffer(data)])
    column = rng.choice(
        [
            column,
            pa.nulls(row_count, data_type),
            pa.array([rng.choice(["", "0", None])] * row_count),
        ]
    )
    for _ in range(rng.choice([0, 0, 1, 1, 2])):
        column = rng.choice(
            [
                pa.ListArray.from_arrays(range(row_count + 1), column),
                pa.FixedSizeListArray.from_arrays(pa.concat_arrays([column] * 2), 2),
                pa.RunEndEncodedArray.from_arrays(pa.array([row_count], "int32"), column[:1]),
                pa.DictionaryArray.from_arrays([None, *[0] * (row_count - 1)], column),
            ]
        )
    return column


def test_edge_case_column_type_does_not_crash_reader():
    for rng, validator, episodes in iter_trials("types"):
        table = pa.ipc.open_stream(encode_rows(to_step_rows(episodes), "arrow")).read_all()
        for index, name in rng.sample(list(enumerate(table.column_names)), 4):
            try:
                body = serialize_table(
                    table.set_column(index, name, sample_edge_case_column(rng, len(table)))
                )
            except pa.ArrowException:
                continue  # not every nesting can be written
            assert_valid_or_rejected(body, "arrow", validator)
