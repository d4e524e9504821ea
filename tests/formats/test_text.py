"""CSV and JSON Lines variants that people and their tools produce."""

import json
import random
import re

import pytest

from monteq.errors import InvalidInput, TooLarge
from monteq.formats import lines
from monteq.formats.list_parsing import parse_list
from tests.support.logs import (
    SPACES,
    encode_rows,
    expect_upload_error,
    make_validator,
    parse_json_fields,
    parse_upload,
    parse_upload_fields,
    sample_episodes,
    to_step_rows,
)

CANONICAL_CSV = """\
episode,step,state,action,reward,next_state,terminated
1,0,007,1,0.5,NA,false
1,1,NA,0,-1200.25,café,false
2,0,café,1,3,,true
"""
EPISODES = [
    {
        "states": ["007", "NA", "café"],
        "actions": [1, 0],
        "rewards": [0.5, -1200.25],
        "truncated": True,
    },
    {"states": ["café"], "actions": [1], "rewards": [3]},
]
HEADER, *ROWS = CANONICAL_CSV.splitlines()
CSV_VARIANTS = {
    "canonical": CANONICAL_CSV,
    "byte-order mark": "\ufeff" + CANONICAL_CSV,
    "CRLF": CANONICAL_CSV.replace("\n", "\r\n"),
    "CR": CANONICAL_CSV.replace("\n", "\r"),
    "no last line break": CANONICAL_CSV.strip(),
    "decimal commas": CANONICAL_CSV.replace(",", ";").replace(".", ","),
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "tabs and decimal commas": CANONICAL_CSV.replace(",", "\t").replace(".", ","),
    "spaces after commas": CANONICAL_CSV.replace(",", ", ").replace("NA", '"NA"'),
    "header in words": CANONICAL_CSV.replace(HEADER, HEADER.replace("_", " ").title() + " "),
    "title": 'Reward, by "episode\nsep=,\n\n' + CANONICAL_CSV,
    "empty rows": CANONICAL_CSV.replace("\n1,1", '\n\n  \n,,,,,,\n"",""\n1,1') + "\n\n",
    "pandas index": "\n".join([f",{HEADER}", *(f"{n},{row}" for n, row in enumerate(ROWS))]),
    "notes": "\n".join(
        [f"{HEADER},note", *map("{},{}".format, ROWS, ['"a,\n\nb"', '5" pipe', ""], strict=True)]
    ),
    "all in quotes": "\n".join('"' + row.replace(",", '","') + '"' for row in [HEADER, *ROWS]),
    "flags": CANONICAL_CSV.replace("true", "TRUE")
    .replace("NA,false", "NA,False")
    .replace("false", "0"),
    "Postgres's flags": CANONICAL_CSV.replace("true", "t").replace("false", "f"),
    "header in camel case": CANONICAL_CSV.replace("next_state", "NextState"),
    "floats": CANONICAL_CSV.replace("1,0,007,1,", "1.0,0.0,007,1.0,").replace("true", "1.0"),
    "typeset numbers": CANONICAL_CSV.replace("-1200.25", " −1.20025E3 "),
    "timestamps": "\n".join([HEADER, ROWS[1], ROWS[0], ROWS[2]])
    .replace("1,1,", "1,2026-01-31T09:30:00.5Z,")
    .replace("\n1,0,", "\n1,2026-01-31 10:00:00+01:00,")
    .replace("2,0,", "2,2026-01-01 00:00:00Z,"),
    "dates with slashes": re.sub(r"(?m)^(\d),(\d),", r"\1,2026/01/1\2,", CANONICAL_CSV),
    "nanoseconds": CANONICAL_CSV.replace("\n1,", f"\n1,{10**17}"),
}


@pytest.mark.parametrize("states", [{"open": True}, {"labels": ["7", "007", "NA", "café"]}])
@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_matches_canonical_csv(variant, states):
    validator = make_validator(states)
    assert parse_upload_fields(CSV_VARIANTS[variant], "csv", validator) == parse_json_fields(
        EPISODES, validator
    )


def test_label_matches_after_whitespace_and_unicode_normalization():
    validator = make_validator({"labels": ["007", "NA", "café"]})
    body = CANONICAL_CSV.replace("é", "e\u0301").replace("007", " 007 ")
    assert parse_upload_fields(body, "csv", validator) == parse_json_fields(EPISODES, validator)


@pytest.mark.parametrize(
    ("delimiter", "cells", "rewards"),
    [
        (",", ["1.234", "2"], [1.234, 2]),
        (";", ["1,234", "2"], [1.234, 2]),
        (";", ["1.234", "0.5"], [1.234, 0.5]),
        ("\t", ["1,234", "0,5"], [1.234, 0.5]),
        (";", ["1.234", "2"], None),
        (";", ["1.234", "0,5"], None),
        (";", ["1,234", "0.5"], None),
        ("\t", ["1,234", "2"], None),
        (",", ['"1,234"', "0.5"], None),
        (",", ['"1,234.5"', '"-1,234,567"'], [1234.5, -1234567]),
        (";", ["1.234,5", "1\u00a0234,5", "1'234"], [1234.5, 1234.5, 1234]),
        (",", ['"1,234"', '"1,234.5"'], None),
        (",", ['"12,34.5"', "2"], None),
    ],
)
def test_ambiguous_thousands_separator_is_rejected(delimiter, cells, rewards):
    rows = [["episode", "state", "action", "reward"], *(["0", "0", "0", cell] for cell in cells)]
    body = "\n".join(map(delimiter.join, rows))
    if rewards:
        assert parse_upload(body, ended=True)[0].rewards.tolist() == rewards
    else:
        error = expect_upload_error(body, ended=True)
        assert (error.row, error.column) == (2, "reward")


@pytest.mark.parametrize(
    ("body", "row", "fragment"),
    [
        (CANONICAL_CSV.encode("cp1252"), 3, "UTF-8"),
        (CANONICAL_CSV.encode("utf-16"), 1, "UTF-8"),
        (CANONICAL_CSV.replace("\n2,0,café,1,3,,true", "\n\n2,0"), 5, "this row has 2"),
        (CANONICAL_CSV.replace("0.5", "0,5"), 2, "this row has 8"),
        (CANONICAL_CSV.replace("NA,false", 'NA,"false'), 2, "no closing quote"),
        (CANONICAL_CSV.replace(",false", ',"false'), 2, "no closing quote"),
        (
            "Title\n\n" + CANONICAL_CSV.replace("\n2,0,café,1,3", "\n\n2,0,café,1,x"),
            7,
            "not a number",
        ),
        (HEADER, None, "no rows"),
        ("", None, "no such column"),
    ],
)
def test_malformed_csv_reports_spreadsheet_row(body, row, fragment):
    error = expect_upload_error(body, "csv", make_validator({"open": True}))
    assert error.row == row
    assert fragment in error.detail


@pytest.mark.parametrize("format", ["csv", "jsonl"])
def test_result_is_independent_of_block_size(format, monkeypatch):
    validator = make_validator(*SPACES["labels"])
    episodes = sample_episodes(random.Random(2), validator.mdp, 12)
    for episode in episodes[::2]:
        episode["states"][0] = "two\r\nlines"
    body = encode_rows(to_step_rows(episodes), format)
    for size in range(200, 400, 13):
        monkeypatch.setattr(lines, "BLOCK_BYTES", size)
        assert parse_upload_fields(body, format, validator) == parse_json_fields(
            episodes, validator
        )


@pytest.mark.parametrize("format", ["csv", "jsonl"])
def test_oversized_line_is_rejected(format):
    with pytest.raises(TooLarge, match="a line exceeds the limit"):
        parse_upload(b"[" * (lines.MAX_LINE_BYTES + 1), format)


def test_json_lines_may_vary_in_their_fields_and_types():
    states = {"dimensions": [{"name": "sum", "size": 32}, {"name": "ace", "size": 2}]}
    body = """\ufeff{"episode": 1, "state": [13, true], "action": 1.0, "reward": 0, "note": 1}\r

    {"reward": 1.5, "episode": 1, "state": "(19, False)", "action": 0, "terminated": 1, "note": {}}
"""
    batch, ignored = parse_upload(body, "jsonl", make_validator(states))
    assert (batch.states.tolist(), batch.rewards.tolist(), ignored) == (
        [27, 38],
        [0, 1.5],
        ["note"],
    )


@pytest.mark.parametrize("line", ["[1]", '{"episode": 1,}', "[" * 10**5, '{"state": "\\ud800"}'])
def test_non_object_line_reports_row(line):
    assert expect_upload_error('{"episode": 0}\n\n' + line, "jsonl").row == 3


RLLIB = {
    "type": "SampleBatch",
    "eps_id": [2**63 + 1, 2**63 + 1, 2**63 + 2],
    "t": [0, 1, 0],
    "obs": [0, 1, 3],
    "new_obs": [1, 2, 4],
    "actions": [0, 1, 1],
    "rewards": [1.0, 2.0, 3.0],
    "terminateds": [False, False, True],
    "truncateds": [False, True, False],
    "dones": [False, True, True],
    "action_prob": [0.5, 0.25, 1.0],
}


def test_rllib_lines_are_read():
    episodes = [
        {"states": [0, 1, 2], "actions": [0, 1], "rewards": [1, 2], "truncated": True},
        {"states": [3], "actions": [1], "rewards": [3], "behavior_probabilities": [1]},
    ]
    episodes[0]["behavior_probabilities"] = [0.5, 0.25]
    assert parse_upload_fields(json.dumps(RLLIB), "jsonl") == parse_json_fields(
        episodes, make_validator()
    )


def test_rllib_compressed_observations_are_rejected():
    error = expect_upload_error(json.dumps(RLLIB | {"obs": "BCJNGGhA"}), "jsonl")
    assert (error.row, error.column) == (1, "obs")
    assert "pickles" in error.detail


def test_missing_first_step_is_reported_before_later_timestamps():
    log = "episode,step,state,action,reward\n1,,0,0,1\n1,2026-01-31 10:00:00,0,0,1\n"
    with pytest.raises(InvalidInput, match="row 2, column 'step': a blank cell"):
        parse_upload(log, ended=True)


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ('[0, "a", true]', ["0", "a", "True"]),
        ("(7,)", ["7"]),
        ("[ 0  1\n 12]", ["0", "1", "12"]),
        ("[1.e-08 2. ]", ["1.e-08", "2."]),
        ("['a' 'b c']", ["a", "b c"]),
        ("(np.int64(0), np.str_('a, b'), np.True_)", ["0", "a, b", "True"]),
        ("array([0, 1], dtype=int8)", ["0", "1"]),
        ("[[0 1]\n [1 1]]", ["[0 1]", "[1 1]"]),
        ("[(0, 'a'), array([1, 2])]", ["(0, 'a')", "[1, 2]"]),
        ("[go left]", ["go left"]),
        (r"[go left, 'it\'s, \xe9']", ["go left", "it's, é"]),
        ('{a,"b c"}', ["a", "b c"]),
        ("[]", []),
        *((text, None) for text in ["[0 1 ... 9]", "[a,,b]", "(none)", '{"a": 1}', "[0", "0"]),
        (r"['\ud800']", None),
    ],
)
def test_parse_list_accepts_each_tool_format(text, items):
    assert parse_list(text) == items


@pytest.mark.parametrize("state", [1, 1.0, True, [1], {"a": 1}])
def test_json_lines_and_json_reject_same_open_states(state):
    validator = make_validator({"open": True})
    row = {"episode": 0, "state": "x", "action": 0, "reward": 1, "terminated": True}
    with pytest.raises(InvalidInput, match="is not a string"):
        parse_json_fields([{"states": [state], "actions": [0], "rewards": [1]}], validator)
    for rows in [row | {"state": state}], [row, row | {"episode": 1, "state": state}]:
        error = expect_upload_error(encode_rows(rows, "jsonl"), "jsonl", validator)
        assert (error.row, error.column) == (len(rows), "state")
    assert (
        parse_upload(encode_rows([row | {"next_state": state}], "jsonl"), "jsonl", validator)[
            0
        ].steps
        == 1
    )


def test_json_lines_schema_may_change_between_blocks(monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 400)
    validator = make_validator({"labels": ["2026-01-31", "1"]})
    rows = [{"episode": n, "state": "2026-01-31", "action": 1, "reward": n} for n in range(60)]
    rows[20] |= {"episode": "twenty", "state": 1.0, "reward": 0.5}
    rows[40] |= {"state": 1, "duration": 2, "info": {"deep": [1]}}
    episodes = [
        {
            "states": [str(row["state"]).removesuffix(".0")],
            "actions": [1],
            "rewards": [row["reward"]],
        }
        | {"durations": [row.get("duration", 1)]}
        for row in rows
    ]
    body = encode_rows(rows, "jsonl")
    assert parse_upload_fields(body, "jsonl", validator, ended=True) == parse_json_fields(
        episodes, validator
    )
    assert (
        expect_upload_error(body + b'{"episode": 60}\nnull', "jsonl", validator, ended=True).row
        == 62
    )


def test_numerically_equal_id_strings_stay_distinct():
    body = "episode,state,action,reward\n7,0,0,1\n007,0,0,1\n0x7,0,0,1"
    assert parse_upload(body, ended=True)[0].episodes == 3


@pytest.mark.parametrize("first_duration", ["2", '"2"'])
def test_json_lines_treats_nan_as_missing_and_rejects_infinity(first_duration):
    line = '{"episode": %d, "state": 0, "action": 0, "reward": 1, "duration": %s}\n'
    body = line % (0, first_duration) + line % (1, "NaN")
    assert parse_upload(body, "jsonl", ended=True)[0].durations.tolist() == [2, 1]
    assert expect_upload_error(body.replace("NaN", "Infinity"), "jsonl", ended=True).row == 2
