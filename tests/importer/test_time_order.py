"""`monteq import --time`, and the flag of a batch that was imported without it."""

import random
from datetime import datetime, timedelta
from itertools import permutations

import pyarrow as pa
import pytest

from monteq.formats.header import UNORDERED_COLUMN
from monteq.importer import external_sort
from tests.support.logs import encode_parquet

START = datetime.fromisoformat("2026-01-31T23:59:50")
TIME_FORMATS = {
    "integer": lambda second: second - 5,
    "float": lambda second: second / 4,
    "text": lambda second: str(START + timedelta(seconds=second)),
    "timestamp": lambda second: START + timedelta(seconds=second),
}


@pytest.fixture
def learner(sqlite_api):
    return sqlite_api.create_learner(sqlite_api.create_mdp(1, 1))


def download_batches(learner):
    sequences = [batch["sequence"] for batch in learner.get("batches")["batches"]]
    paths = [f"{learner.path}/batches/{sequence}/episodes" for sequence in sequences]
    return [pa.ipc.open_stream(learner.http.get(path).content).read_all() for path in paths]


def list_rewards(learner):
    return [reward for table in download_batches(learner) for reward in table["reward"].to_pylist()]


def list_unordered_flags(learner):
    metadata = [table.schema.metadata or {} for table in download_batches(learner)]
    return [UNORDERED_COLUMN.encode() in entries for entries in metadata]


@pytest.mark.parametrize("time_format", TIME_FORMATS)
def test_rows_are_sorted_by_time_with_ties_in_file_order(
    run_cli, learner, write_file, monkeypatch, time_format
):
    monkeypatch.setattr(external_sort, "BUCKET_ROWS", 16)
    monkeypatch.setattr(external_sort, "SAMPLES_PER_BUCKET", 4)
    seconds = random.Random(1).choices(range(20), k=100)
    table = pa.table({"At": list(map(TIME_FORMATS[time_format], seconds)), "reward": range(100)})
    for index in range(2):
        path = write_file(encode_parquet(table.slice(50 * index, 50)), f"log/{index}.parquet")
    arguments = "import", learner.name, path.parent, "--rows", "decisions", "--time", "at"
    summary = run_cli(*arguments)
    assert (summary["time_column"], summary["ignored_columns"]) == ("at", [])
    assert run_cli(*arguments)["steps_already_there"] == 100
    assert list_rewards(learner) == sorted(range(100), key=seconds.__getitem__)
    assert list_unordered_flags(learner) == [False]


@pytest.mark.parametrize("options", [(), ("--column", "step=at")])
def test_interleaved_episodes_are_ordered_by_earliest_row(run_cli, learner, write_file, options):
    path = write_file("episode,at,reward\na,9,4\nb,7,2\na,5,3\nb,1,1\n")
    run_cli("import", learner.name, path, "--ended", "--time", "at", *options)
    assert list_rewards(learner) == [1, 2, 3, 4]


def test_consecutive_episodes_are_delimited_before_sorting(run_cli, learner, write_file):
    path = write_file("at,reward,terminated\n2,3,0\n3,4,1\n1,1,0\n4,2,1\n")
    run_cli("import", learner.name, path, "--consecutive", "--time", "at")
    assert list_rewards(learner) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("when,reward\n1,1\n", ["--time", "no such column", "'when'"]),
        ("at,reward\n1,1\n,2\n", ["row 3", "a blank cell is not a number or a timestamp"]),
        ("at,reward\n2026-01-31,1\nmonday,2\n", ["row 3", "is not a number or a timestamp"]),
    ],
)
def test_invalid_time_column_is_rejected(run_cli, learner, write_file, content, expected):
    arguments = learner.name, write_file(content), "--rows", "decisions", "--time", "at"
    error = " ".join(run_cli("import", *arguments, exit_code=1).split())
    assert all(text in error for text in expected), error
    assert learner.get()["steps"] == 0


@pytest.mark.parametrize(("first", "second"), list(permutations([(), ("--time", "at")])))
def test_directory_is_not_sent_twice_with_and_without_time(
    run_cli, learner, write_file, first, second
):
    path = write_file(encode_parquet(pa.table({"at": [2, 1], "reward": [1, 2]})), "log/0.parquet")
    arguments = "import", learner.name, path.parent, "--rows", "decisions"
    run_cli(*arguments, *first)
    assert "new learner" in " ".join(run_cli(*arguments, *second, exit_code=1).split())


def test_unordered_flag_survives_replay_and_export(run_cli, sqlite_api, write_file, tmp_path):
    mdp = sqlite_api.create_mdp(1, 1)
    original, imported = sqlite_api.create_learner(mdp), sqlite_api.create_learner(mdp)
    for name, options in ("a.csv", ()), ("b.csv", ("--time", "at")):
        rows = "".join(f"{index},{index + len(options)}\n" for index in range(40))
        path = write_file(f"at,reward\n{rows}", name)
        run_cli("import", original.name, path, "--rows", "decisions", *options)
    replayed = sqlite_api.create_learner(mdp, replay={"learner": original.name, "share": [0, 0.5]})
    run_cli("export", original.name, "episodes", tmp_path / "export.csv")
    run_cli("import", imported.name, tmp_path / "export.csv")
    for learner in original, replayed, imported:
        assert list_unordered_flags(learner) == [True, False]
