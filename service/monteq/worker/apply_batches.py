"""One job of the worker: apply a learner's next batches and commit the resulting delta."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from enum import Enum, auto
from itertools import accumulate

import structlog

from monteq import metrics
from monteq.algorithms.base import Algorithm, SizeLimits
from monteq.algorithms.undo_log import Delta
from monteq.algorithms.update import compute_delta
from monteq.core.batch import Batch
from monteq.services import learners, state_cache
from monteq.services.context import AppContext
from monteq.services.learners import LearnerVersion
from monteq.settings import MIB
from monteq.storage import batch_log, blobs, checkpoints, cursors, leases
from monteq.storage.batch_log import StoredBatches
from monteq.storage.catalog import Record
from monteq.storage.schema import STATE_FORMAT
from monteq.worker.retries import RetryTracker

# Limits of one job, so that other learners get scheduled. A job always takes at least one batch.
JOB_BATCH_LIMIT = batch_log.LogSize(batches=1000, steps=2_000_000)
MAX_JOB_BYTES = 32 * MIB
# A job is large above this many steps, or bytes of batches or of state to load or compact.
MAX_SMALL_JOB_STEPS = 250_000
MAX_SMALL_JOB_BYTES = 8 * MIB
# A network's job ends after about one fit, so that each is published and none is repeated.
FIT_JOB_GROWTH, MIN_FIT_JOB_STEPS = 0.1, 1000

type VersionCallback = Callable[[int, int], None]  # takes a learner's id and its new version


class JobResult(Enum):
    """How much of a learner's backlog a job committed."""

    NO_PROGRESS = auto()
    COMPLETE = auto()
    PARTIAL = auto()
    TOO_LARGE = auto()  # nothing: run the job again with large=True
    NEEDS_FIT = auto()  # nothing: run the job again with fits=True


class _VersionChangedError(Exception):
    """The cached state advanced while it was being written as a snapshot."""


def list_learners_with_backlog(context: AppContext) -> Sequence[int]:
    with context.database.connect() as connection:
        return cursors.list_learners_with_backlog(connection)


def get_learner_versions(context: AppContext, learner_ids: Sequence[int]) -> dict[int, int]:
    with context.database.connect() as connection:
        return cursors.get_versions(connection, learner_ids)


def apply_next_batches(
    context: AppContext,
    learner_id: int,
    retry_tracker: RetryTracker,
    on_commit: VersionCallback,
    *,
    large: bool,
    fits: bool = False,
) -> JobResult:
    database, has_network = context.database, learners.has_network(context, learner_id)
    if has_network and not (fits or large):
        return JobResult.NEEDS_FIT
    with leases.acquire_lease(database, learner_id) as lease:
        if lease is None:
            return JobResult.NO_PROGRESS
        with database.connect() as connection:
            cursor = cursors.get_cursor(connection, learner_id)
            is_blocked = cursor.set_aside or cursor.state_format != STATE_FORMAT
            if is_blocked or cursor.version == cursor.accepted:
                return JobResult.NO_PROGRESS
            # Large jobs run one at a time. Isolated batches count as large, so that a crash is
            # never attributed to two of them.
            is_isolated = retry_tracker.should_isolate_batches(cursor, JOB_BATCH_LIMIT.batches)
            if not large and (is_isolated or (not fits and _is_large_job(context, cursor))):
                return JobResult.TOO_LARGE
            limit = JOB_BATCH_LIMIT._replace(batches=1) if is_isolated else JOB_BATCH_LIMIT
            if has_network:
                growth_steps = int(FIT_JOB_GROWTH * cursor.processed_steps)
                limit = limit._replace(steps=min(max(growth_steps, MIN_FIT_JOB_STEPS), limit.steps))
            payloads, byte_count = _limit_to_job_bytes(
                batch_log.read_payloads(connection, learner_id, cursor.version + 1, limit)
            )
        if not (large or fits) and byte_count > MAX_SMALL_JOB_BYTES:
            return JobResult.TOO_LARGE
        if not payloads or not retry_tracker.begin_attempt(cursor):
            return JobResult.NO_PROGRESS
        if not (algorithm := _apply_and_commit(context, cursor, payloads, retry_tracker, lease)):
            return JobResult.NO_PROGRESS
        on_commit(learner_id, version := max(payloads))
        if checkpoints.needs_compaction(cursor):
            with suppress(_VersionChangedError):
                parts = _iter_snapshot_parts(algorithm, version)
                checkpoints.compact_deltas(database, learner_id, version, parts)
    return JobResult.PARTIAL if version < cursor.accepted else JobResult.COMPLETE


def _is_large_job(context: AppContext, cursor: Record) -> bool:
    return cursor.accepted_steps - cursor.processed_steps > MAX_SMALL_JOB_STEPS or (
        cursor.snapshot_bytes + cursor.delta_bytes > MAX_SMALL_JOB_BYTES
        and (
            checkpoints.needs_compaction(cursor)
            or not context.cache.peek(state_cache.get_cache_key(cursor.learner_id))
        )
    )


def _limit_to_job_bytes(payloads: StoredBatches) -> tuple[StoredBatches, int]:
    """Return the first batches that fit MAX_JOB_BYTES, and their size, when decompressed.

    The stored size is no guide, because long labels compress very well.
    """
    sizes = list(
        accumulate(blobs.get_decompressed_size(blob or b"") for _, blob in payloads.values())
    )
    batch_count = max(1, sum(size <= MAX_JOB_BYTES for size in sizes))
    return dict(list(payloads.items())[:batch_count]), max(sizes[:batch_count], default=0)


def _apply_and_commit(
    context: AppContext,
    cursor: Record,
    payloads: StoredBatches,
    retry_tracker: RetryTracker,
    lease: leases.Lease,
) -> Algorithm | None:
    """Return the updated state, or None if another worker committed first."""
    start_time, base_version, version = time.perf_counter(), cursor.version, max(payloads)
    learner = learners.load_learner(context, cursor.learner_id)
    algorithm = state_cache.get_current_state(context, LearnerVersion(learner, base_version))
    batches, failures = _unpack_batches(payloads)
    # Without the lock, another worker's delta may be applied meanwhile, but then the commit fails.
    with algorithm.lock if algorithm.UPDATES_IN_PLACE else nullcontext():
        if algorithm.version != base_version:
            return None
        limits = SizeLimits(context.settings.max_cells, context.settings.max_model_transitions)
        with lease.keep_alive():
            delta, rejections = compute_delta(algorithm, batches, limits)
    del batches  # free the memory for the commit and the state
    failures |= rejections
    step_counts = {sequence: step_count for sequence, (step_count, _) in payloads.items()}
    attempt_count = retry_tracker.get_attempt_count_after_commit(learner.id, version)
    advance = checkpoints.CursorUpdate(
        learner.id, base_version, version, sum(step_counts.values()), failures, attempt_count
    )
    if not checkpoints.commit_delta(context.database, advance, delta):
        return None
    retry_tracker.record_commit(learner.id, version)

    state_cache.apply_committed_delta(algorithm, base_version, version, [delta])
    context.cache.put(state_cache.get_cache_key(learner.id), algorithm)  # updates its cached size
    metrics.APPLY_SECONDS.observe(time.perf_counter() - start_time)
    metrics.STEPS_APPLIED.inc(advance.step_count - sum(step_counts[key] for key in failures))
    for sequence, reason in failures.items():
        metrics.BATCHES_FAILED.inc()
        structlog.get_logger().warning(
            "batch failed", learner=learner.spec.name, sequence=sequence, reason=reason
        )
    return algorithm


def _unpack_batches(payloads: StoredBatches) -> tuple[dict[int, Batch], dict[int, str]]:
    batches, failures = {}, {}
    for sequence, (_, blob) in payloads.items():
        try:
            batches[sequence] = blobs.unpack_batch(blob or b"")
        except blobs.DamagedBlob as error:
            failures[sequence] = str(error)
    return batches, failures


def _iter_snapshot_parts(algorithm: Algorithm, version: int) -> Iterator[Delta]:
    """Yield the snapshot at `version`, releasing the lock between parts so that reads proceed."""
    parts = algorithm.iter_snapshot_deltas()
    while True:
        with algorithm.lock:
            if algorithm.version != version:
                raise _VersionChangedError
            part = next(parts, None)
        if part is None:
            return
        yield part
