"""MDP specs and their exact solutions."""

from datetime import datetime
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, StrictBool, ValidationInfo, field_validator, model_validator

from monteq.schemas.fields import (
    MAX_LABEL_LENGTH,
    Column,
    Duration,
    Name,
    Omittable,
    Page,
    Probability,
    RequestModel,
    Reward,
    SpaceElement,
)

MAX_BINS = 100_000
MAX_DIMENSIONS = 1024

Edge = Annotated[float, Field(ge=-1e100, le=1e100, strict=True)]
Size = Annotated[int, Field(ge=1, le=10**15)]
Start = Annotated[int, Field(ge=-(10**15), le=10**15)]
Labels = Annotated[Column[Annotated[str, Field(max_length=MAX_LABEL_LENGTH)]], Field(min_length=1)]


class _FlatSpaceFields(RequestModel):
    size: Omittable[Size] = Field(None, description="The integers from `start`, this many.")
    start: Omittable[Start] = Field(None, description="The first integer; 0 by default.")
    labels: Omittable[Labels] = Field(None, description="These strings.")
    low: Omittable[Edge] = Field(None, description="With `bins`: where the first bin starts.")
    high: Omittable[Edge] = Field(None, description="With `bins`: where the last bin ends.")
    bins: Omittable[Annotated[int, Field(ge=1, le=MAX_BINS)]] = Field(
        None, description="Any finite number, cut into this many equal bins."
    )
    edges: Omittable[Annotated[Column[Edge], Field(min_length=1, max_length=MAX_BINS - 1)]] = Field(
        None, description="Any finite number, cut at these. A bin holds its lower edge."
    )

    @model_validator(mode="after")
    def _validate_space_kind(self) -> Self:
        all_kinds = "size", "labels", "bins", "edges", "continuous", "dimensions", "open"
        kinds = [kind for kind in all_kinds if hasattr(self, kind)]
        if sum(bool(getattr(self, kind)) for kind in kinds) != 1:
            raise ValueError(f"give exactly one of {', '.join(kinds)}")
        if self.start is not None and self.size is None:
            raise ValueError("start requires size")
        if [self.low, self.high, self.bins].count(None) not in (0, 3):
            raise ValueError("give low, high and bins together")
        if self.low is not None and self.high is not None and self.low >= self.high:
            raise ValueError(f"low must be below high, got low={self.low} and high={self.high}")
        if any(lower >= upper for lower, upper in pairwise(self.edges or ())):
            raise ValueError("edges must be strictly increasing")
        self.start = self.start or None  # so that equal spaces have equal specs
        return self


class Dimension(_FlatSpaceFields):
    """One named coordinate of a space."""

    name: str = Field(min_length=1, max_length=128)
    continuous: Omittable[StrictBool] = Field(
        None, description="States only: any finite number, or null if the value is missing."
    )

    @field_validator("continuous")
    @classmethod
    def _drop_false(cls, continuous: bool | None) -> bool | None:
        return continuous or None  # so that equal spaces have equal specs


class SpaceSpec(_FlatSpaceFields):
    """A set of states or actions: `size`, `labels`, `bins`, `edges`, `dimensions` or `open`."""

    dimensions: Omittable[
        Annotated[list[Dimension], Field(min_length=1, max_length=MAX_DIMENSIONS)]
    ] = Field(
        None, description="Arrays with one member of each, ordered with the last varying fastest."
    )
    open: Omittable[StrictBool] = Field(
        None, description="States only: any string, listed in order of first sight."
    )

    @model_validator(mode="after")
    def _validate_bin_count(self) -> Self:
        """Limit the total bin count, since edges are computed before the table size is checked."""
        if sum(dimension.bins or 0 for dimension in self.dimensions or ()) > MAX_BINS:
            raise ValueError(f"the dimensions may have at most {MAX_BINS:,} bins in total")
        return self


class Display(RequestModel):
    """How to show members to people. They are sent and answered as the MDP's own spaces say."""

    states: Omittable[SpaceSpec] = Field(
        None,
        description="A space of the same size: each state is shown as the member in its place.",
    )
    actions: Omittable[SpaceSpec] = Field(None, description="Likewise, for the actions.")
    grid: Omittable[Annotated[list[str], Field(min_length=2, max_length=2)]] = Field(
        None, description="The dimensions of a map: its rows, from the top, and its columns."
    )


class LegalActions(RequestModel):
    state: SpaceElement
    actions: list[SpaceElement] = Field(min_length=1)


class InitialStates(RequestModel):
    """Where episodes start."""

    states: list[SpaceElement] = Field(min_length=1)
    probabilities: Column[Probability]


class Transitions(RequestModel):
    """Known dynamics as columns of equal length. Rows may repeat a next state."""

    states: list[SpaceElement] = Field(min_length=1)
    actions: list[SpaceElement]
    probabilities: Column[Probability]
    next_states: list[SpaceElement]
    rewards: Column[Reward]
    terminated: Column[bool]
    durations: Omittable[Column[Duration]] = Field(None, description="By default 1.")


class MdpSpec(RequestModel):
    """The states, the actions and the discount. A spec never changes."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "name": "blackjack",
                    "gamma": 1.0,
                    "states": {
                        "dimensions": [
                            {"name": "sum", "size": 32},
                            {"name": "dealer", "size": 11},
                            {"name": "ace", "size": 2},
                        ]
                    },
                    "actions": {"labels": ["stick", "hit"]},
                }
            ]
        }
    )

    name: Name
    objective: Omittable[Literal["average_reward"]] = Field(
        None, description="In place of `gamma`: the best policy earns most per unit of time."
    )
    gamma: Omittable[Probability] = Field(
        None, validate_default=True, description="The discount γ, for each unit of time."
    )
    states: SpaceSpec
    actions: SpaceSpec
    legal_actions: Omittable[Column[LegalActions]] = Field(
        None, description="States that are not listed allow every action."
    )
    terminal_states: Omittable[list[SpaceElement]] = None
    reward_range: Omittable[Annotated[list[Reward], Field(min_length=2, max_length=2)]] = Field(
        None, description="The least and the greatest reward of one step."
    )
    initial: Omittable[InitialStates] = None
    transitions: Omittable[Transitions] = Field(
        None, description="Used for `solution` and for exact values. Learners never read them."
    )
    display: Omittable[Display] = None

    @field_validator("gamma")
    @classmethod
    def _validate_objective(cls, gamma: float | None, info: ValidationInfo) -> float | None:
        if (gamma is None) == (info.data.get("objective") is None):
            raise ValueError('give either the discount or "objective": "average_reward"')
        return gamma


class MdpInfo(MdpSpec):
    """A stored MDP. Only its own `GET` repeats the `transitions`."""

    model_config = ConfigDict(extra="ignore", json_schema_extra={})

    transition_count: int = Field(description="0 where the dynamics are not known.")
    created_at: datetime
    abridged: Omittable[bool] = Field(
        None, description="In a list, a large spec has only its spaces' sizes. Its `GET` has all."
    )


class MdpList(Page):
    mdps: list[MdpInfo]


class Solution(Page):
    """The exact best ε-greedy policy under the known dynamics. A value that diverges is null."""

    epsilon: float
    reward_rate: Omittable[float] = Field(
        None, description="Under `average_reward`: the policy's reward per unit of time."
    )
    states: list[SpaceElement]
    actions: list[SpaceElement]
    greedy: list[SpaceElement | None]
    values: list[float | None]
    q: list[list[float | None]]
