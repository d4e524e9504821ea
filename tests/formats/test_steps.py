"""Semantics of a step table in every format, with the JSON reader as the reference."""

import random

import pytest

from monteq.formats.batch_to_table import convert_batch_to_table, serialize_table
from tests.support.logs import (
    FORMATS,
    SPACES,
    encode_rows,
    expect_upload_error,
    get_batch_fields,
    make_validator,
    parse_json_fields,
    parse_upload,
    parse_upload_fields,
    sample_episodes,
    to_step_rows,
)

BLACKJACK_STATES = {"dimensions": [{"name": "sum", "size": 32}, {"name": "ace", "size": 2}]}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("space", SPACES)
def test_table_matches_json_in_any_row_order(space, format):
    rng, validator = random.Random(1), make_validator(*SPACES[space])
    episodes = sample_episodes(rng, validator.mdp, 60)
    rows = to_step_rows(episodes)
    assert parse_upload_fields(encode_rows(rows, format), format, validator) == parse_json_fields(
        episodes, validator
    )

    rng.shuffle(rows)
    by_first_appearance = [
        episodes[number] for number in dict.fromkeys(row["episode"] for row in rows)
    ]
    expected = parse_json_fields(by_first_appearance, validator)
    assert parse_upload_fields(encode_rows(rows, format), format, validator) == expected


@pytest.mark.parametrize("space", SPACES)
def test_batch_round_trips_through_table(space):
    validator = make_validator(*SPACES[space])
    schemas = set()
    for seed, count in enumerate([1, 1, 2, 3, 80]):
        rows = to_step_rows(sample_episodes(random.Random(seed), validator.mdp, count))
        batch, _ = parse_upload(encode_rows(rows, "jsonl"), "jsonl", validator)
        table = convert_batch_to_table(batch, validator.mdp, first_episode=7)
        assert table["episode"][0].as_py() == 7
        assert parse_upload_fields(serialize_table(table), "arrow", validator) == get_batch_fields(
            batch
        )
        schemas.add(table.schema)
    assert len(schemas) == 1


def test_interleaved_rows_keep_their_order_without_a_step_column():
    batch, _ = parse_upload(
        "episode,state,action,reward\nb,0,0,1\na,1,0,2\nb,2,0,3\na,3,0,4", ended=True
    )
    assert batch.offsets.tolist() == [0, 2, 4]
    assert batch.rewards.tolist() == [1, 3, 2, 4]


@pytest.mark.parametrize(
    ("names", "flags", "ended", "truncated"),
    [
        ("terminated", "true", False, False),
        ("terminated", "false", False, True),
        ("terminated", "false", True, True),
        ("terminated", "", True, False),
        ("truncated", "true", False, True),
        ("truncated", "false", False, False),
        ("terminated,truncated", "true,true", False, False),
        ("terminated,truncated", "false,false", False, True),
        ("terminated,truncated", ",true", False, True),
        ("terminated,truncated", "true,", False, False),
        ("done", "true", True, False),
    ],
)
def test_flags_determine_termination_or_truncation(names, flags, ended, truncated):
    body = f"episode,state,action,reward,next_state,{names}\n0,1,0,5,2,{flags}"
    episode = {"states": [1, 2], "actions": [0], "rewards": [5], "truncated": truncated}
    assert parse_upload_fields(body, ended=ended) == parse_json_fields([episode], make_validator())


def test_final_state_of_terminated_episode_is_ignored():
    body = "episode,state,action,reward,next_state,terminated\n0,1,0,5,bust,1"
    assert parse_upload(body)[0].steps == 1
    assert parse_upload(body, "csv", make_validator({"open": True}))[0].labels == ["1"]


def test_ignored_columns_are_reported():
    body = ",episode,state,action,reward,terminated,Note\0,t\n0,0,1,0,5,1,x,y"
    assert parse_upload(body)[1] == ["", "Note ", "t"]


def test_action_column_is_optional_with_single_action():
    batch, _ = parse_upload(
        "episode,state,reward\n0,1,5", "csv", make_validator(actions=1), ended=True
    )
    assert batch.actions.tolist() == [0]


@pytest.mark.parametrize(
    ("extra_columns", "rows", "row", "column", "fragment"),
    [
        ("", "0,1,0,1", None, "terminated", "ended=true"),
        (",done", "0,1,0,1,1", None, "done", "is ambiguous"),
        (",Terminal,truncated", "0,1,0,1,1,0", None, "Terminal", "is ambiguous"),
        (",terminated", "0,1,0,1,", 2, "terminated", "does not say how it ends"),
        (",terminated", "0,1,0,1,2", 2, "terminated", "'2' is not true or false"),
        (",terminated", "0,1,0,1,1|1,1,0,1,1|0,1,0,1,1", 2, "terminated", "before its episode's"),
        (",truncated", "0,1,0,1,1|0,1,0,1,0", 2, "truncated", "before its episode's"),
        (",terminated", "0,1,0,1,1|1,5,0,1,1", 3, "state", "'5' is not an integer from 0 to 4"),
        (",terminated", "0,1.5,0,1,1", 2, "state", "'1.5' is not an integer"),
        (",terminated", "0,1,,1,1", 2, "action", "a blank cell"),
        (",terminated", "0,1,0,,1", 2, "reward", "a blank cell"),
        (",terminated", "0,1,0,1e200,1", 2, "reward", "is not a reward"),
        (",terminated", " ,1,0,1,1", 2, "episode", "not a valid episode id"),
        (",terminated", "1.23457E+17,1,0,1,1", 2, "episode", "rounded"),
        (",terminated,Reward", "0,1,0,1,1,1", None, "Reward", "duplicates column 'reward'"),
        (",terminated,step", "0,1,0,1,0,3|1,1,0,1,1,3|0,1,0,1,1,3", 4, "step", "step of row 2"),
        (",terminated,step", "0,1,0,1,1,", 2, "step", "a blank cell"),
        (",terminated,step", "0,1,0,1,1,01/02/2026", 2, "step", "such as 2026-01-31"),
        (",terminated,step", "0,1,0,1,0,2026-01-31|0,1,0,1,1,2026-02-31", 3, "step", "timestamp"),
        (",terminated,next_state", "0,1,0,1,0,2|0,3,0,1,1,", 2, "next_state", "in row 3"),
        (",terminated,next_state", "0,1,0,1,0,9", 2, "next_state", "'9' is not an integer"),
        (",terminated,behavior_probability", "0,1,0,1,1,0", 2, "behavior_probability", "above 0"),
        (
            ",terminated,behavior_probability",
            "0,1,0,1,0,1|0,1,0,1,1,",
            3,
            "behavior_probability",
            "blank",
        ),
        (",terminated,legal_actions", "0,1,0,1,1,[]", 2, "legal_actions", "lacks the action"),
        (",terminated,legal_actions", "0,1,0,1,1,0 1", 2, "legal_actions", "not a list"),
        (",terminated,legal_actions", "0,1,0,1,1,[7]", 2, "legal_actions", "lists an action"),
        (",terminated,legal_actions", "0,1,0,1,1,[1]", 2, "action", "not among the legal"),
    ],
)
def test_error_reports_row_column_and_cause(extra_columns, rows, row, column, fragment):
    error = expect_upload_error(
        f"episode,state,action,reward{extra_columns}\n" + rows.replace("|", "\n")
    )
    assert (error.row, error.column) == (row, column)
    assert fragment in error.detail


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("requirements", "column", "fragment"),
    [
        ({"needs": ["finals"]}, "next_sum", "lacks its final state"),
        ({"needs": ["probabilities"]}, "behavior_probability", "never assumes"),
        ({"terminal_states": [[20, 0]]}, "sum", "is a terminal state"),
        ({"reward_range": [0, 1]}, "reward", "from 0 to 1"),
    ],
)
def test_validator_errors_report_file_row(format, requirements, column, fragment):
    names = "episode", "sum", "ace", "action", "reward", "terminated", "behavior_probability"
    cells = [(7, 13, 1, 0, 0, False, 1), (3, 20, 0, 0, 2, False, None), (7, 14, 1, 0, 0, True, 1)]
    body = encode_rows([dict(zip(names, row, strict=True)) for row in cells], format)
    error = expect_upload_error(body, format, make_validator(BLACKJACK_STATES, **requirements))
    assert (error.row, error.column) == (3 if format == "csv" else 2, column)
    assert fragment in error.detail


def test_missing_dimension_and_partial_final_state_are_rejected():
    validator = make_validator(BLACKJACK_STATES)
    error = expect_upload_error("episode,sum,action,reward,terminated\n0,1,0,1,1", "csv", validator)
    assert error.column == "ace"
    body = "episode,sum,ace,action,reward,terminated,next_sum,next_ace\n0,1,0,0,1,0,3,"
    assert expect_upload_error(body, "csv", validator).row == 2
