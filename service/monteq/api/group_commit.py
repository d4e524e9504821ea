"""Group commit: the batches that arrive during one commit share the next."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Executor

from monteq.api.version_waiter import NotifyWorker
from monteq.services import batches
from monteq.services.context import AppContext
from monteq.storage.batch_log import BatchRow, LogEntry

MAX_GROUP_ENTRIES = 1000
MAX_GROUP_BYTES = 32 * 2**20
LOOP_ITERATIONS_PER_ARRIVAL = 3  # event loop iterations from a readable socket to `append`
MAX_COALESCING_ROUNDS = 8

type _PendingEntry = tuple[int, LogEntry, asyncio.Future[BatchRow]]


class GroupCommitter:
    def __init__(
        self, context: AppContext, executor: Executor, notify_worker: NotifyWorker | None
    ) -> None:
        self._context, self._executor, self._notify_worker = context, executor, notify_worker
        self._pending: list[_PendingEntry] = []
        self._commit_task: asyncio.Task[None] | None = None

    def append(self, learner_id: int, entry: LogEntry) -> asyncio.Future[BatchRow]:
        future: asyncio.Future[BatchRow] = asyncio.get_running_loop().create_future()
        self._pending.append((learner_id, entry, future))
        if self._commit_task is None or self._commit_task.done():
            self._commit_task = asyncio.create_task(self._commit_pending())
        return future

    async def _commit_pending(self) -> None:
        loop = asyncio.get_running_loop()
        while self._pending:
            await self._wait_for_arrivals()
            group = self._pop_group()
            try:
                outcomes = await loop.run_in_executor(self._executor, self._commit_group, group)
            except Exception as error:
                outcomes = [error] * len(group)
            for (_, _, future), outcome in zip(group, outcomes, strict=True):
                if future.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)

    def _commit_group(self, group: list[_PendingEntry]) -> Sequence[BatchRow | Exception]:
        entries = [(learner_id, entry) for learner_id, entry, _ in group]
        outcomes = batches.accept_batches(self._context, entries)
        if self._notify_worker:
            for learner_id in {learner_id for learner_id, _ in entries}:
                self._notify_worker(learner_id, False)
        return outcomes

    async def _wait_for_arrivals(self) -> None:
        """Yield to requests that were already received. A commit costs as much as several."""
        for _ in range(MAX_COALESCING_ROUNDS):
            entry_count = len(self._pending)
            for _ in range(LOOP_ITERATIONS_PER_ARRIVAL):
                await asyncio.sleep(0)
            if len(self._pending) == entry_count:
                return

    def _pop_group(self) -> list[_PendingEntry]:
        count = size = 0
        while count < min(len(self._pending), MAX_GROUP_ENTRIES) and size < MAX_GROUP_BYTES:
            size += len(self._pending[count][1].blob)
            count += 1
        group, self._pending = self._pending[:count], self._pending[count:]
        return group
