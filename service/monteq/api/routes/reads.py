"""Reads of a learner's policy, values and evaluation."""

from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Annotated, Any

import xxhash
from fastapi import APIRouter, Depends, Query, Request, Response

from monteq.api.dependencies import (
    READ_ACCESS,
    JsonBody,
    RuntimeDependency,
)
from monteq.api.openapi import describe_errors
from monteq.api.responses import build_json_response
from monteq.api.runtime import Runtime
from monteq.errors import Conflict
from monteq.schemas.choices import ChoiceQuery, ChoiceTable
from monteq.schemas.comparisons import CompareRequest, Comparison
from monteq.schemas.queries import NetworkQuery, PolicyQuery, TableQuery, VersionQuery
from monteq.schemas.reads import (
    Evaluation,
    History,
    Network,
    PolicyTable,
    QTable,
    Starts,
    StartsRequest,
    ValueTable,
    Versioned,
)
from monteq.services import comparisons, evaluation, network_evaluation, networks, table_reads
from monteq.services.context import AppContext
from monteq.services.learners import LearnerVersion
from monteq.services.table_reads import PolicyTables

_PACKAGE_VERSION = metadata.version(
    "monteq"
)  # in ETags, as another release may respond differently
_NOT_MODIFIED: dict[int | str, dict[str, Any]] = {
    304: {"description": "The version in `If-None-Match` is still the latest."}
}

type _VersionedRead = Callable[[AppContext, LearnerVersion, int | None], Versioned]

router = APIRouter(
    prefix="/v1/learners",
    tags=["reads"],
    dependencies=READ_ACCESS,
    responses=describe_errors(Conflict),
)


class VersionedReader:
    """A dependency that responds with a read of one learner version, and with its ETag.

    The URL, the learner and the version determine the response, so a matching ETag needs no read.
    """

    def __init__(self, runtime: Runtime, request: Request, name: str) -> None:
        self._runtime, self._request, self._name = runtime, request, name

    async def respond_with_table[TableQueryT: VersionQuery](
        self, query: TableQueryT, read: Callable[[PolicyTables, TableQueryT], Versioned]
    ) -> Response:
        return await self.respond(query, partial(table_reads.read_tables, read=read, query=query))

    async def respond(
        self, query: VersionQuery, read: _VersionedRead, network_read: _VersionedRead | None = None
    ) -> Response:
        """`network_read` replaces `read` for a learner that has a network."""
        current = await self._runtime.get_learner_version(self._name, query)
        if network_read and not current.learner.spec.traits.tabular:
            read = network_read
        parameters = query.model_dump_json(exclude=set(VersionQuery.model_fields))
        path = self._request.scope["path"]
        digest = xxhash.xxh32_hexdigest(f"{_PACKAGE_VERSION}{path}{parameters}".encode())

        def build_headers(version: int) -> dict[str, str]:
            etag = f'"{current.learner.id:x}-{version}-{current.commit_id:x}-{digest}"'
            return {"ETag": etag, "Cache-Control": "no-cache"}

        headers = build_headers(current.version)
        client_etags = self._request.headers.get("if-none-match", "")
        is_unchanged = client_etags.strip() == "*" or headers["ETag"] in client_etags
        if is_unchanged and query.version in (None, current.version):
            return Response(status_code=304, headers=headers)
        result = await self._runtime.run_learner_read(read, current, query.version)
        return build_json_response(result, headers=build_headers(result.version))


async def _create_reader(
    runtime: RuntimeDependency, request: Request, name: str
) -> VersionedReader:
    return VersionedReader(runtime, request, name)  # FastAPI would call the class in a thread


Reader = Annotated[VersionedReader, Depends(_create_reader)]


@router.get(
    "/{name}/policy", operation_id="get_policy", response_model=PolicyTable, responses=_NOT_MODIFIED
)
async def get_policy(reader: Reader, query: Annotated[PolicyQuery, Query()]) -> Response:
    return await reader.respond_with_table(query, table_reads.get_policy_table)


@router.get(
    "/{name}/values", operation_id="get_values", response_model=ValueTable, responses=_NOT_MODIFIED
)
async def get_values(reader: Reader, query: Annotated[TableQuery, Query()]) -> Response:
    return await reader.respond_with_table(query, table_reads.get_value_table)


@router.get("/{name}/q", operation_id="get_q", response_model=QTable, responses=_NOT_MODIFIED)
async def get_q(reader: Reader, query: Annotated[TableQuery, Query()]) -> Response:
    return await reader.respond_with_table(query, table_reads.get_q_table)


@router.get(
    "/{name}/choices",
    operation_id="get_choices",
    response_model=ChoiceTable,
    responses=_NOT_MODIFIED,
)
async def get_choices(reader: Reader, query: Annotated[ChoiceQuery, Query()]) -> Response:
    """Which choices are settled, and where they depart from the baseline."""
    return await reader.respond_with_table(query, table_reads.get_choice_table)


@router.get(
    "/{name}/history", operation_id="get_history", response_model=History, responses=_NOT_MODIFIED
)
async def get_history(reader: Reader, query: Annotated[VersionQuery, Query()]) -> Response:
    return await reader.respond(query, evaluation.get_history, network_evaluation.get_history)


@router.get(
    "/{name}/evaluation",
    operation_id="get_evaluation",
    response_model=Evaluation,
    responses=_NOT_MODIFIED,
)
async def get_evaluation(reader: Reader, query: Annotated[VersionQuery, Query()]) -> Response:
    return await reader.respond(
        query, evaluation.evaluate_learner, network_evaluation.evaluate_learner
    )


@router.get(
    "/{name}/network", operation_id="get_network", response_model=Network, responses=_NOT_MODIFIED
)
async def get_network(reader: Reader, query: Annotated[NetworkQuery, Query()]) -> Response:
    """The networks of a `fitted_q` learner, with which a simulator acts locally."""
    return await reader.respond(query, partial(networks.get_network, query=query))


@router.post("/{name}/starts", operation_id="draw_starts")
async def draw_starts(
    runtime: RuntimeDependency,
    name: str,
    query: Annotated[VersionQuery, Query()],
    body: Annotated[StartsRequest, Depends(JsonBody(StartsRequest))],
) -> Starts:
    """Pairs for exploring starts."""
    current = await runtime.get_learner_version(name, query)
    return await runtime.run_learner_read(
        table_reads.read_tables, current, query.version, table_reads.sample_exploring_starts, body
    )


@router.post("/{name}/compare", operation_id="compare_policies")
async def compare_policies(
    runtime: RuntimeDependency,
    request: Request,
    name: str,
    query: Annotated[VersionQuery, Query()],
    body: Annotated[CompareRequest, Depends(JsonBody(CompareRequest))],
) -> Comparison:
    """Score policies on this learner's log, against the logged one and against each other."""
    current = await runtime.get_learner_version(name, query)
    is_tabular = current.learner.spec.traits.tabular
    compare = comparisons.compare_policies if is_tabular else network_evaluation.compare_policies
    return await runtime.run_computation(
        request, current.learner.id, compare, current, query.version, body
    )
