"""Query parameters that filter responses: `search`, `visited` and `policies`."""

import itertools

import pytest

from tests.dashboard.sample_learners import make_dimensions
from tests.support.api import expect_problem, make_episode

SHELVES = {
    "dimensions": [
        {"name": "aisle", "size": 4, "start": -1},
        {"name": "kind", "labels": ["a,b", "null", "*"]},
    ]
}


def create_learner_with_visits(api, space, states):
    learner = api.create_learner(api.create_mdp(space))
    learner.post([make_episode([state], [0], [reward]) for reward, state in enumerate(states)])
    return learner


def test_dimension_search_matches_value_range_or_wildcard(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(SHELVES))
    for search, aisles, kinds in [
        ("[null, null]", [-1, 0, 1, 2], ["a,b", "null", "*"]),
        ('[null, "null"]', [-1, 0, 1, 2], ["null"]),
        ('[[0, 2], ["null", "*"]]', [0, 1, 2], ["null", "*"]),
        ('[-1, "a,b"]', [-1], ["a,b"]),
        ("[[2, 0], null]", [], []),
        ('[[1, 99], ["null", null]]', [1, 2], ["null", "*"]),
        ('[[-99, 0], {"contains": "UL "}]', [-1, 0], ["null"]),
    ]:
        matches = learner.get("values", search=search)["states"]
        assert matches == list(map(list, itertools.product(aisles, kinds))), search


def test_integer_search_matches_value_or_range(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp({"size": 30, "start": 5}))
    assert learner.get("q", search="7")["states"] == [7]
    assert learner.get("q", search="[33, 34]")["states"] == [33, 34]
    assert learner.get("q", search=f"[33, {10**30}]")["states"] == [33, 34]
    assert learner.get("q", search="[null, 6]")["states"] == [5, 6]
    assert learner.get("q", search="[40, 50]")["states"] == []


@pytest.mark.parametrize("is_open", [True, False])
def test_string_search_is_literal_and_case_insensitive(sqlite_api, is_open):
    names = ["Straße", "a.*z", "STRASSE 2", "abz"]
    learner = create_learner_with_visits(
        sqlite_api, {"open": True} if is_open else {"labels": names}, names
    )
    assert learner.get("values", search="strasse")["values"] == [0, 2]
    assert learner.get("policy", search=".*")["states"] == ["a.*z"]
    assert learner.get("q", search="none")["q"] == []


def test_an_exact_match_comes_first_and_all_are_counted(sqlite_api):
    names = [f"stock={number}" for number in reversed(range(5000))]
    learner = sqlite_api.create_learner(sqlite_api.create_mdp({"labels": names}))
    page = learner.get("choices", search="stock=1 ", limit=2)
    assert (page["states"], page["matches"]) == (["stock=1", "stock=1999"], 1111)

    winds = {"name": "wind", "labels": ["north-east", "North", "south", "north", "north-west"]}
    learner = sqlite_api.create_learner(
        sqlite_api.create_mdp({"dimensions": [{"name": "n", "size": 2}, winds]})
    )
    matches = learner.get("q", search='[null, {"contains": "north"}]')["states"]
    order = ["north", "North", "north-east", "north-west"]
    assert matches == [[n, wind] for wind in order for n in (0, 1)]


def test_choices_are_searched_as_they_are_displayed(sqlite_api):
    display = {"states": make_dimensions(row=3, column=4)}
    learner = sqlite_api.create_learner(
        mdp := sqlite_api.create_mdp(states := {"size": 12, "start": 100})
    )
    assert learner.get("choices")["matches"] == 12
    sqlite_api.create_mdp(states, name=mdp, display=display)  # adds `display` to the existing MDP
    page = learner.get("choices", search="[[1, 2], 3]")
    assert (page["states"], page["places"]) == ([107, 111], [7, 11])
    assert learner.get("choices", search="105")["places"] == [5]


def test_middle_is_in_densest_cluster_of_visited_states(sqlite_api):
    cluster = [[700 + row, 300 + column] for row in range(3) for column in range(3)]
    learner = create_learner_with_visits(
        sqlite_api, make_dimensions(y=1000, x=1000), [[0, 0], *cluster]
    )
    assert learner.get("choices", limit=1)["middle"] == 701_301
    assert learner.get("choices", search="[5, 5]")["middle"] is None


def test_visited_states_paginate_without_gaps_in_large_space(sqlite_api):
    indices = [0, 16_383, 16_384, 16_385, 500_007, 999_999]
    states = [list(divmod(index, 1000)) for index in indices]
    learner = create_learner_with_visits(sqlite_api, make_dimensions(x=1000, y=1000), states)
    for limit, offset in itertools.product([1, 2, 6], [0, 2, 4, 5, 6, 9]):
        page = learner.get("values", visited=True, offset=offset, limit=limit)
        assert page["states"] == states[offset : offset + limit]
        assert page["values"] == list(range(6))[offset : offset + limit]
        assert page["next_offset"] == (offset + limit if offset + limit < 6 else None)
    assert learner.get("q", visited=True, search="[16, [384, 999]]")["states"] == states[2:4]


def test_each_search_has_its_own_etag(sqlite_api):
    path = f"{sqlite_api.create_learner(sqlite_api.create_mdp()).path}/q"
    queries = [{}, {"search": "0"}, {"search": "1"}, {"visited": True}]
    assert len({sqlite_api.http.get(path, params=query).headers["etag"] for query in queries}) == 4


@pytest.mark.parametrize(
    ("search", "cause"),
    [
        ("1, a", "is not JSON"),
        ("[" * 1000, "is not JSON"),
        ("[1]", "is not an array [aisle:"),
        ('{"a": 1, "b": 2}', "is not an array [aisle:"),
        ("[3, null]", "3 is not an integer from -1 to 2"),
        ("[[0, 1e999], null]", "inf is not an integer"),
        ("[[0, 1, 2], null]", "[0, 1, 2] is not an integer"),
        ('[null, ["*", "b"]]', "'b' is not one of"),
        ("[null, {}]", "{} is not one of"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_search_is_rejected_with_cause(sqlite_api, search, cause):
    path = sqlite_api.create_learner(sqlite_api.create_mdp(SHELVES)).path
    error = expect_problem(sqlite_api.http.get(f"{path}/q", params={"search": search}))
    assert error["pointer"] == "/query/search"
    assert cause in error["detail"]


def test_policies_false_omits_policy_rows(sqlite_api):
    target = {"greedy": [0, 1]}
    learner = sqlite_api.create_learner(
        sqlite_api.create_mdp(), "off_policy_prediction", target_policy=target
    )
    assert learner.get()["target_policy"] == target
    assert learner.get(policies=False) == learner.get() | {"target_policy": {}}


def test_numeric_search_matches_containing_bin(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp({"low": 0, "high": 4, "bins": 4}))
    assert learner.get("q", search="1.2")["states"] == [1.5]
    assert learner.get("q", search="[2, 99]")["states"] == [2.5, 3.5]
