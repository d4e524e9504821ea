"""Reimporting a log adds only its new steps."""

import random

import pyarrow as pa
import pytest
import xxhash

from tests.support.logs import encode_parquet

HEADER = "episode,state,action,reward,next_state,terminated"


def sample_rows(episode_count, seed=0, first_id=0):
    """Sample the rows of `episode_count` three-step episodes."""
    rng, rows = random.Random(seed), []
    for episode_id in range(first_id, first_id + episode_count):
        states = [rng.randrange(5) for _ in range(4)]
        for step in range(3):
            action, reward = rng.randrange(2), rng.randrange(9)
            rows.append([episode_id, states[step], action, reward, states[step + 1], step == 2])
    return rows


def to_csv(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in [[HEADER], *rows])


def to_parquet(rows):
    return encode_parquet(pa.table(list(zip(*rows, strict=True)), HEADER.split(",")))


@pytest.fixture
def learner(sqlite_api):
    return sqlite_api.create_learner(sqlite_api.create_mdp(5, 2))


def count_stored_steps(learner):
    return sum(batch["steps"] for batch in learner.get("batches")["batches"])


@pytest.mark.parametrize("initial_episodes", [2, 30])
@pytest.mark.parametrize(("encode", "name"), [(to_csv, "log.csv"), (to_parquet, "log.parquet")])
def test_appended_file_adds_only_new_episodes(
    run_cli, sqlite_api, learner, write_file, encode, name, initial_episodes
):
    rows = sample_rows(50)
    run_cli(
        "import",
        learner.name,
        write_file(encode(rows[: 3 * initial_episodes]), name),
        "--batch-steps",
        40,
    )
    path = write_file(encode(rows), name)
    assert (
        run_cli("import", learner.name, path, "--dry-run")["steps_already_there"]
        == 3 * initial_episodes
    )
    assert run_cli("import", learner.name, path, "--batch-steps", 25)["steps"] == 150
    assert run_cli("import", learner.name, path)["steps_already_there"] == 150

    reference = sqlite_api.create_learner(sqlite_api.create_mdp(5, 2))
    run_cli("import", reference.name, path)
    assert (count_stored_steps(learner), learner.get("q")["q"]) == (150, reference.get("q")["q"])


def test_partially_imported_episode_is_continued(run_cli, sqlite_api, learner, write_file):
    rows = sample_rows(30)
    run_cli("import", learner.name, write_file(to_csv(rows[:61])))
    run_cli("import", learner.name, write_file(to_parquet(rows), "renamed.parquet"))
    body = sqlite_api.http.get(f"{learner.path}/batches/2/episodes").content
    second = pa.ipc.open_stream(body).read_all().to_pydict()
    assert second["reward"] == [row[3] for row in rows[61:]]
    assert second["continued"] == [True] + [False] * 28


@pytest.mark.parametrize("options", [(), ("--rows", "transitions")])
def test_directory_may_gain_and_lose_part_files(run_cli, learner, write_file, options):
    def write_part(name, seed, episode_count=20):
        return write_file(
            to_parquet(sample_rows(episode_count, seed, 100 * seed)), f"log/{name}.parquet"
        )

    oldest, _ = write_part("m", 1), write_part("x", 2, episode_count=1)
    run_cli("import", learner.name, oldest.parent, *options)
    write_part("a", 3), write_part("p", 4, episode_count=1)
    assert run_cli("import", learner.name, oldest.parent, *options)["steps_already_there"] == 63
    oldest.unlink()
    write_part("z", 5)
    assert run_cli("import", learner.name, oldest.parent, *options)["steps_already_there"] == 66
    assert count_stored_steps(learner) == 186


def test_small_logs_with_equal_prefixes_are_all_imported(run_cli, learner, write_file):
    decision = "state,action,reward\n0,1,1\n"
    run_cli("import", learner.name, write_file(decision, "monday.csv"), "--rows", "decisions")
    run_cli(
        "import",
        learner.name,
        write_file(decision + "2,0,0\n", "tuesday.csv"),
        "--rows",
        "decisions",
    )
    part = encode_parquet(pa.table({"state": [0], "action": [1], "reward": [1]}))
    for name in "ab":
        directory = write_file(part, f"log/{name}.parquet").parent
        run_cli("import", learner.name, directory, "--rows", "decisions")
    assert count_stored_steps(learner) == 5


def test_edited_log_is_rejected_unless_forced(run_cli, learner, write_file):
    rows = sample_rows(40)
    run_cli("import", learner.name, write_file(to_csv(rows)), "--batch-steps", 60)
    rows[-5][3] += 1
    edited = write_file(to_csv(rows), "edited.csv")
    assert "its last 60 steps" in run_cli("import", learner.name, edited, exit_code=1)
    assert count_stored_steps(learner) == 120
    run_cli("import", learner.name, edited, "--force")
    run_cli("import", learner.name, edited)
    assert count_stored_steps(learner) == 180


def test_file_imported_by_release_0_1_is_recognized(run_cli, sqlite_api, learner, write_file):
    rows = sample_rows(4)
    key = f"{xxhash.xxh3_128_hexdigest(to_csv(rows).encode())}-0"
    sqlite_api.http.post(
        f"{learner.path}/uploads?format=csv&tag=import",
        content=to_csv(rows[:6]),
        headers={"Idempotency-Key": key, "Content-Type": "application/octet-stream"},
    ).raise_for_status()
    assert run_cli("import", learner.name, write_file(to_csv(rows)))["steps_already_there"] == 6
    assert count_stored_steps(learner) == 12
