import csv
import random

import pyarrow.parquet as pq
import pytest

from tests.support.api import expect_success, make_episode, make_unique_name
from tests.support.logs import SPACES, make_validator, sample_episodes


def read_csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("space", SPACES)
def test_exported_log_imports_to_same_batches(run_cli, sqlite_api, tmp_path, space, suffix):
    mdp, rng = sqlite_api.create_mdp(*SPACES[space], gamma=0.9), random.Random(6)
    original, copy = (sqlite_api.create_learner(mdp, "mc_basic") for _ in range(2))
    for count in 40, 1, 25:
        original.post(sample_episodes(rng, make_validator(*SPACES[space]).mdp, count))
    path = tmp_path / f"log.{suffix}"
    assert run_cli("export", original.name, "episodes", path)["rows"] == original.get()["steps"]
    assert run_cli("import", copy.name, path)["ignored_columns"] == []
    assert copy.get_tables() == original.get_tables()
    for sequence in 1, 2, 3:
        urls = [f"{learner.path}/batches/{sequence}/episodes" for learner in (original, copy)]
        assert sqlite_api.http.get(urls[0]).content == sqlite_api.http.get(urls[1]).content


@pytest.fixture
def learner(sqlite_api):
    states = {
        "dimensions": [{"name": "@q", "labels": ["=1+1", "-2"]}, {"name": "visits", "size": 1}]
    }
    learner = sqlite_api.create_learner(
        sqlite_api.create_mdp(states, {"labels": ["+go", "stay"]}), epsilon=0.5
    )
    learner.post(
        [
            make_episode([["=1+1", 0]], [action], [reward])
            for action, reward in [("+go", -1), ("stay", -3)]
        ]
    )
    return learner


def test_csv_export_escapes_formulas_and_leaves_nulls_blank(run_cli, learner, tmp_path):
    run_cli("export", learner.name, "q", path := tmp_path / "q.csv")
    assert [row[:4] + row[5:6] for row in read_csv_rows(path)] == [
        ["'@q", "visits", "action", "q", "visits_"],
        ["'=1+1", "0", "'+go", "-1", "1"],
        ["'=1+1", "0", "stay", "-3", "1"],
        ["'-2", "0", "'+go", "", "0"],
        ["'-2", "0", "stay", "", "0"],
    ]


def test_exported_values_and_policies_match_api(run_cli, learner, tmp_path):
    def export_table(name, *arguments):
        run_cli("export", name, arguments[0], tmp_path / "out.parquet", "--force", *arguments[1:])
        return pq.read_table(tmp_path / "out.parquet").to_pydict()

    assert export_table(learner.name, "values")["value"] == learner.get("values")["values"]
    assert export_table(learner.name, "policy") == {
        "@q": ["=1+1", "-2"],
        "visits": [0, 0],
        "action": ["+go", None],
    }
    exploring = export_table(learner.name, "policy", "--kind", "epsilon_greedy")
    assert exploring["probability"] == [0.75, 0.25, 0.5, 0.5]
    saved = {"name": make_unique_name("saved"), "learner": learner.name}
    expect_success(learner.http.post("/v1/policies", json=saved))
    assert export_table(saved["name"], "saved-policy")["action"] == ["+go", None]


@pytest.mark.parametrize("table_name", ["episodes", "q", "values", "policy"])
def test_empty_learner_exports_header(run_cli, sqlite_api, tmp_path, table_name):
    empty = sqlite_api.create_learner(sqlite_api.create_mdp({"open": True}))
    assert run_cli("export", empty.name, table_name, tmp_path / "out.csv")["rows"] == 0
    (header,) = read_csv_rows(tmp_path / "out.csv")
    assert "state" in header


def test_failed_export_preserves_existing_file(run_cli, learner, tmp_path):
    (path := tmp_path / "log.csv").write_text("old")
    assert "--force" in run_cli("export", learner.name, "episodes", path, exit_code=1)
    expect_success(learner.http.post(f"{learner.path}/prune", json={}))
    assert "prune" in run_cli("export", learner.name, "episodes", path, "--force", exit_code=1)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_json_export_requires_saved_policy(run_cli, sqlite_api, tmp_path):
    learner, path = sqlite_api.create_learner(sqlite_api.create_mdp()), tmp_path / "policy.json"
    expect_success(
        sqlite_api.http.post("/v1/policies", json={"name": learner.name, "learner": learner.name})
    )
    assert ".csv" in run_cli("export", learner.name, "policy", path, exit_code=2)
    run_cli("export", learner.name, "saved-policy", path)
    assert path.read_bytes() == sqlite_api.http.get(f"/v1/policies/{learner.name}/export").content
