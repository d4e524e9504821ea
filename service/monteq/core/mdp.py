"""An MDP spec, validated and converted to arrays."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monteq.core.arrays import Bools, Floats, Ints, coerce_to_float
from monteq.core.columns import check_dimension_names
from monteq.core.spaces import (
    UNKNOWN_INDEX,
    Labels,
    Product,
    Space,
    build_enumerable_space,
    build_state_space,
    check_unique,
    describe_dimensions,
    encode_or_raise,
    get_axes,
    get_binned_axes,
    get_dimension_names,
    get_measured_axes,
    is_enumerable,
    make_element_error,
    to_coordinates,
)
from monteq.errors import InvalidInput, TooLarge, format_value
from monteq.schemas.fields import MAX_LABEL_LENGTH, MAX_REWARD
from monteq.schemas.mdps import Display, InitialStates, LegalActions, MdpSpec, SpaceSpec

SUM_TOLERANCE = 1e-6  # accepts probabilities that were float32 or rounded to seven decimals
OPEN_STATE_DESCRIPTION = f"a string of at most {MAX_LABEL_LENGTH} characters"
# The fields of a spec that name individual states, and what to do where states cannot be listed.
_ALTERNATIVE_BY_STATE_FIELD = {
    "transitions": "omit them, or declare them on an MDP with bins",
    "legal_actions": "send `legal_actions` with each step instead",
    "terminal_states": "mark the episodes that terminate instead",
    "initial": "omit it: the first state of each episode is used",
}


class Mdp:
    """A validated MDP. If the state space is open, `states` has only the states in the spec.

    `illegal` and `terminal` have an extra last row, so that UNKNOWN_INDEX (-1) is unrestricted.
    If the states are not enumerable, they all have index 0 and differ only in their coordinates.
    """

    def __init__(
        self, spec: MdpSpec, max_cells: int | None = None, labels: Sequence[str] | None = None
    ) -> None:
        """`labels` supplies the states of an open MDP whose `spec` omits its transitions."""
        if spec.actions.open:
            raise InvalidInput("only states can be open; list the actions", "/actions/open")
        check_dimension_names(spec)
        self.name, self.open = spec.name, bool(spec.states.open)
        self.average_reward = spec.objective == "average_reward"
        self.gamma = 1.0 if spec.gamma is None else spec.gamma
        self.actions = build_enumerable_space(spec.actions, "/actions")
        self.states: Space = build_state_space(spec.states, self.actions.size)
        self.is_enumerable = is_enumerable(self.states)
        if self.open:
            self.states = Labels.from_values(
                _collect_named_states(spec) if labels is None else labels
            )
        self.state_dimensions = [] if self.open else describe_dimensions(self.states, "state")
        self.action_dimensions = describe_dimensions(self.actions, "action")
        self._check_state_fields(spec, max_cells)
        self._state_axes = get_axes(self.states)
        self.measured_axes = get_measured_axes(self.states)
        self.binned_axes = get_binned_axes(self.states)
        self.binned_action_axes = get_binned_axes(self.actions)
        self.display = display = spec.display or Display()
        self.display_states = _build_display_space(self.states, display.states, "/display/states")
        self.display_actions = _build_display_space(
            self.actions, display.actions, "/display/actions"
        )
        self._check_display()

        self.terminal = np.zeros(self.states.size + 1, bool)
        self.terminal[self.encode_states(spec.terminal_states or [], "/terminal_states")] = True
        self.illegal = self._build_illegal_mask(spec.legal_actions or [])
        self.has_restrictions = bool(spec.terminal_states or spec.legal_actions)
        self.initial = self._build_initial_distribution(spec.initial) if spec.initial else None
        low, high = spec.reward_range or (-MAX_REWARD, MAX_REWARD)
        if low > high:
            raise InvalidInput(f"the minimum {low:g} exceeds the maximum {high:g}", "/reward_range")
        self.reward_range = (low, high)

    @property
    def state_description(self) -> str:
        """A description of the valid states, for error messages."""
        return OPEN_STATE_DESCRIPTION if self.open else str(self.states)

    def encode_states(
        self, elements: Sequence[Any], pointer: str, space: Space | None = None
    ) -> Ints:
        """Validate and encode states. An open state that is not in `space` is UNKNOWN_INDEX."""
        if not self.open:
            return encode_or_raise(self.states, elements, pointer)
        for position, element in enumerate(elements):
            if not isinstance(element, str) or len(element) > MAX_LABEL_LENGTH:
                raise InvalidInput(
                    f"{format_value(element)} is not {OPEN_STATE_DESCRIPTION}",
                    f"{pointer}/{position}",
                )
        return (space or self.states).encode(elements)

    def encode_coordinates(self, states: Sequence[Any] | NDArray[Any], pointer: str) -> Floats:
        """Validate `states`, and return their coordinates with shape (states, dimensions)."""
        coordinates = to_coordinates(self.states, states)
        if (is_invalid := np.isinf(coordinates)).any():
            row = int(is_invalid.any(axis=1).argmax())
            state = states[row].tolist() if isinstance(states, np.ndarray) else states[row]
            raise make_element_error(self.states, state, f"{pointer}/{row}")
        return coordinates

    def encode_coordinate_row(self, state: Any, pointer: str = "/state") -> Floats:
        """Validate one `state`, and return its coordinates with shape (dimensions,)."""
        if self.states.index(state) == UNKNOWN_INDEX:
            raise make_element_error(self.states, state, pointer)
        values = state if isinstance(self.states, Product) else [state]
        coordinates = [
            axis.index(value) if isinstance(axis, Labels) else coerce_to_float(value)
            for axis, value in zip(self._state_axes, values, strict=True)
        ]
        return np.array(coordinates, np.float64)

    @property
    def non_enumerable_reason(self) -> str:
        """Why the states cannot be listed, for error messages."""
        names = [name for name, kind, _ in self.state_dimensions if kind == "continuous"]
        if names:
            return f"the dimension {format_value(names[0])} is continuous"
        return f"the {len(self.state_dimensions)} state dimensions have too many combinations"

    def check_table_size(self, max_cells: int, subject: str, pointer: str) -> None:
        """Raise unless `subject`, such as a learner, can have a cell per state and action."""
        if not self.is_enumerable:
            raise InvalidInput(
                f"{subject} needs a table of all states, but {self.non_enumerable_reason}: use "
                'the algorithm "fitted_q", or `replay` the log onto an MDP whose dimensions have '
                "bins (`--bins` in `monteq import` and `monteq train`)",
                pointer,
            )
        check_cell_count(self.states.size, self.actions.size, max_cells)

    def _check_state_fields(self, spec: MdpSpec, max_cells: int | None) -> None:
        """Reject fields that list states where that is impossible, or exceeds `max_cells`."""
        alternatives = {
            field: alternative
            for field, alternative in _ALTERNATIVE_BY_STATE_FIELD.items()
            if getattr(spec, field)
        }
        for field in "states", "grid":
            if getattr(spec.display, field, None):
                alternatives[f"display/{field}"] = "omit it"
        if alternatives and not self.is_enumerable:
            field, alternative = next(iter(alternatives.items()))
            detail = f"needs states that can be listed, but {self.non_enumerable_reason}"
            raise InvalidInput(f"{detail}: {alternative}", f"/{field}")
        if max_cells is not None:
            needs_table = alternatives or not isinstance(self.states, Product)
            check_cell_count(self.states.size if needs_table else 1, self.actions.size, max_cells)

    def _check_display(self) -> None:
        if self.open and self.display.states:
            raise InvalidInput("open states cannot have a display space", "/display/states")
        grid = self.display.grid
        if grid and len(set(grid) & set(get_dimension_names(self.display_states))) != len(grid):
            raise InvalidInput("name two of the states' dimensions", "/display/grid")

    def _build_illegal_mask(self, rules: list[LegalActions]) -> Bools:
        elements = [rule.state for rule in rules]
        states = self.states.encode(elements)
        if UNKNOWN_INDEX in states:
            row = int(states.argmin())
            detail = f"{format_value(elements[row])} is not {self.state_description}"
            raise InvalidInput(detail, f"/legal_actions/{row}/state")
        check_unique(states, elements, "/legal_actions")
        illegal = np.zeros((self.states.size + 1, self.actions.size), bool)
        action_lists = [rule.actions for rule in rules]
        illegal[states] = ~self.encode_action_masks(action_lists, "/legal_actions/{}/actions")
        return illegal

    def encode_action_masks(self, action_lists: Sequence[Sequence[Any]], pointer: str) -> Bools:
        """Encode each list as a mask. `pointer` is a format string that takes the list's index."""
        rows = np.repeat(np.arange(len(action_lists)), list(map(len, action_lists)))
        actions = self.actions.encode(list(chain.from_iterable(action_lists)))
        if UNKNOWN_INDEX in actions:
            row = rows[actions.argmin()]
            encode_or_raise(self.actions, action_lists[row], pointer.format(row))
        masks = np.zeros((len(action_lists), self.actions.size), bool)
        masks[rows, actions] = True
        return masks

    def _build_initial_distribution(self, initial: InitialStates) -> Floats:
        states = self.encode_states(initial.states, "/initial/states")
        pointer = "/initial/probabilities"
        if len(initial.probabilities) != len(states):
            detail = f"expected {len(states)} probabilities, got {len(initial.probabilities)}"
            raise InvalidInput(detail, pointer)
        if abs((total := sum(initial.probabilities)) - 1) > SUM_TOLERANCE:
            raise InvalidInput(f"the probabilities add up to {total}, not 1", pointer)
        return np.bincount(states, initial.probabilities, self.states.size) / total


def _build_display_space(space: Space, spec: SpaceSpec | None, pointer: str) -> Space:
    display_space = space if spec is None else build_enumerable_space(spec, pointer)
    if display_space.size != space.size:
        detail = f"expected a space of size {space.size:,}, got {display_space.size:,}"
        raise InvalidInput(detail, pointer)
    return display_space


def _collect_named_states(spec: MdpSpec) -> list[Any]:
    return [
        *(spec.transitions.states + spec.transitions.next_states if spec.transitions else ()),
        *(rule.state for rule in spec.legal_actions or ()),
        *(spec.terminal_states or ()),
        *(spec.initial.states if spec.initial else ()),
    ]


def check_cell_count(state_count: int, action_count: int, max_cells: int) -> None:
    if max(state_count, 1) * action_count > max_cells:
        raise TooLarge(
            f"{state_count:,} states by {action_count:,} actions is more than the {max_cells:,} "
            "cells that a table may have (MONTEQ_MAX_CELLS)"
        )
