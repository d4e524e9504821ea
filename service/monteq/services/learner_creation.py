"""Creating learners, with an empty log or with a replay of another learner's log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import xxhash
from sqlalchemy import Connection

from monteq.algorithms.network_snapshot import StatePolicy
from monteq.core.batch_validation import BatchValidationError
from monteq.core.default_algorithm import select_default_algorithm
from monteq.core.fixed_policy import FixedPolicy
from monteq.core.hash_split import HashRange, hash_episodes
from monteq.core.mdp import Mdp
from monteq.core.network import NetworkPolicy
from monteq.core.space_conversion import check_convertible, convert_batch
from monteq.errors import Conflict, InvalidInput, MonteqError, NotFound, format_value
from monteq.schemas.learners import POLICY_FIELDS, LearnerInfo, LearnerSpec, PolicyInput, Replay
from monteq.services import learners, mdps, networks, policies
from monteq.services.batches import iter_log_chunks
from monteq.services.context import AppContext
from monteq.services.learners import Learner
from monteq.services.mdps import StoredMdp
from monteq.services.pagination import DEFAULT_PAGE_CELLS
from monteq.storage import batch_log, blobs, catalog, provenance, schema

ABANDONED_REPLAY_SECONDS = 24 * 3600
_POLICY_FIELDS = set(POLICY_FIELDS)
_POLICY_TABLE_FIELDS = {
    field: {"probabilities", "greedy", "states", "actions"} for field in _POLICY_FIELDS
}
COPY_CHUNK_LIMIT = batch_log.LogSize(batches=500, steps=4_000_000)  # for each transaction
# The idempotency key is copied, so a batch that is resent to the new learner counts once.
_COPIED_COLUMNS = (
    *("tag", "ignored_columns", "accepted_at", "idempotency_key", "body_digest"),
    *("origin", "origin_first", "origin_episodes"),
)


class _ReplaySelection(NamedTuple):
    learner_id: int
    sequence_ranges: list[range]
    share: HashRange
    source_mdp: Mdp | None  # None if it is the new learner's MDP


def create_learner(context: AppContext, spec: LearnerSpec) -> tuple[LearnerInfo, bool]:
    """Return the learner's info, and whether it is new, as opposed to a repeated request."""
    with translate_reference_errors("/mdp"):
        stored_mdp = mdps.get_mdp_by_name(context, spec.mdp)
    if "algorithm" not in spec.model_fields_set:
        algorithm = select_default_algorithm(stored_mdp.mdp)
        if stored_mdp.mdp.is_enumerable and (spec.target_policy or spec.initial_policy):
            algorithm = "empirical_model"  # fitted_q accepts neither
        with suppress(NotFound):  # an existing learner keeps the default it was created with
            algorithm = learners.get_learner_version(context, spec.name).learner.spec.algorithm
        spec = spec.model_copy(update={"algorithm": algorithm})
    spec = spec.apply_defaults(None if stored_mdp.mdp.average_reward else stored_mdp.mdp.gamma)
    # References are resolved later, so that a repeat succeeds after their targets are deleted.
    digest = xxhash.xxh3_128_hexdigest(spec.model_dump_json().encode())
    is_new = not _has_identical_learner(context, spec.name, digest)
    if is_new:
        try:
            _insert_learner(context, spec, stored_mdp, digest)
        except Conflict:
            if not _has_identical_learner(context, spec.name, digest):
                raise
            is_new = False
    return learners.describe_learner(context, spec.name), is_new


def _has_identical_learner(context: AppContext, name: str, digest: str) -> bool:
    with context.database.connect() as connection:
        row = catalog.find_by_name(connection, schema.learners, name)
    if row is not None and row.digest != digest:
        raise Conflict(
            f"the learner {format_value(name)} has different settings, and settings never change"
        )
    return row is not None


def _insert_learner(
    context: AppContext, spec: LearnerSpec, stored_mdp: StoredMdp, digest: str
) -> None:
    if spec.traits.tabular:
        subject = f"the algorithm {format_value(spec.algorithm)}"
        stored_mdp.mdp.check_table_size(context.settings.max_cells, subject, "/algorithm")
    else:
        networks.check_network_size(context, stored_mdp.mdp)
    policy, saved_id = _resolve_learner_policy(context, spec, stored_mdp)
    learner = Learner.create(context, schema.generate_id(), spec, stored_mdp, policy)
    source = None
    if spec.replay:
        with translate_reference_errors("/replay/learner"):
            source = _select_replay_batches(context, spec.replay, stored_mdp.id)

    with context.database.begin_write() as connection:
        if not catalog.insert_learner(
            connection,
            _build_policy_row(spec, policy) if policy else None,
            id=learner.id,
            name=None if source else spec.name,
            mdp_id=stored_mdp.id,
            digest=digest,
            settings=spec.model_dump_json(exclude=_POLICY_TABLE_FIELDS),
            created_at=time.time(),
        ):
            raise Conflict(f"a learner named {format_value(spec.name)} was created concurrently")
        if spec.target_policy:
            _record_lineage(connection, learner.id, spec.target_policy, saved_id)
    if source:
        _populate_from_replay(context, learner, source)


def _resolve_learner_policy(
    context: AppContext, spec: LearnerSpec, stored_mdp: StoredMdp
) -> tuple[StatePolicy | None, int | None]:
    """A saved network stays a network if `fitted_q` can read it, and otherwise becomes a table."""
    if not spec.input_policies or (spec.baseline and spec.baseline.external):
        return None, None
    ((field, policy_input),) = spec.input_policies.items()
    if not spec.traits.tabular and policy_input.model_dump().keys() == {"policy"}:
        with translate_reference_errors(f"/{field}/policy"):
            saved = policies.get_policy_by_name(context, str(policy_input.policy))
        if saved.network and saved.has_same_spaces(stored_mdp.mdp):
            return saved.network, saved.id
    return resolve_policy_input(context, policy_input, stored_mdp, f"/{field}")


def _populate_from_replay(context: AppContext, learner: Learner, source: _ReplaySelection) -> None:
    """Copy the log, and only then name the learner, so that a partial replay is never visible."""
    try:
        for sequences in source.sequence_ranges:
            for chunk in iter_log_chunks(context, source.learner_id, sequences, COPY_CHUNK_LIMIT):
                entries = [_build_log_entry(row, blob, source, learner) for row, blob in chunk]
                with context.database.begin_write() as connection:
                    batch_log.append_entries(
                        connection, learner.id, list(filter(None, entries)), limit=None
                    )
        with context.database.begin_write() as connection:
            catalog.set_learner_name(connection, learner.id, learner.spec.name)
            is_abandoned = schema.learners.c.created_at < time.time() - ABANDONED_REPLAY_SECONDS
            catalog.remove_unnamed_learners(connection, is_abandoned)
    except MonteqError:
        with suppress(MonteqError), context.database.begin_write() as connection:
            catalog.remove_unnamed_learners(connection, schema.learners.c.id == learner.id)
        raise


def resolve_policy_input(
    context: AppContext, policy_input: PolicyInput, stored_mdp: StoredMdp, pointer: str
) -> tuple[FixedPolicy, int | None]:
    """Return the policy, and its id if it is a saved policy."""
    if policy_input.policy is None:
        return FixedPolicy.from_input(
            policy_input, stored_mdp.mdp, pointer, context.settings.max_cells
        ), None
    if policy_input.probabilities is not None or policy_input.greedy is not None:
        raise InvalidInput("expected a saved policy or a table, not both", pointer)
    with translate_reference_errors(f"{pointer}/policy"):
        saved = policies.get_policy_by_name(context, policy_input.policy)
    mdp, pointer = stored_mdp.mdp, f"{pointer}/policy"
    mdp.check_table_size(context.settings.max_cells, "this use of the saved policy", pointer)
    with translate_reference_errors(pointer, InvalidInput):
        if saved.network:
            return saved.tabulate_network(mdp).to_fixed_policy(), saved.id
        policy = saved.snapshot.policy.to_fixed_policy()
        if saved.stored_mdp.id != stored_mdp.id:
            policy = policy.convert_to_mdp(saved.stored_mdp.mdp, mdp)
    return policy, saved.id


def _build_policy_row(spec: LearnerSpec, policy: StatePolicy) -> dict[str, Any]:
    if isinstance(policy, NetworkPolicy):
        blob = blobs.pack_fields({**policy.to_arrays()})
        return {"given": spec.model_dump_json(include=_POLICY_FIELDS), "blob": blob}
    is_small = policy.probabilities.size <= DEFAULT_PAGE_CELLS
    fields = {"probabilities": policy.probabilities, "complete": np.array(policy.is_complete)}
    return {
        "given": spec.model_dump_json(
            include=_POLICY_FIELDS, exclude={} if is_small else _POLICY_TABLE_FIELDS
        ),
        "blob": blobs.pack_fields(fields | {"labels": policy.labels}),
    }


def _record_lineage(
    connection: Connection, learner_id: int, target: PolicyInput, saved_id: int | None
) -> None:
    if saved_id is not None:
        provenance.copy_lineage(connection, learner_id, saved_id)
    elif target.learner and (
        source := catalog.find_by_name(connection, schema.learners, target.learner)
    ):
        version = source.version if target.version is None else target.version
        provenance.record_lineage(connection, learner_id, source.id, version)


@contextmanager
def translate_reference_errors(
    pointer: str, error_type: type[MonteqError] = NotFound
) -> Iterator[None]:
    """Report an error about a referenced resource as invalid input at the reference's `pointer`."""
    try:
        yield
    except error_type as error:
        raise InvalidInput(str(error), pointer) from None


def _select_replay_batches(context: AppContext, replay: Replay, mdp_id: int) -> _ReplaySelection:
    with context.database.connect() as connection:
        row = catalog.get_by_name(connection, schema.learners, replay.learner)
    source_mdp = None if row.mdp_id == mdp_id else mdps.load_mdp(context, row.mdp_id).mdp
    if source_mdp:
        try:
            check_convertible(source_mdp, mdps.load_mdp(context, mdp_id).mdp)
        except InvalidInput as error:
            raise InvalidInput(f"its log {error.detail}", "/replay/learner") from None
    share = HashRange(*replay.share or ())
    if share.low >= share.high:
        detail = f"expected [low, high] with low < high, got {list(share)}"
        raise InvalidInput(detail, "/replay/share")
    for index, (first, last) in enumerate(replay.exclude):
        if first > last:
            detail = f"expected [first, last] with first <= last, got {[first, last]}"
            raise InvalidInput(detail, f"/replay/exclude/{index}")

    sequence_ranges, start, end = [], 1, row.accepted + 1
    for first, last in [*sorted(replay.exclude), [end, end]]:
        if sequences := range(start, min(first, end)):
            sequence_ranges.append(sequences)
        start = max(start, last + 1)
    if sequence_ranges and sequence_ranges[0].start <= row.pruned_through:
        raise InvalidInput(
            f"the episodes of batches 1 to {row.pruned_through} were pruned: to replay the rest, "
            f"exclude [1, {row.pruned_through}]",
            "/replay",
        )
    return _ReplaySelection(row.id, sequence_ranges, share, source_mdp)


def _build_log_entry(
    row: batch_log.BatchRow, blob: bytes, selection: _ReplaySelection, learner: Learner
) -> batch_log.LogEntry | None:
    source_share = HashRange(row["share_low"], row["share_high"])
    share = source_share.get_subrange(selection.share)
    try:
        batch = blobs.unpack_batch(blob)
        if share != source_share:
            hashes = hash_episodes(row["origin_first"], row["origin_episodes"])
            batch = batch.select_episodes(share.contains(hashes[source_share.contains(hashes)]))
            if not batch.episodes:
                return None
        if selection.source_mdp:
            batch = convert_batch(batch, selection.source_mdp, learner.mdp)
        learner.batch_validator.validate(batch)
    except (BatchValidationError, blobs.DamagedBlob) as error:
        detail = f"batch {row['sequence']} cannot be replayed, only excluded: {error}"
        raise InvalidInput(detail, "/replay") from None
    copied_fields = {column: row[column] for column in _COPIED_COLUMNS}
    return batch_log.LogEntry.from_batch(
        batch,
        blob=blob if share == source_share and not selection.source_mdp else None,
        share_low=share.low,
        share_high=share.high,
        **copied_fields,
    )
