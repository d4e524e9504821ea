"""Saved policies: a learner's greedy policy, frozen under a name."""

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from monteq.algorithms import totals
from monteq.algorithms.network_snapshot import NetworkSnapshot, StateArrays
from monteq.algorithms.policies import NO_ACTION, select_greedy_actions
from monteq.algorithms.policy_snapshot import PolicySnapshot, TabularPolicy
from monteq.algorithms.saved_policy import SavedPolicy, SavedPolicySnapshot
from monteq.core.arrays import Floats
from monteq.core.batch import FINAL_TERMINATED, Batch
from monteq.core.batch_validation import BatchValidationError
from monteq.core.mdp import Mdp
from monteq.core.network import NetworkPolicy
from monteq.core.network_behavior import NetworkBehavior
from monteq.core.space_conversion import check_convertible, convert_batch
from monteq.core.spaces import (
    UNKNOWN_INDEX,
    Bins,
    FlatSpace,
    Labels,
    Product,
    Range,
    Space,
    decode_or_none,
)
from monteq.errors import Conflict, InvalidInput, NotFound, format_value
from monteq.schemas.mdps import SpaceSpec
from monteq.schemas.policies import (
    POLICY_FILE_FORMAT,
    PolicyFile,
    PolicyInfo,
    PolicyList,
    PolicySpec,
    SavedPolicyTable,
)
from monteq.schemas.queries import ListQuery, PageQuery
from monteq.services import learners, mdps, networks, table_reads
from monteq.services.context import AppContext
from monteq.services.mdps import StoredMdp
from monteq.services.pagination import (
    DEFAULT_PAGE_CELLS,
    check_row_size,
    paginate_catalog,
    paginate_states,
)
from monteq.storage import blobs, catalog, provenance, schema


@dataclass(frozen=True)
class StoredPolicy:
    id: int
    info: PolicyInfo
    stored_mdp: StoredMdp
    policy: SavedPolicy | NetworkPolicy

    @property
    def nbytes(self) -> int:
        if isinstance(policy := self.policy, NetworkPolicy):
            return policy.to_vector().nbytes
        return 9 * policy.preferences.size + 16 * policy.values.size + 200 * len(policy.labels)

    @property
    def network(self) -> NetworkPolicy | None:
        return self.policy if isinstance(self.policy, NetworkPolicy) else None

    @cached_property
    def snapshot(self) -> SavedPolicySnapshot:
        """The policy as a table. Check the MDP's size first, if it is a network."""
        mdp = self.stored_mdp.mdp
        table = self.policy if isinstance(self.policy, SavedPolicy) else self.tabulate_network(mdp)
        return SavedPolicySnapshot(table, mdp, self.info.version)

    @cached_property
    def acting_snapshot(self) -> PolicySnapshot:
        """A network acts on the states as they were sent, not on the midpoints of their bins."""
        if not self.network:
            return self.snapshot
        behavior = NetworkBehavior(self.network.action_count, self.network)
        return NetworkSnapshot(self.stored_mdp.mdp, self.info.version, behavior)

    def has_same_spaces(self, mdp: Mdp) -> bool:
        source = self.stored_mdp.mdp
        specs = [
            list(map(_build_space_spec, (item.states, item.actions))) for item in (source, mdp)
        ]
        return specs[0] == specs[1]

    def convert_states(self, states: StateArrays, mdp: Mdp) -> StateArrays:
        """Re-encode states of `mdp` for the policy's own MDP, which must have the same actions."""
        own, count = self.stored_mdp.mdp, len(states.indices)
        if not (own.open or mdp.open) and self.has_same_spaces(mdp):
            return states
        if own.open or mdp.open or _build_space_spec(own.actions) != _build_space_spec(mdp.actions):
            detail = "needs the same actions, and states with dimensions"
            raise InvalidInput(f"the policy is for the MDP {format_value(own.name)}, and {detail}")
        check_convertible(mdp, own)
        actions, finals = np.zeros(count, np.int32), np.array([FINAL_TERMINATED], np.int32)
        batch = Batch(np.array([0, count]), states.indices, actions, np.zeros(count), finals)
        if mdp.measured_axes:
            batch.measurements["states"] = states.coordinates[:, mdp.measured_axes]
        with suppress(BatchValidationError):
            if UNKNOWN_INDEX not in (batch := convert_batch(batch, mdp, own)).states:
                return StateArrays.from_batch(own, batch)._replace(illegal=states.illegal)
        raise InvalidInput(f"some states are outside the policy's MDP {format_value(own.name)}")

    def tabulate_network(self, mdp: Mdp) -> SavedPolicy:
        states = StateArrays.from_indices(mdp, np.arange(mdp.states.size, dtype=np.int32))
        return SavedPolicy.from_listed_states(
            mdp, *self.evaluate_network(self.convert_states(states, mdp))
        )

    def evaluate_network(self, states: StateArrays) -> tuple[Floats, Floats]:
        """Return the preferences, and the Q of each state's greedy action."""
        assert self.network
        preferences = states.map_chunks(self.network.compute_preferences)
        greedy = select_greedy_actions(preferences, states.illegal)
        return preferences, states.compute_q(self.network)[np.arange(len(greedy)), greedy]


def save_policy(context: AppContext, spec: PolicySpec) -> tuple[PolicyInfo, bool]:
    """Return the policy's info, and whether it is new, as opposed to a repeated request."""
    try:
        learner_version = learners.get_learner_version(context, spec.learner)
    except NotFound as error:
        raise InvalidInput(str(error), "/learner") from None
    if learner_version.version < (spec.min_version or 0):
        raise Conflict(
            f"the learner is at version {learner_version.version}, "
            f"short of min_version {spec.min_version}"
        )
    learner, policy_id = learner_version.learner, schema.generate_id()
    if learner.spec.traits.tabular:
        with table_reads.lock_tables(context, learner_version) as policy:
            version, episode_count = policy.version, int(policy.algorithm.totals[totals.EPISODES])
            fields = _build_saved_policy(policy).to_stored()
    else:
        algorithm = networks.get_current_network_state(context, learner_version)
        with algorithm.lock:
            version, episode_count = algorithm.version, int(algorithm.totals[totals.EPISODES])
            fields = _serialize_served_policy(learner, algorithm.behavior)
    blob = blobs.pack_fields(fields)
    with context.database.begin_write() as connection:
        is_new = catalog.insert_row(
            connection,
            schema.policies,
            id=policy_id,
            name=spec.name,
            mdp_id=learner.stored_mdp.id,
            learner=spec.learner,
            learner_id=learner.id,
            version=version,
            episodes=episode_count,
            created_at=time.time(),
            blob=blob,
        )
        if is_new:
            provenance.record_lineage(connection, policy_id, learner.id, version)
        row = catalog.get_by_name(connection, schema.policies, spec.name)
    min_version = version if spec.min_version is None else spec.min_version
    if row.learner_id != learner.id or row.version < min_version:
        raise Conflict(
            f"{format_value(spec.name)} was already saved from version {row.version} of "
            f"{format_value(row.learner)}, and saved policies never change: choose another name"
        )
    return PolicyInfo(**row._asdict()), is_new


def _serialize_served_policy(
    learner: learners.Learner, behavior: NetworkBehavior
) -> dict[str, Any]:
    policy = learner.baseline if behavior.follows_baseline else behavior.served
    if isinstance(policy, NetworkPolicy):
        return policy.to_arrays()
    if policy and learner.mdp.is_enumerable:
        values = np.full(len(policy.probabilities), np.nan)
        return SavedPolicy.from_listed_states(learner.mdp, policy.probabilities, values).to_stored()
    cause = "it still follows its baseline" if behavior.follows_baseline else "it has no data"
    raise Conflict(f"the learner serves no network yet, since {cause}")


def _build_saved_policy(policy: TabularPolicy) -> SavedPolicy:
    algorithm, mdp, space = policy.algorithm, policy.algorithm.mdp, policy.algorithm.states
    labels = space.decode(np.arange(space.size)) if mdp.open else []
    states, input_rows = np.append(np.arange(space.size), UNKNOWN_INDEX).astype(np.int32), None
    if mdp.open and algorithm.spec.baseline and (baseline := algorithm.input_policy):
        # The baseline may list states that are not in the log.
        labels = list(dict.fromkeys(labels + baseline.labels))
        states = np.append(space.encode(labels), UNKNOWN_INDEX).astype(np.int32)
        input_rows = np.vstack([baseline.get_rows(labels, mdp), np.full(mdp.actions.size, np.nan)])
    # In chunks: computing standard errors needs far more memory than their result.
    chunks = np.array_split(states, 1 + len(states) * mdp.actions.size // DEFAULT_PAGE_CELLS)
    estimates = [policy.reader.compute_state_values(chunk) for chunk in chunks]
    return SavedPolicy(
        policy.get_preferences(states, input_rows),
        policy.get_illegal_mask(states),
        np.concatenate([chunk.values for chunk in estimates]),
        np.concatenate([chunk.standard_errors for chunk in estimates]),
        labels,
    )


def get_policy_by_name(context: AppContext, name: str) -> StoredPolicy:
    with context.database.connect() as connection:
        row = catalog.get_by_name(connection, schema.policies, name)

    def load() -> StoredPolicy:
        with context.database.connect() as connection:
            blob = catalog.get_full_row(connection, schema.policies, row.id).blob
        fields, stored_mdp = blobs.unpack_fields(blob), mdps.load_mdp(context, row.mdp_id)
        parse = NetworkPolicy.from_arrays if "network" in fields else SavedPolicy.from_stored
        return StoredPolicy(row.id, PolicyInfo(**row._asdict()), stored_mdp, parse(fields))

    return context.cache.get_or_load(("policy", row.id), load)


def get_saved_policy_table(context: AppContext, name: str, query: PageQuery) -> SavedPolicyTable:
    """A network is evaluated on the requested page only, and has no rows on unlisted states."""
    stored = get_policy_by_name(context, name)
    mdp, actions = stored.stored_mdp.mdp, stored.stored_mdp.mdp.actions
    check_row_size(actions)
    if isinstance(policy := stored.policy, SavedPolicy):
        space = stored.snapshot.states
        states, next_offset = paginate_states(query, space.size, actions.size)
        preferences, illegal = policy.preferences[states], policy.illegal[states]
        values, standard_errors = policy.values[states], policy.standard_errors[states]
    else:
        space = mdp.states
        state_count = space.size if networks.is_listable(context, mdp) else 0
        states, next_offset = paginate_states(query, state_count, actions.size)
        preferences, values = stored.evaluate_network(StateArrays.from_indices(mdp, states))
        illegal, standard_errors = mdp.illegal[states], np.full_like(values, np.nan)
    return SavedPolicyTable.model_construct(
        **dict(stored.info),
        states=space.decode(states) if len(states) else [],
        actions=actions.decode(np.arange(actions.size)),
        greedy=decode_or_none(actions, select_greedy_actions(preferences, illegal)),
        values=values.tolist(),
        standard_errors=standard_errors.tolist(),
        next_offset=next_offset,
    )


def list_policies(context: AppContext, query: ListQuery) -> PolicyList:
    rows, next_offset = paginate_catalog(context, schema.policies, query)
    policies = [PolicyInfo(**row._asdict()) for row in rows]
    return PolicyList(policies=policies, next_offset=next_offset)


def delete_policy(context: AppContext, name: str) -> None:
    with context.database.begin_write() as connection:
        policy_id = catalog.get_by_name(connection, schema.policies, name).id
        catalog.remove_resource(connection, schema.policies, policy_id)
    context.cache.evict_owner(policy_id)


def export_policy(context: AppContext, name: str) -> bytes:
    """Return the JSON of a `PolicyFile`, which an application can use without the service."""
    stored = get_policy_by_name(context, name)
    mdp = stored.stored_mdp.mdp
    check_row_size(mdp.actions)
    fields: dict[str, Any] = {"greedy": [], "ranked": []}
    if stored.network:
        fields["network"] = stored.network.to_document()
        if mdp.has_restrictions and mdp.illegal.any():
            fields["ranked"] = [np.flatnonzero(~row).tolist() for row in mdp.illegal[:-1]]
    else:
        fields = _export_table(stored.snapshot)
    file = PolicyFile.model_construct(
        format=POLICY_FILE_FORMAT,
        **dict(stored.info),
        state_space=SpaceSpec(open=True) if mdp.open else _build_space_spec(mdp.states),
        action_space=_build_space_spec(mdp.actions),
        actions=mdp.actions.decode(np.arange(mdp.actions.size)),
        **fields,
    )
    return file.__pydantic_serializer__.to_json(file)


def _export_table(snapshot: SavedPolicySnapshot) -> dict[str, Any]:
    policy, mdp, state_count = snapshot.policy, snapshot.mdp, snapshot.states.size
    states = np.arange(state_count)
    mdp_indices = mdp.states.encode(policy.labels) if mdp.open else states
    ranked: list[list[int]] = []
    for chunk in np.array_split(states, 1 + state_count * mdp.actions.size // DEFAULT_PAGE_CELLS):
        preferences = np.where(mdp.illegal[mdp_indices[chunk]], np.nan, policy.preferences[chunk])
        # A stable sort breaks ties by action index, as `act` does, and puts NaN last.
        order = np.argsort(-preferences, axis=1, kind="stable").tolist()
        counts = (preferences > -np.inf).sum(axis=1).tolist()
        ranked += (row[:count] for row, count in zip(order, counts, strict=True))
    greedy = select_greedy_actions(policy.preferences, policy.illegal)[:state_count].tolist()
    return {
        "states": policy.labels if mdp.open else None,
        "greedy": [None if action == NO_ACTION else action for action in greedy],
        "ranked": ranked,
    }


def _build_space_spec(space: Space) -> SpaceSpec:
    if not isinstance(space, Product):
        return SpaceSpec.model_validate(_describe_axis(space))
    dimensions = [{"name": name} | _describe_axis(axis) for name, axis in space.dimensions.items()]
    return SpaceSpec.model_validate({"dimensions": dimensions})


def _describe_axis(axis: FlatSpace) -> dict[str, Any]:
    """Bins are exported as explicit edges, because recomputed edges might round differently."""
    if isinstance(axis, Range):
        return {"size": axis.size, "start": axis.start}
    if isinstance(axis, Labels):
        return {"labels": axis.labels}
    if not isinstance(axis, Bins):
        return {"continuous": True}
    if axis.size > 1:
        return {"edges": axis.edges.tolist()}
    midpoint = float(axis.midpoints[0])
    half_width = max(abs(midpoint), 1)
    return {"bins": 1, "low": midpoint - half_width, "high": midpoint + half_width}
