"""The state that all routes of a process share, and the ways to call a service from a route."""

import asyncio
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from functools import partial
from typing import Any, Concatenate, cast
from weakref import WeakValueDictionary

from cachetools import TTLCache
from fastapi import Request
from pydantic import BaseModel

from monteq.api.auth import ApiKeyAuthorizer
from monteq.api.body_reader import BodyReader
from monteq.api.executors import COMPUTE_THREAD_COUNT, Executors
from monteq.api.group_commit import GroupCommitter
from monteq.api.version_waiter import NotifyWorker, VersionWaiter
from monteq.errors import Conflict, NotFound, Stalled
from monteq.formats import documents
from monteq.hosts import is_loopback
from monteq.schemas.queries import VersionQuery
from monteq.services import api_keys, learners
from monteq.services.context import AppContext
from monteq.services.learners import LearnerVersion
from monteq.storage.batch_log import BatchRow, LogEntry
from monteq.worker import apply_batches

# For this long, the fast path may miss another process's change to a name or a version.
LOOKUP_TTL_SECONDS = 0.05
# While a large commit locks the database, a lookup times out and a stale result is used instead.
LOOKUP_TIMEOUT_SECONDS, STALE_LOOKUP_TTL_SECONDS = 0.05, 5
MAX_STALE_LOOKUPS = 4096
# Decoding a body up to this size costs less than a thread handoff. It also has too few values to
# be bit-packed, so the event loop never waits for the packing kernels to compile.
MAX_INLINE_BYTES = 4096
# Larger bodies and batches use the `large_*` executors.
LARGE_BODY_BYTES = 2**23
LARGE_TEXT_BODY_BYTES = 2**25  # a step takes several times more bytes as text
# Further threads would only wait for the learner's lock.
MAX_READERS_PER_LEARNER = 4

type Service[**Arguments, Result] = Callable[Concatenate[AppContext, Arguments], Result]


class Runtime:
    def __init__(
        self, context: AppContext, executors: Executors, notify_worker: NotifyWorker | None
    ) -> None:
        """`notify_worker` is None if the process has no worker."""
        self.context, self._executors = context, executors
        settings = context.settings
        self.body_reader = BodyReader(settings)
        self._committer = GroupCommitter(context, executors.commit, notify_worker)
        self._large_committer = GroupCommitter(context, executors.large_commit, notify_worker)
        self.version_waiter = VersionWaiter(
            lambda ids: self.run_lookup(apply_batches.get_learner_versions, ids), notify_worker
        )
        self.authorizer = None
        if settings.require_key or not is_loopback(settings.host):
            load_roles = partial(self.run_lookup, api_keys.get_roles_by_digest)
            self.authorizer = ApiKeyAuthorizer(load_roles)
        self.warmup_complete = threading.Event()
        self._read_semaphores: WeakValueDictionary[int, asyncio.Semaphore] = WeakValueDictionary()
        self._compute_locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self._compute_semaphore = asyncio.Semaphore(COMPUTE_THREAD_COUNT)
        self._cached_lookups: dict[Hashable, asyncio.Future[Any]] = {}
        self._stale_lookups: TTLCache[Hashable, Any]
        self.clear_lookup_cache()

    def run_operation[**Arguments, Result](
        self, service: Service[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> asyncio.Future[Result]:
        return _submit(self._executors.operation, partial(service, self.context, *args, **kwargs))

    def run_lookup[**Arguments, Result](
        self, service: Service[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> asyncio.Future[Result]:
        """Run a service that makes only one or two queries."""
        return _submit(self._executors.lookup, partial(service, self.context, *args, **kwargs))

    async def run_learner_read[**Arguments, Result](
        self,
        service: Callable[Concatenate[AppContext, LearnerVersion, Arguments], Result],
        learner_version: LearnerVersion,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Run a service with limited concurrency per learner, to leave threads for the others."""
        semaphore = asyncio.Semaphore(MAX_READERS_PER_LEARNER)
        async with self._read_semaphores.setdefault(learner_version.learner.id, semaphore):
            return await self.run_operation(service, learner_version, *args, **kwargs)

    async def run_computation[**Arguments, Result](
        self,
        request: Request,
        lock_key: Hashable,
        service: Service[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Run a long service, one at a time per `lock_key`, unless the client has disconnected."""
        lock = self._compute_locks.setdefault(lock_key, asyncio.Lock())
        async with lock, self._compute_semaphore:
            if await request.is_disconnected():
                raise Stalled("the client disconnected while the request was queued")
            compute = partial(service, self.context, *args, **kwargs)
            return await _submit(self._executors.compute, compute)

    def run_decoder[Result](
        self, decode: Callable[[], Result], body_size: int, *, is_text: bool = False
    ) -> asyncio.Future[Result]:
        if body_size > (LARGE_TEXT_BODY_BYTES if is_text else LARGE_BODY_BYTES):
            return _submit(self._executors.large_decode, decode)
        return _submit(self._executors.text_decode if is_text else self._executors.decode, decode)

    async def parse_json_body[Model: BaseModel](self, model: type[Model], body: bytes) -> Model:
        parse = partial(documents.read_model, model, body, self.context.settings.max_json_values)
        return (
            parse() if len(body) <= MAX_INLINE_BYTES else await self.run_decoder(parse, len(body))
        )

    def append_entry(self, learner_id: int, entry: LogEntry) -> asyncio.Future[BatchRow]:
        """Append to the learner's log. The future resolves once the entry is durable."""
        committer = self._large_committer if len(entry.blob) > LARGE_BODY_BYTES else self._committer
        return committer.append(learner_id, entry)

    async def run_cached_lookup[Result](
        self, find: Callable[[AppContext, str], Result], name: str
    ) -> Result:
        """Resolve `name`, sharing one lookup among all requests within LOOKUP_TTL_SECONDS."""
        key = find, name
        lookup = self._cached_lookups.get(key)
        if lookup is None or (lookup.done() and lookup.exception()):
            lookup = self._cached_lookups[key] = self.run_lookup(find, name)
            lookup.add_done_callback(partial(_store_lookup_result, self._stale_lookups, key))
            lookup.get_loop().call_later(LOOKUP_TTL_SECONDS, self._cached_lookups.pop, key, None)
        if not lookup.done() and key in self._stale_lookups:
            await asyncio.wait([lookup], timeout=LOOKUP_TIMEOUT_SECONDS)
            if not lookup.done() and (stale_result := self._stale_lookups.get(key)):
                return cast(Result, stale_result)
        result: Result = lookup.result() if lookup.done() else await asyncio.shield(lookup)
        return result

    def clear_lookup_cache(self) -> None:
        self._cached_lookups.clear()
        # Replaced, not cleared: lookups in progress will still write to the old cache.
        self._stale_lookups = TTLCache(MAX_STALE_LOOKUPS, STALE_LOOKUP_TTL_SECONDS)

    async def get_learner_version(
        self, name: str, query: VersionQuery, *, allow_cached: bool = False
    ) -> LearnerVersion:
        """Wait for `query.min_version`. With `allow_cached`, `commit_id` may be stale."""
        waiter = self.version_waiter
        if allow_cached:
            cached = await self.run_cached_lookup(learners.get_learner_version, name)
            waiter.record_version(cached.learner.id, cached.version)
            version = waiter.get_known_version(cached.learner.id)
            if version >= max(query.min_version, query.version or 0):
                return cached if version == cached.version else cached._replace(version=version)
        current = await self.run_lookup(learners.get_learner_version, name)
        learner_id = current.learner.id
        waiter.record_version(learner_id, current.version)
        if current.version < query.min_version and query.wait:
            await waiter.wait_for_version(learner_id, query.min_version, query.wait)
            current = await self.run_lookup(learners.get_learner_version, name)
            if current.learner.id != learner_id:
                raise NotFound("the learner was deleted during the wait, and another has its name")
        if current.version < query.min_version:
            remedy = current.set_aside_reason or "retry, or use a longer `wait`"
            raise Conflict(
                f"the learner is at version {current.version}, "
                f"short of min_version {query.min_version}: {remedy}"
            )
        return current


def _submit[Result](executor: Executor, function: Callable[[], Result]) -> asyncio.Future[Result]:
    return asyncio.get_running_loop().run_in_executor(executor, function)


def _store_lookup_result(
    results: TTLCache[Hashable, Any], key: Hashable, lookup: asyncio.Future[Any]
) -> None:
    if lookup.exception():
        results.pop(key, None)
    else:
        results[key] = lookup.result()
