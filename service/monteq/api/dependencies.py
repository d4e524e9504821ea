"""FastAPI dependencies for roles and request bodies.

Routes take their body from `JsonBody`, never from a FastAPI body parameter. FastAPI would read
that before any dependency has checked the key, without limits, and parse it on the event loop.
"""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute
from pydantic import BaseModel

from monteq.api.runtime import Runtime
from monteq.formats import documents
from monteq.schemas.fields import RequestModel, Role


async def get_runtime(request: Request) -> Runtime:
    runtime: Runtime = request.app.state.runtime
    return runtime


RuntimeDependency = Annotated[Runtime, Depends(get_runtime)]


@dataclass(frozen=True)
class RequireRole:
    """Check that the request's key has at least `role`, if the service requires keys."""

    role: Role

    async def __call__(self, runtime: RuntimeDependency, request: Request) -> None:
        if runtime.authorizer:
            await runtime.authorizer.authorize(request.headers.get("authorization"), self.role)


async def reject_unknown_query_parameters(request: Request) -> None:
    if request.query_params:
        declared = set(_iter_query_names(request.scope["route"].dependant))
        unknown = {name: None for name in request.query_params if name not in declared}
        documents.validate_model(RequestModel, unknown, "/query")  # it has no fields


def _iter_query_names(dependant: Dependant) -> Iterator[str]:
    for field in dependant.query_params:
        # A parameter is either a single value or a model that groups several.
        yield from getattr(field.field_info.annotation, "model_fields", [field.alias])
    for dependency in dependant.dependencies:
        yield from _iter_query_names(dependency)


# The `dependencies` of every route except the health checks, whose probes may add any parameter.
READ_ACCESS = Depends(RequireRole("read")), Depends(reject_unknown_query_parameters)
WRITE_ACCESS = Depends(RequireRole("write")), Depends(reject_unknown_query_parameters)
ADMIN_ACCESS = Depends(RequireRole("admin")), Depends(reject_unknown_query_parameters)


@dataclass(frozen=True)
class RawBody:
    """Read the body within the limits. `model` only documents it, and None means a binary file."""

    model: type[BaseModel] | None

    async def __call__(self, runtime: RuntimeDependency, request: Request) -> AsyncIterator[Any]:
        body = await runtime.body_reader.read(request)
        try:
            yield await self._decode(runtime, body)
        finally:
            runtime.body_reader.release(len(body))

    async def _decode(self, runtime: Runtime, body: bytes) -> Any:
        return body


@dataclass(frozen=True)
class JsonBody(RawBody):
    """Read the body within the limits, and validate it as `model`."""

    model: type[BaseModel]

    async def _decode(self, runtime: Runtime, body: bytes) -> BaseModel:
        return await runtime.parse_json_body(self.model, body)


def find_dependency[Dependency](route: APIRoute, kind: type[Dependency]) -> Dependency | None:
    calls = (dependency.call for dependency in route.dependant.dependencies)
    return next((call for call in calls if isinstance(call, kind)), None)
