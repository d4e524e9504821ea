"""The worker's scheduler: runs a job for each learner that has unapplied batches, in rounds."""

import threading
import time
from collections.abc import Iterable
from concurrent.futures import Executor, wait
from contextlib import suppress

import structlog

from monteq.algorithms.registry import ALGORITHM_CLASSES
from monteq.errors import NotFound, Unavailable
from monteq.schemas.algorithms import DEFAULT_ALGORITHM, AlgorithmName
from monteq.services.context import AppContext
from monteq.storage import deletion
from monteq.worker import apply_batches
from monteq.worker.apply_batches import JobResult
from monteq.worker.jit_warmup import warm_up_learning
from monteq.worker.retries import RetryTracker

# The scan for backlogs repeats immediately after a job, and backs off while idle.
MIN_SCAN_INTERVAL_SECONDS, MAX_SCAN_INTERVAL_SECONDS = 0.001, 0.2
RETRY_DELAY_SECONDS = 1.0
# A job has a fixed cost, so batches that no request waits for accumulate this long between rounds.
COALESCING_SECONDS = 0.1
# A round waits this long for a job, and then continues concurrently with it.
JOB_WAIT_TIMEOUT_SECONDS = 0.1
# After a job that used this much CPU time, the learner's next job is expected to be slow too.
SLOW_JOB_CPU_SECONDS = 0.25
PURGE_INTERVAL_SECONDS = 60
# Compilation slows other work, so unused algorithms are compiled only after this much idle time.
WARMUP_IDLE_SECONDS = 2

log = structlog.get_logger()


class Worker(threading.Thread):
    """Fast, slow and large jobs and fits have separate executors, so none delays another kind."""

    def __init__(
        self,
        context: AppContext,
        on_commit: apply_batches.VersionCallback | None,
        *,
        fast_executor: Executor,
        slow_executor: Executor,
        large_executor: Executor,
        fit_executor: Executor,
    ) -> None:
        """Pass `on_commit` if this process also serves the API, which then calls `notify`."""
        super().__init__(name="worker", daemon=True)
        self._app_context = context  # `Thread` has its own `_context`
        self._on_commit = on_commit or (lambda *_: None)
        self._receives_notifications = on_commit is not None
        self.retry_tracker = RetryTracker(context)
        self._fast_executor, self._slow_executor = fast_executor, slow_executor
        self._large_executor, self._fit_executor = large_executor, fit_executor
        self._condition = threading.Condition()
        self._notified_learners: set[int] = set()
        self._has_waiter = False
        self._is_stopping = False
        self._running_jobs: dict[int, bool] = {}  # by learner id: whether another job is due
        self._retry_after: dict[int, float] = {}  # by learner id: when to retry a failed job
        self._slow_learners: set[int] = set()
        self._last_job_at = time.monotonic()

    def notify(self, learner_id: int, has_waiter: bool) -> None:
        with self._condition:
            if has_waiter or not self._notified_learners:
                self._condition.notify()
            self._notified_learners.add(learner_id)
            self._has_waiter |= has_waiter

    def stop(self) -> None:
        with self._condition:
            self._is_stopping = True
            self._condition.notify()

    def run(self) -> None:
        _warm_up_algorithms([DEFAULT_ALGORITHM], "working")
        needs_warmup = True
        due_learners: set[int] = set()
        self._last_job_at = next_scan = next_purge = time.monotonic()
        while not self._is_stopping:
            now = time.monotonic()
            if (
                needs_warmup
                and not self._running_jobs
                and now > self._last_job_at + WARMUP_IDLE_SECONDS
            ):
                needs_warmup = False
                self._slow_executor.submit(
                    _warm_up_algorithms, ALGORITHM_CLASSES, "all methods are compiled"
                )
            try:
                if now >= next_purge:
                    next_purge = now + PURGE_INTERVAL_SECONDS
                    self._large_executor.submit(self._purge_deleted)
                if now >= next_scan:
                    interval = (
                        MAX_SCAN_INTERVAL_SECONDS
                        if self._receives_notifications
                        else (now - self._last_job_at) / 8
                    )
                    next_scan = now + min(
                        max(interval, MIN_SCAN_INTERVAL_SECONDS), MAX_SCAN_INTERVAL_SECONDS
                    )
                    due_learners.update(apply_batches.list_learners_with_backlog(self._app_context))
                for learner_id in due_learners:
                    self._schedule_job(learner_id)
            except Unavailable as error:
                log.warning("waiting for the database", reason=str(error))
                next_scan = time.monotonic() + RETRY_DELAY_SECONDS
            except Exception:
                log.exception("looking for work failed")
                next_scan = time.monotonic() + RETRY_DELAY_SECONDS
            if self._last_job_at > now and not self._receives_notifications:
                next_scan = now
            due_learners = self._wait_for_notifications(next_scan, now + COALESCING_SECONDS)
        executors = self._fast_executor, self._slow_executor, self._fit_executor
        for executor in *executors, self._large_executor:
            executor.shutdown()

    def _wait_for_notifications(self, deadline: float, coalesce_until: float) -> set[int]:
        """Wait for a notification until `deadline`, then for more until `coalesce_until`."""
        with self._condition:
            self._condition.wait_for(
                lambda: self._notified_learners or self._is_stopping, deadline - time.monotonic()
            )
            if self._notified_learners:
                self._condition.wait_for(
                    lambda: self._has_waiter or self._is_stopping, coalesce_until - time.monotonic()
                )
            learner_ids, self._notified_learners, self._has_waiter = (
                self._notified_learners,
                set(),
                False,
            )
            return learner_ids

    def _schedule_job(self, learner_id: int) -> None:
        if self._retry_after.get(learner_id, 0) > time.monotonic():
            return
        with self._condition:
            is_running = self._running_jobs[learner_id] = learner_id in self._running_jobs
        if is_running:
            return
        if learner_id in self._slow_learners:
            self._slow_executor.submit(self._run_job, learner_id, large=False)
        else:
            wait(
                [self._fast_executor.submit(self._run_job, learner_id, large=False)],
                JOB_WAIT_TIMEOUT_SECONDS,
            )

    def _run_job(self, learner_id: int, *, large: bool, fits: bool = False) -> None:
        started_at = time.thread_time()
        result = (
            JobResult.NO_PROGRESS
            if self._is_stopping
            else self._try_apply_batches(learner_id, large, fits)
        )
        if result is JobResult.TOO_LARGE:
            self._large_executor.submit(self._run_job, learner_id, large=True)
            return
        if result is JobResult.NEEDS_FIT:
            self._fit_executor.submit(self._run_job, learner_id, large=False, fits=True)
            return
        if result is not JobResult.NO_PROGRESS:
            self._last_job_at = time.monotonic()
            if not (large or fits) and time.thread_time() - started_at > SLOW_JOB_CPU_SECONDS:
                self._slow_learners.add(learner_id)
            else:
                self._slow_learners.discard(learner_id)
        with self._condition:
            if self._running_jobs.pop(learner_id) or result is JobResult.PARTIAL:
                self.notify(learner_id, has_waiter=True)

    def _try_apply_batches(self, learner_id: int, large: bool, fits: bool) -> JobResult:
        """Run one job. A failure is retried after a delay, and does not affect other learners."""
        self._retry_after.pop(learner_id, None)
        try:
            with suppress(NotFound):
                return apply_batches.apply_next_batches(
                    self._app_context,
                    learner_id,
                    self.retry_tracker,
                    self._on_commit,
                    large=large,
                    fits=fits,
                )
        except Unavailable as error:
            log.warning("a turn will be tried again", learner_id=learner_id, reason=str(error))
            self._retry_after[learner_id] = time.monotonic() + RETRY_DELAY_SECONDS
            return JobResult.NO_PROGRESS
        except Exception as error:
            log.exception("a turn broke", learner_id=learner_id)
            self.retry_tracker.record_failure(learner_id, error)
            self._retry_after[learner_id] = time.monotonic() + RETRY_DELAY_SECONDS
        # The learner is deleted, or its state may be partially updated.
        self._app_context.cache.evict_owner(learner_id)
        return JobResult.NO_PROGRESS

    def _purge_deleted(self) -> None:
        try:
            deletion.purge_deleted_resources(self._app_context.database)
        except Unavailable:
            pass  # the scan reports it
        except Exception:
            log.exception("clearing away what was deleted failed")


def _warm_up_algorithms(algorithms: Iterable[AlgorithmName], event: str) -> None:
    try:
        warm_up_learning(algorithms)
    except Exception:  # such as a full disk; only `stop` may end the worker
        log.exception("warming up failed, and is left to the first turn")
    log.info(event)
