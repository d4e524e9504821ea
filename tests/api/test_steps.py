"""POST /step: steps sent one at a time are logged as if they were posted as episodes."""

import random

import pyarrow as pa
import pytest

from monteq import Client
from monteq.errors import InvalidInput
from monteq.formats.trails import MAX_LENGTH, Trail
from tests.support.api import expect_problem, expect_success, make_episode
from tests.support.processes import wait_until

MACHINE_STATES = {"dimensions": [{"name": "load", "size": 4}, {"name": "wear", "edges": [0.5]}]}


def try_post_step(learner, **body):
    return learner.http.post(f"{learner.path}/step", json=body)


def post_step(learner, **body):
    return expect_success(try_post_step(learner, **body))


def fetch_log(learner):
    rows = []
    for sequence in range(1, learner.get()["accepted"] + 1):
        table = learner.http.get(f"{learner.path}/batches/{sequence}/episodes").content
        rows += pa.ipc.open_stream(table).read_all().to_pylist()
    return rows


def test_episode_is_stored_before_last_response(api):
    learner = api.create_learner(
        api.create_mdp(MACHINE_STATES, {"labels": ["run", "swap"]}, 0.9), None
    )
    first = post_step(learner, state=[3, 0.41])
    second = post_step(
        learner,
        trail=first["trail"],
        reward=9.5,
        duration=1.5,
        state=[2, 10**20],
        legal_actions=["swap"],
    )
    assert (first["probability"], second["action"], second["probability"]) == (0.5, "swap", 1)
    assert learner.get()["accepted"] == 0
    last = post_step(learner, trail=second["trail"], reward=-60, state=[0, 0.25], truncated=True)
    assert (last["action"], last["probability"], last["trail"]) == (None, None, None)
    names = "load", "wear", "action", "reward", "duration", "behavior_probability", "legal_actions"
    log = fetch_log(learner)
    assert [tuple(map(row.get, names)) for row in log] == [
        (3, 0.41, first["action"], 9.5, 1.5, 0.5, None),
        (2, 1e20, "swap", -60, 1, 1, ["swap"]),
    ]
    assert (log[1]["truncated"], log[1]["next_wear"]) == (True, 0.25)


def test_repeated_call_is_idempotent(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp({"open": True}, 100))
    call = {"trail": post_step(learner, state="a")["trail"], "reward": 1, "state": "b"}
    result = post_step(learner, **call)
    assert post_step(learner, **call) == result
    for _ in range(2):
        post_step(learner, trail=result["trail"], reward=2, terminated=True)
    problem = expect_problem(
        try_post_step(learner, trail=result["trail"], reward=3, terminated=True)
    )
    assert (problem["pointer"], "another outcome" in problem["detail"]) == ("/trail", True)
    assert [(row["state"], row["reward"]) for row in fetch_log(learner)] == [("a", 1), ("b", 2)]


def test_terminal_state_ends_episode(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(terminal_states=[1]))
    assert (
        post_step(learner, trail=post_step(learner, state=0)["trail"], reward=1, state=1)["trail"]
        is None
    )
    assert fetch_log(learner)[0]["terminated"]


def test_actions_follow_behavior_policy(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(1, 3), epsilon=0.3)
    post_step(learner, state=0)
    learner.post([make_episode([0], [action], [action]) for action in range(3)])
    for legal, probabilities in (None, {0: 0.1, 1: 0.1, 2: 0.8}), ([0, 1], {0: 0.15, 1: 0.85}):
        results = [post_step(learner, state=0, legal_actions=legal) for _ in range(150)]
        for result in results:
            assert result["version"] == 1
            assert result["probability"] == pytest.approx(probabilities[result["action"]])
        greedy_count = sum(result["action"] == max(probabilities) for result in results)
        assert greedy_count / 150 == pytest.approx(
            probabilities[max(probabilities)], abs=0.17
        )  # 5 σ


def test_step_uses_new_version_eventually_or_immediately_with_min_version(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(1, 2), epsilon=0)
    for _ in range(25):
        learner.post([make_episode([0], [action], [-action]) for action in (0, 1)])
    assert post_step(learner, state=0)["action"] == 0
    learner.post([make_episode([0], [1], [100])])
    response = learner.http.post(f"{learner.path}/step?min_version=26", json={"state": 0})
    assert (expect_success(response)["action"], expect_success(response)["version"]) == (1, 26)
    learner.post([make_episode([0], [0], [1000])])
    wait_until(lambda: post_step(learner, state=0)["action"] == 0)


def test_continuing_run_is_learned_incrementally_with_bounded_trail(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(3, 2, 0.9), None)
    result, expected_pairs, max_trail_length = post_step(learner, state=0), [], 0
    for t in range(1, 400):
        expected_pairs.append(((t - 1) % 3, result["action"]))
        result = post_step(learner, trail=result["trail"], reward=result["action"], state=t % 3)
        max_trail_length = max(max_trail_length, len(result["trail"]))
    log, status = fetch_log(learner), learner.get()
    assert len(log) > 370 and max_trail_length < 10_000
    assert [(row["state"], row["action"]) for row in log] == expected_pairs[: len(log)]
    assert (result["version"] > 1, status["episodes"]) == (True, 1)
    assert learner.get("policy")["greedy"] == [1, 1, 1]


@pytest.mark.parametrize("truncation", ["bootstrap", "terminal"])
def test_full_trail_is_stored_or_rejected_without_data_loss(sqlite_api, truncation):
    learner = sqlite_api.create_learner(
        sqlite_api.create_mdp({"open": True}), truncation=truncation
    )
    state, steps = "x" * 4000, 0
    response = try_post_step(learner, state=state)
    while response.is_success and not learner.get()["accepted"]:
        trail, steps = response.json()["trail"], steps + 1
        response = try_post_step(learner, trail=trail, reward=1, state=state)
    if truncation == "terminal":
        assert "truncated" in expect_problem(response, 413)["detail"]
        post_step(learner, trail=trail, reward=1, state=state, truncated=True)
    assert len(fetch_log(learner)) == steps <= MAX_LENGTH / len(state)


def test_invalid_call_is_rejected_and_can_be_retried(sqlite_api):
    restrictions = {"legal_actions": [{"state": 1, "actions": [0]}], "terminal_states": [2]}
    mdp = sqlite_api.create_mdp(3, reward_range=[0, 1], **restrictions)
    learner = sqlite_api.create_learner(mdp)
    trail = post_step(learner, state=0)["trail"]
    valid_call = {"trail": trail, "reward": 1, "state": 1}
    corrupt_trail = trail[:30] + ("B" if trail[30] == "A" else "A") + trail[31:]
    other_learner_trail = post_step(sqlite_api.create_learner(mdp), state=0)["trail"]
    for call, pointer in [
        ({}, "/state"),
        ({"state": 2}, "/state"),
        ({"state": 0, "terminated": True}, "/trail"),
        *(
            (valid_call | {"trail": invalid}, "/trail")
            for invalid in (None, "", "é", trail[:-8], corrupt_trail, other_learner_trail)
        ),
        *((valid_call | {"reward": invalid}, "/reward") for invalid in (None, 2, "1")),
        *((valid_call | {"state": invalid}, "/state") for invalid in (None, 3, "1", [1], {})),
        *(
            (valid_call | {"legal_actions": invalid}, "/legal_actions")
            for invalid in ([], [1], [7], [[0]])
        ),
        (valid_call | {"duration": -1}, "/duration"),
        (valid_call | {"state": 9, "truncated": True}, "/state"),
        (valid_call | {"done": True}, "/done"),
    ]:
        assert expect_problem(try_post_step(learner, **call))["pointer"] == pointer, call
    post_step(learner, **valid_call, terminated=True)
    assert len(fetch_log(learner)) == 1
    prediction_learner = sqlite_api.create_learner(mdp, "mc_prediction")
    assert (
        "chooses no actions" in expect_problem(try_post_step(prediction_learner, state=0))["detail"]
    )


def test_corrupt_trail_with_valid_checksum_is_decoded_or_rejected():
    trail, rng = Trail.create(), random.Random(0)
    trail.add_decision([1, 0.5], "run", 0.5, ["run"])
    valid_bytes = trail.pending_bytes
    for _ in range(3000):
        values = bytearray(valid_bytes[: rng.randint(1, len(valid_bytes))])
        values[rng.randrange(len(values))] = rng.randrange(256)
        decoded = Trail.decode(
            Trail(
                trail.run_id,
                0,
                rng.choice([0, 0, 9]),
                rng.choice(["", "", ".é", ".A"]),
                bytes(values),
            ).encode(7),
            7,
        )
        decoded.add_outcome(1, None)
        try:
            assert decoded.to_episodes_body().startswith(b'{"episodes":[{"states":')
        except InvalidInput as error:
            assert error.pointer == "/trail"


CORRIDOR_LENGTH, TIME_LIMIT = 8, 40


def run_step_episode(learner):
    state, result = 0, post_step(learner, state=0)
    for t in range(1, TIME_LIMIT + 1):
        state += result["action"] == state % 4
        end_flags = (
            {"terminated": True} if state == CORRIDOR_LENGTH else {"truncated": t == TIME_LIMIT}
        )
        result = post_step(
            learner, trail=result["trail"], reward=-1, state=state % CORRIDOR_LENGTH, **end_flags
        )
        if state == CORRIDOR_LENGTH:
            return


def run_recorded_episode(episode):
    state = 0
    for _ in range(TIME_LIMIT):
        state += episode.act(state) == state % 4
        episode.reward(-1)
        if state == CORRIDOR_LENGTH:
            return episode.end()
    return episode.truncate(state)


def test_step_learns_as_fast_as_recorder(sqlite_api, sqlite_server):
    """One action in four advances along the corridor, so a uniform policy takes 32 steps."""
    mdp, step_api_count, recorder_count = sqlite_api.create_mdp(CORRIDOR_LENGTH, 4, 0.95), 0, 0
    for _ in range(3):
        step_learner, recorder_learner = (sqlite_api.create_learner(mdp, None) for _ in range(2))
        with (
            Client(sqlite_server.url, "") as client,
            client.learner(recorder_learner.name).recorder() as recorder,
        ):
            for _ in range(40):
                run_step_episode(step_learner)
                run_recorded_episode(recorder.episode())
        step_api_count, recorder_count = (
            step_api_count + len(fetch_log(step_learner)),
            recorder_count + len(fetch_log(recorder_learner)),
        )
        assert step_learner.get("policy")["greedy"] == [0, 1, 2, 3] * 2
    assert step_api_count < 1.5 * recorder_count
