"""Loading, describing and deleting learners."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection

from monteq.algorithms.network_snapshot import StatePolicy
from monteq.core.batch_validation import BatchValidator
from monteq.core.fixed_policy import FixedPolicy
from monteq.core.mdp import Mdp
from monteq.core.network import NetworkPolicy
from monteq.errors import Unavailable
from monteq.schemas.algorithms import ALGORITHMS
from monteq.schemas.learners import LearnerInfo, LearnerList, LearnerSpec, LearnerSummary
from monteq.schemas.queries import ListQuery
from monteq.services import mdps
from monteq.services.context import AppContext, CacheEntry
from monteq.services.mdps import StoredMdp
from monteq.services.pagination import paginate_catalog
from monteq.storage import blobs, catalog, deletion, schema

OVERFLOW_WARNING = (
    "some estimates are null because the products of ratios do not fit a float: "
    "a weighted estimator stays right at any length"
)
DIVERGENCE_WARNING = (
    "the latest fit diverged and was discarded, so an earlier network is served: look for extreme "
    "rewards with `GET /log`"
)
DRIFT_WARNING = (
    "the world changed at about step {:,}: later steps disagreed with earlier ones, which now "
    "count for little. A state that leaves out something that matters looks the same"
)


@dataclass(frozen=True)
class Learner:
    """The immutable attributes of a learner."""

    id: int
    spec: LearnerSpec  # with defaults applied, and without the input policy's rows
    stored_mdp: StoredMdp
    policy: FixedPolicy | None  # the target policy, the baseline or the initial policy
    batch_validator: BatchValidator
    baseline: StatePolicy | None  # of `fitted_q`, for which it may also be a network

    @classmethod
    def create(
        cls,
        context: AppContext,
        learner_id: int,
        spec: LearnerSpec,
        stored_mdp: StoredMdp,
        input_policy: StatePolicy | None,
    ) -> Learner:
        policy = input_policy if isinstance(input_policy, FixedPolicy) else None
        is_partial_target = policy and spec.evaluates and not policy.is_complete
        validator = BatchValidator(
            stored_mdp.mdp,
            context.settings.max_batch_steps,
            needs_probabilities=spec.traits.needs_probabilities,
            needs_final_states=spec.bootstraps,
            covered_states=policy.states if policy and is_partial_target else None,
        )
        return cls(
            learner_id, spec, stored_mdp, policy, validator, input_policy if spec.baseline else None
        )

    @property
    def mdp(self) -> Mdp:
        return self.stored_mdp.mdp

    @property
    def nbytes(self) -> int:
        return self.policy.probabilities.nbytes if self.policy else 0


class LearnerVersion(NamedTuple):
    """A learner, and a version that it is known to have reached."""

    learner: Learner
    version: int
    commit_id: int = 0  # distinguishes versions with the same number after a restore
    set_aside_reason: str | None = None
    failed_batch_count: int = 0


def get_learner_version(context: AppContext, name: str) -> LearnerVersion:
    with context.database.connect() as connection:
        row = catalog.get_by_name(connection, schema.learners, name)
    learner, set_aside = load_learner(context, row.id), format_set_aside_reason(row.set_aside)
    return LearnerVersion(learner, row.version, row.stamp, set_aside, row.failed_batches)


def get_learner_name(connection: Connection, learner_id: int) -> str:
    row = catalog.get_full_row(connection, schema.learners, learner_id)
    return str(json.loads(row.settings)["name"])


def has_network(context: AppContext, learner_id: int) -> bool:
    """Unlike `load_learner`, this loads neither the MDP nor a policy."""

    def load() -> CacheEntry[bool]:
        with context.database.connect() as connection:
            row = catalog.get_full_row(connection, schema.learners, learner_id)
        return CacheEntry(not ALGORITHMS[json.loads(row.settings)["algorithm"]].tabular)

    return context.cache.get_or_load(("has network", learner_id), load).value


def format_set_aside_reason(reason: str | None) -> str | None:
    return reason and f"the learner is set aside until an admin retries or skips a batch: {reason}"


def load_learner(context: AppContext, learner_id: int) -> Learner:
    def load() -> Learner:
        with context.database.begin_read() as connection:
            row = catalog.get_full_row(connection, schema.learners, learner_id)
            blob = catalog.get_learner_policy_column(connection, learner_id, "blob")
        fields = blobs.unpack_fields(blob) if blob else {}
        policy: StatePolicy | None = None
        if "network" in fields:
            policy = NetworkPolicy.from_arrays(fields)
        elif fields:
            policy = FixedPolicy(
                fields["probabilities"], fields["labels"], bool(fields["complete"])
            )
        spec = LearnerSpec.model_validate_json(row.settings)
        return Learner.create(context, learner_id, spec, mdps.load_mdp(context, row.mdp_id), policy)

    return context.cache.get_or_load(("learner", learner_id), load)


def describe_learner(context: AppContext, name: str, with_policies: bool = True) -> LearnerInfo:
    with context.database.connect() as connection:
        row = catalog.get_by_name(connection, schema.learners, name)
        policy_json = None
        if with_policies:
            policy_json = catalog.get_learner_policy_column(connection, row.id, "given")
    return LearnerInfo(**_build_summary(row) | json.loads(policy_json or "{}"))


def list_learners(context: AppContext, query: ListQuery) -> LearnerList:
    rows, next_offset = paginate_catalog(context, schema.learners, query)
    summaries = [LearnerSummary(**_build_summary(row)) for row in rows]
    return LearnerList(learners=summaries, next_offset=next_offset)


def delete_learner(context: AppContext, name: str) -> None:
    with context.database.begin_write() as connection:
        learner_id = catalog.get_by_name(connection, schema.learners, name).id
        catalog.remove_resource(connection, schema.learners, learner_id)
    context.cache.evict_owner(learner_id)
    with suppress(Unavailable):  # the deletion is committed, and a worker will purge the rows
        deletion.purge_deleted_resources(context.database)


def _build_summary(row: catalog.Record) -> dict[str, Any]:
    spec = LearnerSpec.model_validate_json(row.settings)
    warnings = [
        format_set_aside_reason(row.set_aside),
        row.overflowed and (OVERFLOW_WARNING if spec.traits.tabular else DIVERGENCE_WARNING),
        row.changed_at_step and DRIFT_WARNING.format(row.changed_at_step),
    ]
    return {
        **row._asdict(),
        **json.loads(row.settings),
        "evaluates": spec.evaluates,
        "backlog_steps": row.accepted_steps - row.processed_steps,
        "changed_at_step": row.changed_at_step or None,
        "warnings": [warning for warning in warnings if warning],
    }
