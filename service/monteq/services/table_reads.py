"""Reads where states can be listed: pages of a learner's tables, and exploring starts.

Responses are built directly from arrays, without validation. NaN is serialized as null.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from monteq.algorithms import policies
from monteq.algorithms.base import Algorithm
from monteq.algorithms.network_tables import NetworkTables
from monteq.algorithms.policies import NO_ACTION
from monteq.algorithms.policy_snapshot import TabularPolicy, TabularPolicySnapshot
from monteq.algorithms.registry import ALGORITHM_CLASSES
from monteq.algorithms.tabular import TabularAlgorithm
from monteq.core.arrays import Ints
from monteq.core.spaces import Labels, Space, decode_or_none, get_axes
from monteq.errors import InvalidInput
from monteq.schemas.choices import ChoiceQuery, ChoiceTable
from monteq.schemas.queries import PolicyQuery, TableQuery
from monteq.schemas.reads import (
    Actions,
    ActRequest,
    PolicyTable,
    QTable,
    Starts,
    StartsRequest,
    ValueTable,
    Versioned,
)
from monteq.services import data_leakage, inference, networks, state_cache
from monteq.services.context import AppContext, CacheEntry
from monteq.services.learners import LearnerVersion
from monteq.services.pagination import (
    check_response_size,
    check_row_size,
    estimate_element_bytes,
    iter_matching_states,
    paginate_matches,
    paginate_states,
)
from monteq.statistics import action_significance

_ESTIMATE_FIELDS = {"values", "q", "standard_errors", "value_errors", "q_errors", "lower", "upper"}

type PolicyTables = TabularPolicy | NetworkTables


@contextmanager
def lock_tables(
    context: AppContext,
    learner_version: LearnerVersion,
    exact_version: int | None = None,
    *,
    needs_values: bool = True,
) -> Iterator[TabularPolicy]:
    """Lock the learner's tables at `learner_version` or later, or else at `exact_version`.

    Values that are expensive are computed on a copy, so that learning continues meanwhile.
    """
    learner = learner_version.learner
    # The greedy policy of a learner that evaluates is derived from its values.
    needs_values = needs_values or learner.spec.evaluates
    with ExitStack() as locks:
        if needs_values and _has_expensive_values(ALGORITHM_CLASSES[learner.spec.algorithm]):
            # One copy at a time: the readers that wait meanwhile all share the next one.
            key = "copy", learner.id
            locks.enter_context(context.cache.get_key_lock(key))
            entry: CacheEntry[TabularPolicy] | None = context.cache.peek(key)
            if entry is None or entry.value.algorithm.version < learner_version.version:
                algorithm = state_cache.get_current_tables(context, learner_version)
                with algorithm.lock:
                    copy = algorithm.copy()
                # The size includes what the reader derives from the copy.
                context.cache.put(key, entry := CacheEntry(TabularPolicy(copy), 4 * copy.nbytes))
            policy = entry.value
        else:
            algorithm = state_cache.get_current_tables(context, learner_version)
            locks.enter_context(algorithm.lock)
            policy = TabularPolicy(algorithm)
        inference.check_version(policy.algorithm.version, exact_version)
        yield policy


def _has_expensive_values(algorithm_class: type[Algorithm]) -> bool:
    return issubclass(algorithm_class, TabularAlgorithm) and algorithm_class.HAS_EXPENSIVE_VALUES


def read_tables[Query, Result: Versioned](
    context: AppContext,
    learner_version: LearnerVersion,
    exact_version: int | None,
    read: Callable[[PolicyTables, Query], Result],
    query: Query,
) -> Result:
    """Call one of this module's read functions, and null its estimates in case of data leakage."""
    if not learner_version.learner.spec.traits.tabular:
        tables = networks.get_network_tables(context, learner_version)
        inference.check_version(tables.version, exact_version)
        return read(tables, query)
    needs_values = read not in (get_policy_table, sample_exploring_starts)
    with lock_tables(context, learner_version, exact_version, needs_values=needs_values) as policy:
        result = read(policy, query)
    learner = learner_version.learner
    if needs_values and (
        reason := data_leakage.detect_data_leakage(context, learner, result.version)
    ):
        for name in _ESTIMATE_FIELDS & vars(result).keys():
            setattr(result, name, np.full(np.shape(getattr(result, name)), np.nan).tolist())
        if isinstance(result, ValueTable | QTable | ChoiceTable):
            result.reason = reason
        if isinstance(result, ChoiceTable):
            result.settled = [False] * len(result.settled)
    return result


def select_actions_with_q(policy: PolicyTables, request: ActRequest) -> Actions:
    assert isinstance(policy, TabularPolicy)
    inference.check_policy_kind(policy.spec, request.kind, request.epsilon)
    return inference.select_actions(TabularPolicySnapshot.from_policy(policy), request)


def get_policy_table(policy: PolicyTables, query: PolicyQuery) -> PolicyTable:
    actions = policy.mdp.actions
    inference.check_policy_kind(policy.spec, query.kind, query.epsilon, "/query")
    states, next_offset = _select_page(policy, query)
    illegal = policy.get_illegal_mask(states)
    probabilities = policy.compute_probabilities(states, illegal, query.kind, query.epsilon)
    return PolicyTable.model_construct(
        version=policy.version,
        learner=policy.spec.name,
        kind=query.kind,
        states=policy.states.decode(states),
        actions=actions.decode(np.arange(actions.size)),
        greedy=decode_or_none(actions, policy.get_greedy_actions(states, illegal)),
        probabilities=probabilities.tolist(),
        next_offset=next_offset,
    )


def get_value_table(policy: PolicyTables, query: TableQuery) -> ValueTable:
    states, next_offset = _select_page(policy, query)
    estimates = policy.reader.compute_state_values(states)
    return ValueTable.model_construct(
        version=policy.version,
        states=policy.states.decode(states),
        values=estimates.values.tolist(),
        standard_errors=estimates.standard_errors.tolist(),
        visits=estimates.visits.tolist(),
        reason=estimates.reason,
        next_offset=next_offset,
    )


def get_q_table(policy: PolicyTables, query: TableQuery) -> QTable:
    actions = policy.mdp.actions
    states, next_offset = _select_page(policy, query)
    estimates = policy.reader.compute_action_values(states)
    weights, log_weights = policy.reader.get_cumulative_weights(states)
    return QTable.model_construct(
        version=policy.version,
        states=policy.states.decode(states),
        actions=actions.decode(np.arange(actions.size)),
        q=estimates.values.tolist(),
        c=weights.tolist(),
        log_c=log_weights.tolist(),
        standard_errors=estimates.standard_errors.tolist(),
        visits=estimates.visits.tolist(),
        reason=estimates.reason,
        next_offset=next_offset,
    )


def _select_page(policy: PolicyTables, query: TableQuery) -> tuple[Ints, int | None]:
    """Return the page's state indices and the next page's offset."""
    space, actions = policy.states, policy.mdp.actions
    check_row_size(actions)
    if query.search is None and not query.visited:
        states, next_offset = paginate_states(query, space.size, actions.size)
    else:
        chunks = iter_matching_states(space, query.search)
        if query.visited:
            chunks = (chunk[policy.reader.get_state_visits(chunk) > 0] for chunk in chunks)
        states, next_offset = paginate_matches(query, chunks, actions.size)
    check_response_size(estimate_element_bytes(space, states), "use a smaller limit")
    return states, next_offset


def get_choice_table(policy: PolicyTables, query: ChoiceQuery) -> ChoiceTable:
    """Return a page of greedy actions, each with the statistical evidence for it."""
    mdp, space = policy.mdp, policy.states
    check_row_size(mdp.actions)
    display_space = space if mdp.open else mdp.display_states
    matches, visits = _find_matching_choices(policy, query, display_space)
    page, next_offset = paginate_states(query, len(matches), mdp.actions.size)
    states = matches[page]
    check_response_size(estimate_element_bytes(space, states), "use a smaller limit")

    illegal = policy.get_illegal_mask(states)
    greedy = policy.get_greedy_actions(states, illegal)
    state_values = policy.reader.compute_state_values(states)
    action_values = policy.reader.compute_action_values(states)
    rivals = action_significance.find_rival_actions(
        action_values.values, action_values.standard_errors, action_values.visits, ~illegal, greedy
    )
    baseline = _get_baseline_actions(policy, states, greedy) if policy.spec.baseline else None
    return ChoiceTable.model_construct(
        version=policy.version,
        matches=len(matches),
        middle=_find_median_state(display_space, matches[visits > 0], visits[visits > 0]),
        states=space.decode(states),
        places=states.tolist(),
        actions=mdp.actions.decode(np.arange(mdp.actions.size)),
        greedy=decode_or_none(mdp.actions, greedy),
        settled=((greedy != NO_ACTION) & ~rivals.any(axis=1)).tolist(),
        rivals=rivals.tolist(),
        legal=(~illegal).tolist(),
        baseline=None if baseline is None else decode_or_none(mdp.actions, baseline),
        values=state_values.values.tolist(),
        value_errors=state_values.standard_errors.tolist(),
        state_visits=state_values.visits.tolist(),
        q=action_values.values.tolist(),
        q_errors=action_values.standard_errors.tolist(),
        visits=action_values.visits.tolist(),
        reason=action_values.reason or state_values.reason,
        next_offset=next_offset,
    )


def _find_matching_choices(
    policy: PolicyTables, query: ChoiceQuery, display_space: Space
) -> tuple[Ints, Ints]:
    """Return all states that match the query, and their visit counts."""
    states, visits = [np.zeros(0, np.int32)], [np.zeros(0, np.int64)]
    for chunk in iter_matching_states(policy.states, query.search, display_space):
        counts = np.ceil(policy.reader.get_state_visits(chunk)).astype(np.int64)
        if query.visited or query.departures:  # an unvisited state follows the baseline
            chunk, counts = chunk[counts != 0], counts[counts != 0]
        if query.departures:
            if not policy.spec.baseline:
                break
            greedy = policy.get_greedy_actions(chunk, policy.get_illegal_mask(chunk))
            baseline = _get_baseline_actions(policy, chunk, greedy)
            deviates = (baseline != NO_ACTION) & (baseline != greedy)
            chunk, counts = chunk[deviates], counts[deviates]
        states.append(chunk)
        visits.append(counts)
    return np.concatenate(states), np.concatenate(visits)


def _get_baseline_actions(policy: PolicyTables, states: Ints, greedy: Ints) -> Ints:
    """Return the baseline's most probable legal action, or NO_ACTION. `greedy` breaks ties."""
    rows = np.where(policy.get_illegal_mask(states), 0, policy.get_input_policy_rows(states))
    maxima = rows.max(axis=1)
    agrees = (greedy != NO_ACTION) & (rows[np.arange(len(states)), greedy] == maxima)
    return np.where(maxima > 0, np.where(agrees, greedy, rows.argmax(axis=1)), NO_ACTION)


def _find_median_state(space: Space, states: Ints, visits: Ints) -> int | None:
    """Return the visit-weighted median along the first axis, then along the next within it."""
    if not len(states):
        return None
    stride = space.size
    for axis in get_axes(space):
        stride //= axis.size
        coordinates = states // stride % axis.size
        cumulative_visits = np.bincount(coordinates, visits).cumsum()
        is_median = coordinates == cumulative_visits.searchsorted(cumulative_visits[-1] / 2)
        states, visits = states[is_median], visits[is_median]
    return int(states[0])


def sample_exploring_starts(policy: PolicyTables, request: StartsRequest) -> Starts:
    mdp, space = policy.mdp, policy.states
    elements = request.states
    if elements is None and not mdp.open:
        states = mdp_indices = np.arange(space.size)
    else:
        elements = space.decode(np.arange(space.size)) if elements is None else elements
        inference.check_request_size(mdp, len(elements))
        states = mdp.encode_states(elements, "/states", space)
        mdp_indices = mdp.states.encode(elements) if mdp.open else states
    allowed = ~(
        policy.get_illegal_mask(states) | mdp.illegal[mdp_indices] | mdp.terminal[mdp_indices, None]
    )
    if request.states:  # a duplicate must not be sampled more often
        keys = np.array(request.states, object) if mdp.open else states
        allowed[np.setdiff1d(np.arange(len(keys)), np.unique(keys, return_index=True)[1])] = False
    if not allowed.any():
        raise InvalidInput("expected at least one non-terminal state to start in", "/states")
    rng = inference.get_rng(request.seed)
    rows, actions = policies.sample_exploring_starts(allowed, request.count, rng)
    if elements and mdp.open:  # they need not be in the learner's space
        space, states = Labels(elements), np.arange(len(elements))
    check_response_size(
        estimate_element_bytes(space, states[rows]) + estimate_element_bytes(mdp.actions, actions),
        "ask for fewer starts",
    )
    return Starts.model_construct(
        version=policy.version,
        states=space.decode(states[rows]),
        actions=mdp.actions.decode(actions),
    )
