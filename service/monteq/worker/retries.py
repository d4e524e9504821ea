"""Sets a learner aside when its next batch repeatedly fails the worker, and resumes it on request.

A killed process cannot record a failure. A worker therefore increments the learner's attempt count
(column `strikes`) before its first job for that learner, and the job's commit resets it. Every job
after a crash is a first job, while jobs that follow a successful one need no extra write.
"""

from contextlib import suppress

import structlog

from monteq.algorithms.undo_log import Delta
from monteq.errors import Conflict, MonteqError
from monteq.schemas.batches import Receipt
from monteq.services import batches, learners
from monteq.services.context import AppContext
from monteq.storage import checkpoints, cursors
from monteq.storage.catalog import Record

MAX_ATTEMPTS = 3

logger = structlog.get_logger()


class RetryTracker:
    """One worker's attempt state, by learner id. Only one thread handles a learner at a time."""

    def __init__(self, context: AppContext) -> None:
        self._context = context
        self._healthy_learner_ids: set[int] = set()
        # The version at which this worker incremented the attempt count.
        self._open_attempt_versions: dict[int, int] = {}
        self._isolate_through_sequence: dict[int, int] = {}
        self._last_errors: dict[int, str] = {}

    def should_isolate_batches(self, cursor: Record, max_job_batches: int) -> bool:
        """Return whether to apply a failed job's batches one at a time, to find the faulty one."""
        learner_id = cursor.learner_id
        if cursor.strikes > self._has_open_attempt(cursor):
            last_sequence = min(cursor.accepted, cursor.version + max_job_batches)
            self._isolate_through_sequence[learner_id] = last_sequence
        return bool(cursor.version < self._isolate_through_sequence.get(learner_id, 0))

    def begin_attempt(self, cursor: Record) -> bool:
        """Record an attempt. After MAX_ATTEMPTS, set the learner aside and return False."""
        learner_id = cursor.learner_id
        if self._has_open_attempt(cursor) or (
            learner_id in self._healthy_learner_ids and not cursor.strikes
        ):
            return True
        if cursor.strikes >= MAX_ATTEMPTS:
            self._set_learner_aside(cursor)
            return False
        with self._context.database.begin_write() as connection:
            cursors.adjust_attempt_count(connection, learner_id, cursor.version, 1)
        self._open_attempt_versions[learner_id] = cursor.version
        return True

    def get_attempt_count_after_commit(self, learner_id: int, version: int) -> int:
        """Return 1 if isolated batches remain, which opens the next attempt, and otherwise 0."""
        return int(version < self._isolate_through_sequence.get(learner_id, 0))

    def record_commit(self, learner_id: int, version: int) -> None:
        self._healthy_learner_ids.add(learner_id)
        self._last_errors.pop(learner_id, None)
        if self.get_attempt_count_after_commit(learner_id, version):
            self._open_attempt_versions[learner_id] = version
        else:
            self._open_attempt_versions.pop(learner_id, None)

    def record_failure(self, learner_id: int, error: Exception) -> None:
        self._healthy_learner_ids.discard(learner_id)
        self._open_attempt_versions.pop(learner_id, None)
        self._last_errors[learner_id] = (
            str(error) if isinstance(error, MonteqError) else type(error).__name__
        )

    def cancel_open_attempts(self) -> None:
        """Uncount the attempts that a shutdown interrupts, since their batches did not fail."""
        if versions := dict(self._open_attempt_versions):
            with suppress(MonteqError), self._context.database.begin_write() as connection:
                for learner_id, version in sorted(versions.items()):
                    cursors.adjust_attempt_count(connection, learner_id, version, -1)

    def _has_open_attempt(self, cursor: Record) -> bool:
        return bool(
            cursor.strikes and self._open_attempt_versions.get(cursor.learner_id) == cursor.version
        )

    def _set_learner_aside(self, cursor: Record) -> None:
        error = self._last_errors.pop(cursor.learner_id, None)
        cause = f"failed ({error})" if error else "died, most likely for lack of memory,"
        reason = f"the worker {cause} in {MAX_ATTEMPTS} tries at batch {cursor.version + 1}"
        with self._context.database.begin_write() as connection:
            cursors.update_set_aside_reason(connection, cursor.learner_id, cursor.version, reason)
            name = learners.get_learner_name(connection, cursor.learner_id)
        logger.error("learner set aside", learner=name, reason=reason)


def retry_batch(context: AppContext, name: str, sequence: int) -> Receipt:
    """Resume the learner if it is set aside at batch `sequence`. Idempotent."""
    learner = learners.get_learner_version(context, name).learner
    with context.database.begin_write() as connection:
        if _is_set_aside_at(cursors.get_cursor(connection, learner.id), sequence):
            cursors.update_set_aside_reason(connection, learner.id, sequence - 1, None)
    return batches.get_receipt(context, learner, sequence)


def skip_batch(context: AppContext, name: str, sequence: int) -> Receipt:
    """Mark the batch as failed, without reading it or the state. Its episodes stay in the log."""
    learner = learners.get_learner_version(context, name).learner
    with context.database.connect() as connection:
        cursor = cursors.get_cursor(connection, learner.id)
    if _is_set_aside_at(cursor, sequence):
        step_count = batches.get_receipt(context, learner, sequence).steps
        failures = {sequence: f"an admin skipped it: {cursor.set_aside}"}
        advance = checkpoints.CursorUpdate(learner.id, sequence - 1, sequence, step_count, failures)
        checkpoints.commit_delta(context.database, advance, Delta([], {}, []))
    receipt = batches.get_receipt(context, learner, sequence)
    if receipt.status != "failed":
        raise Conflict(f"the learner is not set aside at batch {sequence}")
    return receipt


def _is_set_aside_at(cursor: Record, sequence: int) -> bool:
    return bool(cursor.set_aside and sequence == cursor.version + 1)
