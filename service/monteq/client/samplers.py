"""The sources of a recorder's actions: a policy table, a Python function, or a network."""

import random
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

import numpy as np

from monteq.client.batch_scheduler import BatchScheduler
from monteq.client.connection import JsonObject
from monteq.client.function_policy import (
    FunctionPolicy,
    encode_illegal_mask,
    list_actions,
    mix_with_uniform,
    restrict_to_legal,
)
from monteq.client.policy import MAX_CACHED_DISTRIBUTIONS, Policy
from monteq.client.session import LearnerSession
from monteq.client.tables import Element, parse_elements
from monteq.core import stepping
from monteq.core.arrays import Bools, Floats
from monteq.core.network import NetworkPolicy
from monteq.core.network_behavior import (
    BASELINE_POLICY_ID,
    EXPLORATION_POLICY_ID,
    NO_POLICY_ID,
    NetworkBehavior,
    SegmentState,
)
from monteq.core.spaces import UNKNOWN_INDEX
from monteq.core.stepping import CategoricalDistribution
from monteq.errors import Conflict, InvalidInput
from monteq.schemas.algorithms import DEFAULT_EPSILON
from monteq.schemas.reads import PolicyKind

# Each attempt waits a minute. A new service compiles its kernels before its first fit.
MAX_NETWORK_READ_ATTEMPTS = 10

type LegalActions = tuple[Element, ...] | None


class TableSampler:
    """Samples from a fixed `Policy`, or from a table learner's current policy of some kind."""

    def __init__(
        self,
        session: LearnerSession,
        scheduler: BatchScheduler,
        policy: Policy | PolicyKind,
        epsilon: float | None,
        rng: random.Random,
    ) -> None:
        self._session, self._scheduler, self._mdp, self._rng = session, scheduler, session.mdp, rng
        self._policy = policy if isinstance(policy, Policy) else None
        self._query = None if self._policy else {"kind": policy, "epsilon": epsilon}
        self._is_stale = self._query is not None
        # A policy table lists only the open states in the log; an input policy may cover others.
        input_policy = session.cached_info.baseline or session.cached_info.initial_policy
        self._samples_unseen_states_remotely = bool(self._mdp.open and self._query and input_policy)
        self.cache: dict[Hashable, CategoricalDistribution] = {}  # by (state, legal actions)

    def get_policy(self) -> Policy:
        if self._is_stale or self._policy is None:
            self._policy, self._is_stale = self._fetch_policy(), False
        return self._policy

    def invalidate_policy(self) -> None:
        if self._query:
            self._is_stale = True
            self.cache.clear()

    def get_distribution(self, state: Element, legal: LegalActions) -> CategoricalDistribution:
        if self._mdp.has_restrictions or self._mdp.open:  # otherwise Policy's checks suffice
            stepping.check_decision(self._mdp, state, legal)
        policy = self.get_policy()
        if self._samples_unseen_states_remotely and policy._find_row(state) == UNKNOWN_INDEX:
            return self._sample_remotely(state, legal) or policy._get_distribution(state, legal)
        distribution = policy._get_distribution(state, legal)
        if not self._mdp.measured_axes:  # continuous states rarely repeat
            if len(self.cache) >= MAX_CACHED_DISTRIBUTIONS:
                self.cache.clear()
            self.cache[state, legal] = distribution
        return distribution

    def _fetch_policy(self) -> Policy:
        query: JsonObject = self._query or {}
        if self._policy is None or self._mdp.open:
            table = self._session.get_table("policy", **query)
            policy = Policy._from_document(table, self._mdp)
        else:  # the rows of unvisited states have not changed
            table = self._session.get_table("policy", visited=True, **query)
            policy = self._policy._merge_update(table)
        if self._policy is None:  # that read waited for earlier batches, so the totals are current
            self._scheduler.sync_totals(self._session.refresh_info())
        self._scheduler.record_policy_download(len(table["states"]))
        return policy

    def _sample_remotely(
        self, state: Element, legal: LegalActions
    ) -> CategoricalDistribution | None:
        """Sample an action in the service, and return it as a distribution with one outcome."""
        body = {"states": [state], "legal_actions": legal and [legal], **(self._query or {})}
        document = self._session.post("act", body | {"seed": int(self._rng.random() * 2**53)})
        [action], [probability] = parse_elements(document["actions"]), document["probabilities"]
        return None if action is None else ([(action, probability)], [])


class FunctionSampler:
    """Calls a function at every step."""

    def __init__(self, session: LearnerSession, policy: FunctionPolicy) -> None:
        self._mdp, self._policy = session.mdp, policy

    def get_policy(self) -> Policy:
        raise InvalidInput("this recorder acts on a function, so it has no Policy table")

    def invalidate_policy(self) -> None:
        """A function does not depend on the learner's version."""

    def get_distribution(self, state: Element, legal: LegalActions) -> CategoricalDistribution:
        stepping.check_decision(self._mdp, state, legal)
        row = self._policy.compute_row(state, encode_illegal_mask(self._mdp, state, legal))
        return stepping.build_categorical(self._policy.actions, row.tolist())


@dataclass(slots=True)
class NetworkSegment:
    """The progress of one segment of an episode under a `NetworkSampler`."""

    state: SegmentState
    # Only for kinds other than `behavior`, which play the policy that was served at the start.
    pinned_behavior: NetworkBehavior | None
    # Whether the segment's return is an unbiased sample of the value of `state.policy_id`.
    is_sample: bool = True

    def get_policy_id(self) -> int:
        if self.is_sample:
            return self.state.policy_id
        return NO_POLICY_ID if self.pinned_behavior else EXPLORATION_POLICY_ID


class NetworkSampler:
    """Acts on a local copy of a `fitted_q` learner's networks, refreshed after each batch."""

    def __init__(
        self,
        session: LearnerSession,
        scheduler: BatchScheduler,
        kind: PolicyKind,
        epsilon: float | None,
        rng: random.Random,
    ) -> None:
        if epsilon is not None and kind != "epsilon_greedy":
            raise InvalidInput(f'with fitted_q, epsilon requires "epsilon_greedy", got "{kind}"')
        self._session, self._scheduler, self._mdp, self._rng = session, scheduler, session.mdp, rng
        self._kind, self._actions = kind, list_actions(self._mdp)
        self._epsilon = resolve_epsilon(session, kind, epsilon)
        self._behavior: NetworkBehavior | None = None
        self._baseline: FunctionPolicy | NetworkPolicy | Floats | None = session.baseline

    def get_policy(self) -> Policy:
        self._session.check_enumerable("`Recorder.policy`")
        epsilon = self._epsilon if self._kind == "epsilon_greedy" else None
        table = self._session.get_table("policy", kind=self._kind, epsilon=epsilon)
        return Policy._from_document(table, self._mdp)

    def invalidate_policy(self) -> None:
        self._behavior = None

    def start_segment(self, is_continued: bool, has_steps: bool) -> NetworkSegment:
        """Draw a segment's policy. `has_steps`: the caller selected its first actions."""
        behavior = self._get_behavior()
        if self._kind == "behavior":
            if has_steps:
                return NetworkSegment(SegmentState(EXPLORATION_POLICY_ID), None)
            return NetworkSegment(behavior.start_segment(self._rng.random(), is_continued), None)
        policy_id = behavior.served.policy_id if behavior.served else NO_POLICY_ID
        policy_id = BASELINE_POLICY_ID if behavior.follows_baseline else policy_id
        starts_midway = has_steps or (is_continued and not behavior.is_continuing)
        return NetworkSegment(
            SegmentState(policy_id), behavior, not (starts_midway or self._epsilon)
        )

    def should_cut(self, segment: NetworkSegment) -> bool:
        behavior = segment.pinned_behavior or self._get_behavior()
        if segment.state.step_count >= behavior.get_step_limit(segment.state):
            return True
        if segment.pinned_behavior or not behavior.should_cut(segment.state):
            return False
        segment.is_sample = False  # its policy was retired before the segment was complete
        return True

    def sample_action(
        self, segment: NetworkSegment, state: Element, legal: LegalActions
    ) -> CategoricalDistribution:
        """Advance `segment`, and return the distribution from which to record the action."""
        coordinates = self._mdp.encode_coordinate_row(state)
        illegal = encode_illegal_mask(self._mdp, state, legal)
        get_baseline = partial(self._compute_baseline_row, state, coordinates, illegal)
        if (behavior := segment.pinned_behavior) is None:
            action, probability, segment.state = self._get_behavior().select_action(
                segment.state, coordinates, illegal, self._rng.random(), get_baseline
            )
            return [(self._actions[action], probability)], []
        segment.state = segment.state._replace(step_count=segment.state.step_count + 1)
        row = ~illegal / np.count_nonzero(~illegal)
        if behavior.follows_baseline:
            row = get_baseline()
        elif behavior.served:
            row = _compute_greedy_row(behavior.served, coordinates, illegal)
        weights = mix_with_uniform(row, illegal, self._epsilon)
        return stepping.build_categorical(self._actions, weights.tolist())

    def _get_behavior(self) -> NetworkBehavior:
        if self._behavior is None:
            behavior = self._fetch_behavior()
            if behavior.follows_baseline and self._baseline is None:
                self._baseline = self._fetch_baseline()
            if not self._scheduler.follows_policy:  # that read waited for earlier batches
                self._scheduler.sync_totals(self._session.refresh_info())
            self._scheduler.record_policy_download(0)
            self._behavior = behavior
        return self._behavior

    def _fetch_behavior(self) -> NetworkBehavior:
        attempts_left = MAX_NETWORK_READ_ATTEMPTS
        while True:
            try:
                return NetworkBehavior.from_document(self._session.get("network")["behavior"])
            except Conflict:  # the last batch is not applied yet
                attempts_left -= 1
                if not attempts_left or self._session.refresh_info().set_aside:
                    raise

    def _fetch_baseline(self) -> NetworkPolicy | Floats:
        document = self._session.connection.get(f"{self._session.path}/network", baseline=True)
        if (baseline := document.get("baseline")) is None:
            name = self._session.cached_info.name
            raise InvalidInput(
                f"the baseline of {name} is a Python function, which the service does not "
                f"store: open the learner with client.learner({name!r}, baseline=function)"
            )
        if "network" in baseline:
            return NetworkPolicy.from_document(baseline["network"])
        return np.array(baseline["probabilities"], np.float64)

    def _compute_baseline_row(self, state: Element, coordinates: Floats, illegal: Bools) -> Floats:
        assert self._baseline is not None
        if isinstance(self._baseline, FunctionPolicy):
            return self._baseline.compute_row(state, illegal)
        if isinstance(self._baseline, NetworkPolicy):
            return _compute_greedy_row(self._baseline, coordinates, illegal)
        return restrict_to_legal(self._baseline[self._mdp.states.index(state)], illegal)


def resolve_epsilon(session: LearnerSession, kind: PolicyKind, epsilon: float | None) -> float:
    """Return the probability of a uniform action under `kind`, by default the learner's own."""
    if epsilon is not None and not 0 <= epsilon <= 1:
        raise InvalidInput(f"epsilon must be from 0 to 1, got {epsilon}")
    candidates = epsilon, session.cached_info.epsilon, DEFAULT_EPSILON
    return 0 if kind == "greedy" else next(value for value in candidates if value is not None)


def _compute_greedy_row(network: NetworkPolicy, coordinates: Floats, illegal: Bools) -> Floats:
    row = np.zeros(len(illegal))
    row[network.select_actions(coordinates[None], illegal[None])] = 1
    return row


type Sampler = TableSampler | FunctionSampler | NetworkSampler
