"""Ingest, `act` and `/step`, which bypass FastAPI's routing and dependency resolution.

Those would take over a third of a small request's time. The routes are declared like all others,
which documents them, but `FastPathMiddleware` calls their handlers directly.
"""

import asyncio
import time
from bisect import bisect
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Annotated, Any, get_type_hints

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from starlette.types import ASGIApp, Receive, Scope, Send

from monteq import metrics
from monteq.algorithms.policy_snapshot import Decision, PolicySnapshot, SnapshotUnavailableError
from monteq.api.dependencies import (
    READ_ACCESS,
    WRITE_ACCESS,
    RawBody,
    RequireRole,
    RuntimeDependency,
    find_dependency,
)
from monteq.api.openapi import describe_errors
from monteq.api.responses import build_json_response, build_problem_response
from monteq.api.routes.batches import wait_for_receipt
from monteq.api.runtime import MAX_INLINE_BYTES, Runtime
from monteq.core.mdp import Mdp
from monteq.core.stepping import POLICY_REFRESH_GROWTH, CategoricalDistribution
from monteq.errors import Conflict, InvalidInput, MonteqError, NotFound
from monteq.formats import documents
from monteq.schemas.batches import Episodes, Receipt
from monteq.schemas.fields import RequestModel
from monteq.schemas.queries import BatchQuery, Token, UploadQuery, VersionQuery
from monteq.schemas.reads import Actions, ActRequest, SavedActRequest
from monteq.schemas.steps import StepAnswer, StepRequest
from monteq.services import batches, inference, learners, networks, policies, table_reads
from monteq.services.learners import Learner, LearnerVersion
from monteq.storage.batch_log import BatchRow

# Up to these sizes, work on the event loop costs less than a thread handoff.
MAX_INLINE_CELLS = 4096
NETWORK_CELLS_PER_STATE = 32  # the cost of a forward pass, in table cells
MAX_INLINE_STEP_BYTES = 2**15  # mostly the trail, which is a single string
# How long `/step` waits for a stored segment to be applied, while the learner lags far behind.
APPLY_TIMEOUT_SECONDS, FIT_TIMEOUT_SECONDS = 0.25, 2.0
# A network's segment of this length is always awaited, since it may change the policy under test.
MIN_AWAITED_SEGMENT_STEPS = 50
# From the end of one background refresh of `/step`'s snapshot to the start of the next.
REFRESH_INTERVAL_SECONDS = 0.25
_IDEMPOTENCY_HEADER = "Idempotency-Key"
_DEFAULT_BATCH_QUERY = BatchQuery()

ingest_router = APIRouter(prefix="/v1/learners", tags=["batches"])
inference_router = APIRouter(prefix="/v1/learners")
saved_policy_router = APIRouter(prefix="/v1/policies", tags=["policies"])

_INGEST_OPTIONS: dict[str, Any] = {
    "dependencies": WRITE_ACCESS,
    "status_code": 202,
    "response_model": Receipt,
    "response_description": "Stored, and not yet applied.",
    "responses": {200: {"model": Receipt, "description": "Applied, or failed."}},
    "openapi_extra": {
        "parameters": [
            {
                "name": _IDEMPOTENCY_HEADER,
                "in": "header",
                "schema": TypeAdapter(Token).json_schema(),
                "description": "The same key and body give the first batch's receipt again.",
            }
        ]
    },
}


class _IngestHeaders(BaseModel):
    key: Token = Field(alias=_IDEMPOTENCY_HEADER)


@ingest_router.post("/{name}/episodes", operation_id="post_episodes", **_INGEST_OPTIONS)
async def post_episodes(
    runtime: RuntimeDependency,
    request: Request,
    name: str,
    query: Annotated[BatchQuery, Query()],
    body: Annotated[bytes, Depends(RawBody(Episodes))],
) -> Response:
    """Add a batch of episodes to the log. Any answer of 2xx means that it is on disk."""
    return await _ingest_batch(runtime, request, name, query, body)


@ingest_router.post("/{name}/uploads", operation_id="upload_episodes", **_INGEST_OPTIONS)
async def upload_episodes(
    runtime: RuntimeDependency,
    request: Request,
    name: str,
    query: Annotated[UploadQuery, Query()],
    body: Annotated[bytes, Depends(RawBody(None))],
) -> Response:
    """Add a batch as a table with a row for each step."""
    return await _ingest_batch(runtime, request, name, query, body)


async def _ingest_batch(
    runtime: Runtime, request: Request, name: str, query: BatchQuery, body: bytes
) -> Response:
    key = request.headers.get(_IDEMPOTENCY_HEADER)
    if key is not None:
        documents.validate_model(_IngestHeaders, {_IDEMPOTENCY_HEADER: key}, "/headers")
        if len(key) > 2 and key[0] == key[-1] == '"':  # the header's draft standard quotes it
            key = key[1:-1]
    learner = (await runtime.run_cached_lookup(learners.get_learner_version, name)).learner
    try:
        row = await _store_batch(runtime, learner, body, query, key)
    except InvalidInput, NotFound:
        # The cached lookup is stale if another process has just reused the name.
        cached_id = learner.id
        learner = (await runtime.run_lookup(learners.get_learner_version, name)).learner
        if learner.id == cached_id:
            raise
        row = await _store_batch(runtime, learner, body, query, key)
    receipt = batches.build_receipt(learner, row)
    receipt = await wait_for_receipt(runtime, learner, receipt, query.wait)
    return build_json_response(receipt, 202 if receipt.status == "accepted" else 200)


async def _store_batch(
    runtime: Runtime, learner: Learner, body: bytes, query: BatchQuery, key: str | None
) -> BatchRow:
    prepare = partial(batches.prepare_log_entry, runtime.context, learner, body, query, key)
    format = query.format if isinstance(query, UploadQuery) else "json"
    if format == "json" and len(body) <= MAX_INLINE_BYTES and runtime.warmup_complete.is_set():
        entry = prepare()
    else:
        entry = await runtime.run_decoder(prepare, len(body), is_text=format in ("csv", "jsonl"))
    row = await runtime.append_entry(learner.id, entry)
    runtime.version_waiter.record_version(learner.id, row["version"])
    return row


@inference_router.post(
    "/{name}/step",
    operation_id="take_step",
    tags=["steps"],
    dependencies=WRITE_ACCESS,
    responses=describe_errors(Conflict),
)
async def take_step(
    runtime: RuntimeDependency,
    name: str,
    query: Annotated[VersionQuery, Query()],
    body: Annotated[bytes, Depends(RawBody(StepRequest))],
) -> StepAnswer:
    """Tell what came of the last action, and get the next. A repeated call counts once."""
    if query.version is not None:
        raise InvalidInput(
            "a step cannot be pinned to a version: use min_version", "/query/version"
        )
    learner_version = await runtime.get_learner_version(name, query, allow_cached=True)
    learner, max_values = learner_version.learner, runtime.context.settings.max_json_values
    parse = partial(inference.parse_step_request, learner, body, max_values)
    is_small = len(body) <= MAX_INLINE_STEP_BYTES
    step = parse() if is_small else await runtime.run_decoder(parse, len(body))
    version, action, probability, trail = learner_version.version, None, None, None
    if step.pending_batch:
        await _store_trail_batch(runtime, learner, *step.pending_batch)
        version = max(version, runtime.version_waiter.get_known_version(learner.id))
        learner_version = learner_version._replace(version=version)
    if decision := step.decision:
        if learner.spec.traits.tabular:
            version, (outcomes, bounds) = await _get_step_distribution(
                runtime, learner_version, decision, query.min_version
            )
            action, probability = outcomes[bisect(bounds, step.trail.uniform_sample)]
        else:
            select = partial(networks.select_step_action, decision, step.trail)
            version, action, probability, step.trail.behavior_state = await _query_policy(
                runtime, learner_version, select, learner.mdp.actions.size
            )
        step.trail.add_decision(decision.state, action, probability, decision.legal_actions)
        trail = step.trail.encode(learner.id)
    return StepAnswer(
        version=version,
        action=action,
        probability=probability,
        trail=trail,
        failed_batches=learner_version.failed_batch_count,
    )


async def _store_trail_batch(runtime: Runtime, learner: Learner, body: bytes, key: str) -> None:
    try:
        row = await _store_batch(runtime, learner, body, _DEFAULT_BATCH_QUERY, key)
    except InvalidInput as error:
        detail = f"contains a step that cannot be stored: {error.detail}"
        if error.pointer.startswith("/headers"):
            detail = "was already stored with another outcome: a retry must be identical"
        raise InvalidInput(detail, "/trail") from None
    # Backpressure: a fast simulator would otherwise follow a policy that lags far behind its log.
    has_network = not learner.spec.traits.tabular
    is_lagging = row["sequence"] > (1 + POLICY_REFRESH_GROWTH) * row["version"]
    if is_lagging or (has_network and row["steps"] >= MIN_AWAITED_SEGMENT_STEPS):
        timeout = FIT_TIMEOUT_SECONDS if has_network else APPLY_TIMEOUT_SECONDS
        await runtime.version_waiter.wait_for_version(learner.id, row["sequence"], timeout)


@dataclass
class _StepPolicy:
    """The snapshot from which `/step` samples, which may lag behind the learner.

    A busy learner has many versions a second, and a step should not wait for each update. So the
    snapshot is replaced in the background, and awaited only if it lags by POLICY_REFRESH_GROWTH.
    """

    snapshot: PolicySnapshot | None = None
    refresh_task: asyncio.Task[None] | None = None
    refreshed_at: float = 0

    @property
    def nbytes(self) -> int:
        return self.snapshot.nbytes if self.snapshot else 0

    def start_refresh(
        self, runtime: Runtime, learner_version: LearnerVersion
    ) -> asyncio.Task[None]:
        if self.refresh_task is None or self.refresh_task.done():
            self.refresh_task = asyncio.create_task(self._refresh(runtime, learner_version))
            # An error reaches the requests that await the task. Otherwise the next one retries.
            self.refresh_task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self.refresh_task

    async def _refresh(self, runtime: Runtime, learner_version: LearnerVersion) -> None:
        def prefetch(snapshot: PolicySnapshot, _blocking: bool) -> PolicySnapshot:
            if self.snapshot:
                snapshot.prefetch_distributions(self.snapshot)
            return snapshot

        try:
            self.snapshot = await runtime.run_learner_read(
                inference.query_policy, learner_version, prefetch
            )
        finally:
            self.refreshed_at = time.monotonic()
        runtime.context.cache.put(("step policy", learner_version.learner.id), self)  # resized


async def _get_step_distribution(
    runtime: Runtime, learner_version: LearnerVersion, decision: Decision, min_version: int
) -> tuple[int, CategoricalDistribution]:
    """Return the behavior distribution, and the version that it comes from."""
    key = "step policy", learner_version.learner.id
    policy: _StepPolicy | None = runtime.context.cache.peek(key)
    if policy is None:
        runtime.context.cache.put(key, policy := _StepPolicy())
    oldest_version = max(min_version, learner_version.version / (1 + POLICY_REFRESH_GROWTH))
    while policy.snapshot is None or policy.snapshot.version < oldest_version:
        await asyncio.shield(policy.start_refresh(runtime, learner_version))
    if (
        policy.snapshot.version < learner_version.version
        and time.monotonic() > policy.refreshed_at + REFRESH_INTERVAL_SECONDS
    ):
        policy.start_refresh(runtime, learner_version)

    def query(snapshot: PolicySnapshot, blocking: bool) -> tuple[int, CategoricalDistribution]:
        return snapshot.version, snapshot.get_behavior_distribution(decision, blocking=blocking)

    cell_count = policy.snapshot.mdp.actions.size
    if _can_run_inline(runtime, cell_count) or policy.snapshot.has_cached(decision):
        with suppress(SnapshotUnavailableError):
            return query(policy.snapshot, False)
    # No newer than the snapshot, so that a step does not wait for deltas to be loaded.
    learner_version = learner_version._replace(version=policy.snapshot.version)
    return await _query_policy(runtime, learner_version, query, cell_count)


@inference_router.post(
    "/{name}/act",
    operation_id="act",
    tags=["reads"],
    dependencies=READ_ACCESS,
    responses=describe_errors(Conflict),
)
async def act(
    runtime: RuntimeDependency,
    name: str,
    query: Annotated[VersionQuery, Query()],
    body: Annotated[bytes, Depends(RawBody(ActRequest))],
) -> Actions:
    """Choose an action in each state."""
    act_request = await runtime.parse_json_body(ActRequest, body)
    learner_version = await runtime.get_learner_version(name, query, allow_cached=True)
    learner = learner_version.learner

    def select(snapshot: PolicySnapshot, blocking: bool) -> Actions:
        inference.check_version(snapshot.version, query.version)
        inference.check_policy_kind(learner.spec, act_request.kind, act_request.epsilon)
        return inference.select_actions(snapshot, act_request, blocking)

    if act_request.include_q and learner.spec.traits.tabular:  # its values may need solving
        return await runtime.run_learner_read(
            table_reads.read_tables,
            learner_version,
            query.version,
            table_reads.select_actions_with_q,
            act_request,
        )
    cell_count = _count_cells(act_request, learner.mdp, not learner.spec.traits.tabular)
    return await _query_policy(runtime, learner_version, select, cell_count)


@saved_policy_router.post(
    "/{name}/act", operation_id="act_on_saved_policy", dependencies=READ_ACCESS
)
async def act_on_saved_policy(
    runtime: RuntimeDependency, name: str, body: Annotated[bytes, Depends(RawBody(SavedActRequest))]
) -> Actions:
    """The policy's action in each state; null where it had no data."""
    act_request = await runtime.parse_json_body(SavedActRequest, body)
    stored = await runtime.run_cached_lookup(policies.get_policy_by_name, name)
    snapshot = stored.acting_snapshot
    if _can_run_inline(runtime, _count_cells(act_request, snapshot.mdp, bool(stored.network))):
        return inference.select_actions(snapshot, act_request, blocking=False)
    return await runtime.run_operation(lambda _: inference.select_actions(snapshot, act_request))


async def _query_policy[Result](
    runtime: Runtime,
    learner_version: LearnerVersion,
    query: inference.SnapshotQuery[Result],
    cell_count: int,
) -> Result:
    """Query the learner's current snapshot: on the event loop if possible, or else in a thread."""
    if _can_run_inline(runtime, cell_count):
        with suppress(SnapshotUnavailableError):
            return inference.query_policy_nowait(runtime.context, learner_version, query)
    return await runtime.run_learner_read(inference.query_policy, learner_version, query)


def _count_cells(request: SavedActRequest, mdp: Mdp, has_network: bool) -> int:
    return len(request.states) * (mdp.actions.size + has_network * NETWORK_CELLS_PER_STATE)


def _can_run_inline(runtime: Runtime, cell_count: int) -> bool:
    return cell_count <= MAX_INLINE_CELLS and runtime.warmup_complete.is_set()


class FastRoute:
    """Calls a route's handler as FastAPI would: key, then query, then body."""

    def __init__(self, route: APIRoute) -> None:
        parameters = get_type_hints(route.endpoint)
        del parameters["return"]
        access = find_dependency(route, RequireRole)
        if (
            access is None
            or tuple(route.dependencies) not in (READ_ACCESS, WRITE_ACCESS)
            or parameters.keys() - {"runtime", "request", "name", "query", "body"}
        ):
            raise TypeError(f"{route.name} declares something that the fast path would ignore")
        self.route, self._role, self._parameter_names = route, access.role, tuple(parameters)
        self._query_model: type[BaseModel] = parameters.get("query", RequestModel)
        self._default_query = None
        with suppress(ValidationError):  # it has required parameters
            self._default_query = self._query_model()

    async def respond(self, runtime: Runtime, request: Request, name: str) -> Response:
        if runtime.authorizer:
            await runtime.authorizer.authorize(request.headers.get("authorization"), self._role)
        query = self._default_query
        if query is None or request.scope["query_string"]:
            query = documents.validate_model(self._query_model, {**request.query_params}, "/query")
        body = await runtime.body_reader.read(request)
        values = {
            "runtime": runtime,
            "request": request,
            "name": name,
            "query": query,
            "body": body,
        }
        try:
            result = await self.route.endpoint(*map(values.__getitem__, self._parameter_names))
        finally:
            runtime.body_reader.release(len(body))
        return result if isinstance(result, Response) else build_json_response(result)


class FastPathMiddleware:
    def __init__(self, app: ASGIApp, runtime: Runtime) -> None:
        self._app, self._runtime = app, runtime
        routes = *ingest_router.routes, *inference_router.routes, *saved_policy_router.routes
        self._routes = [FastRoute(route) for route in routes if isinstance(route, APIRoute)]
        self._match_cached = lru_cache(256)(self._match_path)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST" or not (match := self._match_cached(scope["path"])):
            return await self._app(scope, receive, send)
        (fast_route, name), started_at = match, time.perf_counter()
        try:
            response = await fast_route.respond(self._runtime, Request(scope, receive), name)
        except MonteqError as error:
            response = build_problem_response(error)
        except Exception as error:
            await build_problem_response(error)(scope, receive, send)
            raise  # uvicorn logs it
        histogram = metrics.get_request_histogram(
            fast_route.route.operation_id, response.status_code
        )
        histogram.observe(time.perf_counter() - started_at)
        return await response(scope, receive, send)

    def _match_path(self, path: str) -> tuple[FastRoute, str] | None:
        for fast_route in self._routes:
            if match := fast_route.route.path_regex.match(path):
                return fast_route, match["name"]
        return None
