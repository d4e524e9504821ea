"""MDPs: their stored specs, and exact solutions from their known dynamics."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, cast

import msgspec
import numpy as np
import xxhash
from pydantic_core import to_json

from monteq.core.arrays import Floats
from monteq.core.mdp import SUM_TOLERANCE, Mdp
from monteq.core.spaces import (
    Labels,
    Space,
    build_space,
    build_state_space,
    decode_or_none,
    describe_dimensions,
    is_enumerable,
)
from monteq.core.transitions import TransitionArrays
from monteq.errors import Conflict, NotFound, TooLarge, format_value
from monteq.schemas.mdps import LegalActions, MdpInfo, MdpList, MdpSpec, Solution, SpaceSpec
from monteq.schemas.queries import ListQuery, SolutionQuery
from monteq.services.context import AppContext, CacheEntry
from monteq.services.pagination import check_row_size, paginate_catalog, paginate_states
from monteq.storage import blobs, catalog, deletion, schema

# `planning` is imported on first use, because importing SciPy would slow every start.
if TYPE_CHECKING:
    from monteq.planning.dynamics import Dynamics
    from monteq.planning.policy_iteration import Solution as OptimalPolicy

_ABRIDGED_FIELDS = {"name", "objective", "gamma", "reward_range"}


@dataclass(frozen=True)
class StoredMdp:
    id: int
    mdp: Mdp
    has_dynamics: bool
    nbytes: int


class _LegalActionsStruct(msgspec.Struct, gc=False):
    """`LegalActions` that were validated when they were stored. It parses ten times faster."""

    state: Any
    actions: tuple[Any, ...]


def create_mdp(context: AppContext, spec: MdpSpec) -> tuple[bytes, bool]:
    """Return the `MdpInfo` as JSON, and whether it is new, as opposed to a repeated request."""
    transition_count = len(spec.transitions.states) if spec.transitions else 0
    if transition_count > (limit := context.settings.max_transitions):
        raise TooLarge(f"{transition_count:,} transitions exceed MONTEQ_MAX_TRANSITIONS={limit:,}")
    mdp = Mdp(spec, context.settings.max_cells)
    blob = None
    if spec.transitions:
        labels = mdp.states.labels if mdp.open and isinstance(mdp.states, Labels) else []
        arrays = TransitionArrays.from_spec(spec.transitions, mdp).to_stored_arrays()
        blob = blobs.pack_fields(arrays | {"labels": labels})
    spec_json = spec.model_dump_json(exclude={"transitions"})
    # A repeated request may change `display`, which does not affect learning.
    identity = (
        spec.model_dump_json(exclude={"transitions", "display"}) if spec.display else spec_json
    )
    digest = xxhash.xxh3_128_hexdigest(
        identity.encode() + (blobs.decompress_blob(blob) if blob else b"")
    )
    with context.database.begin_write() as connection:
        is_new = catalog.insert_row(
            connection,
            schema.mdps,
            id=schema.generate_id(),
            name=spec.name,
            digest=digest,
            transition_count=transition_count,
            created_at=time.time(),
            spec=spec_json,
            transitions=blob,
        )
        row = catalog.get_by_name(connection, schema.mdps, spec.name)
        if row.digest != digest:
            raise Conflict(
                f"the MDP {format_value(spec.name)} has a different spec, and specs never change"
            )
        stale_ids = catalog.replace_mdp_spec(connection, row.id, spec_json) if spec.display else []
        spec_json = catalog.get_mdp_column(connection, row.id, "spec")
    for owner_id in stale_ids:
        context.cache.evict_owner(owner_id)
    return _serialize_mdp_info(row, spec_json), is_new


def describe_mdp(context: AppContext, name: str, with_transitions: bool) -> bytes:
    """Return the `MdpInfo` as JSON."""
    with context.database.connect() as connection:
        row = catalog.get_by_name(connection, schema.mdps, name)
        spec_json = catalog.get_mdp_column(connection, row.id, "spec")
    if with_transitions and row.transition_count:
        transitions = load_transitions(context, row.id).to_spec(load_mdp(context, row.id).mdp)
        return _serialize_mdp_info(row, spec_json, transitions=transitions)
    return _serialize_mdp_info(row, spec_json)


def list_mdps(context: AppContext, query: ListQuery) -> MdpList:
    rows, next_offset = paginate_catalog(context, schema.mdps, query)
    infos = []
    for row in rows:
        with suppress(NotFound):  # deleted concurrently
            spec_json = row.short_spec or _load_abridged_spec(context, row.id)
            infos.append(MdpInfo.model_validate_json(_serialize_mdp_info(row, spec_json)))
    return MdpList(mdps=infos, next_offset=next_offset)


def delete_mdp(context: AppContext, name: str) -> None:
    with context.database.begin_write() as connection:
        mdp_id = catalog.get_by_name(connection, schema.mdps, name).id
        catalog.check_mdp_unused(connection, mdp_id)
        catalog.remove_unnamed_learners(connection, schema.learners.c.mdp_id == mdp_id)
    deletion.purge_deleted_resources(context.database)
    with context.database.begin_write() as connection:
        catalog.remove_mdp(connection, mdp_id)
    context.cache.evict_owner(mdp_id)


def get_mdp_by_name(context: AppContext, name: str) -> StoredMdp:
    with context.database.connect() as connection:
        mdp_id = catalog.get_by_name(connection, schema.mdps, name).id
    return load_mdp(context, mdp_id)


def load_mdp(context: AppContext, mdp_id: int) -> StoredMdp:
    def load() -> StoredMdp:
        with context.database.connect() as connection:
            row = catalog.get_full_row(connection, schema.mdps, mdp_id)
        spec, labels = _parse_stored_spec(row.spec), None
        if spec.states.open and row.transitions:
            labels = blobs.unpack_fields(row.transitions)["labels"]
        mdp = Mdp(spec, labels=labels)
        # Without restrictions, the mask's pages are never written and take no memory.
        size = (
            mdp.has_restrictions * mdp.illegal.nbytes + 20 * len(row.spec) + 200 * len(labels or ())
        )
        return StoredMdp(mdp_id, mdp, row.transition_count > 0, size)

    return context.cache.get_or_load(("mdp", mdp_id), load)


def load_transitions(context: AppContext, mdp_id: int) -> TransitionArrays:
    with context.database.connect() as connection:
        blob = catalog.get_mdp_column(connection, mdp_id, "transitions")
    return TransitionArrays.from_stored_arrays(blobs.unpack_fields(blob))


def _parse_stored_spec(spec_json: str) -> MdpSpec:
    """Parse `legal_actions` with msgspec: pydantic would hold the GIL for seconds on megabytes."""
    fields = msgspec.json.decode(spec_json, type=dict[str, msgspec.Raw])
    legal_actions = fields.pop("legal_actions", None)
    spec = MdpSpec.model_validate_json(msgspec.json.encode(fields))
    if legal_actions is not None:
        rules = msgspec.json.decode(legal_actions, type=list[_LegalActionsStruct])
        spec.legal_actions = cast(list[LegalActions], rules)
    return spec


def _load_abridged_spec(context: AppContext, mdp_id: int) -> str:
    """Return the spec's JSON without lists of elements, and with each space as its size."""

    def load() -> CacheEntry[str]:
        with context.database.connect() as connection:
            spec_json = catalog.get_mdp_column(connection, mdp_id, "spec")
        fields = msgspec.json.decode(spec_json, type=dict[str, msgspec.Raw])
        abridged: dict[str, object] = {
            key: fields[key] for key in fields if key in _ABRIDGED_FIELDS
        }
        states, actions = (
            SpaceSpec.model_validate_json(bytes(fields[key])) for key in ("states", "actions")
        )
        action_space = build_space(actions)
        abridged["states"] = _abridge_space(states, build_state_space(states, action_space.size))
        abridged["actions"] = _abridge_space(actions, action_space)
        return CacheEntry(msgspec.json.encode(abridged | {"abridged": True}).decode())

    return context.cache.get_or_load(("abridged", mdp_id), load).value


def _abridge_space(spec: SpaceSpec, space: Space) -> dict[str, Any]:
    if spec.open or spec.size:
        return spec.model_dump()
    if is_enumerable(space):
        return {"size": space.size}
    dimensions = [
        {"name": name} | ({"size": size} if size else {"continuous": True})
        for name, _, size in describe_dimensions(space, "state")
    ]
    return {"dimensions": dimensions}


def _serialize_mdp_info(row: catalog.Record, spec_json: str, **fields: object) -> bytes:
    """Append fields to the spec's JSON without parsing it."""
    created_at = datetime.fromtimestamp(row.created_at, UTC)
    fields |= {"transition_count": row.transition_count, "created_at": created_at}
    return b"%b,%b" % (spec_json.encode()[:-1], to_json(fields)[1:])


def get_solution(context: AppContext, name: str, query: SolutionQuery) -> Solution:
    stored_mdp = get_mdp_by_name(context, name)
    if not stored_mdp.has_dynamics:
        raise NotFound(f"the MDP {format_value(name)} has no transitions, and so no exact solution")
    mdp = stored_mdp.mdp
    check_row_size(mdp.actions)
    gamma, start_weights = None if mdp.average_reward else mdp.gamma, mdp.initial
    dynamics, _ = _load_dynamics(context, stored_mdp, gamma)
    has_actions = dynamics.available.any(axis=1)
    if start_weights is None:
        if gamma is None and _can_terminate(dynamics):
            raise NotFound(
                f"episodes of the MDP {format_value(name)} can terminate, so its average reward "
                "depends on the start distribution: set `initial`"
            )
        start_weights = has_actions.astype(float)
    optimal, objective = _solve_mdp(context, stored_mdp, gamma, query.epsilon, start_weights)
    states, next_offset = paginate_states(query, mdp.states.size, mdp.actions.size)
    is_defined = has_actions[states] | mdp.terminal[states]
    greedy = np.where(has_actions[states], optimal.greedy_actions[states], -1)
    return Solution.model_construct(
        epsilon=query.epsilon,
        reward_rate=_average_over_starts(objective, start_weights) if gamma is None else None,
        states=mdp.states.decode(states),
        actions=mdp.actions.decode(np.arange(mdp.actions.size)),
        greedy=decode_or_none(mdp.actions, greedy),
        values=np.where(is_defined, optimal.values[states], np.nan).tolist(),
        q=np.where(dynamics.available[states], optimal.q[states], np.nan).tolist(),
        next_offset=next_offset,
    )


def compute_exact_values(
    context: AppContext,
    stored_mdp: StoredMdp,
    gamma: float | None,
    policy: Floats | None,
    start_weights: Floats,
) -> tuple[float, float]:
    """Return the values of `policy` and of the optimal policy, averaged over start states.

    With `gamma=None` they are reward rates. An unknown value is NaN. A row of zeros in `policy`
    means the uniform distribution.
    """
    from monteq.planning.average_reward import GainBiasEvaluation
    from monteq.planning.policy_iteration import evaluate_policy

    dynamics, discount = _load_dynamics(context, stored_mdp, gamma)
    is_start = start_weights > 0
    is_defined = dynamics.available.any(axis=1) | stored_mdp.mdp.terminal[:-1]
    if not is_start.any() or not is_defined[is_start].all():
        return math.nan, math.nan
    _, optimal_objective = _solve_mdp(context, stored_mdp, gamma, 0, start_weights)
    optimal_value = _average_over_starts(optimal_objective, start_weights)
    if policy is None:
        return math.nan, optimal_value
    if gamma is None:
        dynamics = dynamics.to_continuing_task(start_weights)
        policy = np.pad(policy, ((0, 1), (0, 0)))
    # The dynamics list every possible action, so any other gets probability 0.
    rows = policy * dynamics.available
    rows = np.where(rows.any(axis=1, keepdims=True), rows, dynamics.available)
    rows /= np.maximum(rows.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    if gamma is None:
        objective = GainBiasEvaluation(dynamics, rows).rates
    else:
        objective = evaluate_policy(dynamics, discount, rows)
    return _average_over_starts(objective, start_weights), optimal_value


def _average_over_starts(values: Floats, start_weights: Floats) -> float:
    starts = np.flatnonzero(start_weights)
    return float(np.average(values[starts], weights=start_weights[starts]))


def _can_terminate(dynamics: Dynamics) -> bool:
    can_terminate = dynamics.transition_matrix.sum(axis=1) < 1 - SUM_TOLERANCE
    return bool(can_terminate[dynamics.available.ravel()].any())


def _load_dynamics(
    context: AppContext, stored_mdp: StoredMdp, gamma: float | None
) -> tuple[Dynamics, float]:
    """Return the dynamics, and the discount per step that they do not already include."""
    from monteq.planning.dynamics import Dynamics

    def load() -> CacheEntry[tuple[Dynamics, float]]:
        mdp, discount = stored_mdp.mdp, 1.0 if gamma is None else gamma
        columns = load_transitions(context, stored_mdp.id).select_applicable(mdp)._asdict()
        has_durations = bool((columns["durations"] != 1).any())
        columns |= {"gamma": discount} if has_durations else {"durations": None}
        dynamics = Dynamics.from_transitions((mdp.states.size, mdp.actions.size), **columns)
        size = 12 * dynamics.transition_matrix.nnz + 3 * dynamics.rewards.nbytes
        return CacheEntry((dynamics, 1.0 if has_durations else discount), size)

    return context.cache.get_or_load(("dynamics", stored_mdp.id, gamma), load).value


def _solve_mdp(
    context: AppContext,
    stored_mdp: StoredMdp,
    gamma: float | None,
    epsilon: float,
    start_weights: Floats,
) -> tuple[OptimalPolicy, Floats]:
    """Return the optimal policy and its objective by state: the value, or else the reward rate."""
    from monteq.planning import average_reward, policy_iteration

    dynamics, discount = _load_dynamics(context, stored_mdp, gamma)

    def solve() -> CacheEntry[tuple[OptimalPolicy, Floats]]:
        size = 2 * dynamics.rewards.nbytes + 3 * start_weights.nbytes
        if gamma is None:
            continuing = dynamics.to_continuing_task(start_weights)
            undiscounted = average_reward.solve_average_reward(continuing, epsilon)
            return CacheEntry((undiscounted, undiscounted.rates), size)
        discounted = policy_iteration.solve_mdp(dynamics, discount, epsilon)
        return CacheEntry((discounted, discounted.values), size)

    depends_on_starts = gamma is None and _can_terminate(dynamics)
    starts_digest = xxhash.xxh3_64_digest(start_weights.data) if depends_on_starts else None
    key = "solution", stored_mdp.id, gamma, epsilon, starts_digest
    return context.cache.get_or_load(key, solve).value
