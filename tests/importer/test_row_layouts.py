"""Logs of decisions and of transitions, and the spaces that `--create` infers."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from monteq.core.spaces import Labels
from monteq.importer.space_inference import find_confusable_labels
from tests.support.api import Learner, make_unique_name
from tests.support.logs import (
    FORMATS,
    encode_rows,
    expect_upload_error,
    make_validator,
    parse_upload,
)

DRY_RUN_OPTIONS = "--create", "--rows", "decisions", "--dry-run"


def sample_decisions(count=200):
    rng = np.random.default_rng(0)
    return [
        {"episode": n, "state": n % 2, "action": int(rng.integers(2)), "reward": int(n % 10 < 3)}
        for n in range(count)
    ]


def infer_spaces(run_cli, write_file, *options, format="csv", **columns):
    count = max(map(len, columns.values()))
    rows = [
        {name: np.array(values[row % len(values)]).tolist() for name, values in columns.items()}
        | {"reward": 0}
        for row in range(count)
    ]
    summary = run_cli(
        "import",
        "dry",
        write_file(encode_rows(rows, format), f"log.{format}"),
        *DRY_RUN_OPTIONS,
        *options,
    )
    return summary["states"], summary["actions"]


@pytest.mark.parametrize("adjacent", [False, True])
def test_duplicate_decision_counts_once(run_cli, sqlite_api, write_file, adjacent):
    rows = sample_decisions() + sample_decisions()[::20]
    rows.sort(key=lambda row: row["episode"] * adjacent)
    learner, path = (
        sqlite_api.create_learner(sqlite_api.create_mdp()),
        write_file(encode_rows(rows, "csv")),
    )
    for options in [], ["--ended"]:
        assert "--rows decisions" in run_cli("import", learner.name, path, *options, exit_code=1)
    summary = run_cli("import", learner.name, path, "--rows", "decisions")
    assert (summary["episodes"], summary["steps"], summary["repeated_rows"]) == (200, 200, 10)
    q = learner.get("q")
    assert np.average(q["q"], weights=q["visits"]) == pytest.approx(0.3)


def test_conflicting_decisions_are_rejected_unless_id_is_ignored(run_cli, write_file):
    path = write_file("episode,state,action,reward\nu1,0,0,1\nu2,0,1,1\nu1,0,0,0\n")
    error = run_cli("import", "dry", path, *DRY_RUN_OPTIONS, exit_code=1)
    assert "row 4" in error and "row 2, whose reward differs" in error
    assert run_cli("import", "dry", path, *DRY_RUN_OPTIONS, "--ignore", "episode")["episodes"] == 3


@pytest.mark.parametrize("change", [{"step": 1}, {"reward": 9}, {"terminated": True}])
def test_short_episodes_without_duplicates_are_accepted(change):
    first = (
        {"step": 0} if "step" in change else {"terminated": None} if "terminated" in change else {}
    )
    rows = [row | first for row in sample_decisions()]
    rows.append(rows[-1] | change)
    assert parse_upload(encode_rows(rows, "csv"), ended=True)[0].episodes == 200


@pytest.mark.parametrize("name", ["NextState", "next_obs", "s'"])
def test_rows_with_next_state_are_not_read_as_terminated_episodes(run_cli, write_file, name):
    body = f"episode,state,action,reward,{name}\n0,0,0,1,1\n1,1,0,1,0\n"
    for ended in False, True:
        assert (
            "--rows transitions"
            in expect_upload_error(body, "csv", make_validator(), ended=ended).detail
        )
    without_ids = body.replace("episode", "n")
    assert "--rows transitions" in expect_upload_error(without_ids).detail
    assert "--rows transitions" in run_cli(
        "import", "dry", write_file(without_ids), *DRY_RUN_OPTIONS, exit_code=1
    )
    assert (
        run_cli("import", "dry", write_file(without_ids), *DRY_RUN_OPTIONS, "--ignore", name)[
            "episodes"
        ]
        == 2
    )


@pytest.mark.parametrize("batch_steps", [1, 100])
def test_transitions_give_exact_values_and_detect_continuations(
    run_cli, sqlite_api, write_file, batch_steps
):
    path = write_file("State,Action,Reward,NextState\na,0,0,b\nb,0,1,\na,0,0,b\nb,0,1,\na,0,0,b\n")
    options = "--create", "--gamma", 0.5, "--rows", "transitions", "--batch-steps", batch_steps
    summary = run_cli("import", name := make_unique_name("chain"), path, *options)
    assert (summary["episodes"], summary["continued_episodes"]) == (5, 2)
    assert Learner(sqlite_api.http, name).get("values")["values"] == pytest.approx([0.5, 1])


def test_done_column_of_transitions_must_be_mapped(run_cli, write_file):
    path = write_file("state,action,reward,next_state,done\n0,0,0,1,0\n1,0,1,0,1\n")
    command = "import", "dry", path, "--create", "--gamma", 1, "--rows", "transitions", "--dry-run"
    assert "terminated=done" in run_cli(*command, exit_code=1)
    assert run_cli(*command, "--column", "terminated=done")["truncated_episodes"] == 1


@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        ([2, 5, 9, 10], {"labels": ["2", "5", "9", "10"]}),
        ([2.0, 5.0], {"labels": ["2", "5"]}),
        (["2,0", "2,1"], {"labels": ["2,0", "2,1"]}),
        ([[0.0, 1.0], [1.0, 0.0]], {"labels": ["[0, 1]", "[1, 0]"]}),
        ([[0], [1]], {"dimensions": [{"name": "action_0", "size": 2}]}),
        ([1, 2, 3], {"size": 3, "start": 1}),
        ([" order ", "order", "café", "cafe\u0301"], {"labels": ["café", "order"]}),
    ],
)
@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet"])
def test_inferred_action_space_has_only_observed_actions(
    run_cli, write_file, format, actions, expected
):
    assert infer_spaces(run_cli, write_file, format=format, action=actions) == (
        {"size": 1},
        expected,
    )


@pytest.mark.parametrize("format", FORMATS)
def test_continuous_values_get_quantile_bins(run_cli, write_file, format):
    wear = np.random.default_rng(0).lognormal(size=400)
    columns = {"wear": wear, "price": [0.5, 1.5], "action": [0, 1]}
    states, _ = infer_spaces(
        run_cli,
        write_file,
        "--dimensions",
        "wear,price",
        "--bins",
        "auto",
        format=format,
        **columns,
    )
    wear_spec, price = states["dimensions"]
    counts = np.bincount(np.searchsorted(wear_spec["edges"], wear))
    assert len(counts) == 5 and counts.min() > 70 and price["labels"] == ["0.5", "1.5"]


def test_bins_option_enables_and_disables_binning(run_cli, write_file):
    numbers = np.arange(101)
    assert infer_spaces(run_cli, write_file, "--bins", "state=4", state=numbers)[0] == {
        "edges": [25, 50, 75]
    }
    assert infer_spaces(run_cli, write_file, "--bins", "2", state=numbers / 100)[0] == {
        "edges": [0.5]
    }
    assert (
        len(infer_spaces(run_cli, write_file, "--bins", "0", state=numbers / 100)[0]["labels"])
        == 101
    )
    _, actions = infer_spaces(
        run_cli, write_file, action=[*numbers / 100] * 3, behavior_probability=[0.01]
    )
    assert len(actions["labels"]) == 101


def test_import_and_export_preserve_measurements_and_durations(run_cli, write_file, tmp_path):
    wear = np.random.default_rng(0).random((30, 2)).tolist()
    rows = [{"state": state, "action": 0, "reward": 1, "duration": state[0]} for state in wear]
    options = "--create", "--average-reward", "--rows", "decisions", "--bins", "auto"
    summary = run_cli(
        "import", name := make_unique_name("timed"), write_file(encode_rows(rows, "csv")), *options
    )
    assert summary["has_durations"] and "edges" in summary["states"]["dimensions"][1]
    run_cli("export", name, "episodes", path := tmp_path / "exported.csv")
    exported = pa.csv.read_csv(path).to_pylist()
    assert [[row["state_0"], row["state_1"]] for row in exported] == wear
    assert [row["duration"] for row in exported] == [state[0] for state in wear]


def test_confusable_labels_are_found():
    space = Labels(["low", "high", "LOW", "low.", "ｌｏｗ", "low\0"])
    assert list(find_confusable_labels(space)) == [["low", "LOW", "low.", "ｌｏｗ", "low\0"]]
