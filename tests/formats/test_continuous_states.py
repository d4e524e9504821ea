"""States that are not enumerable, in every format: exact values, missing values and errors."""

import json
import random

import numpy as np
import pytest

from monteq.core.batch import FINAL_MISSING
from monteq.errors import InvalidInput
from monteq.formats.batch_to_table import convert_batch_to_table, serialize_batch
from monteq.formats.json_episodes import read_episodes
from monteq.formats.trails import Trail
from monteq.importer.table_export import write_tables
from monteq.storage import blobs
from tests.support.logs import (
    FORMATS,
    encode_rows,
    expect_upload_error,
    get_batch_fields,
    make_validator,
    parse_json_fields,
    parse_upload,
    parse_upload_fields,
    to_step_rows,
)

NUMBERS = [None, 0.1 + 0.2, -0.0, 5e-324, -1.7976931348623157e308, 1.234, 3.0, 1e22]
WEAR, HEAT = ({"name": name, "continuous": True} for name in ("wear", "heat"))
STOCK = {"name": "stock", "size": 10**15, "start": -3}
SHIFT = {"name": "shift", "labels": ["NA", "007", "=day", ""]}
VALUES = {"wear": NUMBERS, "heat": NUMBERS, "stock": [-3, 0, 10**15 - 4], "shift": SHIFT["labels"]}
DIMENSIONS = {
    "one": [WEAR],
    "continuous": [WEAR, HEAT],
    "mixed": [STOCK, WEAR, SHIFT],
    "large product": [STOCK, SHIFT],
    "binned": [{"name": "load", "edges": [0.5]}, WEAR],
}


def sample_episodes(dimensions, final_probability):
    rng, episodes = random.Random(0), []
    choices = [VALUES.get(dimension["name"], NUMBERS[1:]) for dimension in dimensions]
    for _ in range(150):
        steps, truncated = rng.randint(1, 3), rng.random() < 0.7
        state_count = steps + (truncated and rng.random() < final_probability)
        episode = {
            "states": [list(map(rng.choice, choices)) for _ in range(state_count)],
            "actions": rng.choices([0, 1], k=steps),
            "rewards": [1.0] * steps,
            "truncated": truncated,
        }
        episodes.append(episode)
    return episodes


def split_state_columns(row, dimensions):
    row = dict(row)
    for prefix in "", "next_":
        state = row.pop(prefix + "state") or [None] * len(dimensions)
        for dimension, value in zip(dimensions, state, strict=True):
            row[prefix + dimension["name"]] = value
    return row


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dimensions", DIMENSIONS.values(), ids=DIMENSIONS)
def test_uploads_equal_json_episodes(dimensions, format):
    validator = make_validator({"dimensions": dimensions}, needs=["finals"])
    episodes = sample_episodes(dimensions, final_probability=1)
    expected, rows = parse_json_fields(episodes, validator), to_step_rows(episodes)
    assert parse_upload_fields(encode_rows(rows, format), format, validator) == expected
    rows = [split_state_columns(row, dimensions) for row in rows]
    assert parse_upload_fields(encode_rows(rows, format), format, validator) == expected


@pytest.mark.parametrize("dimensions", DIMENSIONS.values(), ids=DIMENSIONS)
def test_storage_and_export_round_trip_exactly(dimensions, tmp_path):
    validator = make_validator({"dimensions": dimensions})
    episodes = sample_episodes(dimensions, final_probability=0.7)
    episodes[1]["policy_ids"] = [2**48 - 1] * len(episodes[1]["rewards"])
    batch = read_episodes(json.dumps({"episodes": episodes}).encode(), validator)
    expected = get_batch_fields(batch)
    assert batch.policy_ids.max() == 2**48 - 1
    assert get_batch_fields(blobs.unpack_batch(blobs.pack_batch(batch))) == expected
    assert (
        parse_upload_fields(serialize_batch(batch, validator.mdp), "arrow", validator) == expected
    )
    for format in "csv", "parquet":
        write_tables([convert_batch_to_table(batch, validator.mdp)], tmp_path / format, format)
        assert parse_upload_fields((tmp_path / format).read_bytes(), format, validator) == expected


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("column", ["wear", "next_wear"])
def test_infinity_is_rejected_with_row_and_column(format, column):
    row = {"action": 0, "reward": 0, "wear": 0.5, "next_wear": 0.5, "truncated": True}
    rows = [row | {"episode": 0}, row | {"episode": 1, column: -np.inf}]
    validator = make_validator({"dimensions": [WEAR]})
    error = expect_upload_error(encode_rows(rows, format), format, validator)
    assert (error.row, error.column) == (3 if format == "csv" else 2, column)
    assert "not a finite number" in error.detail


@pytest.mark.parametrize(
    ("rows", "row", "column"),
    [
        ("0,1,?,,,true", 2, "wear"),
        ("0,,0.5,,,true", 2, "stock"),
        ("0,1,0.5,,0.5,false", 2, "next_stock"),
        ("0,1,0.5,2,0.7,\n0,2,0.8,,,true", 2, "next_stock"),
        ("0,1,0.5,2,,\n0,2,0.8,,,true", 2, "next_stock"),
    ],
)
def test_invalid_cell_is_located(rows, row, column):
    body = "reward,episode,stock,wear,next_stock,next_wear,terminated\n"
    body += "".join(f"0,{line}\n" for line in rows.splitlines())
    error = expect_upload_error(body, "csv", make_validator({"dimensions": [STOCK, WEAR]}, 1))
    assert (error.row, error.column) == (row, column)


@pytest.mark.parametrize("cell", ["", "NA"])
def test_blank_final_state_is_absent_in_a_log_without_missing_values(cell):
    body = f"episode,wear,reward,next_wear,truncated\n0,0.5,1,{cell},true\n"
    states = {"dimensions": [WEAR]}
    assert parse_upload(body, "csv", make_validator(states, 1))[0].finals == [FINAL_MISSING]
    error = expect_upload_error(body, "csv", make_validator(states, 1, needs=["finals"]))
    assert "lacks its final state" in error.detail


@pytest.mark.parametrize(
    ("change", "pointer", "detail"),
    [
        ({"states": [[1, 2], [1, "hot"]]}, "states/1", "has 'hot' as 'heat'"),
        ({"states": [[1], [1, 2]]}, "states/0", "has 1 values, expected 2"),
        ({"states": [[1, 2], None]}, "states/1", "is not an array"),
        ({"states": [[1, np.nan]]}, "states/0/1", "write null"),
        ({"states": [[1, np.inf]]}, "states/0/1", "not a finite number"),
        ({"policy_ids": [0.5]}, "policy_ids/0", "is not a policy id"),
    ],
)
def test_invalid_json_episode_is_located(change, pointer, detail):
    episode = {"states": [[1, 2]], "rewards": [0], "truncated": True} | change
    with pytest.raises(InvalidInput, match=f"^/episodes/0/{pointer}: .*{detail}"):
        parse_json_fields([episode], make_validator({"dimensions": [WEAR, HEAT]}, 1))


def test_trail_preserves_values_and_behavior_state():
    trail = Trail.create()
    trail.behavior_state = (2**47, 0, 0.25)
    trail.add_decision([None, 0.1 + 0.2], 0, 1.0, None)
    trail = Trail.decode(trail.encode(7), 7)
    trail.add_outcome(1.0, None)
    validator = make_validator({"dimensions": [WEAR, HEAT]})
    batch = read_episodes(trail.to_episodes_body([2, None]), validator)
    assert trail.behavior_state == (2**47, 0, 0.25) and batch.policy_ids.tolist() == [2**47]
    np.testing.assert_array_equal(batch.measurements["states"], [[np.nan, 0.1 + 0.2]])
    np.testing.assert_array_equal(batch.measurements["finals"], [[2, np.nan]])


def test_column_named_policy_id_is_ignored():
    body = "episode,state,action,reward,terminated,policy_id\n0,0,0,1,true,P-17\n"
    assert parse_upload(body)[1] == ["policy_id"]
