"""MDP specs and their exact solutions."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from monteq.api.dependencies import (
    ADMIN_ACCESS,
    READ_ACCESS,
    WRITE_ACCESS,
    JsonBody,
    RuntimeDependency,
)
from monteq.api.openapi import describe_creation, describe_errors
from monteq.api.responses import build_json_response
from monteq.errors import Conflict
from monteq.schemas.mdps import MdpInfo, MdpList, MdpSpec, Solution
from monteq.schemas.queries import ListQuery, MdpQuery, SolutionQuery
from monteq.services import mdps

router = APIRouter(prefix="/v1/mdps", tags=["mdps"])


@router.post(
    "",
    operation_id="create_mdp",
    dependencies=WRITE_ACCESS,
    status_code=201,
    response_model=MdpInfo,
    responses=describe_creation(MdpInfo),
)
async def create_mdp(
    runtime: RuntimeDependency, spec: Annotated[MdpSpec, Depends(JsonBody(MdpSpec))]
) -> Response:
    """Store a spec. Another spec under the same name is a conflict, but for its `display`."""
    info_json, is_new = await runtime.run_operation(mdps.create_mdp, spec)
    return build_json_response(info_json, 201 if is_new else 200)


@router.get("", operation_id="list_mdps", dependencies=READ_ACCESS)
async def list_mdps(runtime: RuntimeDependency, query: Annotated[ListQuery, Query()]) -> MdpList:
    return await runtime.run_operation(mdps.list_mdps, query)


@router.get("/{name}", operation_id="get_mdp", dependencies=READ_ACCESS, response_model=MdpInfo)
async def get_mdp(
    runtime: RuntimeDependency, name: str, query: Annotated[MdpQuery, Query()]
) -> Response:
    info_json = await runtime.run_operation(mdps.describe_mdp, name, query.transitions)
    return build_json_response(info_json)


@router.delete(
    "/{name}",
    operation_id="delete_mdp",
    dependencies=ADMIN_ACCESS,
    status_code=204,
    response_class=Response,
    responses=describe_errors(Conflict),
)
async def delete_mdp(runtime: RuntimeDependency, name: str) -> None:
    """Delete an MDP that no learner and no saved policy uses."""
    await runtime.run_operation(mdps.delete_mdp, name)


@router.get("/{name}/solution", operation_id="get_solution", dependencies=READ_ACCESS)
async def get_solution(
    runtime: RuntimeDependency,
    request: Request,
    name: str,
    query: Annotated[SolutionQuery, Query()],
) -> Solution:
    """Solve an MDP whose `transitions` are known."""
    return await runtime.run_computation(request, name, mdps.get_solution, name, query)
