"""JSON responses, and errors as RFC 9457 problem documents."""

from http import HTTPStatus

import structlog
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.routing import Route

from monteq import errors
from monteq.formats import documents
from monteq.schemas.problems import PROBLEM_TYPE_PREFIX, PROBLEM_TYPES, Fault, Problem

PROBLEM_MEDIA_TYPE = "application/problem+json"
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    415: {"Accept-Encoding": "gzip"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def build_json_response(
    content: BaseModel | bytes, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    """Serialize `content`, unless it is already JSON bytes."""
    if isinstance(content, BaseModel):
        content = content.__pydantic_serializer__.to_json(content)
    return Response(content, status, headers, "application/json")


def build_problem_response(error: Exception) -> Response:
    error_type = next((base for base in type(error).__mro__ if base in PROBLEM_TYPES), None)
    headers, detail, faults = {}, str(error), None
    if error_type:
        status, name = PROBLEM_TYPES[error_type]
    elif isinstance(error, HTTPException):
        status, detail, headers = error.status_code, error.detail, dict(error.headers or {})
        name = HTTPStatus(status).phrase.replace(" ", "-").lower()
    else:
        status, name, detail = 500, "internal-error", "internal error: see the service's log"
    if isinstance(error, errors.InvalidInput):
        faults = [
            Fault(pointer=error.pointer, detail=error.detail, row=error.row, column=error.column)
        ]
    if isinstance(error, errors.Unavailable):
        # The cause may contain the database's host and user, so it is only logged.
        structlog.get_logger().warning("refused a request", reason=detail)
        detail = "the database is unreachable, locked, full or not migrated: see the service's log"
    problem = Problem(
        type=PROBLEM_TYPE_PREFIX + name,
        title=name.replace("-", " ").capitalize(),
        status=status,
        detail=detail,
        errors=faults,
    )
    headers |= _HEADERS_BY_STATUS.get(status, {})
    return Response(problem.model_dump_json(), status, headers, PROBLEM_MEDIA_TYPE)


async def handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):  # FastAPI's own handler would echo the input
        first = error.errors()[0]
        error = errors.InvalidInput(first["msg"], documents.format_json_pointer(first["loc"]))
    response = build_problem_response(error)
    if response.status_code == 405 and (methods := _get_allowed_methods(request)):
        response.headers["Allow"] = ", ".join(sorted(methods))
    return response


def _get_allowed_methods(request: Request) -> set[str]:
    """Return the methods of all routes that match the path. Starlette lists only the first's."""
    return {
        method
        for route in request.app.routes
        if isinstance(route, Route) and route.path_regex.match(request.scope["path"])
        for method in route.methods or ()
    }
