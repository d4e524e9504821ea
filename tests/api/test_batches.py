"""Posting episodes: receipts, idempotency keys and validation."""

import json
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from monteq.formats import json_episodes
from monteq.schemas import batches
from tests.support.api import Api, expect_problem, expect_success, make_episode
from tests.support.processes import Server, Worker

VALID_EPISODE = make_episode([0, 1], ["a", "b"], [0, 1])
RESTRICTIONS = {
    "terminal_states": [3],
    "legal_actions": [{"state": 2, "actions": ["a"]}],
    "reward_range": [-5, 5],
}


def create_restricted_learner(api):
    return api.create_learner(api.create_mdp(4, {"labels": ["a", "b"]}, **RESTRICTIONS))


def test_receipt_describes_batch(api):
    learner = create_restricted_learner(api)
    response = learner.try_post(
        [VALID_EPISODE, make_episode([1], ["a"], [-2.5])], tag="night 'shift' ✓"
    )
    receipt = response.json()
    assert response.status_code == 202
    assert abs(datetime.fromisoformat(receipt["accepted_at"]) - datetime.now(UTC)) < timedelta(
        minutes=5
    )
    assert receipt == {
        "learner": learner.name,
        "sequence": 1,
        "episodes": 2,
        "steps": 3,
        "status": "accepted",
        "accepted_at": receipt["accepted_at"],
        "min_reward": -2.5,
        "max_reward": 1,
        "tag": "night 'shift' ✓",
        "key": None,
        "ignored_columns": [],
        "reason": None,
    }
    assert learner.get("batches/1", wait=60) == receipt | {"status": "applied"}
    status = learner.get()
    assert (status["version"], status["accepted"], status["episodes"], status["steps"]) == (
        1,
        1,
        2,
        3,
    )
    assert status["stored_bytes"] > 0


def test_receipts_are_paginated_in_both_orders(api):
    learner = create_restricted_learner(api)
    assert learner.get("batches") == {"batches": [], "next_offset": None}
    for _ in range(5):
        learner.try_post([VALID_EPISODE])

    def get_page(**query):
        body = learner.get("batches", limit=2, **query)
        return [receipt["sequence"] for receipt in body["batches"]], body["next_offset"]

    assert [get_page(), get_page(offset=4), get_page(offset=9)] == [
        ([1, 2], 2),
        ([5], None),
        ([], None),
    ]
    assert [get_page(order="desc"), get_page(order="desc", offset=3)] == [
        ([5, 4], 2),
        ([2, 1], None),
    ]
    expect_problem(api.http.get(f"{learner.path}/batches/6"), 404)
    assert (
        expect_problem(api.http.get(f"{learner.path}/batches/{2**64}"))["pointer"]
        == "/path/sequence"
    )


def test_idempotency_key_deduplicates_and_rejects_different_body(api):
    learner, other = create_restricted_learner(api), create_restricted_learner(api)
    first = learner.post([VALID_EPISODE], key="k")
    repeat = learner.try_post([VALID_EPISODE], key="k")
    assert (repeat.status_code, repeat.json()) == (200, first)
    assert (
        expect_problem(learner.try_post([VALID_EPISODE, VALID_EPISODE], key="k"))["pointer"]
        == "/headers/Idempotency-Key"
    )
    assert learner.get()["accepted"] == 1
    assert other.post([VALID_EPISODE, VALID_EPISODE], key="k")["episodes"] == 2


@pytest.mark.parametrize(
    ("overrides", "pointer_suffix"),
    [
        ({"states": [0, 4]}, "states/1"),
        ({"states": [0, -1]}, "states/1"),
        ({"states": [0, 0.5]}, "states/1"),
        ({"states": [0, "1"]}, "states/1"),
        ({"states": [0, None]}, "states/1"),
        ({"states": [0, [1]]}, "states/1"),
        ({"states": [0, 2**32]}, "states/1"),
        ({"states": [0, 10**400]}, "states/1"),
        ({"states": [0, 3]}, "states/1"),  # terminal
        ({"states": [0, 2]}, "actions/1"),  # illegal in state 2
        ({"states": [0]}, "states"),
        ({"states": [0, 1, 1, 1]}, "states"),
        ({"states": [0, 1, 9], "truncated": True}, "states/2"),
        ({"actions": ["a", "c"]}, "actions/1"),
        ({"actions": ["a", 1]}, "actions/1"),
        ({"actions": ["a", {}]}, "actions/1"),
        ({"actions": ["a"]}, "actions"),
        ({"actions": None}, "actions"),
        ({"rewards": [0, 5.5]}, "rewards/1"),
        ({"rewards": [0, "1"]}, "rewards/1"),
        ({"rewards": [0, None]}, "rewards/1"),
        ({"rewards": [0, float("nan")]}, "rewards/1"),
        ({"rewards": [0, float("-inf")]}, "rewards/1"),
        ({"states": [], "actions": [], "rewards": []}, "rewards"),
        ({"behavior_probabilities": [0.5, 0]}, "behavior_probabilities/1"),
        ({"behavior_probabilities": [0.5, 1.01]}, "behavior_probabilities/1"),
        ({"behavior_probabilities": [0.5, float("nan")]}, "behavior_probabilities/1"),
        ({"behavior_probabilities": [0.5]}, "behavior_probabilities"),
        ({"legal_actions": [["a"], ["a"]]}, "actions/1"),
        ({"legal_actions": [["a"], []]}, "legal_actions/1"),
        ({"legal_actions": [["a"], ["b", "z"]]}, "legal_actions/1"),
        ({"states": [2, 1], "legal_actions": [["a", "b"], ["b"]]}, "legal_actions/0"),
        ({"truncated": "no"}, "truncated"),
        ({"truncted": True}, "truncted"),
    ],
)
def test_invalid_episode_returns_pointer_and_stores_nothing(sqlite_api, overrides, pointer_suffix):
    learner = create_restricted_learner(sqlite_api)
    body = json.dumps({"episodes": [VALID_EPISODE, VALID_EPISODE | overrides]})
    problem = expect_problem(sqlite_api.http.post(f"{learner.path}/episodes", content=body))
    assert problem["pointer"] == f"/episodes/1/{pointer_suffix}"
    assert learner.get()["accepted"] == 0


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"{}",
        b'{"episodes": []}',
        b"\xff\xfe{\x00",
        b"[" * 100_000,
        b'{"\\ud800": 1}',
        b'{"episodes": [{"states": ["\\ud800"], "rewards": [1]}]}',
        b'{"episodes": [{"states": ["\xff"], "rewards": [1]}]}',
        b'{"episodes": [{"states": ' + b"[" * 100_000 + b"]" * 100_000 + b', "rewards": [1]}]}',
    ],
    ids=range(11),
)
def test_malformed_body_is_rejected(sqlite_api, body):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp({"open": True}, 1))
    for path in f"{learner.path}/episodes", f"{learner.path}/act", "/v1/mdps":
        assert expect_problem(sqlite_api.http.post(path, content=body))["detail"]


@pytest.mark.parametrize("query", ["wait=-1", "wait=nan", "wiat=5", "tag=%00", "tag=" + "x" * 300])
def test_invalid_query_parameter_returns_pointer(api, query):
    learner = create_restricted_learner(api)
    response = api.http.post(f"{learner.path}/episodes?{query}", json={"episodes": [VALID_EPISODE]})
    assert expect_problem(response)["pointer"] == f"/query/{query.split('=')[0]}"


@pytest.mark.parametrize("final_state", [99, None, "bust", [1, 2]])
def test_final_state_of_terminated_episode_is_ignored(sqlite_api, final_state):
    learner = create_restricted_learner(sqlite_api)
    learner.post([VALID_EPISODE | {"states": [False, 1.0, final_state]}])
    assert learner.get("values")["values"] == [1, 1, None, None]


def test_any_string_is_valid_label(api):
    labels = ["", " ", "007", "\x00", "'; DROP TABLE x; --", "😀", "\u00e9", "e\u0301"]
    for states in {"open": True}, {"labels": labels}:
        learner = api.create_learner(api.create_mdp(states, {"labels": labels}))
        learner.post([make_episode([label], [label], [1]) for label in labels])
        policy = learner.get("policy")
        assert policy["states"] == policy["greedy"] == labels


def test_fast_decoder_fields_match_schema():
    decoded = {
        field.name: field.required for field in msgspec.structs.fields(json_episodes.RawEpisode)
    }
    assert decoded == {name: f.is_required() for name, f in batches.Episode.model_fields.items()}


def test_backlog_is_bounded_until_separate_worker_starts(database_url):
    with (
        Server(database_url, no_worker=True, max_backlog_batches=2) as server,
        server.create_http_client() as http,
    ):
        learner = create_restricted_learner(Api(http))
        assert learner.try_post([VALID_EPISODE], key="k", wait=0.05).status_code == 202
        expect_success(learner.try_post([VALID_EPISODE]))
        rejection = learner.try_post([VALID_EPISODE])
        assert expect_problem(rejection, 429)["type"].endswith(":backlog-full")
        assert rejection.headers["retry-after"] == "1"
        assert expect_success(learner.try_post([VALID_EPISODE], key="k"))["sequence"] == 1
        assert (learner.get()["version"], learner.get()["backlog_steps"]) == (0, 4)
        expect_problem(http.get(f"{learner.path}/q?min_version=1&wait=0.05"), 409)
        assert "monteq_backlog_steps 4.0" in http.get("/metrics").text

        with Worker(database_url):
            assert learner.get("q", min_version=2, wait=120)["visits"][0] == [2, 0]
            assert learner.post([VALID_EPISODE])["sequence"] == 3
            assert learner.act([0])["version"] == 3


def test_error_escapes_decomposed_accent(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp({"labels": ["caf\xe9"]}))
    problem = expect_problem(learner.try_post([make_episode(["cafe\u0301"], [0], [1])]))
    assert problem["detail"] == "'cafe\\u0301' is not one of ['caf\xe9']"
