import json
import random
import shlex
import shutil
import warnings
from importlib.util import find_spec

import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

from monteq.client import Learner as ClientLearner
from monteq.errors import Unavailable
from monteq.formats import arrow, lines, parquet
from monteq.importer import external_sort
from tests.support.api import Learner, expect_success, make_episode, make_unique_name
from tests.support.logs import (
    FORMATS,
    SPACES,
    encode_rows,
    make_validator,
    sample_episodes,
    to_step_rows,
)
from tests.support.programs import require_program

SMALL_CSV = "episode,state,action,reward,terminated\n0,0,1,1,0\n0,1,0,2,1\n1,1,1,4,1\n"


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Shrink the chunk sizes, so that a small file exercises the multi-chunk paths."""
    monkeypatch.setattr(lines, "BLOCK_BYTES", 3000)
    monkeypatch.setattr(arrow, "CHUNK_ROWS", 23)
    monkeypatch.setattr(parquet, "CHUNK_ROWS", 23)
    monkeypatch.setattr(external_sort, "BUCKET_ROWS", 40)


def create_learner_and_expected_tables(api, episodes, *spaces, **settings):
    """Return an empty learner, and the tables of an identical one trained on `episodes`."""
    mdp = api.create_mdp(*spaces, gamma=0.9)
    # With a constant step size, any other order of episodes gives other tables.
    empty, reference = (api.create_learner(mdp, **{"step_size": 0.3} | settings) for _ in range(2))
    reference.post(episodes)
    return empty, reference.get_tables()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("order", ["grouped", "by step", "shuffled"])
def test_log_in_any_order_is_split_at_episode_boundaries(
    run_cli, sqlite_api, write_file, format, order
):
    rng = random.Random(4)
    episodes = sample_episodes(rng, make_validator(*SPACES["open"]).mdp, 60, missing_probability=0)
    rows = to_step_rows(episodes)
    if order == "by step":  # ids ascend for longer than a batch before they recur
        rows.sort(key=lambda row: row["step"])
    if order == "shuffled":
        rng.shuffle(rows)
    episodes = [
        episodes[episode_id] for episode_id in dict.fromkeys(row["episode"] for row in rows)
    ]
    learner, expected = create_learner_and_expected_tables(sqlite_api, episodes, *SPACES["open"])
    path = write_file(encode_rows(rows, format), f"log.{format}")
    summary = run_cli("import", learner.name, path, "--batch-steps", 30)
    assert (summary["episodes"], summary["steps"]) == (60, len(rows))
    steps = [batch["steps"] for batch in learner.get("batches")["batches"]]
    assert all(30 <= count < 35 for count in steps[:-1]) and len(steps) == summary["batches"] > 4
    assert learner.get_tables() == expected


def test_rerun_after_interruption_adds_no_duplicates(run_cli, sqlite_api, write_file, monkeypatch):
    episodes = sample_episodes(random.Random(5), make_validator().mdp, 40, missing_probability=0)
    learner, expected = create_learner_and_expected_tables(sqlite_api, episodes, 5, 2)
    path = write_file(encode_rows(to_step_rows(episodes), "csv"))
    upload = ClientLearner.upload

    def drop_third_response(*arguments, **options):
        if (receipt := upload(*arguments, **options)).sequence == 3:
            raise Unavailable("no response")
        return receipt

    with monkeypatch.context() as patch:
        patch.setattr(ClientLearner, "upload", drop_third_response)
        assert "same command" in run_cli(
            "import", learner.name, path, "--batch-steps", 20, exit_code=1
        )
    other_options = "--column", "reward=step"
    assert "other options" in run_cli("import", learner.name, path, *other_options, exit_code=1)
    copy = shutil.copy(path, path.with_name("copy.CSV"))
    assert run_cli("import", learner.name, copy, "--batch-steps", 50)["batches_already_there"] == 3
    assert learner.get_tables() == expected
    assert run_cli("import", learner.name, write_file(SMALL_CSV))["batches_already_there"] == 0


@pytest.mark.parametrize("ids", [range(500), range(500, 0, -1)])
def test_late_error_reports_row_and_uploads_nothing(run_cli, sqlite_api, write_file, ids):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp())
    rows = [f"{episode_id},{2 if row == 490 else 0},0,1" for row, episode_id in enumerate(ids, 2)]
    path = write_file("\n".join(["episode,state,action,reward", *rows]))
    error = run_cli("import", learner.name, path, "--ended", "--batch-steps", 20, exit_code=1)
    assert "row 490, column 'state': '2' is not an integer from 0 to 1" in error
    assert learner.get()["accepted"] == 0


def test_dry_run_summarizes_and_creates_nothing(run_cli, sqlite_api, write_file):
    path = write_file("Run;obs;state;action;reward;terminated\n1;007;x;3;1,5;0\n1;NA;x;5;-2;0\n")
    name, columns = make_unique_name("dry"), ["--column", "episode=run", "--column", "state=obs"]
    summary = run_cli(
        "import",
        name,
        path,
        *columns,
        "--create",
        "--gamma",
        0,
        "--algorithm",
        "mc_basic",
        "--dry-run",
    )
    assert summary["states"] == {"labels": ["007", "NA"]}
    assert summary["actions"] == {"labels": ["3", "5"]}
    assert (summary["columns"]["episode"], summary["ignored_columns"]) == ("Run", ["state"])
    assert (summary["steps"], summary["truncated_episodes"], summary["max_reward"]) == (2, 1, 1.5)
    assert sqlite_api.http.get(f"/v1/mdps/{name}").status_code == 404


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("as_arrays", [False, True])
def test_create_infers_mdp_and_learner_from_file(
    run_cli, sqlite_api, write_file, format, as_arrays
):
    states = [(-1, "b"), (2, "a"), (3, "c"), (9, "end")]  # the last follows termination
    rows = []
    for episode_id in range(2):
        row = {"episode": episode_id, "action": [10**6, 5][episode_id], "reward": 1.0}
        for prefix, state in ("", states[episode_id]), ("next_", states[episode_id + 2]):
            dimension_values = {f"{prefix}stock": state[0], f"{prefix}day": state[1]}
            row |= {f"{prefix}state": list(state)} if as_arrays else dimension_values
        rows.append(row | {"terminated": episode_id == 1})
    name, path = make_unique_name("made"), write_file(encode_rows(rows, format), f"log.{format}")
    options = [] if as_arrays else ["--dimensions", "stock,day"]
    for existing_batches in 0, 1:
        summary = run_cli("import", name, path, "--create", "--gamma", 0.5, *options)
        assert summary["batches_already_there"] == existing_batches
    mdp = expect_success(sqlite_api.http.get(f"/v1/mdps/{name}"))
    names = ["state_0", "state_1"] if as_arrays else ["stock", "day"]
    assert mdp["states"]["dimensions"] == [
        {"name": names[0], "size": 5, "start": -1},
        {"name": names[1], "labels": ["a", "b", "c"]},
    ]
    assert (mdp["actions"], mdp["gamma"]) == ({"labels": ["5", "1000000"]}, 0.5)
    assert Learner(sqlite_api.http, name).get()["episodes"] == 2


def test_d3rlpy_flat_arrays_are_split_at_flags(run_cli, sqlite_api, write_file):
    episodes = [
        make_episode([0, 1], [1, 0], [1, 2]),
        make_episode([1], [1], [4], truncated=True),
    ] * 20
    learner, expected = create_learner_and_expected_tables(
        sqlite_api, episodes, truncation="terminal"
    )
    names = "observations", "actions", "rewards", "terminals", "timeouts"
    cells = [(0.0, 1, 1, 0.0, 0.0), (1.0, 0, 2, 1.0, 0.0), (1.0, 1, 4, 0.0, 1.0)] * 20
    rows = [dict(zip(names, row, strict=True)) for row in cells]
    roles = "state", "action", "reward", "terminated", "truncated"
    command = ["import", learner.name, write_file(encode_rows(rows, "parquet"), "log.parquet")]
    command += map("--column={}={}".format, roles, names, strict=True)
    assert "--consecutive" in run_cli(*command, exit_code=1)
    assert run_cli(*command, "--consecutive")["truncated_episodes"] == 20
    assert learner.get_tables() == expected


def test_batchwise_learner_requires_single_batch(run_cli, sqlite_api, write_file):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(), "mc_basic")
    error = run_cli("import", learner.name, write_file(SMALL_CSV), "--batch-steps", 1, exit_code=1)
    assert "--batch-steps 3" in error


@pytest.mark.parametrize(
    ("file", "options", "exit_code", "fragment"),
    [
        ("log.xls", [], 1, "--format"),
        ("log.xlsx", [], 1, "cannot be read as xlsx"),
        ("log.csv.gz", [], 1, "cannot be read as gzip"),
        ("log.csv", ["--encoding", "hex"], 1, "not a text encoding"),
        ("log.csv", ["--sheet", "Log"], 1, "only to an Excel workbook"),
        ("log.csv", ["--rows", "transitions"], 1, "--column next_state="),
        ("log.csv", ["--rows", "transitions", "--ended"], 2, "--ended"),
        ("log.csv", ["--rows", "decisions"], 1, "--rows transitions"),
        (
            "log.csv",
            ["--create", "--gamma", "1", "--bins", "wear=3"],
            1,
            "not one of state, action",
        ),
        ("log.parquet", [], 1, "cannot be read as parquet"),
        ("log.csv", ["--column", "sate=obs"], 1, "'sate' is not one of"),
        ("log.csv", ["--column", "step=time"], 1, "column 'time': the table has no such column"),
        ("log.csv", ["--column", "obs"], 2, "ROLE=NAME"),
        ("log.csv", ["--gamma", "1"], 2, "--create"),
        ("log.csv", ["--create"], 2, "--gamma"),
    ],
)
def test_invalid_input_error_suggests_fix(
    run_cli, sqlite_api, write_file, file, options, exit_code, fragment
):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp())
    assert fragment in run_cli(
        "import", learner.name, write_file(SMALL_CSV, file), *options, exit_code=exit_code
    )


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_dataset_is_imported(run_cli, sqlite_api, tmp_path, monkeypatch, data_format):
    require_program(find_spec("minari"), "Minari")
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = [
        make_episode([[2, 1], [3, 0], [0, 0]], [1, 0], [0.5, 2.0], truncated=False),
        make_episode([[1, 1], [2, 1]], [1], [-1.0], truncated=True),
    ]
    buffers = [
        EpisodeBuffer(
            observations=tuple(np.array(episode["states"]).T),
            actions=np.array(episode["actions"]),
            rewards=episode["rewards"],
            terminations=[*[False] * (len(episode["rewards"]) - 1), not episode["truncated"]],
            truncations=[*[False] * (len(episode["rewards"]) - 1), episode["truncated"]],
            infos={},
        )
        for episode in episodes
    ]
    with warnings.catch_warnings(action="ignore"):  # about missing metadata, such as the author
        minari.create_dataset_from_buffers(
            "hands-v0",
            buffers,
            observation_space=spaces.Tuple([spaces.Discrete(4), spaces.Discrete(2)]),
            action_space=spaces.Discrete(2),
            data_format=data_format,
        )
    states = {"dimensions": [{"name": "sum", "size": 4}, {"name": "ace", "size": 2}]}
    learner, expected = create_learner_and_expected_tables(
        sqlite_api, episodes, states, step_size=None
    )
    run_cli("import", learner.name, directory := tmp_path / "hands-v0")
    assert learner.get_tables() == expected

    name = make_unique_name("minari")
    run_cli(
        "import", name, directory, "--create", "--gamma", 0.9, "--algorithm", "mc_epsilon_greedy"
    )
    assert Learner(sqlite_api.http, name).get_tables() == expected

    metadata = json.loads((path := directory / "data" / "metadata.json").read_text())
    del metadata["action_space"]
    path.write_text(json.dumps(metadata))
    assert "does not state its spaces" in run_cli("import", name, directory, exit_code=1)


def test_minari_box_is_continuous_or_binned(run_cli, tmp_path, monkeypatch):
    require_program(find_spec("minari"), "Minari")
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    observations = np.random.default_rng(0).random((51, 1), np.float32)
    flags = {"terminations": [False] * 50, "truncations": [False] * 49 + [True]}
    episode = EpisodeBuffer(
        observations=observations, actions=np.zeros(50, int), rewards=[1] * 50, **flags
    )
    dataset_spaces = {"observation_space": spaces.Box(0, 1), "action_space": spaces.Discrete(3)}
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers("wear-v0", [episode], **dataset_spaces)
    options = tmp_path / "wear-v0", "--create", "--gamma", 0.9
    summary = run_cli("import", name := make_unique_name("box"), *options)
    assert summary["states"] == {"dimensions": [{"name": "state_0", "continuous": True}]}
    run_cli("export", name, "episodes", path := tmp_path / "exported.parquet")
    exported = pq.read_table(path).to_pydict()
    assert exported["state_0"] + exported["next_state_0"][-1:] == observations.ravel().tolist()
    summary = run_cli("import", "dry", *options, "--bins", "auto", "--dry-run")
    assert 0.2 < summary["states"]["dimensions"][0]["edges"][0] < 0.8
    assert summary["actions"] == {"size": 3}


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("probability", "behavior_probability"),
        ("Propensity Score", "behavior_probability"),
        ("behaviour_probabilty", "behavior_probability"),
        ("durations", "duration"),
        ("action_mask", "legal_actions"),
        ("timestep", "step"),
        ("timeouts", "truncated"),
        ("reaction", None),
        ("price", None),
    ],
)
def test_similar_column_name_produces_hint(run_cli, write_file, name, role):
    path = write_file(f"episode,state,action,reward,terminated,{name}\n0,0,0,1,true,1\n")
    command = "import", "none", path, "--create", "--gamma", 1, "--dry-run"
    hints = run_cli(*command)["hints"]
    options = [shlex.split(hint)[-1] for hint in hints]
    assert options == ([f"{role}={name}"] if role else [])
    assert not run_cli(*command, "--ignore", name)["hints"]


def test_missing_column_error_suggests_similar_column(run_cli, sqlite_api, write_file):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(2, 2), "off_policy_control")
    path = write_file("episode,state,action,rewrd,terminated,prob\n0,0,0,1,true,0.5\n")
    assert "--column reward=rewrd" in run_cli("import", learner.name, path, exit_code=1)
    error = run_cli("import", learner.name, path, "--column", "reward=rewrd", exit_code=1)
    assert "--column behavior_probability=prob" in error
