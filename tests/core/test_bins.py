"""Binned spaces."""

import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from monteq.core.bins import Bins
from monteq.core.spaces import UNKNOWN_INDEX
from tests.support.api import expect_problem, make_episode

EDGES = st.lists(st.floats(-1e100, 1e100), min_size=1, max_size=5, unique=True).map(sorted)


def test_bins_include_exact_decimal_lower_edge_and_outer_bins_are_unbounded():
    bins, numbers = Bins.from_uniform_range(0.0, 1.0, 10), [-5, 0, 0.1, 0.29999, 0.3, 0.7, 1, 1e300]
    assert bins.encode(numbers).tolist() == list(map(bins.index, numbers))
    assert bins.encode(numbers).tolist() == [0, 0, 1, 2, 3, 7, 9, 9]
    assert bins.decode(np.arange(4)) == [0.05, 0.15, 0.25, 0.35]


@pytest.mark.parametrize("value", ["0.5", None, [0.5], math.nan, math.inf, 10**400])
def test_bins_reject_non_finite_and_non_numeric_values(value):
    bins = Bins([0.5])
    assert (bins.index(value), bins.encode([0, value]).tolist()) == (
        UNKNOWN_INDEX,
        [0, UNKNOWN_INDEX],
    )


@given(EDGES)
@example([-1.0, math.nextafter(-1, 0)])
def test_bin_midpoint_encodes_to_its_bin(edges):
    bins = Bins(edges)
    all_indices = np.arange(bins.size)
    assert bins.encode(bins.decode(all_indices)).tolist() == all_indices.tolist()


@pytest.mark.parametrize(
    ("states", "expected_detail"),
    [
        ({"low": 0, "bins": 3}, "together"),
        ({"size": 3, "low": 0, "high": 1}, "together"),
        ({"low": 1, "high": 1, "bins": 3}, "below high"),
        ({"low": 1, "high": 1 + 1e-15, "bins": 99}, "too narrow"),
        ({"edges": [1, 1]}, "strictly increasing"),
        (
            {"dimensions": [{"name": name, "low": 0, "high": 1, "bins": 10**5} for name in "ab"]},
            "in total",
        ),
        ({"edges": [1], "size": 2}, "exactly one"),
    ],
)
def test_invalid_bin_spec_is_rejected(sqlite_api, states, expected_detail):
    spec = {"name": "never", "gamma": 1, "states": states, "actions": {"size": 1}}
    assert expected_detail in expect_problem(sqlite_api.http.post("/v1/mdps", json=spec))["detail"]


def test_tables_list_bin_midpoints_and_accept_any_finite_number(sqlite_api):
    states = {"dimensions": [{"name": "wear", "edges": [0.25, 0.75]}]}
    learner = sqlite_api.create_learner(
        sqlite_api.create_mdp(states, {"low": 0, "high": 10, "bins": 2})
    )
    learner.post([make_episode([[0.26]], [9.9], [1]), make_episode([[0.7]], [0.1], [0])])
    assert learner.get("q")["states"] == [[0.0], [0.5], [1.0]]
    assert learner.act([[0.4]])["actions"] == [7.5]
    error = expect_problem(learner.try_post([make_episode([["0.3"]], [1], [1])]))
    assert error["pointer"] == "/episodes/0/states/0"
