"""Health checks and Prometheus metrics."""

from typing import Literal

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel

from monteq.api.dependencies import READ_ACCESS, RuntimeDependency
from monteq.api.openapi import describe_errors
from monteq.errors import Unavailable
from monteq.services import health

router = APIRouter(tags=["health"])


class Health(BaseModel):
    status: Literal["ok"]


@router.get("/healthz", operation_id="check_alive")
async def check_alive() -> Health:
    """The process answers."""
    return Health(status="ok")


@router.get("/readyz", operation_id="check_ready", responses=describe_errors(Unavailable))
async def check_ready(runtime: RuntimeDependency) -> Health:
    """The database can be reached and written, has room, and its schema is current."""
    await runtime.run_lookup(health.check_ready)
    return Health(status="ok")


@router.get(
    "/metrics",
    operation_id="get_metrics",
    dependencies=READ_ACCESS,
    response_class=PlainTextResponse,
)
async def get_metrics(runtime: RuntimeDependency) -> Response:
    text = await runtime.run_lookup(health.render_metrics)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
