"""A learner's greedy policy and values, as they are stored under a name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from monteq.algorithms import policies
from monteq.algorithms.policy_snapshot import (
    LegalActionLists,
    PolicySnapshot,
    encode_states_and_masks,
)
from monteq.core.arrays import Bools, Floats, Ints
from monteq.core.fixed_policy import FixedPolicy
from monteq.core.mdp import Mdp
from monteq.core.spaces import Labels, Space
from monteq.errors import InvalidInput
from monteq.schemas.reads import PolicyKind

_BLOB_KEYS = "scores", "illegal", "values", "standard_errors", "labels"


@dataclass(frozen=True)
class SavedPolicy:
    """Arrays by state, with an extra last row for UNKNOWN_INDEX.

    It stores all preferences, not only the best action, to support action masks at run time.
    """

    preferences: Floats
    illegal: Bools
    values: Floats
    standard_errors: Floats
    labels: list[str]

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> SavedPolicy:
        return cls(*(stored[key] for key in _BLOB_KEYS))

    @classmethod
    def from_listed_states(cls, mdp: Mdp, preferences: Floats, values: Floats) -> SavedPolicy:
        """Append the row for UNKNOWN_INDEX. There are no standard errors."""
        preferences = np.vstack([preferences, np.full(mdp.actions.size, np.nan)])
        values = np.append(values, np.nan)
        return cls(preferences, mdp.illegal, values, np.full_like(values, np.nan), [])

    def to_stored(self) -> dict[str, Any]:
        fields = self.preferences, self.illegal, self.values, self.standard_errors, self.labels
        return dict(zip(_BLOB_KEYS, fields, strict=True))

    def to_fixed_policy(self) -> FixedPolicy:
        """Return the greedy policy, which is uniform in states without data."""
        greedy = policies.select_greedy_actions(self.preferences, self.illegal)
        probabilities = policies.make_deterministic_policy(greedy, self.illegal)
        return FixedPolicy(probabilities[:-1], self.labels, True)


class SavedPolicySnapshot(PolicySnapshot):
    """It has only the greedy kind, and never blocks."""

    def __init__(self, policy: SavedPolicy, mdp: Mdp, version: int) -> None:
        super().__init__(mdp, version)
        self.policy = policy
        self.states: Space = Labels(policy.labels) if mdp.open else mdp.states

    def select_greedy_actions(
        self, states: Sequence[Any], legal_actions: LegalActionLists, *, blocking: bool = True
    ) -> Ints:
        return self._select_with_mask(states, legal_actions)[0]

    def compute_probabilities(
        self,
        states: Sequence[Any],
        legal_actions: LegalActionLists,
        kind: PolicyKind,
        epsilon: float | None = None,
        *,
        blocking: bool = True,
    ) -> Floats:
        if kind != "greedy":
            raise InvalidInput(f"a saved policy has only the kind greedy, got {kind}", "/kind")
        return policies.make_deterministic_policy(*self._select_with_mask(states, legal_actions))

    def compute_q(
        self, states: Sequence[Any], legal_actions: LegalActionLists, *, blocking: bool = True
    ) -> Floats:
        raise InvalidInput("a saved table stores no action values: ask its learner", "/include_q")

    def _select_with_mask(
        self, states: Sequence[Any], legal_actions: LegalActionLists
    ) -> tuple[Ints, Bools]:
        indices, illegal = encode_states_and_masks(
            self.mdp, self.states, self.policy.illegal, states, legal_actions
        )
        return policies.select_greedy_actions(self.policy.preferences[indices], illegal), illegal
