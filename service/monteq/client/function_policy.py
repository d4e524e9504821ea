"""A Python function as a policy: called locally, or converted to an API policy input."""

import inspect
import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Real

import numpy as np

from monteq.client.connection import JsonObject
from monteq.client.tables import Element, parse_elements, replace_nan, to_hashable
from monteq.core.arrays import Bools, Floats
from monteq.core.mdp import SUM_TOLERANCE, Mdp
from monteq.core.spaces import UNKNOWN_INDEX
from monteq.errors import InvalidInput, TooLarge, format_value

MAX_CALLS_PER_TABLE = 5_000_000

# Takes `state`, or `state, legal_actions`. Returns an action, a mapping from actions to their
# probabilities, or None for the uniform distribution.
type PolicyFunction = Callable[..., Element]


class FunctionPolicy:
    """Validates the results of a `PolicyFunction`, and converts them to probabilities."""

    def __init__(self, function: PolicyFunction, mdp: Mdp) -> None:
        self._function, self._mdp = function, mdp
        self.takes_legal_actions = _requires_second_argument(function)
        self.actions = list_actions(mdp)

    def compute_row(self, state: Element, illegal: Bools) -> Floats:
        return restrict_to_legal(self._call_function(state, illegal), illegal)

    def sample(
        self, state: Element, legal: Sequence[Element] | None, epsilon: float, rng: random.Random
    ) -> tuple[Element, float]:
        illegal = encode_illegal_mask(self._mdp, state, legal)
        row = mix_with_uniform(self.compute_row(state, illegal), illegal, epsilon).tolist()
        [index] = rng.choices(range(len(row)), row)
        return self.actions[index], row[index]

    def tabulate(self, open_states: Iterable[str] = ()) -> JsonObject:
        """Return a table of all states or, for an open space, the spec's and `open_states`."""
        mdp = self._mdp
        if mdp.states.size > MAX_CALLS_PER_TABLE:
            raise TooLarge(
                f"a policy function is tabulated on at most {MAX_CALLS_PER_TABLE:,} states, "
                f"got {mdp.states.size:,}: use the algorithm fitted_q"
            )
        states = parse_elements(mdp.states.decode(np.arange(mdp.states.size)))
        if mdp.open and not (states := list(dict.fromkeys([*states, *open_states]))):
            raise InvalidInput(
                "a policy function cannot be tabulated on open states before any is known: "
                'pass a table {"states": [...], "greedy": [...]}, or create the learner with replay'
            )
        rows = np.zeros((len(states), mdp.actions.size))
        for row, state, index in zip(rows, states, mdp.states.encode(states).tolist(), strict=True):
            illegal = mdp.illegal[index]
            if mdp.terminal[index]:
                row[illegal.argmin()] = 1
            else:
                row[:] = self.compute_row(state, illegal)
        actions = self.extract_actions(rows)
        table = {"probabilities": rows} if actions is None else {"greedy": actions}
        return table | ({"states": states} if mdp.open else {})

    def extract_actions(self, rows: Sequence[Floats] | Floats) -> list[Element] | None:
        """Return the action of each row, or None if any row is not deterministic."""
        matrix = np.reshape(rows, (-1, len(self.actions)))
        if (matrix.max(axis=1) < 1).any():
            return None
        return [self.actions[index] for index in matrix.argmax(axis=1).tolist()]

    def _call_function(self, state: Element, illegal: Bools) -> Floats:
        if isinstance(state, tuple) and not self._mdp.is_enumerable:
            state = tuple(replace_nan(state))  # a missing value is always None
        if self.takes_legal_actions:
            legal_actions = [self.actions[index] for index in np.flatnonzero(~illegal).tolist()]
            result = self._function(state, legal_actions)
        else:
            result = self._function(state)
        row = np.zeros(len(self.actions))
        if result is None:
            return row
        weights = result if isinstance(result, Mapping) else {to_hashable(result): 1}
        for action, probability in weights.items():
            if (index := self._mdp.actions.index(action)) == UNKNOWN_INDEX:
                raise _make_result_error(state, result, f"an action is {self._mdp.actions}")
            row[index] += probability if isinstance(probability, Real) else math.nan
        if not (row.min() >= 0 and abs(row.sum() - 1) <= SUM_TOLERANCE):
            raise _make_result_error(state, result, "probabilities must be >= 0 and sum to 1")
        return row


def restrict_to_legal(row: Floats, illegal: Bools) -> Floats:
    """Renormalize over the legal actions. The result is uniform if all have probability 0."""
    weights = masked if (masked := row * ~illegal).any() else ~illegal
    probabilities: Floats = weights / weights.sum()
    return probabilities


def mix_with_uniform(row: Floats, illegal: Bools, epsilon: float) -> Floats:
    mixture: Floats = (1 - epsilon) * row + epsilon * ~illegal / np.count_nonzero(~illegal)
    return mixture


def list_actions(mdp: Mdp) -> list[Element]:
    return parse_elements(mdp.actions.decode(np.arange(mdp.actions.size)))


def encode_illegal_mask(mdp: Mdp, state: Element, legal: Sequence[Element] | None) -> Bools:
    """Mark the actions that the MDP's spec forbids in `state`, or that are not in `legal`."""
    illegal: Bools = mdp.illegal[mdp.states.index(state) if mdp.has_restrictions else UNKNOWN_INDEX]
    if legal is None:
        return illegal
    is_unlisted = np.ones(len(illegal), bool)
    is_unlisted[mdp.actions.encode(legal)] = False
    return illegal | is_unlisted


def _make_result_error(state: Element, result: object, requirement: str) -> InvalidInput:
    return InvalidInput(
        f"the policy function returned {format_value(result)} in state {format_value(state)}, "
        f"but {requirement}"
    )


def _requires_second_argument(function: PolicyFunction) -> bool:
    """Whether the second parameter has no default, or is named `legal_actions`."""
    with suppress(ValueError, IndexError):  # a built-in may have no signature
        second = list(inspect.signature(function).parameters.values())[1]
        return second.kind in (second.POSITIONAL_ONLY, second.POSITIONAL_OR_KEYWORD) and (
            second.default is second.empty or second.name == "legal_actions"
        )
    return False
