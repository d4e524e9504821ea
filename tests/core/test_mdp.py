"""Validation of an MDP spec's objective, display spaces and transitions."""

import numpy as np
import pytest

from monteq.core.mdp import Mdp
from monteq.core.transitions import TransitionArrays
from monteq.errors import InvalidInput
from monteq.formats.documents import validate_model
from monteq.schemas.mdps import MdpSpec

SPEC = {"name": "m", "gamma": 0.5, "states": {"size": 6, "start": 1}, "actions": {"size": 2}}
GRID = {"dimensions": [{"name": "row", "size": 2}, {"name": "column", "size": 3}]}


def make_mdp(**changes):
    return Mdp(validate_model(MdpSpec, SPEC | changes))


def test_spec_serialization_omits_unset_fields_so_digest_is_stable():
    expected = '{"name":"m","gamma":0.5,"states":{"size":6,"start":1},"actions":{"size":2}}'
    assert validate_model(MdpSpec, SPEC).model_dump_json() == expected


def test_average_reward_objective_replaces_gamma():
    mdp = make_mdp(gamma=None, objective="average_reward")
    assert (mdp.average_reward, mdp.gamma, make_mdp(gamma=0).gamma) == (True, 1, 0)


def test_display_space_does_not_change_state_encoding():
    mdp = make_mdp(display={"states": GRID, "grid": ["row", "column"]})
    indices = np.array([4])
    assert (mdp.states.decode(indices), mdp.display_states.decode(indices)) == ([5], [[1, 1]])


@pytest.mark.parametrize(
    ("changes", "pointer"),
    [
        ({"gamma": None}, "/gamma"),
        ({"objective": "average_reward"}, "/gamma"),
        ({"display": {"actions": {"labels": ["up"]}}}, "/display/actions"),
        ({"display": {"states": GRID, "grid": ["row", "row"]}}, "/display/grid"),
        ({"display": {"states": {"open": True}}, "states": {"open": True}}, "/display/states"),
    ],
)
def test_inconsistent_spec_is_rejected(changes, pointer):
    with pytest.raises(InvalidInput) as error_info:
        make_mdp(**changes)
    assert error_info.value.pointer == pointer


def test_transitions_store_durations_only_if_not_default():
    columns = {"states": [1], "actions": [0], "probabilities": [1], "next_states": [1]}
    columns |= {"rewards": [1], "terminated": [True]}
    for durations, expected in (None, None), ([1], None), ([2.5], [2.5]):
        spec = validate_model(MdpSpec, SPEC | {"transitions": columns | {"durations": durations}})
        stored = TransitionArrays.from_spec(spec.transitions, mdp := Mdp(spec)).to_stored_arrays()
        assert ("durations" in stored) == bool(expected)
        assert TransitionArrays.from_stored_arrays(stored).to_spec(mdp).durations == expected
