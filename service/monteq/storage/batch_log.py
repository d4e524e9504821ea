"""Each learner's ordered, durable log of batches."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import xxhash
from sqlalchemy import BigInteger, Connection, bindparam, delete, func, select, update

from monteq.core.batch import Batch
from monteq.core.hash_split import HashRange
from monteq.errors import BacklogFull, InvalidInput, MonteqError, NotFound
from monteq.storage.blobs import pack_batch
from monteq.storage.catalog import Record
from monteq.storage.database import BINARY_RESULT_OPTIONS
from monteq.storage.deletion import build_first_chunk_condition
from monteq.storage.inserts import insert_rows
from monteq.storage.schema import batches, cursors, generate_id, logs, payloads

type BatchRow = dict[str, Any]  # a row of `batches`, plus the cursor's `version` and `set_aside`
# The step count and the blob (None if pruned) of each batch, by sequence number.
type StoredBatches = dict[int, tuple[int, bytes | None]]

MAX_READ_BYTES = 2**25  # per read, unless the first blob alone is larger

# Two equal batches of at least this size are taken to be the same episodes, posted twice.
_MIN_CONTENT_HASH_BYTES, _MIN_CONTENT_HASH_EPISODES = 1024, 20
_SMALL_BLOB_BYTES = 1024
_OPTIONAL_COLUMNS = "tag", "ignored_columns", "idempotency_key", "body_digest", "failure"

_LEARNER_ID_PARAMETER = bindparam("learner", type_=BigInteger)
_SELECT_LOG_FOR_UPDATE = (
    select(logs, cursors.c.version, cursors.c.processed_steps, cursors.c.set_aside)
    .join(cursors, cursors.c.learner_id == logs.c.learner_id)
    .where(logs.c.learner_id == _LEARNER_ID_PARAMETER, cursors.c.deleted == 0)
    .with_for_update(of=logs)
)
_UPDATE_LOG = update(logs).where(logs.c.learner_id == _LEARNER_ID_PARAMETER)
_SELECT_RECEIPTS = (
    select(batches, cursors.c.version, cursors.c.set_aside)
    .join(cursors, cursors.c.learner_id == batches.c.learner_id)
    .where(batches.c.learner_id == _LEARNER_ID_PARAMETER, cursors.c.deleted == 0)
)
_SELECT_RECEIPTS_BY_KEY = _SELECT_RECEIPTS.where(
    batches.c.idempotency_key.in_(bindparam("keys", expanding=True))
)
_SELECT_RECEIPTS_BY_SEQUENCE = _SELECT_RECEIPTS.where(
    batches.c.sequence.between(bindparam("first"), bindparam("last"))
).order_by(batches.c.sequence)
_SELECT_BATCH_SIZES = _SELECT_RECEIPTS_BY_SEQUENCE.with_only_columns(
    batches.c.steps,
    select(func.length(payloads.c.blob))
    .where(payloads.c.learner_id == batches.c.learner_id, payloads.c.sequence == batches.c.sequence)
    .scalar_subquery(),
)
_SELECT_PAYLOADS = select(payloads.c.sequence, payloads.c.blob).where(
    payloads.c.learner_id == _LEARNER_ID_PARAMETER,
    payloads.c.sequence.between(bindparam("first"), bindparam("last")),
)


class LogSize(NamedTuple):
    batches: int
    steps: int


@dataclass(frozen=True)
class LogEntry:
    """A validated, packed batch that is ready to be appended."""

    blob: bytes
    columns: BatchRow

    @classmethod
    def from_batch(cls, batch: Batch, blob: bytes | None = None, **columns: Any) -> LogEntry:
        """Use `blob` if `batch` is already packed. `columns` extend or override the row."""
        blob = blob or pack_batch(batch)
        use_hash = (
            len(blob) >= _MIN_CONTENT_HASH_BYTES and batch.episodes >= _MIN_CONTENT_HASH_EPISODES
        )
        defaults = {
            "episodes": batch.episodes,
            "steps": batch.steps,
            "min_reward": float(batch.rewards[batch.rewards.argmin()]),
            "max_reward": float(batch.rewards[batch.rewards.argmax()]),
            "origin": xxhash.xxh3_64_intdigest(blob) >> 1 if use_hash else generate_id(),
            "origin_episodes": batch.episodes,
            "share_low": HashRange().low,
            "share_high": HashRange().high,
        }
        return cls(blob, dict.fromkeys(_OPTIONAL_COLUMNS) | defaults | columns)


def append_entries(
    connection: Connection, learner_id: int, entries: Sequence[LogEntry], limit: LogSize | None
) -> tuple[list[BatchRow | MonteqError], int]:
    """Return each entry's row or error, and the number of steps appended.

    The lock on the learner's row in `logs` keeps the sequence numbers gapless.
    """
    log = connection.execute(_SELECT_LOG_FOR_UPDATE, {"learner": learner_id}).mappings().first()
    if log is None:
        return [NotFound("the learner has been deleted")] * len(entries), 0
    sequence, episodes, steps = log["accepted"], log["accepted_episodes"], log["accepted_steps"]
    rows_by_key = _fetch_rows_by_idempotency_key(connection, learner_id, entries)
    now, rows, blobs = time.time(), [], []
    shared_columns = {"learner_id": learner_id, "accepted_at": now}
    shared_columns |= {"version": log["version"], "set_aside": log["set_aside"]}

    outcomes: list[BatchRow | MonteqError] = []
    for entry in entries:
        key = entry.columns["idempotency_key"]
        backlog = LogSize(sequence - log["version"], steps - log["processed_steps"])
        if existing_row := rows_by_key.get(key):
            is_same_body = existing_row["body_digest"] == entry.columns["body_digest"]
            detail = f"this key was used for batch {existing_row['sequence']}, with another body"
            outcomes.append(
                existing_row if is_same_body else InvalidInput(detail, "/headers/Idempotency-Key")
            )
        elif limit and (backlog.batches >= limit.batches or backlog.steps >= limit.steps):
            detail = (
                f"the backlog of {backlog.batches:,} batches and {backlog.steps:,} steps has "
                f"reached MONTEQ_MAX_BACKLOG_BATCHES={limit.batches} or "
                f"MONTEQ_MAX_BACKLOG_STEPS={limit.steps}"
            )
            if log["set_aside"]:
                detail += f", and the learner is set aside: {log['set_aside']}"
            outcomes.append(BacklogFull(detail))
        else:
            sequence += 1
            row = shared_columns | {"sequence": sequence, "origin_first": episodes} | entry.columns
            # A replayed share reserves the episode indices of its whole source batch, so that
            # later episodes hash to independent shares.
            episodes = max(episodes, row["origin_first"] + row["origin_episodes"])
            steps += row["steps"]
            if key is not None:
                rows_by_key[key] = row
            rows.append(row)
            blobs.append({"learner_id": learner_id, "sequence": sequence, "blob": entry.blob})
            outcomes.append(row)

    if rows:
        size = sum(len(row["blob"]) for row in blobs)
        insert_rows(connection, batches, rows, small=True)
        insert_rows(connection, payloads, blobs, small=size <= _SMALL_BLOB_BYTES * len(blobs))
        log_values = {
            "accepted": sequence,
            "accepted_episodes": episodes,
            "accepted_steps": steps,
            "stored_bytes": log["stored_bytes"] + size,
            "last_accepted_at": now,
        }
        connection.execute(_UPDATE_LOG, {"learner": learner_id} | log_values)
    return outcomes, steps - log["accepted_steps"]


def _fetch_rows_by_idempotency_key(
    connection: Connection, learner_id: int, entries: Sequence[LogEntry]
) -> dict[str, BatchRow]:
    keys = list({entry.columns["idempotency_key"] for entry in entries} - {None})
    if not keys:
        return {}
    result = connection.execute(_SELECT_RECEIPTS_BY_KEY, {"learner": learner_id, "keys": keys})
    return {row["idempotency_key"]: dict(row) for row in result.mappings()}


def fetch_receipts(
    connection: Connection, learner_id: int, first: int, last: int
) -> list[BatchRow]:
    result = connection.execute(
        _SELECT_RECEIPTS_BY_SEQUENCE, {"learner": learner_id, "first": first, "last": last}
    )
    return list(map(dict, result.mappings()))


def read_payloads(
    connection: Connection, learner_id: int, first: int, limit: LogSize
) -> StoredBatches:
    """Read consecutive batches from sequence number `first`: at least one, at most `limit`."""
    parameters = {"learner": learner_id, "first": first, "last": first + limit.batches - 1}
    sizes = connection.execute(_SELECT_BATCH_SIZES, parameters).all()
    if not sizes:
        return {}
    within_steps = sum(steps <= limit.steps for steps in accumulate(size[0] for size in sizes))
    within_bytes = sum(
        count <= MAX_READ_BYTES for count in accumulate(size[1] or 0 for size in sizes)
    )
    sizes = sizes[: max(1, min(within_steps, within_bytes))]
    parameters["last"] = first + len(sizes) - 1
    result = connection.execute(
        _SELECT_PAYLOADS, parameters, execution_options=BINARY_RESULT_OPTIONS
    )
    blobs = {sequence: blob for sequence, blob in result}  # noqa: C416 (dict() takes a Result for a mapping)
    return {
        sequence: (steps, blobs.get(sequence)) for sequence, (steps, _) in enumerate(sizes, first)
    }


def get_total_backlog(connection: Connection) -> Record:
    """Return the unapplied batch count, step count and oldest acceptance time of all learners."""
    is_next = batches.c.sequence == cursors.c.version + 1
    query = (
        select(
            func.sum(logs.c.accepted - cursors.c.version),
            func.sum(logs.c.accepted_steps - cursors.c.processed_steps),
            func.min(batches.c.accepted_at),
        )
        .join_from(logs, cursors, cursors.c.learner_id == logs.c.learner_id)
        .join(batches, (batches.c.learner_id == logs.c.learner_id) & is_next)
        .where(logs.c.accepted > cursors.c.version, cursors.c.deleted == 0)
    )
    return connection.execute(query).one()


def prune_payloads(connection: Connection, learner_id: int, through: int) -> bool:
    """Delete one chunk of applied payloads up to `through`. Return False if there were none."""
    if (log := connection.execute(_SELECT_LOG_FOR_UPDATE, {"learner": learner_id}).first()) is None:
        return False
    prunable = payloads.c.learner_id == learner_id, payloads.c.sequence <= min(through, log.version)
    if (in_chunk := build_first_chunk_condition(connection, payloads, *prunable)) is None:
        return False
    aggregates = select(func.max(payloads.c.sequence), func.sum(func.length(payloads.c.blob)))
    last, freed_bytes = connection.execute(aggregates.where(*prunable, in_chunk)).one()
    connection.execute(delete(payloads).where(*prunable, in_chunk))
    log_values = {"pruned_through": last, "stored_bytes": log.stored_bytes - freed_bytes}
    connection.execute(_UPDATE_LOG, {"learner": learner_id} | log_values)
    return True
