"""The OpenAPI document. Each route's role, body and common errors follow from its dependencies."""

import copy
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from fastapi import Body
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from fastapi.utils import create_model_field
from pydantic import BaseModel

from monteq import errors
from monteq.api.dependencies import RawBody, RequireRole, find_dependency
from monteq.api.responses import PROBLEM_MEDIA_TYPE
from monteq.schemas.problems import PROBLEM_TYPES, Problem

DESCRIPTION = """
Monteq learns policies by Monte Carlo. Create an **MDP** and a **learner** on it, post **batches**
of episodes, and read the policy. No data is `null`, never 0. Errors are RFC 9457 problem documents.
Each operation's `x-role` is the least role that its key needs, where the service asks for keys.
A body may be sent with `Content-Encoding: gzip`.
"""
OCTET_STREAM = "application/octet-stream"
BINARY_SCHEMA: dict[str, Any] = {"type": "string", "format": "binary"}
_PROBLEM_CONTENT = {PROBLEM_MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
_ERROR_DESCRIPTIONS = {
    400: "The request is not HTTP, or its URL is past 64 KB.",
    401: "The service needs a key, and got none that it knows.",
    403: "The caller is known and may not do this.",
    404: "Nothing has that name or number.",
    408: "The request's body stopped coming. Nothing of it was stored.",
    409: "The request contradicts what is stored.",
    413: "Past a stated limit.",
    415: "The body's Content-Encoding is not gzip.",
    422: "Input that cannot be taken, and where: a JSON pointer, or a file's row and column.",
    429: "More work is waiting than the service allows. The same request can be sent again.",
    503: "The database is away, locked or full. The same request can be sent again.",
}

type Responses = dict[int | str, dict[str, Any]]


def describe_errors(*error_types: type[errors.MonteqError]) -> Responses:
    """Describe the responses for these errors, and the 400 that any request can get."""
    statuses = 400, *(PROBLEM_TYPES[error_type][0] for error_type in error_types)
    return {
        status: {"description": _ERROR_DESCRIPTIONS[status], "content": _PROBLEM_CONTENT}
        for status in statuses
    }


def describe_creation(model: type[BaseModel]) -> Responses:
    """Describe the additional responses of an idempotent POST that creates a named resource."""
    repeated: Responses = {200: {"model": model, "description": "The very same exists already."}}
    return repeated | describe_errors(errors.Conflict)


def build_document(routes: Iterable[APIRoute]) -> dict[str, Any]:
    document = get_openapi(
        title="Monteq",
        version=version("monteq"),
        description=DESCRIPTION.strip(),
        routes=[_document_dependencies(route) for route in routes],
        separate_input_output_schemas=False,
    )
    components = document["components"]
    problem = Problem.model_json_schema(ref_template="#/components/schemas/{model}")
    components["schemas"] |= problem.pop("$defs") | {"Problem": problem}
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{}, {"key": []}]
    return document


def _document_dependencies(original: APIRoute) -> APIRoute:
    """Return a copy of the route that declares what its dependencies do. It is never served."""
    route = copy.copy(original)
    access, body = find_dependency(route, RequireRole), find_dependency(route, RawBody)
    security: dict[str, Any] = {"x-role": access.role} if access else {"security": []}
    route.openapi_extra = (route.openapi_extra or {}) | security
    if body:
        file_info = Body(media_type=OCTET_STREAM, json_schema_extra=BINARY_SCHEMA)
        field_info = Body() if body.model else file_info
        field_info.annotation = body.model or bytes
        route.body_field = create_model_field("body", field_info.annotation, field_info=field_info)

    common: list[type[errors.MonteqError]] = [errors.Forbidden]
    if access:
        common += [errors.Unauthorized, errors.InvalidInput, errors.Unavailable]
    if "{" in route.path:
        common.append(errors.NotFound)
    if "POST" in (route.methods or ()):
        common += [errors.Stalled, errors.TooLarge, errors.UnknownEncoding, errors.BacklogFull]
    responses = {status: value for status, value in route.responses.items() if int(status) < 400}
    route.responses = responses | describe_errors(*common) | route.responses
    return route
