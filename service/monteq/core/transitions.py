"""The known dynamics of an MDP spec, validated and converted to arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from monteq.core.arrays import Bools, Floats, Ints, to_floats
from monteq.core.mdp import SUM_TOLERANCE, Mdp
from monteq.core.spaces import UNKNOWN_INDEX, encode_or_raise
from monteq.errors import InvalidInput, format_value
from monteq.schemas.mdps import Transitions

# The stored key of each field, in field order. Released databases hold these strings.
_STORED_KEYS = (
    "states",
    "actions",
    "probabilities",
    "next_states",
    "rewards",
    "terminated",
    "durations",
)


class TransitionArrays(NamedTuple):
    states: Ints
    actions: Ints
    probabilities: Floats
    next_states: Ints  # may be UNKNOWN_INDEX where `terminated`
    rewards: Floats
    terminated: Bools
    durations: Floats

    @classmethod
    def from_spec(cls, spec: Transitions, mdp: Mdp) -> TransitionArrays:
        for column, values in spec:
            if values is not None and len(values) != len(spec.states):
                detail = f"has {len(values)} rows where states has {len(spec.states)}"
                raise InvalidInput(detail, f"/transitions/{column}")
        arrays = cls(
            mdp.encode_states(spec.states, "/transitions/states"),
            encode_or_raise(mdp.actions, spec.actions, "/transitions/actions"),
            to_floats(spec.probabilities),
            mdp.states.encode(spec.next_states),
            to_floats(spec.rewards),
            np.array(spec.terminated, bool),
            np.ones(len(spec.states)) if spec.durations is None else to_floats(spec.durations),
        )
        arrays._validate(spec, mdp)
        return arrays

    def to_stored_arrays(self) -> dict[str, Any]:
        """Return the arrays to store, by key. The MDP's digest is computed from them."""
        arrays = dict(zip(_STORED_KEYS, self, strict=True))
        if (self.durations == 1).all():
            del arrays["durations"]
        return arrays

    @classmethod
    def from_stored_arrays(cls, arrays: Mapping[str, Any]) -> TransitionArrays:
        arrays = {"durations": np.ones(len(arrays["states"])), **arrays}
        return cls(*(arrays[key] for key in _STORED_KEYS))

    def _validate(self, spec: Transitions, mdp: Mdp) -> None:
        def raise_if_any(invalid: Bools, column: str, detail: str) -> None:
            if invalid.any():
                row = int(invalid.argmax())
                value = format_value(getattr(spec, column)[row])
                raise InvalidInput(f"{value} {detail}", f"/transitions/{column}/{row}")

        raise_if_any(
            (self.next_states == UNKNOWN_INDEX) & ~self.terminated,
            "next_states",
            f"is not {mdp.state_description}",
        )
        low, high = mdp.reward_range
        out_of_range = (self.rewards < low) | (self.rewards > high)
        raise_if_any(
            out_of_range & self._get_applicable_mask(mdp),
            "rewards",
            f"is outside the range {low} to {high}",
        )

        pairs = self.states * np.int64(mdp.actions.size) + self.actions
        sums = np.bincount(pairs, self.probabilities)[pairs]
        row = int(np.abs(sums - 1).argmax())
        if abs(sums[row] - 1) > SUM_TOLERANCE:
            raise InvalidInput(
                f"the probabilities of action {format_value(spec.actions[row])} in state "
                f"{format_value(spec.states[row])} add up to {sums[row]}, not 1",
                f"/transitions/probabilities/{row}",
            )

        applicable = self.select_applicable(mdp)
        is_defined = mdp.terminal.copy()
        is_defined[applicable.states] = True
        is_nonterminal = (
            self._get_applicable_mask(mdp) & ~self.terminated & (self.probabilities > 0)
        )
        detail = "has no transitions: add them, or list it in terminal_states"
        raise_if_any(is_nonterminal & ~is_defined[self.next_states], "next_states", detail)

    def _get_applicable_mask(self, mdp: Mdp) -> Bools:
        is_applicable: Bools = ~mdp.terminal[self.states] & ~mdp.illegal[self.states, self.actions]
        return is_applicable

    def select_applicable(self, mdp: Mdp) -> TransitionArrays:
        """Drop rows of terminal states and illegal actions; entering a terminal state ends."""
        arrays = self._replace(
            next_states=np.maximum(self.next_states, 0),
            terminated=self.terminated | mdp.terminal[self.next_states],
        )
        is_applicable = self._get_applicable_mask(mdp)
        return TransitionArrays._make(column[is_applicable] for column in arrays)

    def to_spec(self, mdp: Mdp) -> Transitions:
        """Convert to a spec. An unknown next state was not stored: the row's state replaces it."""
        next_states = np.where(self.next_states == UNKNOWN_INDEX, self.states, self.next_states)
        return Transitions.model_construct(
            states=mdp.states.decode(self.states),
            actions=mdp.actions.decode(self.actions),
            probabilities=self.probabilities.tolist(),
            next_states=mdp.states.decode(next_states),
            rewards=self.rewards.tolist(),
            terminated=self.terminated.tolist(),
            durations=self.durations.tolist() if "durations" in self.to_stored_arrays() else None,
        )
