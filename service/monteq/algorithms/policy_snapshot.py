"""The immutable policy of one learner version, which `act`, `/step` and saved policies query.

`PolicySnapshot` is the interface. It takes states as the client sent them, so an implementation
needs no table. `TabularPolicySnapshot` implements it for the algorithms that have one.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from monteq.algorithms import policies
from monteq.algorithms.base import Algorithm
from monteq.algorithms.tabular import TabularAlgorithm
from monteq.core.arrays import Bools, Floats, Ints
from monteq.core.mdp import Mdp
from monteq.core.spaces import Space
from monteq.core.stepping import CategoricalDistribution, build_categorical
from monteq.errors import InvalidInput
from monteq.schemas.algorithms import DEFAULT_EPSILON
from monteq.schemas.reads import PolicyKind

# A state within both limits is copied for each version, which takes a fraction of a commit's time.
MAX_COPIED_CELLS, MAX_COPIED_BYTES = 2**14, 4 * 2**20
# Limits of one snapshot's cache of behavior distributions.
MAX_CACHED_ROWS, MAX_CACHED_CELLS = 10_000, 100_000

type LegalActionLists = Sequence[Sequence[Any]] | None  # a list for each state


class SnapshotUnavailableError(Exception):
    """The snapshot's version was superseded, or a query with `blocking=False` would block."""


class Decision(NamedTuple):
    """A state in which to select an action. Decisions with equal keys have equal probabilities."""

    key: Hashable
    state: Any
    legal_actions: list[Any] | None


@dataclass(slots=True)
class _CachedRow:
    decision: Decision
    probabilities: Floats | None = None  # None if the snapshot was unavailable
    distribution: CategoricalDistribution | None = None  # built on first use


class PolicySnapshot(ABC):
    """The policy at one version. A query returns that version's result or raises. Thread-safe.

    With `blocking=False`, a query neither waits for a lock nor starts a long computation, so it
    may run on the event loop. Invalid states and legal actions raise `InvalidInput`.
    """

    def __init__(self, mdp: Mdp, version: int) -> None:
        self.mdp, self.version = mdp, version
        self.follows_external_baseline = False  # if so, only the client knows the actions
        self._cached_rows: dict[Hashable, _CachedRow] = {}

    @abstractmethod
    def select_greedy_actions(
        self, states: Sequence[Any], legal_actions: LegalActionLists, *, blocking: bool = True
    ) -> Ints:
        """Return the index of each state's greedy action, or `NO_ACTION` if it has no data."""

    @abstractmethod
    def compute_probabilities(
        self,
        states: Sequence[Any],
        legal_actions: LegalActionLists,
        kind: PolicyKind,
        epsilon: float | None = None,
        *,
        blocking: bool = True,
    ) -> Floats:
        """Return action probabilities of shape (states, actions). `epsilon` overrides the spec."""

    @abstractmethod
    def compute_q(
        self, states: Sequence[Any], legal_actions: LegalActionLists, *, blocking: bool = True
    ) -> Floats:
        """Return action values of shape (states, actions), NaN if illegal or without data."""

    @property
    def nbytes(self) -> int:
        return len(self._cached_rows) * (600 + 150 * self.mdp.actions.size)

    def has_cached(self, decision: Decision) -> bool:
        row = self._cached_rows.get(decision.key)
        return row is not None and row.probabilities is not None

    def get_behavior_distribution(
        self, decision: Decision, *, blocking: bool = True
    ) -> CategoricalDistribution:
        """Return the behavior policy's distribution. A cached one is always available."""
        row = self._cached_rows.get(decision.key)
        if row is None:
            max_rows = min(MAX_CACHED_ROWS, MAX_CACHED_CELLS // self.mdp.actions.size)
            if len(self._cached_rows) >= max_rows:
                self._cached_rows.clear()
            row = self._cached_rows[decision.key] = _CachedRow(decision)
        if row.distribution is None:
            if row.probabilities is None:
                row.probabilities = self._compute_behavior_rows([decision], blocking)[0]
            support = row.probabilities.nonzero()[0]
            row.distribution = build_categorical(
                self.mdp.actions.decode(support), row.probabilities[support].tolist()
            )
        return row.distribution

    def prefetch_distributions(self, previous: PolicySnapshot) -> None:
        """Cache, in bulk, the decisions that were requested from the `previous` snapshot."""
        decisions = [row.decision for row in previous._cached_rows.copy().values()]
        for is_masked in False, True:
            group = [item for item in decisions if (item.legal_actions is not None) == is_masked]
            if group:
                rows = self._compute_behavior_rows(group, blocking=True)
                for decision, probabilities in zip(group, rows, strict=True):
                    self._cached_rows[decision.key] = _CachedRow(decision, probabilities)

    def _compute_behavior_rows(self, decisions: list[Decision], blocking: bool) -> Floats:
        """Either all `decisions` have `legal_actions` or none has."""
        states = [decision.state for decision in decisions]
        masks = [item.legal_actions for item in decisions if item.legal_actions is not None]
        return self.compute_probabilities(states, masks or None, "behavior", blocking=blocking)


class TabularPolicy:
    """The policies of a tabular algorithm, by state index. Valid while the algorithm is unchanged.

    `input_rows` overrides the input policy's rows, for open states that have no index yet.
    """

    def __init__(self, algorithm: TabularAlgorithm) -> None:
        self.algorithm, self.reader = algorithm, algorithm.create_reader()
        self.mdp, self.spec = algorithm.mdp, algorithm.spec
        self.states, self.version = algorithm.states, algorithm.version

    def get_illegal_mask(self, states: Ints) -> Bools:
        return self.algorithm.illegal[states, :-1]

    def get_input_policy_rows(self, states: Ints, input_rows: Floats | None = None) -> Floats:
        return self.algorithm.given_probabilities[states] if input_rows is None else input_rows

    def get_preferences(self, states: Ints, input_rows: Floats | None = None) -> Floats:
        """Return what the greedy policy maximizes. States without data use the baseline."""
        preferences = self.reader.get_preferences(states)
        if not self.algorithm.spec.baseline:
            return preferences
        is_unvisited = np.isnan(preferences).all(axis=1, keepdims=True)
        return np.where(is_unvisited, self.get_input_policy_rows(states, input_rows), preferences)

    def get_greedy_actions(
        self, states: Ints, illegal: Bools, input_rows: Floats | None = None
    ) -> Ints:
        return policies.select_greedy_actions(self.get_preferences(states, input_rows), illegal)

    def compute_probabilities(
        self,
        states: Ints,
        illegal: Bools,
        kind: PolicyKind,
        epsilon: float | None,
        input_rows: Floats | None = None,
    ) -> Floats:
        if kind == "greedy":
            greedy_actions = self.get_greedy_actions(states, illegal, input_rows)
            return policies.make_deterministic_policy(greedy_actions, illegal)
        epsilons = self._compute_epsilons(states, epsilon)
        if kind == "behavior" and epsilons is None:
            probabilities = self.reader.compute_behavior_policy(states, illegal)
        else:
            epsilons = np.full(len(states), DEFAULT_EPSILON) if epsilons is None else epsilons
            probabilities = policies.compute_epsilon_greedy_policy(
                self.get_preferences(states, input_rows), illegal, epsilons, kind == "behavior"
            )
        if kind == "behavior" and self.algorithm.input_policy:
            # Unvisited states follow the initial policy, renormalized over their legal actions.
            initial = self.get_input_policy_rows(states, input_rows)
            masked = initial * ~illegal
            is_unvisited = (self.reader.get_state_visits(states) == 0) & masked.any(axis=1)
            needs_normalizing = is_unvisited & (masked != initial).any(axis=1)
            masked[needs_normalizing] /= masked[needs_normalizing].sum(axis=1, keepdims=True)
            probabilities[is_unvisited] = masked[is_unvisited]
        return probabilities

    def _compute_epsilons(self, states: Ints, override: float | None) -> Floats | None:
        spec = self.algorithm.spec
        if override is None and spec.epsilon is not None and spec.epsilon_decay:
            visits = self.reader.get_state_visits(states)
            return policies.decay_epsilons(spec.epsilon, spec.epsilon_decay, visits)
        epsilon = spec.epsilon if override is None else override
        return None if epsilon is None else np.full(len(states), float(epsilon))


class TabularPolicySnapshot(PolicySnapshot):
    """A snapshot of the version that a tabular algorithm is at when the snapshot is created.

    The first query copies a small table, and later queries read the copy without a lock. A large
    table is read in place under the algorithm's lock, and is unavailable once its version changes.
    """

    def __init__(self, algorithm: TabularAlgorithm) -> None:
        super().__init__(algorithm.mdp, algorithm.version)
        # Weak, so that a snapshot does not retain a state that the cache has evicted.
        self._source = weakref.ref(algorithm)
        self._frozen_policy: TabularPolicy | None = None
        # Such a policy is derived from solved values. Solving on a copy lets learning continue.
        self._is_expensive = algorithm.HAS_EXPENSIVE_VALUES and algorithm.spec.evaluates
        state_bytes = algorithm.nbytes
        self._should_copy = self._is_expensive or (
            algorithm.states.size * self.mdp.actions.size <= MAX_COPIED_CELLS
            and state_bytes <= MAX_COPIED_BYTES
        )
        self._copy_bytes = self._should_copy * state_bytes * (4 if self._is_expensive else 1)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._copy_bytes

    @classmethod
    def from_policy(cls, policy: TabularPolicy) -> Self:
        """Return a snapshot that is valid while the caller keeps `policy` locked."""
        snapshot = cls(policy.algorithm)
        snapshot._frozen_policy = policy
        return snapshot

    def compute_q(
        self, states: Sequence[Any], legal_actions: LegalActionLists, *, blocking: bool = True
    ) -> Floats:
        def compute(policy: TabularPolicy) -> Floats:
            indices, illegal, _ = _encode_query(policy, states, legal_actions)
            return np.where(illegal, np.nan, policy.reader.compute_action_values(indices).values)

        return self._run_query(compute, blocking)

    def is_current_for(self, algorithm: Algorithm) -> bool:
        return self.version == algorithm.version and self._source() is algorithm

    def select_greedy_actions(
        self, states: Sequence[Any], legal_actions: LegalActionLists, *, blocking: bool = True
    ) -> Ints:
        def select(policy: TabularPolicy) -> Ints:
            return policy.get_greedy_actions(*_encode_query(policy, states, legal_actions))

        return self._run_query(select, blocking)

    def compute_probabilities(
        self,
        states: Sequence[Any],
        legal_actions: LegalActionLists,
        kind: PolicyKind,
        epsilon: float | None = None,
        *,
        blocking: bool = True,
    ) -> Floats:
        def compute(policy: TabularPolicy) -> Floats:
            indices, illegal, input_rows = _encode_query(policy, states, legal_actions)
            return policy.compute_probabilities(indices, illegal, kind, epsilon, input_rows)

        return self._run_query(compute, blocking)

    def _run_query[Result](
        self, query: Callable[[TabularPolicy], Result], blocking: bool
    ) -> Result:
        if self._is_expensive and not blocking:
            raise SnapshotUnavailableError
        if self._frozen_policy is None:
            algorithm = self._source()
            if algorithm is None or not algorithm.lock.acquire(blocking):
                raise SnapshotUnavailableError
            try:
                if algorithm.version != self.version:
                    raise SnapshotUnavailableError
                if not self._should_copy:
                    return query(TabularPolicy(algorithm))
                self._frozen_policy = self._frozen_policy or TabularPolicy(algorithm.copy())
            finally:
                algorithm.lock.release()
        if not self._is_expensive:
            return query(self._frozen_policy)
        with self._frozen_policy.algorithm.lock:  # the reader solves lazily, and must do so once
            return query(self._frozen_policy)


def _encode_query(
    policy: TabularPolicy, states: Sequence[Any], legal_actions: LegalActionLists
) -> tuple[Ints, Bools, Floats | None]:
    algorithm, mdp = policy.algorithm, policy.algorithm.mdp
    indices, illegal = encode_states_and_masks(
        mdp, algorithm.states, algorithm.illegal[:, :-1], states, legal_actions
    )
    if algorithm.input_policy and mdp.open:  # it may list states that are not in the log
        return indices, illegal, algorithm.input_policy.get_rows(list(states), mdp)
    return indices, illegal, None


def encode_states_and_masks(
    mdp: Mdp,
    space: Space,
    known_illegal: Bools,
    states: Sequence[Any],
    legal_actions: LegalActionLists,
) -> tuple[Ints, Bools]:
    """Return the indices of `states` in `space`, and a mask of the illegal actions in each.

    `legal_actions` overrides `known_illegal`, but cannot allow an action that the MDP forbids.
    """
    indices = mdp.encode_states(states, "/states", space)
    mdp_indices = mdp.states.encode(states) if mdp.open else indices
    if legal_actions is None:
        illegal = known_illegal[indices]
        return indices, illegal | mdp.illegal[mdp_indices] if mdp.open else illegal
    if len(legal_actions) != len(indices):
        detail = f"expected one list for each state ({len(indices)}), got {len(legal_actions)}"
        raise InvalidInput(detail, "/legal_actions")
    legal = mdp.encode_action_masks(legal_actions, "/legal_actions/{}")
    illegal = ~legal | mdp.illegal[mdp_indices]
    if (has_no_action := illegal.all(axis=1)).any():
        detail = "lists no action that is legal in the state"
        raise InvalidInput(detail, f"/legal_actions/{has_no_action.argmax()}")
    return indices, illegal
