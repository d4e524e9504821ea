"""Saved policies."""

from datetime import datetime
from typing import Any, Final, Literal

from pydantic import BaseModel, ConfigDict, Field

from monteq.schemas.fields import Column, Count, Name, Omittable, Page, RequestModel, SpaceElement
from monteq.schemas.mdps import SpaceSpec

POLICY_FILE_FORMAT: Final = "monteq-policy-1"


class PolicySpec(RequestModel):
    """Freeze a learner's greedy policy and values under a name."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"name": "bj-1", "learner": "bj"}]})

    name: Name
    learner: Name
    min_version: Omittable[Count] = Field(
        None,
        description="Any version from this one will do. The request can then be repeated after "
        "the learner has moved on, and finds the policy that it saved.",
    )


class PolicyInfo(BaseModel):
    name: str
    mdp: str
    learner: str = Field(description="Where it came from. The policy outlives that learner.")
    version: int
    episodes: int
    created_at: datetime


class SavedPolicyTable(Page, PolicyInfo):
    states: list[SpaceElement]
    actions: list[SpaceElement]
    greedy: list[SpaceElement | None]
    values: list[float | None]
    standard_errors: list[float | None]


class PolicyFile(PolicyInfo):
    """A saved policy, whole. States are numbered in table order, and actions by their place."""

    format: Literal["monteq-policy-1"]
    state_space: SpaceSpec = Field(description="Bins are given by their `edges`.")
    action_space: SpaceSpec
    states: Omittable[Column[str]] = Field(None, description="Where the space is open.")
    actions: list[SpaceElement]
    greedy: Column[Count | None] = Field(description="Each state's action; null without data.")
    ranked: Column[Column[Count]] = Field(
        description="Each state's tried actions, best first: take the first that is legal now."
    )
    network: Omittable[dict[str, Any]] = Field(
        None,
        description="Of `fitted_q`. `greedy` is then empty, and `ranked` has each state's legal "
        "actions if the MDP declares them.",
    )


class PolicyList(Page):
    policies: list[PolicyInfo]
