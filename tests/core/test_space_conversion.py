"""Conversion of episodes and policies between MDPs."""

import json
import random

import numpy as np
import pytest

from monteq.core.fixed_policy import FixedPolicy
from monteq.core.space_conversion import convert_batch, convert_table
from monteq.errors import InvalidInput
from monteq.formats.json_episodes import read_episodes
from tests.support.api import expect_problem, make_episode
from tests.support.logs import (
    SPACES,
    get_batch_fields,
    make_validator,
    parse_json_fields,
    sample_episodes,
)

NAN = np.nan
SHIFT = {"name": "shift", "labels": ["a", "b"]}


def make_wear_dimension(*edges):
    return {"name": "wear", "edges": list(edges)}


def make_product_space(*dimensions):
    return {"dimensions": list(dimensions)}


def make_mdp(*spaces, **spec):
    return make_validator(*spaces, **spec).mdp


def convert_episodes(episodes, source, target):
    batch = read_episodes(json.dumps({"episodes": episodes}).encode(), source)
    return convert_batch(batch, source.mdp, target.mdp)


@pytest.mark.parametrize(
    ("name", "states", "actions"),
    [
        ("numbers", {"size": 300, "start": -150}, 200),
        ("numbers", {"edges": [0, 7]}, {"edges": [126.5, 127.5]}),
        ("open", {"open": True}, 3),
        ("bins", {"edges": [0.1, 0.2, 0.9]}, {"edges": [0.5]}),
    ],
)
def test_converted_batch_equals_batch_parsed_for_target_mdp(name, states, actions):
    source, target = make_validator(*SPACES[name]), make_validator(states, actions)
    episodes = sample_episodes(random.Random(0), source.mdp, 40)
    assert get_batch_fields(convert_episodes(episodes, source, target)) == parse_json_fields(
        episodes, target
    )


@pytest.mark.parametrize(
    ("source_actions", "target_actions", "action"),
    [
        ({"edges": [1]}, {"edges": [1, 2]}, 1.5),
        (3, {"edges": [1]}, 2),
        (
            make_product_space(make_wear_dimension(1), SHIFT),
            make_product_space(make_wear_dimension(1)),
            [0, "a"],
        ),
    ],
)
def test_probabilities_are_dropped_when_actions_are_split_or_merged(
    source_actions, target_actions, action
):
    source, target = make_validator(1, source_actions), make_validator(1, target_actions)
    assert not len(
        convert_episodes([make_episode([0], [action], [1], [0.5])], source, target).probabilities
    )


def test_convert_table_matches_elements_by_value_and_dimensions_by_name():
    source = make_mdp(
        make_product_space(make_wear_dimension(0.5), SHIFT), {"labels": ["run", "swap"]}
    )
    target = make_mdp(
        make_product_space({"name": "shift", "labels": ["b", "c"]}, make_wear_dimension(0.5, 0.75)),
        {"labels": ["mend", "swap", "run"]},
    )
    table, _ = convert_table(np.arange(8.0).reshape(4, 2), source, target)
    expected = [[NAN, 3, 2], [NAN, 7, 6], [NAN, 7, 6], *[[NAN] * 3] * 3]
    np.testing.assert_array_equal(table, expected)


def test_convert_table_averages_dropped_dimension_and_broadcasts_new_one():
    two_dimensions, one_dimension = (
        make_mdp(make_product_space(make_wear_dimension(0.5), SHIFT), 1),
        make_mdp(make_product_space(make_wear_dimension(0.5)), 1),
    )
    assert convert_table(np.array([[1], [3], [NAN], [5]]), two_dimensions, one_dimension)[
        0
    ].tolist() == [[2], [5]]
    assert convert_table(np.array([[2.0], [5]]), one_dimension, two_dimensions)[
        0
    ].ravel().tolist() == [2, 2, 5, 5]
    with pytest.raises(InvalidInput, match="matched by name"):
        convert_table(np.zeros((2, 1)), one_dimension, make_mdp(make_product_space(SHIFT), 1))


def test_converted_policy_sums_merged_actions_and_is_uniform_without_legal_mass():
    source = make_mdp({"open": True}, 3)
    rules = [{"state": "y", "actions": [0]}]
    target = make_mdp({"labels": ["x", "y", "z"]}, {"edges": [0.5]}, legal_actions=rules)
    policy = FixedPolicy(np.array([[0, 1, 0], [0.25, 0.25, 0.5]]), ["y", "x"], False)
    assert policy.convert_to_mdp(source, target).probabilities.tolist() == [
        [0.25, 0.75],
        [1, 0],
        [0.5, 0.5],
    ]


def test_replay_converts_to_other_bins_fewer_dimensions_and_more_actions(api):
    source = api.create_learner(
        api.create_mdp(make_product_space(SHIFT, make_wear_dimension(0.5)), 2)
    )
    source.post(
        [make_episode([["a", 0.1], ["b", 0.3], ["a", 0.45]], [0, 1], [1, 2], truncated=True)]
    )
    source.post([make_episode([["b", 0.41]], [1], [4])])
    finer_mdp = api.create_mdp(make_product_space(make_wear_dimension(0.2, 0.4)), 3)
    expected = api.create_learner(finer_mdp)
    expected.post([make_episode([[0.1], [0.3], [0.45]], [0, 1], [1, 2], truncated=True)])
    expected.post([make_episode([[0.41]], [1], [4])])
    assert (
        api.create_learner(finer_mdp, replay={"learner": source.name}).get_tables()
        == expected.get_tables()
    )

    for states, actions, expected_detail in (
        (
            make_product_space(make_wear_dimension(0.5), {"name": "age", "size": 2}),
            2,
            "matched by name",
        ),
        (make_product_space(SHIFT), 1, "batch 1 cannot be replayed"),
    ):
        response = api.try_create_learner(
            api.create_mdp(states, actions), replay={"learner": source.name}
        )
        assert expected_detail in expect_problem(response)["detail"]


def test_replay_preserves_idempotency_keys(api):
    source = api.create_learner(mdp := api.create_mdp())
    source.post(episodes := [make_episode([0], [1], [1])], key="once")
    replayed = api.create_learner(mdp, replay={"learner": source.name})
    assert (replayed.post(episodes, key="once")["sequence"], replayed.get()["episodes"]) == (1, 1)
