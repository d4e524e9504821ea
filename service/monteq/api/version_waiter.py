"""Waiting for learners to reach a version, without holding a thread or a database connection."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from monteq.errors import Unavailable

MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.002, 0.1
MAX_CACHED_VERSIONS = 100_000  # one for each learner; an evicted version is looked up again

# Takes the id of a learner with new batches, and whether a request is waiting for them.
type NotifyWorker = Callable[[int, bool], None]


class _PendingWait(NamedTuple):
    learner_id: int
    version: int
    started_at: float
    future: asyncio.Future[None]


class VersionWaiter:
    """The local worker reports its commits. One polling task detects those of other workers."""

    def __init__(
        self,
        fetch_versions: Callable[[list[int]], Awaitable[dict[int, int]]],
        notify_worker: NotifyWorker | None,
    ) -> None:
        self._fetch_versions, self._notify_worker = fetch_versions, notify_worker
        self._min_poll_seconds = MAX_POLL_SECONDS / 4 if notify_worker else MIN_POLL_SECONDS
        self._versions: dict[int, int] = {}
        self._waiters: set[_PendingWait] = set()
        self._poll_task: asyncio.Task[None] | None = None
        self._is_closed = False

    def get_known_version(self, learner_id: int) -> int:
        return self._versions.get(learner_id, 0)

    def record_version(self, learner_id: int, version: int) -> None:
        if version > self.get_known_version(learner_id):
            if len(self._versions) >= MAX_CACHED_VERSIONS:
                self._versions.clear()
            self._versions[learner_id] = version
            self._wake_waiters(
                lambda waiter: waiter.learner_id == learner_id and waiter.version <= version
            )

    def close(self) -> None:
        """End all current and future waits immediately, for shutdown."""
        self._is_closed = True
        self._wake_waiters(lambda _: True)

    async def wait_for_version(self, learner_id: int, version: int, timeout: float) -> None:
        """Wait up to `timeout` until the learner is at `version`, deleted or set aside."""
        if self.get_known_version(learner_id) < version and timeout and not self._is_closed:
            loop = asyncio.get_running_loop()
            waiter = _PendingWait(learner_id, version, loop.time(), loop.create_future())
            self._waiters.add(waiter)
            if self._notify_worker:
                self._notify_worker(learner_id, True)
            if self._poll_task is None or self._poll_task.done():
                self._poll_task = loop.create_task(self._poll_versions())
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(waiter.future, timeout)
            finally:
                self._waiters.discard(waiter)

    def _wake_waiters(self, is_ready: Callable[[_PendingWait], bool]) -> None:
        for waiter in filter(is_ready, self._waiters):
            if not waiter.future.done():
                waiter.future.set_result(None)

    async def _poll_versions(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiters:
            last_started_at = max(waiter.started_at for waiter in self._waiters)
            await asyncio.sleep(
                min(
                    max((loop.time() - last_started_at) / 4, self._min_poll_seconds),
                    MAX_POLL_SECONDS,
                )
            )
            if not (learner_ids := {waiter.learner_id for waiter in self._waiters}):
                return
            with suppress(Unavailable):
                versions = await self._fetch_versions(list(learner_ids))
                for learner_id, version in versions.items():
                    self.record_version(learner_id, version)
                if halted_ids := learner_ids - versions.keys():  # deleted, or set aside
                    self._wake_waiters(lambda waiter: waiter.learner_id in halted_ids)
