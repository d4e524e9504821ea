"""Action selection from a `PolicySnapshot`, for `act` and `/step`.

The batch that a `/step` request stores depends only on the request. A retry therefore stores the
same batch under the same idempotency key, whichever process receives it.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from monteq.algorithms import policies
from monteq.algorithms.base import Algorithm
from monteq.algorithms.fitted_q.algorithm import FittedQAlgorithm
from monteq.algorithms.network_snapshot import NetworkSnapshot
from monteq.algorithms.policy_snapshot import (
    Decision,
    PolicySnapshot,
    SnapshotUnavailableError,
    TabularPolicySnapshot,
)
from monteq.algorithms.tabular import TabularAlgorithm
from monteq.core import stepping
from monteq.core.mdp import Mdp
from monteq.core.network_behavior import EXPLORATION_POLICY_ID
from monteq.core.spaces import decode_or_none
from monteq.errors import Conflict, InvalidInput, TooLarge
from monteq.formats import documents, trails
from monteq.formats.trails import Trail
from monteq.schemas.learners import LearnerSpec
from monteq.schemas.reads import Actions, ActRequest, PolicyKind, SavedActRequest
from monteq.schemas.steps import StepRequest
from monteq.services import state_cache
from monteq.services.context import AppContext
from monteq.services.learners import Learner, LearnerVersion
from monteq.services.pagination import MAX_PAGE_CELLS

MAX_REQUEST_CELLS = 10 * MAX_PAGE_CELLS
# Each step transfers the trail twice. A longer trail is stored, if the learner loses nothing by it.
TRAIL_FLUSH_LENGTH = 2**14
_UNSEEDED_RNG = np.random.default_rng()  # creating a generator costs more than selecting an action

type SnapshotQuery[Result] = Callable[[PolicySnapshot, bool], Result]  # the flag is `blocking`


def query_policy[Result](
    context: AppContext, learner_version: LearnerVersion, query: SnapshotQuery[Result]
) -> Result:
    """Run `query` on the learner's snapshot at `learner_version` or later."""
    while True:
        algorithm = state_cache.get_current_state(context, learner_version)
        with suppress(SnapshotUnavailableError):  # superseded meanwhile: take the newer one
            return query(_get_snapshot(context, learner_version.learner, algorithm, True), True)


def query_policy_nowait[Result](
    context: AppContext, learner_version: LearnerVersion, query: SnapshotQuery[Result]
) -> Result:
    """Run `query` like `query_policy`, but raise `SnapshotUnavailableError` instead of blocking."""
    algorithm = state_cache.get_cached_state(context, learner_version)
    if algorithm is None:
        raise SnapshotUnavailableError
    return query(_get_snapshot(context, learner_version.learner, algorithm, False), False)


def _get_snapshot(
    context: AppContext, learner: Learner, algorithm: Algorithm, blocking: bool
) -> PolicySnapshot:
    if not isinstance(algorithm, TabularAlgorithm):
        return create_network_snapshot(learner, algorithm, blocking)
    key = "policy snapshot", learner.id
    snapshot: TabularPolicySnapshot | None = context.cache.peek(key)
    if snapshot is None or not snapshot.is_current_for(algorithm):
        context.cache.put(key, snapshot := TabularPolicySnapshot(algorithm))
    return snapshot


def create_network_snapshot(
    learner: Learner, algorithm: Algorithm, blocking: bool
) -> NetworkSnapshot:
    """The lock is held only while a committed delta is applied, never during a fit."""
    assert isinstance(algorithm, FittedQAlgorithm)
    if not algorithm.lock.acquire(blocking):
        raise SnapshotUnavailableError
    try:
        return NetworkSnapshot(learner.mdp, algorithm.version, algorithm.behavior, learner.baseline)
    finally:
        algorithm.lock.release()


def select_actions(
    snapshot: PolicySnapshot, request: SavedActRequest, blocking: bool = True
) -> Actions:
    mdp, states, legal_actions = snapshot.mdp, request.states, request.legal_actions
    check_request_size(mdp, len(states))
    is_sampled = isinstance(request, ActRequest) and request.kind != "greedy"
    if isinstance(request, ActRequest) and is_sampled and not snapshot.follows_external_baseline:
        rows = snapshot.compute_probabilities(
            states, legal_actions, request.kind, request.epsilon, blocking=blocking
        )
        indices, sampled = policies.sample_actions(rows, get_rng(request.seed).random(len(rows)))
        actions, probabilities = mdp.actions.decode(indices), sampled.tolist()
    else:
        indices = snapshot.select_greedy_actions(states, legal_actions, blocking=blocking)
        actions = decode_or_none(mdp.actions, indices)
        probabilities = [None if action is None else 1.0 for action in actions]
    answer = Actions(version=snapshot.version, actions=actions, probabilities=probabilities)
    if request.include_q:
        answer.q = snapshot.compute_q(states, legal_actions, blocking=blocking).tolist()
    return answer


def check_version(actual: int, expected: int | None) -> None:
    if expected is not None and actual != expected:
        raise Conflict(f"the learner is at version {actual}, not {expected}: restart the read")


def check_policy_kind(
    spec: LearnerSpec, kind: PolicyKind, epsilon: float | None, pointer_prefix: str = ""
) -> None:
    if kind == "behavior" and spec.evaluates:
        detail = "a learner that evaluates a fixed policy has no behavior policy"
        raise InvalidInput(detail, f"{pointer_prefix}/kind")
    if kind == "greedy" and epsilon:
        detail = f"epsilon={epsilon} requires the kind epsilon_greedy or behavior, got greedy"
        raise InvalidInput(detail, f"{pointer_prefix}/epsilon")


def check_request_size(mdp: Mdp, state_count: int) -> None:
    if (cell_count := state_count * mdp.actions.size) > MAX_REQUEST_CELLS + mdp.actions.size:
        raise TooLarge(
            f"the request covers {cell_count:,} cells (states times actions), and the limit is "
            f"{MAX_REQUEST_CELLS:,} cells: ask for fewer states"
        )


def get_rng(seed: int | None) -> np.random.Generator:
    return _UNSEEDED_RNG if seed is None else np.random.default_rng(seed)


class ParsedStep(NamedTuple):
    pending_batch: tuple[bytes, str] | None  # a body for /episodes, and its idempotency key
    decision: Decision | None  # None once the episode has ended
    trail: Trail


def parse_step_request(learner: Learner, body: bytes, max_json_values: int) -> ParsedStep:
    """Determine which steps a `/step` request stores, and which decision it asks for."""
    request = documents.read_model(StepRequest, body, max_json_values)
    mdp, state = learner.mdp, request.state
    if learner.spec.evaluates:
        raise InvalidInput(
            f"{learner.spec.name} evaluates a fixed policy, and chooses no actions: "
            "post whole episodes to it"
        )
    if state is None and not request.terminated:
        raise InvalidInput("state is required unless terminated is true", "/state")
    if request.trail is None:
        # Otherwise a simulator that drops its trail would silently store nothing.
        has_outcome = request.reward is not None or request.duration is not None
        if has_outcome or request.terminated or request.truncated:
            detail = "the previous response's trail is required, except in an episode's first step"
            raise InvalidInput(detail, "/trail")
        return ParsedStep(None, _build_decision(mdp, request), Trail.create())

    trail = Trail.decode(request.trail, learner.id)
    if request.reward is None:
        raise InvalidInput("the previous action's reward is required, even if it is 0", "/reward")
    if not mdp.reward_range[0] <= request.reward <= mdp.reward_range[1]:
        raise stepping.make_reward_error(mdp, request.reward)
    trail.add_outcome(request.reward, request.duration)
    if request.terminated or (
        mdp.has_restrictions and mdp.terminal[stepping.check_state(mdp, state)]
    ):
        return ParsedStep((trail.to_episodes_body(), trail.idempotency_key), None, trail)
    if request.truncated:
        stepping.check_state(mdp, state)
        return ParsedStep((trail.to_episodes_body(state), trail.idempotency_key), None, trail)
    decision = _build_decision(mdp, request)
    if _should_flush_trail(learner.spec, trail):
        if trail.behavior_state and not trail.behavior_state[-1]:  # cut early: no valid sample
            trail.behavior_state = (EXPLORATION_POLICY_ID,)
        pending_batch = trail.to_episodes_body(state), trail.idempotency_key
        return ParsedStep(pending_batch, decision, trail.create_continuation())
    return ParsedStep(None, decision, trail)


def _build_decision(mdp: Mdp, request: StepRequest) -> Decision:
    state, legal_actions = request.state, request.legal_actions
    state_index = stepping.check_decision(mdp, state, legal_actions)
    mask = None if legal_actions is None else frozenset(map(mdp.actions.index, legal_actions))
    return Decision((state if mdp.open else state_index, mask), state, legal_actions)


def _should_flush_trail(spec: LearnerSpec, trail: Trail) -> bool:
    if not spec.bootstraps:
        return False
    if not spec.traits.tabular:  # see `networks.select_step_action`
        is_full = len(trail.encoded_segments) >= trails.MAX_LENGTH * 7 // 8
        return any(trail.behavior_state[-1:]) or is_full or trail.step_count >= trails.MAX_STEPS - 1
    max_length = TRAIL_FLUSH_LENGTH if spec.traits.stepwise else trails.MAX_LENGTH // 2
    chunk_steps = stepping.compute_max_chunk_steps(spec, trail.stored_step_count)
    return (
        trail.step_count >= min(chunk_steps, trails.MAX_STEPS)
        or len(trail.encoded_segments) >= max_length
    )
