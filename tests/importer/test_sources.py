"""Compression, encoding and container format do not change the imported log."""

import gzip
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pytest

from monteq.importer import decompression
from tests.support.api import make_episode, make_unique_name
from tests.support.logs import encode_parquet

HEADER = ["episode", "state", "action", "reward", "terminated"]
ROWS = [[0, "café", 1, 0.5, False], [0, "007", 0, 2.0, True], [1, "café", 0, -4.0, True]]
CSV = "".join(",".join(map(str, row)) + "\n" for row in [HEADER, *ROWS])
EPISODES = [make_episode(["café", "007"], [1, 0], [0.5, 2]), make_episode(["café"], [0], [-4])]


def make_table(rows, names=HEADER):
    return pa.Table.from_pylist([dict(zip(HEADER, row, strict=True)) for row in rows]).select(names)


@pytest.fixture
def assert_import_matches(run_cli, sqlite_api):
    mdp = sqlite_api.create_mdp({"labels": ["007", "café"]})
    learner, reference = sqlite_api.create_learner(mdp), sqlite_api.create_learner(mdp)
    reference.post(EPISODES)

    def assert_matches(*arguments):
        summary = run_cli("import", learner.name, *arguments)
        assert learner.get_tables() == reference.get_tables()
        return summary

    assert_matches.learner = learner.name
    return assert_matches


def test_compressed_file_has_identity_of_its_content(assert_import_matches, write_file):
    multi_member_gzip = gzip.compress(CSV[:30].encode()) + gzip.compress(CSV[30:].encode())
    assert (
        assert_import_matches(write_file(multi_member_gzip, "log.csv.gz"))["batches_already_there"]
        == 0
    )
    compressed = pa.compress(CSV.encode(), "zstd", asbytes=True)
    assert (
        assert_import_matches(write_file(compressed, "log.CSV.zst"))["batches_already_there"] == 1
    )
    assert assert_import_matches(write_file(CSV))["batches_already_there"] == 1


@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_truncated_or_overcompressed_file_is_rejected(run_cli, write_file, monkeypatch, codec):
    name, create = f"log.csv.{'gz' if codec == 'gzip' else 'zst'}", ["--create", "--gamma", 1]
    compressed = pa.compress(CSV.encode() + b"\n" * 10**6, codec, asbytes=True)
    assert "cannot be read" in run_cli(
        "import", "no", write_file(compressed[:-9], name), *create, exit_code=1
    )
    monkeypatch.setattr(decompression, "RATIO_CHECK_THRESHOLD_BYTES", 1000)
    assert "times its size" in run_cli(
        "import", "no", write_file(compressed, name), *create, exit_code=1
    )


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_file_requires_encoding_option(
    run_cli, assert_import_matches, write_file, encoding
):
    path = write_file(CSV.encode(encoding))
    assert "--encoding" in run_cli("import", assert_import_matches.learner, path, exit_code=1)
    error = run_cli(
        "import", assert_import_matches.learner, path, "--encoding", "ascii", exit_code=1
    )
    assert "not valid ascii" in error
    assert_import_matches(path, "--encoding", encoding)


def test_workbook_sheet_is_detected_or_selected(run_cli, assert_import_matches, tmp_path):
    workbook, path = openpyxl.Workbook(), tmp_path / "log.xlsx"
    workbook.active.append(["Read me"])
    sheet = workbook.create_sheet("Log")
    for row in [["A title"], [], HEADER, *ROWS]:
        sheet.append(row)
    sheet["XFD9000"] = "Solver keeps its notes here"
    workbook.save(path)
    assert_import_matches(path)

    other = workbook.create_sheet("Other")
    for row in [[], HEADER, [0, "tea", 0, 1, True]]:
        other.append(row)
    workbook.save(path)
    assert "'Log', 'Other'" in run_cli("import", assert_import_matches.learner, path, exit_code=1)
    assert assert_import_matches(path, "--sheet", "Log")["batches_already_there"] == 1
    error = run_cli("import", assert_import_matches.learner, path, "--sheet", "Other", exit_code=1)
    assert "row 3, column 'state'" in error


def test_parquet_parts_form_one_table_with_partition_columns(
    run_cli, assert_import_matches, write_file
):
    names = [name for name in HEADER if name != "state"]
    rows = ROWS[0], ROWS[1], ["1", "café", 0, -4, 1]  # another writer chose other types
    for number, row in zip([9, 10, 11], rows, strict=True):
        directory = f"log/day={number}/state={row[1].replace('é', '%C3%A9')}"
        path = write_file(encode_parquet(make_table([row], names)), f"{directory}/part.parquet")
    write_file("", "log/_SUCCESS")
    write_file("half written", "log/_temporary/part.parquet")
    directory = path.parents[2]
    assert assert_import_matches(directory)["ignored_columns"] == ["day"]

    write_file(
        encode_parquet(make_table([[2, "007", 0, 1.0, True], [3, "tea", 0, 1.0, True]])),
        "log/z.parquet",
    )
    error = run_cli("import", assert_import_matches.learner, directory, exit_code=1)
    assert "z.parquet, row 2, column 'state'" in error


def test_decimal_columns_are_numbers(run_cli, write_file):
    numbers = pa.array(map(Decimal, [0, 1]), pa.decimal128(18, 10))
    path = write_file(encode_parquet(pa.table(dict.fromkeys(HEADER[:4], numbers))), "log.parquet")
    summary = run_cli(
        "import", make_unique_name("d"), path, "--create", "--rows", "decisions", "--dry-run"
    )
    assert summary["states"] == summary["actions"] == {"size": 2}
