"""The `PolicySnapshot` of a `fitted_q` learner or of a saved network. It never blocks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from monteq.algorithms.masks import mask_policy
from monteq.algorithms.policies import NO_ACTION, make_deterministic_policy, select_greedy_actions
from monteq.algorithms.policy_snapshot import (
    LegalActionLists,
    PolicySnapshot,
    encode_states_and_masks,
)
from monteq.core.arrays import Bools, Floats, Ints
from monteq.core.batch import Batch
from monteq.core.coordinates import compute_coordinates, get_state_coordinates
from monteq.core.fixed_policy import FixedPolicy
from monteq.core.mdp import Mdp
from monteq.core.network import NetworkPolicy
from monteq.core.network_behavior import NetworkBehavior
from monteq.schemas.algorithms import DEFAULT_EPSILON
from monteq.schemas.reads import PolicyKind

CHUNK_ROWS = 2048  # bounds the memory of a network's activations

type StatePolicy = NetworkPolicy | FixedPolicy


class StateArrays(NamedTuple):
    """States in the forms that tables and networks read. Each array has a row for each."""

    indices: Ints
    coordinates: Floats
    illegal: Bools

    @classmethod
    def from_elements(cls, mdp: Mdp, states: Sequence[Any], legal: LegalActionLists) -> Self:
        indices, illegal = encode_states_and_masks(mdp, mdp.states, mdp.illegal, states, legal)
        return cls(indices, mdp.encode_coordinates(states, "/states"), illegal)

    @classmethod
    def from_indices(cls, mdp: Mdp, indices: Ints) -> Self:
        """A bin is represented by its midpoint."""
        return cls(indices, compute_coordinates(mdp.states, indices), mdp.illegal[indices])

    @classmethod
    def from_batch(cls, mdp: Mdp, batch: Batch) -> Self:
        illegal = mdp.illegal[batch.states]
        if len(batch.legal_offsets):
            counts = np.diff(batch.legal_offsets)
            illegal[counts > 0] = True
            illegal[np.repeat(np.arange(batch.steps), counts), batch.legal_actions] = False
        return cls(batch.states, get_state_coordinates(mdp, batch)[0], illegal)

    def select(self, rows: slice | Ints) -> StateArrays:
        return StateArrays(self.indices[rows], self.coordinates[rows], self.illegal[rows])

    def map_chunks(self, function: Callable[[Floats, Bools], Floats]) -> Floats:
        """Return `function(coordinates, illegal)`, computed for CHUNK_ROWS states at a time."""
        if not len(self.indices):
            return np.zeros(self.illegal.shape)
        starts = range(0, len(self.indices), CHUNK_ROWS)
        chunks = (self.select(slice(start, start + CHUNK_ROWS)) for start in starts)
        return np.concatenate([function(chunk.coordinates, chunk.illegal) for chunk in chunks])

    def compute_q(self, network: NetworkPolicy | None) -> Floats:
        """Return NaN for illegal actions, and for all actions without a network."""
        if network is None:
            return np.full(self.illegal.shape, np.nan)
        q = self.map_chunks(lambda coordinates, _: network.compute_q(coordinates))
        return np.where(self.illegal, np.nan, q)

    def compute_policy(self, policy: StatePolicy) -> Floats:
        """Return the probabilities with which `policy` takes each legal action."""
        if isinstance(policy, FixedPolicy):
            return mask_policy(policy.probabilities[self.indices], self.illegal)
        return self.map_chunks(
            lambda coordinates, illegal: make_deterministic_policy(
                policy.select_actions(coordinates, illegal), illegal
            )
        )


class NetworkSnapshot(PolicySnapshot):
    """`baseline` is None if the learner has none, or if only the client can evaluate it."""

    def __init__(
        self, mdp: Mdp, version: int, behavior: NetworkBehavior, baseline: StatePolicy | None = None
    ) -> None:
        super().__init__(mdp, version)
        self.behavior, self.baseline = behavior, baseline
        self.served_policy = baseline if behavior.follows_baseline else behavior.served
        self.q_network = behavior.served or behavior.latest
        self.follows_external_baseline = behavior.follows_baseline and baseline is None

    def select_greedy_actions(
        self, states: Sequence[Any], legal_actions: LegalActionLists, *, blocking: bool = True
    ) -> Ints:
        return self.select_served_actions(
            StateArrays.from_elements(self.mdp, states, legal_actions)
        )

    def compute_probabilities(
        self,
        states: Sequence[Any],
        legal_actions: LegalActionLists,
        kind: PolicyKind,
        epsilon: float | None = None,
        *,
        blocking: bool = True,
    ) -> Floats:
        arrays = StateArrays.from_elements(self.mdp, states, legal_actions)
        return self.compute_policy_rows(arrays, kind, epsilon)

    def compute_q(
        self, states: Sequence[Any], legal_actions: LegalActionLists, *, blocking: bool = True
    ) -> Floats:
        return StateArrays.from_elements(self.mdp, states, legal_actions).compute_q(self.q_network)

    def select_served_actions(self, states: StateArrays) -> Ints:
        if self.served_policy is None:
            return np.full(len(states.indices), NO_ACTION)
        return select_greedy_actions(states.compute_policy(self.served_policy), states.illegal)

    def compute_policy_rows(
        self, states: StateArrays, kind: PolicyKind, epsilon: float | None
    ) -> Floats:
        """The kind `behavior` is ε-greedy on the latest network, or on a followed baseline."""
        if kind == "greedy":
            return make_deterministic_policy(self.select_served_actions(states), states.illegal)
        policy, default_epsilon = self.served_policy, DEFAULT_EPSILON
        if kind == "behavior":
            policy = policy if self.behavior.follows_baseline else self.behavior.latest
            default_epsilon = self.behavior.epsilon
        uniform = make_deterministic_policy(np.full(len(states.indices), NO_ACTION), states.illegal)
        if policy is None:
            return uniform
        epsilon = default_epsilon if epsilon is None else epsilon
        return np.minimum(epsilon * uniform + (1 - epsilon) * states.compute_policy(policy), 1)
