"""The batches in a learner's log. The routes that add one are in `fast_path.py`."""

from contextlib import suppress
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Response
from pydantic import WithJsonSchema

from monteq.api.dependencies import ADMIN_ACCESS, READ_ACCESS, JsonBody, RuntimeDependency
from monteq.api.openapi import BINARY_SCHEMA, OCTET_STREAM, describe_errors
from monteq.api.runtime import Runtime
from monteq.errors import Conflict, TooLarge, Unavailable
from monteq.schemas.batches import PruneRequest, Receipt, ReceiptList
from monteq.schemas.fields import Count
from monteq.schemas.learners import LearnerInfo
from monteq.schemas.overviews import LogOverview
from monteq.schemas.queries import ReceiptsQuery, WaitQuery
from monteq.services import batches, learners
from monteq.services.learners import Learner
from monteq.worker import retries

SequenceNumber = Annotated[Count, WithJsonSchema({"type": "integer"})]

router = APIRouter(prefix="/v1/learners", tags=["batches"])


@router.get("/{name}/batches", operation_id="list_batches", dependencies=READ_ACCESS)
async def list_batches(
    runtime: RuntimeDependency, name: str, query: Annotated[ReceiptsQuery, Query()]
) -> ReceiptList:
    return await runtime.run_operation(batches.list_receipts, name, query)


@router.get("/{name}/batches/{sequence}", operation_id="get_batch", dependencies=READ_ACCESS)
async def get_batch(
    runtime: RuntimeDependency,
    name: str,
    sequence: SequenceNumber,
    query: Annotated[WaitQuery, Query()],
) -> Receipt:
    learner, version, *_ = await runtime.run_lookup(learners.get_learner_version, name)
    receipt = await runtime.run_lookup(batches.get_receipt, learner, sequence)
    runtime.version_waiter.record_version(learner.id, version)
    return await wait_for_receipt(runtime, learner, receipt, query.wait)


async def wait_for_receipt(
    runtime: Runtime, learner: Learner, receipt: Receipt, timeout: float
) -> Receipt:
    """Return the receipt once its batch is processed, or after `timeout` seconds."""
    if timeout and receipt.status == "accepted":
        await runtime.version_waiter.wait_for_version(learner.id, receipt.sequence, timeout)
        with suppress(Unavailable):  # the batch is stored, and the client must learn that
            return await runtime.run_lookup(batches.get_receipt, learner, receipt.sequence)
    return receipt


@router.get(
    "/{name}/batches/{sequence}/episodes",
    operation_id="download_episodes",
    dependencies=READ_ACCESS,
    response_class=Response,
    responses={
        200: {
            "description": "An Arrow stream, or with `format=json` an array for each column.",
            "content": {
                OCTET_STREAM: {"schema": BINARY_SCHEMA},
                "application/json": {"schema": {"type": "object"}},
            },
        },
        **describe_errors(TooLarge),
    },
)
async def download_episodes(
    runtime: RuntimeDependency,
    name: str,
    sequence: SequenceNumber,
    format: Literal["arrow", "json"] = "arrow",
) -> Response:
    """A batch as a table of steps, in the form that uploads take."""
    learner = (await runtime.run_lookup(learners.get_learner_version, name)).learner
    if format == "json":
        body = await runtime.run_operation(batches.export_batch_as_json, learner, sequence)
        return Response(body, media_type="application/json")
    stream = await runtime.run_operation(batches.export_batch_as_arrow, learner, sequence)
    return Response(stream, media_type=OCTET_STREAM)


@router.post(
    "/{name}/batches/{sequence}/retry", operation_id="retry_batch", dependencies=ADMIN_ACCESS
)
async def retry_batch(runtime: RuntimeDependency, name: str, sequence: SequenceNumber) -> Receipt:
    """Let workers try again the batch at which the learner is set aside."""
    return await runtime.run_operation(retries.retry_batch, name, sequence)


@router.post(
    "/{name}/batches/{sequence}/skip",
    operation_id="skip_batch",
    dependencies=ADMIN_ACCESS,
    responses=describe_errors(Conflict),
)
async def skip_batch(runtime: RuntimeDependency, name: str, sequence: SequenceNumber) -> Receipt:
    """Fail the batch at which the learner is set aside, so that it goes on with the next."""
    return await runtime.run_operation(retries.skip_batch, name, sequence)


@router.post("/{name}/prune", operation_id="prune_batches", dependencies=ADMIN_ACCESS)
async def prune_batches(
    runtime: RuntimeDependency,
    name: str,
    body: Annotated[PruneRequest, Depends(JsonBody(PruneRequest))],
) -> LearnerInfo:
    """Free the disk that applied batches take. They can then be neither replayed nor exported."""
    return await runtime.run_operation(batches.prune_log, name, body.through)


@router.get("/{name}/log", operation_id="get_log_overview", dependencies=READ_ACCESS)
async def get_log_overview(runtime: RuntimeDependency, name: str) -> LogOverview:
    """The rewards of all the batches in brief, and which of them are odd or have failed."""
    return await runtime.run_operation(batches.get_log_overview, name)
