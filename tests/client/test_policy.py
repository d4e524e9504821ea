import random
from collections import Counter

import numpy as np
import pytest

from monteq.client import Policy
from monteq.core.mdp import Mdp
from monteq.errors import InvalidInput
from monteq.schemas.mdps import MdpSpec


def make_policy(states, probabilities, space=None, **mdp_fields):
    spaces = {"states": space or {"size": 1}, "actions": {"labels": ["a", "b", "c"]}}
    table = {
        "learner": "l",
        "version": 1,
        "kind": "behavior",
        "states": states,
        "actions": ["a", "b", "c"],
        "greedy": ["a"] * len(states),
        "probabilities": probabilities,
    }
    return Policy._from_document(table, Mdp(MdpSpec(name="m", gamma=1, **spaces, **mdp_fields)))


@pytest.mark.parametrize(
    ("row", "legal", "expected"),
    [
        ([0.6, 0.3, 0.1], None, {"a": 0.6, "b": 0.3, "c": 0.1}),
        ([0.6, 0.3, 0.1], ["b", "c", "b"], {"b": 0.75, "c": 0.25}),
        ([0.5, 0.5, 0.0], None, {"a": 0.5, "b": 0.5}),
        ([1.0, 0.0, 0.0], ("b", "c"), {"b": 0.5, "c": 0.5}),
    ],
)
def test_sample_frequencies_match_reported_probabilities(row, legal, expected):
    policy, rng = make_policy([0], [row]), random.Random(0)
    counts = Counter(policy.sample(0, legal, rng) for _ in range(10_000))
    assert dict(list(counts)) == pytest.approx(expected)
    for (_, probability), count in counts.items():
        assert count / 10_000 == pytest.approx(probability, abs=0.02)


def test_state_may_be_tuple_list_or_array():
    axes = [{"name": "x", "size": 1, "start": 1}, {"name": "y", "size": 2, "start": 2}]
    policy = make_policy([[1, 2], [1, 3]], [[1, 0, 0], [0, 1, 0]], {"dimensions": axes})
    for state in (1, 3), [1, 3], np.array([1, 3]), (np.int8(1), 3.0):
        assert policy.sample(state) == ("b", 1)


def test_continuous_state_maps_to_its_bin():
    policy = make_policy([0.25, 0.75], [[1, 0, 0], [0, 1, 0]], {"low": 0, "high": 1, "bins": 2})
    actions = [policy.sample(wear)[0] for wear in (-3, 0.49, 0.5, np.float32(0.9), 1e9)]
    assert actions == ["a", "a", "b", "b", "b"]
    with pytest.raises(InvalidInput, match="nan is not among"):
        policy[float("nan")]


def test_unseen_open_state_has_no_greedy_action_and_uniform_probabilities():
    rules = [{"state": "narrow", "actions": ["c"]}]
    policy = make_policy([], [], {"open": True}, legal_actions=rules)
    assert policy.sample("narrow") == ("c", 1)
    assert policy.probabilities.shape == (0, 3)
    assert policy["new"] is None
    assert policy.sample("new")[1] == 1 / 3


@pytest.mark.parametrize(
    ("state", "legal", "message"),
    [
        (7, None, "7 is not among"),
        ({}, None, "is not among"),
        (0, ["z"], "'z' is not one of the actions"),
        (0, [], "no action is legal"),
    ],
)
def test_sample_rejects_invalid_input(state, legal, message):
    with pytest.raises(InvalidInput, match=message):
        make_policy([0], [[1, 0, 0]]).sample(state, legal)
