"""Saved policies."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response

from monteq.api.dependencies import (
    ADMIN_ACCESS,
    READ_ACCESS,
    WRITE_ACCESS,
    JsonBody,
    RuntimeDependency,
)
from monteq.api.openapi import describe_creation, describe_errors
from monteq.api.responses import build_json_response
from monteq.errors import TooLarge
from monteq.schemas.policies import PolicyFile, PolicyInfo, PolicyList, PolicySpec, SavedPolicyTable
from monteq.schemas.queries import ListQuery, PageQuery
from monteq.services import policies

router = APIRouter(prefix="/v1/policies", tags=["policies"])


@router.post(
    "",
    operation_id="save_policy",
    dependencies=WRITE_ACCESS,
    status_code=201,
    response_model=PolicyInfo,
    responses=describe_creation(PolicyInfo),
)
async def save_policy(
    runtime: RuntimeDependency, spec: Annotated[PolicySpec, Depends(JsonBody(PolicySpec))]
) -> Response:
    """Freeze a learner's greedy policy. Pin one by name; roll back by naming the one before."""
    info, is_new = await runtime.run_operation(policies.save_policy, spec)
    runtime.clear_lookup_cache()
    return build_json_response(info, 201 if is_new else 200)


@router.get("", operation_id="list_saved_policies", dependencies=READ_ACCESS)
async def list_saved_policies(
    runtime: RuntimeDependency, query: Annotated[ListQuery, Query()]
) -> PolicyList:
    return await runtime.run_operation(policies.list_policies, query)


@router.get("/{name}", operation_id="get_saved_policy", dependencies=READ_ACCESS)
async def get_saved_policy(
    runtime: RuntimeDependency, name: str, query: Annotated[PageQuery, Query()]
) -> SavedPolicyTable:
    return await runtime.run_operation(policies.get_saved_policy_table, name, query)


@router.get(
    "/{name}/export",
    operation_id="export_saved_policy",
    dependencies=READ_ACCESS,
    response_model=PolicyFile,
    responses=describe_errors(TooLarge),
)
async def export_saved_policy(runtime: RuntimeDependency, name: str) -> Response:
    """The policy as one file, which an application can act on with no Monteq."""
    return build_json_response(await runtime.run_operation(policies.export_policy, name))


@router.delete(
    "/{name}",
    operation_id="delete_saved_policy",
    dependencies=ADMIN_ACCESS,
    status_code=204,
    response_class=Response,
)
async def delete_saved_policy(runtime: RuntimeDependency, name: str) -> None:
    await runtime.run_operation(policies.delete_policy, name)
    runtime.clear_lookup_cache()
