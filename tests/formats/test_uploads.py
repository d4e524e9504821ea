"""Uploads through a real server."""

import random

import pytest

from tests.support.api import expect_problem, expect_success
from tests.support.logs import (
    FORMATS,
    SPACES,
    encode_rows,
    make_validator,
    sample_episodes,
    to_step_rows,
)


def post_upload(learner, body, format, **query):
    return learner.http.post(
        f"{learner.path}/uploads",
        content=body,
        params={"format": format, "wait": 120} | query,
        headers={"Content-Type": "application/octet-stream"},
    )


@pytest.mark.parametrize("space", ["open", "binned dimensions"])
def test_every_format_and_stored_batch_give_same_tables_as_json(api, space):
    episodes = sample_episodes(
        random.Random(3), make_validator(*SPACES[space]).mdp, 50, missing_probability=0
    )
    mdp = api.create_mdp(*SPACES[space], gamma=0.9)
    reference = api.create_learner(mdp)
    reference.post(episodes)
    rows = [row | {"note\0": 1} for row in to_step_rows(episodes)]
    for format in FORMATS:
        learner = api.create_learner(mdp)
        receipt = expect_success(post_upload(learner, encode_rows(rows, format), format))
        assert (receipt["status"], receipt["ignored_columns"]) == ("applied", ["note "])
        assert learner.get_tables() == reference.get_tables()
    copy = api.create_learner(mdp)
    expect_success(
        post_upload(copy, api.http.get(f"{reference.path}/batches/1/episodes").content, "arrow")
    )
    assert copy.get_tables() == reference.get_tables()


@pytest.mark.parametrize("format", FORMATS)
def test_error_in_last_row_stores_nothing(sqlite_api, format):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp())
    rows = [{"episode": n, "state": n, "action": 0, "reward": 1} for n in range(3)]
    problem = expect_problem(post_upload(learner, encode_rows(rows, format), format, ended=True))
    assert (problem["row"], problem["column"]) == (4 if format == "csv" else 3, "state")
    expect_problem(post_upload(learner, b"\xff\0" * 50, format))
    assert learner.get()["accepted"] == 0
