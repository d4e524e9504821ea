"""Continuous dimensions, state spaces that are not enumerable, and coordinates."""

import json
import math

import numpy as np
import pytest

from monteq.core.batch_validation import BatchValidationError
from monteq.core.coordinates import decode_coordinates, get_state_coordinates
from monteq.core.fixed_policy import FixedPolicy
from monteq.core.mdp import Mdp
from monteq.core.space_conversion import convert_batch
from monteq.errors import InvalidInput, TooLarge
from monteq.formats.json_episodes import read_episodes
from monteq.schemas.learners import PolicyInput
from monteq.schemas.mdps import MdpSpec
from tests.support.logs import get_batch_fields, make_validator

NAN = math.nan
WEAR = {"name": "wear", "continuous": True}
BINNED_WEAR = {"name": "wear", "edges": [0.5]}
STOCK = {"name": "stock", "size": 10**12, "start": -5}
SHIFT = {"name": "shift", "labels": ["day", "night"]}


def make_mdp(*dimensions, max_cells=None, actions=None, **fields):
    spaces = {"states": {"dimensions": list(dimensions)}, "actions": actions or {"size": 2}}
    return Mdp(MdpSpec(name="m", gamma=1.0, **spaces, **fields), max_cells)


def make_integer_dimensions(count, size):
    return [{"name": f"x{index}", "size": size} for index in range(count)]


def parse_truncated_episode(states, *dimensions):
    validator = make_validator({"dimensions": list(dimensions)}, 1)
    episode = {"states": states, "rewards": [0] * (len(states) - 1), "truncated": True}
    return read_episodes(json.dumps({"episodes": [episode]}).encode(), validator), validator.mdp


@pytest.mark.parametrize(
    ("dimensions", "expected"),
    [
        ([BINNED_WEAR, SHIFT], True),
        ([WEAR], False),
        (make_integer_dimensions(8, 10), True),
        (make_integer_dimensions(9, 10), False),
        (make_integer_dimensions(100, 1), False),
        (make_integer_dimensions(1024, 10**15), False),
    ],
)
def test_enumerability_follows_from_spec_and_not_from_cell_limit(dimensions, expected):
    assert make_mdp(*dimensions, max_cells=100).is_enumerable == expected


def test_cell_limit_applies_to_tables_and_to_specs_that_list_states():
    dimensions = make_integer_dimensions(2, 10)
    with pytest.raises(TooLarge, match="100 states by 2 actions"):
        make_mdp(*dimensions, max_cells=100, terminal_states=[[0, 0]])
    with pytest.raises(TooLarge, match="100 states by 2 actions"):
        make_mdp(*dimensions).check_table_size(100, "a learner", "")
    with pytest.raises(InvalidInput, match=r"'wear' is continuous.*`replay`.*`--bins`"):
        make_mdp(WEAR).check_table_size(100, "a learner", "")


@pytest.mark.parametrize(
    ("fields", "pointer"),
    [
        ({"terminal_states": [[0.5, "day"]]}, "/terminal_states"),
        ({"legal_actions": [{"state": [0.5, "day"], "actions": [0]}]}, "/legal_actions"),
        ({"initial": {"states": [[0.5, "day"]], "probabilities": [1.0]}}, "/initial"),
        ({"display": {"grid": ["wear", "shift"]}}, "/display/grid"),
        ({"display": {"states": {"size": 1}}}, "/display/states"),
        ({"actions": {"dimensions": [WEAR | {"name": "u"}]}}, "/actions/dimensions/0/continuous"),
        (
            {
                "transitions": {
                    "states": [[0.5, "day"]],
                    "actions": [0],
                    "probabilities": [1.0],
                    "next_states": [[0.5, "day"]],
                    "rewards": [0.0],
                    "terminated": [True],
                }
            },
            "/transitions",
        ),
    ],
)
def test_fields_that_need_listed_elements_are_rejected(fields, pointer):
    with pytest.raises(InvalidInput, match="continuous") as error_info:
        make_mdp(WEAR, SHIFT, **fields)
    assert error_info.value.pointer == pointer


@pytest.mark.parametrize("repeat_count", [1, 20])
def test_coordinates_round_trip(repeat_count):
    mdp = make_mdp(WEAR, STOCK, SHIFT)
    states = [[-1e308, 10**11, "night"], [None, -5, "day"]] * repeat_count
    expected = [[-1e308, 1e11, 1], [NAN, -5, 0]] * repeat_count
    assert mdp.state_dimensions == [
        ("wear", "continuous", None),
        ("stock", "integer", 10**12),
        ("shift", "label", 2),
    ]
    assert mdp.states.encode(states).tolist() == [0] * len(states)
    np.testing.assert_array_equal(mdp.encode_coordinates(states, ""), expected)
    np.testing.assert_array_equal(list(map(mdp.encode_coordinate_row, states)), expected)
    assert decode_coordinates(mdp.states, np.array(expected)) == states


@pytest.mark.parametrize(
    ("state", "detail"),
    [
        ([math.inf, 0, "day"], "has inf as 'wear'"),
        ([10**400, 0, "day"], "as 'wear'"),
        (["0.5", 0, "day"], "has '0.5' as 'wear'"),
        ([0.5, None, "day"], "has None as 'stock'"),
        ([0.5, 0.5, "day"], "has 0.5 as 'stock'"),
        ([0.5, -6, "day"], "has -6 as 'stock'"),
        ([0.5, 0, 1], "has 1 as 'shift'"),
        ([0.5, 0], "has 2 values, expected 3"),
        (0.5, "is not an array"),
    ],
)
def test_invalid_state_is_reported_with_its_dimension(state, detail):
    mdp = make_mdp(WEAR, STOCK, SHIFT)
    with pytest.raises(InvalidInput, match=f"^/states/20: .*{detail}"):
        mdp.encode_coordinates([[0.5, 0, "day"]] * 20 + [state], "/states")
    with pytest.raises(InvalidInput, match=f"^/state: .*{detail}"):
        mdp.encode_coordinate_row(state)


def test_numpy_states_are_validated_and_not_modified():
    mdp, states = make_mdp(WEAR, STOCK), np.array([[NAN, 1], [0.25, 1.5]])
    np.testing.assert_array_equal(mdp.encode_coordinates(states[:1], ""), [[NAN, 1]])
    with pytest.raises(InvalidInput, match=r"^/1: .*1\.5 as 'stock'"):
        mdp.encode_coordinates(states, "")
    assert states[1, 1] == 1.5


@pytest.mark.parametrize("wear", [WEAR, BINNED_WEAR])
def test_batch_coordinates_are_the_values_as_sent(wear):
    stock = {"name": "stock", "size": 9, "start": -5}
    batch, mdp = parse_truncated_episode([[-4, 0.1, "night"], [3, 7, "day"]], stock, wear, SHIFT)
    steps, finals = get_state_coordinates(mdp, batch)
    assert (steps.tolist(), finals.tolist()) == ([[-4, 0.1, 1]], [[3, 7, 0]])


@pytest.mark.parametrize(
    ("source_dimensions", "target_dimensions"),
    [
        ((WEAR, STOCK, SHIFT), (BINNED_WEAR, STOCK | {"size": 9}, SHIFT)),
        ((BINNED_WEAR, STOCK | {"size": 9}, SHIFT), (WEAR, STOCK, SHIFT)),
        (
            (WEAR, STOCK, SHIFT),
            (WEAR, WEAR | {"name": "stock"}, SHIFT | {"labels": ["night", "day"]}),
        ),
        ((WEAR, WEAR | {"name": "stock"}, SHIFT), (WEAR, STOCK, SHIFT)),
    ],
)
def test_converted_batch_equals_direct_upload(source_dimensions, target_dimensions):
    states = [[0.1 + 0.2, -5, "day"], [0.9, 3, "night"], [-1e-300, 0, "day"]]
    batch, source = parse_truncated_episode(states, *source_dimensions)
    expected, target = parse_truncated_episode(states, *target_dimensions)
    assert get_batch_fields(convert_batch(batch, source, target)) == get_batch_fields(expected)


@pytest.mark.parametrize("missing_index", [0, 1])
def test_missing_value_converts_only_to_continuous_dimension(missing_index):
    states = [[0.2, "day"], [0.7, "night"]]
    states[missing_index][0] = None
    batch, source = parse_truncated_episode(states, WEAR, SHIFT)
    with pytest.raises(BatchValidationError, match="has no value for 'wear'"):
        convert_batch(batch, source, make_mdp(BINNED_WEAR, SHIFT))
    converted = convert_batch(batch, source, make_mdp(SHIFT))
    assert (converted.states.tolist(), converted.finals.tolist()) == ([0], [1])
    converted = convert_batch(batch, source, target := make_mdp(WEAR))
    assert np.isnan(get_state_coordinates(target, converted)[missing_index]).all()


def test_table_policy_on_continuous_states_has_one_row():
    mdp = make_mdp(WEAR)
    policy = FixedPolicy.from_input(PolicyInput(probabilities=[[0.25, 0.75]]), mdp, "", 100)
    assert policy.probabilities.tolist() == [[0.25, 0.75]]
    with pytest.raises(InvalidInput, match="cannot list these states"):
        FixedPolicy.from_input(PolicyInput(states=[[0.5]], greedy=[1]), mdp, "", 100)
