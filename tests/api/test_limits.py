"""A request over a limit is rejected with no side effects; realistic inputs fit the defaults."""

import socket
from functools import partial

import psutil
import pytest

from tests.support.api import Api, expect_problem, expect_success, make_episode
from tests.support.processes import Server, wait_until

LIMITS = {
    "max_body_bytes": 100_000,
    "max_json_values": 5000,
    "max_batch_steps": 100,
    "max_cells": 20,
    "max_transitions": 3,
    "stalled_body_seconds": 1,
}


@pytest.fixture(scope="module")
def limited_server(tmp_path_factory):
    with Server(f"sqlite:///{tmp_path_factory.mktemp('limits')}/monteq.db", **LIMITS) as server:
        yield server


@pytest.fixture
def limited_api(limited_server):
    with limited_server.create_http_client() as http:
        yield Api(http)


def expect_too_large(response):
    return expect_problem(response, 413)["detail"]


def send_raw_request(server, request_tail):
    connection = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 60)
    connection.sendall(b"POST /v1/mdps HTTP/1.1\r\nHost: localhost\r\n" + request_tail)
    return connection


def test_oversized_content_length_is_rejected_before_body(limited_server):
    with send_raw_request(limited_server, b"Content-Length: 100001\r\n\r\n") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_oversized_chunked_body_is_rejected_without_buffering(limited_api, limited_server):
    learner = limited_api.create_learner(limited_api.create_mdp())
    learner.post([make_episode([0], [0], [0])])
    process = psutil.Process(limited_server.popen.pid)
    initial_rss = process.memory_info().rss
    chunks = (b" " * 2**20 for _ in range(300))
    assert "MONTEQ_MAX_BODY_BYTES" in expect_too_large(
        limited_api.http.post(f"{learner.path}/episodes", content=chunks)
    )
    assert process.memory_info().rss - initial_rss < 100 * 2**20


def test_stalled_body_times_out(limited_server):
    with send_raw_request(limited_server, b"Content-Length: 100\r\n\r\n{") as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_json_value_limit_is_checked_before_parsing(limited_api):
    body = b'{"episodes": [' + b"[]," * 3000
    for path in "/v1/mdps", f"{limited_api.create_learner(limited_api.create_mdp()).path}/episodes":
        assert "MONTEQ_MAX_JSON_VALUES" in expect_too_large(
            limited_api.http.post(path, content=body)
        )


def test_batch_step_limit_is_enforced(limited_api):
    learner = limited_api.create_learner(limited_api.create_mdp())
    assert learner.post([make_episode([0] * 50, [0] * 50, [0] * 50)] * 2)["steps"] == 100
    assert "MONTEQ_MAX_BATCH_STEPS" in expect_too_large(
        learner.try_post([make_episode([0], [0], [0])] * 101)
    )
    assert learner.get()["accepted"] == 1


def test_cell_and_transition_limits_are_enforced(limited_api):
    spec = {"name": "large", "gamma": 1, "actions": {"size": 2}}
    assert "MONTEQ_MAX_CELLS" in expect_too_large(
        limited_api.http.post("/v1/mdps", json=spec | {"states": {"size": 11}})
    )
    # With dimensions, the limit applies to a table learner and not to the MDP.
    large_mdp, huge_mdp = (
        limited_api.create_mdp(
            {"dimensions": [{"name": f"d{axis}", "size": size} for axis in range(count)]}
        )
        for size, count in ((4, 2), (10**15, 30))
    )
    assert "MONTEQ_MAX_CELLS" in expect_too_large(
        limited_api.try_create_learner(large_mdp, "empirical_model")
    )
    problem = expect_problem(limited_api.try_create_learner(huge_mdp, "empirical_model"))
    assert "too many combinations" in problem["detail"]
    columns = dict.fromkeys(["states", "actions", "next_states", "rewards"], [0] * 4)
    spec |= {
        "states": {"size": 1},
        "transitions": columns | {"probabilities": [0.25] * 4, "terminated": [True] * 4},
    }
    assert "MONTEQ_MAX_TRANSITIONS" in expect_too_large(
        limited_api.http.post("/v1/mdps", json=spec)
    )


def test_batch_over_cell_limit_is_rolled_back_and_learning_continues(limited_api):
    def make_episodes(*labels):
        return [make_episode([label], [0], [1]) for label in labels]

    mdp = limited_api.create_mdp({"open": True}, 2)
    learner, control = limited_api.create_learner(mdp), limited_api.create_learner(mdp)
    learner.post(make_episodes(*"abc"))
    response = learner.try_post(make_episodes(*"adefghijk"), wait=120)
    assert (response.status_code, response.json()["status"]) == (200, "failed")
    assert "MONTEQ_MAX_CELLS" in response.json()["reason"]
    learner.post(make_episodes(*"zd"))
    control.post(make_episodes(*"abczd"))
    assert learner.get_tables() == control.get_tables()
    status = learner.get()
    assert (status["version"], status["failed_batches"], status["steps"]) == (3, 1, 5)
    assert "monteq_batches_failed_total 1.0" in limited_api.http.get("/metrics").text
    post_step = partial(limited_api.http.post, json={"state": "a"})
    wait_until(lambda: expect_success(post_step(f"{learner.path}/step"))["failed_batches"] == 1)
    assert expect_success(post_step(f"{control.path}/step"))["failed_batches"] == 0


def test_maximum_reward_does_not_overflow_and_larger_is_rejected(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(1, 1), "mc_prediction")
    learner.post([make_episode([0] * 1000, [0] * 1000, [sign * 1e100] * 1000) for sign in (1, -1)])
    assert learner.get("values")["standard_errors"] == pytest.approx([1e103])
    assert (
        expect_problem(learner.try_post([make_episode([0], [0], [1e101])]))["pointer"]
        == "/episodes/0/rewards/0"
    )


def test_default_limits_allow_million_steps_on_ten_million_cells(api):
    steps = 1_000_000
    learner = api.create_learner(api.create_mdp(steps, 10))
    learner.post([make_episode([t % 1000 * 1000 for t in range(steps)], [9] * steps, [1] * steps)])
    assert learner.get("q", offset=999_000, limit=1)["q"] == [[None] * 9 + [steps - 999]]


def test_default_limits_allow_two_million_transitions(sqlite_api):
    states, outcomes = 2000, 1000
    rows = range(states * outcomes)
    transitions = {
        "states": [row // outcomes for row in rows],
        "actions": [0] * len(rows),
        "probabilities": [1 / outcomes] * len(rows),
        "next_states": [row % 7 for row in rows],
        "rewards": [1] * len(rows),
        "terminated": [False] * len(rows),
    }
    mdp = sqlite_api.create_mdp(states, 1, gamma=0.5, transitions=transitions)
    solution = sqlite_api.http.get(f"/v1/mdps/{mdp}/solution?limit=1").json()
    assert solution["values"] == pytest.approx([2])
