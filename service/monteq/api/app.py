"""The ASGI application."""

import time
from functools import cache
from typing import Any

from fastapi import APIRouter, FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from monteq import metrics
from monteq.api import fast_path, openapi, pages
from monteq.api.auth import LoopbackOnlyMiddleware
from monteq.api.responses import handle_error
from monteq.api.routes import batches, health, learners, mdps, policies, reads
from monteq.api.runtime import Runtime
from monteq.errors import MonteqError

# In order of use, which is also the order of the OpenAPI document.
ROUTERS = (
    mdps.router,
    learners.router,
    fast_path.ingest_router,
    batches.router,
    fast_path.inference_router,
    reads.router,
    policies.router,
    fast_path.saved_policy_router,
    health.router,
)


def create_app(runtime: Runtime, *, health_only: bool = False) -> ASGIApp:
    """With `health_only`, serve only the routes of a standalone worker."""
    handled_errors = MonteqError, RequestValidationError, HTTPException, Exception
    app = FastAPI(
        title="Monteq",
        routes=[*_list_routes(health.router)] if health_only else [*_list_routes(*ROUTERS)],
        telemetry={"tracing": False, "metrics": False, "logs": False},
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers=dict.fromkeys(handled_errors, handle_error),
    )
    app.state.runtime = runtime
    app.add_middleware(_LatencyMiddleware)
    outermost: ASGIApp = app
    if not health_only:
        app.router.routes += pages.create_dashboard_routes()
        app.router.routes += pages.create_docs_routes(cache(build_openapi_document))
        outermost = fast_path.FastPathMiddleware(app, runtime)
    return outermost if runtime.authorizer else LoopbackOnlyMiddleware(outermost)


def build_openapi_document() -> dict[str, Any]:
    return openapi.build_document(_list_routes(*ROUTERS))


def _list_routes(*routers: APIRouter) -> list[APIRoute]:
    return [route for router in routers for route in router.routes if isinstance(route, APIRoute)]


class _LatencyMiddleware:
    """Record each operation's time until its response starts."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started_at = time.perf_counter()

        async def record_and_send(message: Message) -> None:
            # Only a response's first message has a status. With 405, the route is a partial match.
            route, status = scope.get("route"), message.get("status")
            if isinstance(route, APIRoute) and status not in (None, 405):
                histogram = metrics.get_request_histogram(route.operation_id, status)
                histogram.observe(time.perf_counter() - started_at)
            await send(message)

        await self._app(scope, receive, record_and_send)
