"""Responses that would take gigabytes are rejected before they are built."""

import pytest

from tests.support.api import expect_problem, expect_success


def test_starts_rejects_oversized_response(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp({"labels": ["x" * 4000]}, 2))
    starts = f"{learner.path}/starts"
    problem = expect_problem(sqlite_api.http.post(starts, json={"count": 1_000_000}), 413)
    assert "fewer starts" in problem["detail"]
    assert len(expect_success(sqlite_api.http.post(starts, json={"count": 100}))["states"]) == 100


@pytest.mark.parametrize("route", ["q", "values", "policy", "choices"])
def test_table_routes_reject_oversized_row(sqlite_api, route):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(1, 20_000_000))
    problem = expect_problem(sqlite_api.http.get(f"{learner.path}/{route}?limit=1"), 413)
    assert "20,000,000 actions" in problem["detail"]


def test_if_none_match_wildcard_matches_any_version(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp())
    response = sqlite_api.http.get(f"{learner.path}/policy", headers={"If-None-Match": "*"})
    assert response.status_code == 304
