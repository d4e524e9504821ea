"""Databases of every release open with unchanged responses."""

import gzip
import json
import re
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monteq.storage import blobs
from monteq.storage.database import Database
from tests.storage.release_databases import (
    DATABASE_DIRECTORY,
    build_auth_header,
    fetch_response,
    restore_database,
    wait_for_backlogs,
)
from tests.storage.revisions import REVISED
from tests.storage.sample_database import LEARNERS
from tests.support.api import Api, Learner, expect_problem, make_episode
from tests.support.processes import Server

QUOTE_IDEMPOTENCY_KEYS = """UPDATE batches SET idempotency_key = '"' || idempotency_key || '"' """
RELEASES = sorted({file.name.split("-")[0] for file in DATABASE_DIRECTORY.glob("*.dump.gz")})


def assert_unchanged(expected, actual, location):
    """Allow new fields, and rounding differences between machines."""
    if isinstance(expected, dict):
        for field, value in expected.items():
            assert_unchanged(value, actual[field], f"{location}, {field}")
    elif isinstance(expected, list):
        for expected_item, actual_item in zip(expected, actual, strict=True):
            assert_unchanged(expected_item, actual_item, location)
    else:
        assert actual == (
            pytest.approx(expected, rel=1e-12) if isinstance(expected, float) else expected
        ), location


def get_revised_fields(release, path, opened):
    """Return the fields of the response at `path` that may differ from the release's."""
    match = re.fullmatch(r"(/v1/learners/[^/]+)(?:/(\w+))?(?:\?.*)?", path)
    if not match:
        return set()
    status, route = opened[match[1]], match[2] or "status"
    kind = status["algorithm"]
    if kind == "empirical_model" and status.get("target_policy"):
        kind += " with a target"
    by_kind = REVISED.get(release, {})
    keys = "*", kind, f"the learner {status['name']}"
    return {field for key in keys for field in by_kind.get(key, {}).get(route, ())}


def assert_answers(http, release, answers, opened):
    for path, expected in answers.items():
        revised_fields = get_revised_fields(release, path, opened)
        compared = {
            field: value for field, value in expected.items() if field not in revised_fields
        }
        assert_unchanged(compared, fetch_response(http, path), path)


def read_fixture(name):
    return gzip.decompress((DATABASE_DIRECTORY / f"{name}.gz").read_bytes())


@pytest.mark.parametrize("release", RELEASES)
def test_release_database_keeps_responses_and_learns(release, database_url):
    name = f"{release}-{'sqlite' if database_url.startswith('sqlite') else 'postgres'}"
    restore_database(read_fixture(f"{name}.dump"), database_url)
    if release == "0.1.0":  # it stored quoted idempotency keys with their quotes
        with closing(Database(database_url)) as database, database.begin_write() as connection:
            connection.exec_driver_sql(QUOTE_IDEMPOTENCY_KEYS)
    record = json.loads(read_fixture(f"{name}.json"))
    keys, opened = record["keys"], record["opened"]
    with (
        Server(database_url, require_key=True) as server,
        server.create_http_client(headers=build_auth_header(keys["admin"])) as http,
    ):
        wait_for_backlogs(http)
        assert_answers(http, release, opened, opened)

        http.headers.update(build_auth_header(keys["read"]))
        expect_problem(Learner(http, "soft").try_post(record["more"]["soft"]), 403)
        http.headers.update(build_auth_header(keys["write"]))
        reused = Learner(http, "soft").try_post(record["more"]["soft"], key="waiting")
        assert "another body" in expect_problem(reused)["detail"]

        for learner, episodes in record["more"].items():
            Learner(http, learner).post(episodes)
        assert_answers(http, release, record["later"], opened)

        # The lineage of a saved policy survives, so data leakage is still detected.
        scorer = {"target_policy": {"policy": "pinned"}, "replay": {"learner": "control"}}
        leaking_learner = Api(http).create_learner("known", "off_policy_prediction", **scorer)
        assert "learned from" in leaking_learner.get("evaluation")["reason"]
        settings = LEARNERS["soft"][1] | {"replay": {"learner": "soft"}}
        replayed = Api(http).create_learner("known", "mc_epsilon_greedy", **settings)
        assert replayed.get_tables() == Learner(http, "soft").get_tables()


def test_oldest_database_keeps_responses_and_learns(tmp_path):
    (tmp_path / "old.db").write_bytes(read_fixture("0.1.0.db"))
    opened = json.loads(read_fixture("0.1.0.json"))
    with Server(f"sqlite:///{tmp_path}/old.db") as server, server.create_http_client() as http:
        assert_answers(http, "0.1.0", opened, opened)
        assert (
            Learner(http, "control").post([make_episode([0, 1], [1, 0], [1, 2])])["sequence"] == 2
        )
        weighted = Learner(http, "weighted")
        weighted.post([make_episode([0, 1], [1, 0], [1, 2], [0.5, 0.5])])
        replayed = Api(http).create_learner(
            "known", "off_policy_control", replay={"learner": "weighted"}
        )
        assert replayed.get_tables() == weighted.get_tables()


@given(
    st.sampled_from([np.int32, np.int64]),
    st.integers(-(2**31), 0),
    st.integers(0, 31),
    st.integers(2040, 2200),
)
def test_integers_of_any_width_round_trip(dtype, low, bits, count):
    integers = np.random.default_rng(count).integers(low, low + 2**bits, count, dtype)
    result = blobs.unpack_fields(blobs.pack_fields({"integers": integers}))["integers"]
    assert (result.dtype, result.tolist()) == (dtype, integers.tolist())


@pytest.mark.parametrize("distinct", [1, 2, 3, 255, 256, 3000])
def test_floats_round_trip_bit_for_bit(distinct):
    values = np.append([np.nan, -0.0, 0.0], np.random.default_rng(0).normal(size=3000))[:distinct]
    floats = np.resize(values, 5001)
    assert (
        blobs.unpack_fields(blobs.pack_fields({"floats": floats}))["floats"].tobytes()
        == floats.tobytes()
    )


def test_any_corrupt_byte_is_detected():
    blob = blobs.pack_fields({"floats": np.arange(5.0)})
    for index in range(1, len(blob)):
        with pytest.raises(blobs.DamagedBlob):
            blobs.unpack_fields(blob[:index] + bytes([blob[index] ^ 1]) + blob[index + 1 :])
