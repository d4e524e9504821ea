"""A learner's log: appending, reading, summarizing and pruning batches."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from monteq import metrics
from monteq.core.arrays import Bools, Floats, Ints
from monteq.errors import Conflict, InvalidInput, MonteqError, NotFound, TooLarge
from monteq.formats.batch_to_table import convert_batch_to_table, serialize_table
from monteq.formats.documents import check_value_count
from monteq.formats.header import UNORDERED_COLUMN
from monteq.formats.json_episodes import read_episodes
from monteq.formats.uploads import read_upload
from monteq.schemas.batches import Receipt, ReceiptList
from monteq.schemas.learners import LearnerInfo
from monteq.schemas.overviews import LogOverview, Stretch
from monteq.schemas.queries import BatchQuery, ReceiptsQuery, UploadQuery
from monteq.services import learners, mdps
from monteq.services.context import AppContext
from monteq.services.learners import Learner
from monteq.services.mdps import StoredMdp
from monteq.statistics.outlier_batches import find_outlier_batches, find_true_runs
from monteq.storage import batch_log, batch_summaries, blobs, catalog, cursors, disk_space, schema
from monteq.storage.batch_log import BatchRow, LogEntry

MAX_BATCH_RANGES = 200
RECEIPTS_PER_QUERY = 20_000  # the database is released between queries, for ingest


def prepare_log_entry(
    context: AppContext, learner: Learner, body: bytes, query: BatchQuery, key: str | None
) -> LogEntry:
    """Decode, validate and compress a batch, without storing it."""
    settings, ignored_json, decoding = context.settings, None, "json"
    if isinstance(query, UploadQuery):
        batch, ignored_columns = read_upload(
            body,
            query.format,
            learner.batch_validator,
            ended=query.ended,
            max_unpacked_bytes=settings.max_unpacked_bytes,
        )
        batch = replace(batch, is_unordered=query.unordered)
        ignored_json = json.dumps(ignored_columns) if ignored_columns else None
        decoding = f"{query.format}/{query.ended}"
    else:
        check_value_count(body, settings.max_json_values)
        batch = read_episodes(body, learner.batch_validator)
    digest = None if key is None else f"{decoding}/{xxhash.xxh3_128_hexdigest(body)}"
    return LogEntry.from_batch(
        batch, tag=query.tag, ignored_columns=ignored_json, idempotency_key=key, body_digest=digest
    )


def accept_batches(
    context: AppContext, entries: Sequence[tuple[int, LogEntry]]
) -> list[BatchRow | MonteqError]:
    """Append `(learner_id, entry)` pairs to their logs in one commit."""
    try:
        return _append_entries(context, entries)
    except InvalidInput as error:  # the database cannot store one of the tags or keys
        if len(entries) == 1:
            return [error]
        return [outcome for entry in entries for outcome in accept_batches(context, [entry])]


def _append_entries(
    context: AppContext, entries: Sequence[tuple[int, LogEntry]]
) -> list[BatchRow | MonteqError]:
    limit = batch_log.LogSize(
        context.settings.max_backlog_batches, context.settings.max_backlog_steps
    )
    logs: dict[int, list[LogEntry]] = defaultdict(list)
    for learner_id, entry in entries:
        logs[learner_id].append(entry)
    with context.database.begin_write() as connection:
        # Rows are locked in id order, so that two processes cannot deadlock.
        appended = {
            learner_id: batch_log.append_entries(connection, learner_id, logs[learner_id], limit)
            for learner_id in sorted(logs)
        }
    metrics.STEPS_ACCEPTED.inc(sum(steps for _, steps in appended.values()))
    outcomes = {learner_id: iter(rows) for learner_id, (rows, _) in appended.items()}
    return [next(outcomes[learner_id]) for learner_id, _ in entries]


def build_receipt(learner: Learner, row: BatchRow) -> Receipt:
    status = "accepted" if row["sequence"] > row["version"] else "applied"
    blocked_reason = (
        learners.format_set_aside_reason(row["set_aside"]) if status == "accepted" else None
    )
    return Receipt.model_validate(
        row
        | {
            "learner": learner.spec.name,
            "status": "failed" if row["failure"] else status,
            "key": row["idempotency_key"],
            "ignored_columns": json.loads(row["ignored_columns"]) if row["ignored_columns"] else [],
            "reason": row["failure"] or blocked_reason,
        }
    )


def get_receipt(context: AppContext, learner: Learner, sequence: int) -> Receipt:
    return build_receipt(learner, _get_batch_row(context, learner, sequence))


def list_receipts(context: AppContext, name: str, query: ReceiptsQuery) -> ReceiptList:
    with context.database.begin_read() as connection:
        status = catalog.get_by_name(connection, schema.learners, name)
        direction = -1 if query.order == "desc" else 1
        remaining = range(1, status.accepted + 1)[::direction][query.offset :]
        page = remaining[: query.limit][::direction]
        rows = batch_log.fetch_receipts(connection, status.id, page[0], page[-1]) if page else []
    learner = learners.load_learner(context, status.id)
    return ReceiptList(
        batches=[build_receipt(learner, row) for row in rows[::direction]],
        next_offset=query.offset + query.limit if len(remaining) > query.limit else None,
    )


def iter_log_chunks(
    context: AppContext, learner_id: int, sequences: range, chunk_limit: batch_log.LogSize
) -> Iterator[list[tuple[BatchRow, bytes]]]:
    """Yield the rows and blobs of `sequences`, at most `chunk_limit` for each transaction."""
    while sequences:
        with context.database.begin_read() as connection:
            limit = chunk_limit._replace(batches=min(chunk_limit.batches, len(sequences)))
            payloads = batch_log.read_payloads(connection, learner_id, sequences.start, limit)
            rows = batch_log.fetch_receipts(
                connection, learner_id, sequences.start, max(payloads, default=0)
            )
        chunk = [(row, blob) for row in rows if (blob := payloads[row["sequence"]][1])]
        if not chunk or len(chunk) < len(rows):
            raise Conflict("the learner was deleted or pruned while its log was being read")
        yield chunk
        sequences = sequences[len(chunk) :]


def export_batch_as_arrow(context: AppContext, learner: Learner, sequence: int) -> bytes:
    return serialize_table(_read_batch_table(context, learner, sequence))


def export_batch_as_json(context: AppContext, learner: Learner, sequence: int) -> bytes:
    """Return an object with an array for each column of the Arrow table."""
    table = _read_batch_table(context, learner, sequence)
    value_count = table.num_rows * table.num_columns
    if value_count > (limit := context.settings.max_json_values):
        raise TooLarge(
            f"batch {sequence} has {value_count:,} values, and MONTEQ_MAX_JSON_VALUES allows "
            f"{limit:,}: use format=arrow, for which the Python client needs pyarrow"
        )
    columns = {  # encoded separately, so that only one column exists as Python objects
        name: msgspec.Raw(msgspec.json.encode(table[name].to_pylist()))
        for name in table.column_names
    }
    return msgspec.json.encode(columns)


def _read_batch_table(context: AppContext, learner: Learner, sequence: int) -> pa.Table:
    first_episode = _get_batch_row(context, learner, sequence)["origin_first"]
    with context.database.connect() as connection:
        payloads = batch_log.read_payloads(
            connection, learner.id, sequence, batch_log.LogSize(1, 0)
        )
    _, blob = payloads.get(sequence, (0, None))
    if blob is None:
        raise NotFound(f"the episodes of batch {sequence} were pruned")
    batch = blobs.unpack_batch(blob)
    table = convert_batch_to_table(batch, learner.mdp, first_episode)
    if batch.is_unordered:
        table = table.replace_schema_metadata({UNORDERED_COLUMN: "true"})
    return table


def prune_log(context: AppContext, name: str, through: int | None) -> LearnerInfo:
    learner_version = learners.get_learner_version(context, name)
    through, has_more = learner_version.version if through is None else through, True
    while has_more:
        with context.database.begin_write() as connection:
            has_more = batch_log.prune_payloads(connection, learner_version.learner.id, through)
    disk_space.release_free_pages(context.database)
    return learners.describe_learner(context, name)


def _get_batch_row(context: AppContext, learner: Learner, sequence: int) -> BatchRow:
    with context.database.connect() as connection:
        rows = batch_log.fetch_receipts(connection, learner.id, sequence, sequence)
        if not rows:
            cursors.get_cursor(connection, learner.id)  # raises if the learner was deleted
            raise NotFound(f"{learner.spec.name} has no batch {sequence}")
    return rows[0]


def get_log_overview(context: AppContext, name: str) -> LogOverview:
    """Summarize the whole log from its receipts, which also exist for pruned batches."""
    with context.database.connect() as connection:
        row = catalog.get_by_name(connection, schema.learners, name)
        is_failed = np.zeros(row.accepted, bool)
        if row.failed_batches:
            sequences = batch_summaries.list_failed_sequences(connection, row.id, row.version)
            is_failed[np.array(sequences, int) - 1] = True
    rewards = _load_reward_ranges(context, row.id, row.accepted)
    bounds = _get_mdp_reward_bounds(context, learners.load_learner(context, row.id).stored_mdp)
    is_outlier = np.zeros_like(is_failed)
    is_outlier[~is_failed] = find_outlier_batches(
        rewards[~is_failed, 0], rewards[~is_failed, 1], bounds
    )
    is_excluded = is_outlier | is_failed

    width = max(math.ceil(row.accepted / MAX_BATCH_RANGES), 1)
    starts = np.arange(0, row.accepted, width)
    uniform_ranges = np.column_stack([starts, np.minimum(starts + width, row.accepted)])
    return LogOverview(
        accepted=row.accepted,
        usual=_summarize_batch_ranges(uniform_ranges, rewards, ~is_excluded),
        odd=_summarize_batch_ranges(find_true_runs(is_outlier), rewards, is_outlier),
        failed=_summarize_batch_ranges(find_true_runs(is_failed), rewards, is_failed),
        exclude=[[start + 1, stop] for start, stop in find_true_runs(is_excluded).tolist()],
    )


def _summarize_batch_ranges(ranges: Ints, rewards: Floats, is_included: Bools) -> list[Stretch]:
    """Summarize each range [start, stop) that has an included batch."""
    return [
        Stretch(first=start + 1, last=stop, min_reward=included.min(), max_reward=included.max())
        for start, stop in ranges.tolist()
        if len(included := rewards[start:stop][is_included[start:stop]])
    ]


def _load_reward_ranges(context: AppContext, learner_id: int, accepted: int) -> Floats:
    """Return each batch's (min, max) reward. Receipts are immutable, so only new ones are read."""
    key = "reward ranges", learner_id
    with context.cache.get_key_lock(key):
        cached = context.cache.peek(key)
        chunks = [np.zeros((0, 2)) if cached is None else cached]
        for first in range(len(chunks[0]) + 1, accepted + 1, RECEIPTS_PER_QUERY):
            last = min(first + RECEIPTS_PER_QUERY - 1, accepted)
            with context.database.connect() as connection:
                chunks.append(
                    batch_summaries.fetch_reward_ranges(connection, learner_id, first, last)
                )
        ranges: Floats = np.concatenate(chunks)
        if len(ranges) < accepted:
            raise NotFound("the learner has been deleted")
        context.cache.put(key, ranges)
    return ranges[:accepted]


def _get_mdp_reward_bounds(context: AppContext, stored_mdp: StoredMdp) -> Floats:
    """Return the (min, max) reward of the known dynamics, or an empty array."""

    if not stored_mdp.has_dynamics:
        return np.zeros(0)

    def load() -> Floats:
        rewards = mdps.load_transitions(context, stored_mdp.id).rewards
        return np.array([rewards.min(), rewards.max()])

    return context.cache.get_or_load(("rewards", stored_mdp.id), load)
