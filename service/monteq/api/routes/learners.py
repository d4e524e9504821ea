"""Learners and their status."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response

from monteq.api.dependencies import (
    ADMIN_ACCESS,
    READ_ACCESS,
    WRITE_ACCESS,
    JsonBody,
    RuntimeDependency,
)
from monteq.api.openapi import describe_creation
from monteq.api.responses import build_json_response
from monteq.schemas.learners import LearnerInfo, LearnerList, LearnerSpec
from monteq.schemas.queries import LearnerQuery, ListQuery
from monteq.services import learner_creation, learners

router = APIRouter(prefix="/v1/learners", tags=["learners"])


@router.post(
    "",
    operation_id="create_learner",
    dependencies=WRITE_ACCESS,
    status_code=201,
    response_model=LearnerInfo,
    responses=describe_creation(LearnerInfo),
)
async def create_learner(
    runtime: RuntimeDependency, spec: Annotated[LearnerSpec, Depends(JsonBody(LearnerSpec))]
) -> Response:
    """Make a learner. With `replay`, wait for `min_version=accepted` before reading its tables."""
    info, is_new = await runtime.run_operation(learner_creation.create_learner, spec)
    runtime.clear_lookup_cache()
    return build_json_response(info, 201 if is_new else 200)


@router.get("", operation_id="list_learners", dependencies=READ_ACCESS)
async def list_learners(
    runtime: RuntimeDependency, query: Annotated[ListQuery, Query()]
) -> LearnerList:
    return await runtime.run_operation(learners.list_learners, query)


@router.get("/{name}", operation_id="get_learner", dependencies=READ_ACCESS)
async def get_learner(
    runtime: RuntimeDependency, name: str, query: Annotated[LearnerQuery, Query()]
) -> LearnerInfo:
    return await runtime.run_lookup(learners.describe_learner, name, query.policies)


@router.delete(
    "/{name}",
    operation_id="delete_learner",
    dependencies=ADMIN_ACCESS,
    status_code=204,
    response_class=Response,
)
async def delete_learner(runtime: RuntimeDependency, name: str) -> None:
    """Delete a learner with its log and tables. Its replays and saved policies stay."""
    await runtime.run_operation(learners.delete_learner, name)
    runtime.clear_lookup_cache()
