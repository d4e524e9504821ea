"""Query parameters. Unknown parameters are rejected, like unknown fields."""

from typing import Annotated, Literal

from pydantic import Field

from monteq.schemas.batches import UploadFormat
from monteq.schemas.fields import Count, RequestModel
from monteq.schemas.reads import PolicyKind

MAX_SEARCH_LENGTH = 16_384

Seconds = Annotated[float, Field(ge=0, le=3600)]
Epsilon = Annotated[float, Field(ge=0, le=1)]
Token = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f\x7f]*$")]


class ListQuery(RequestModel):
    offset: Count = 0
    limit: int = Field(1000, ge=1, le=10_000)


class ReceiptsQuery(ListQuery):
    order: Literal["asc", "desc"] = "asc"


class MdpQuery(RequestModel):
    transitions: bool = Field(True, description="Whether to repeat the known dynamics.")


class LearnerQuery(RequestModel):
    policies: bool = Field(
        True, description="Whether to repeat the rows of the policy that it was given."
    )


class PageQuery(RequestModel):
    offset: Count = Field(0, description="The first state's place in the table.")
    limit: Annotated[Count, Field(ge=1)] | None = Field(
        None, description="States in a page; by default 100,000 cells' worth, at most 1,000,000."
    )


class SolutionQuery(PageQuery):
    epsilon: Epsilon = 0


class VersionQuery(RequestModel):
    min_version: Count = Field(0, description="Answer from this version or a later one, else 409.")
    wait: Seconds = Field(0, description="How long to wait for `min_version`.")
    version: Count | None = Field(None, description="Answer from just this version, else 409.")


class NetworkQuery(VersionQuery):
    baseline: bool = Field(False, description="Whether to include the baseline's network or table.")


class TableQuery(PageQuery, VersionQuery):
    search: Annotated[str, Field(max_length=MAX_SEARCH_LENGTH)] | None = Field(
        None,
        description="Keep the states that match; `offset` then counts among them. Strings match "
        "if they contain this text, in any case, and an exact match comes first. For numbers give "
        "one, or `[first, last]`, where null is an open end. For dimensions give a JSON array with "
        'a member, `[first, last]`, `{"contains": text}` or null (any) for each.',
    )
    visited: bool = Field(False, description="Keep only the states that have data.")


class PolicyQuery(TableQuery):
    kind: PolicyKind = Field(
        "greedy", description="Deploy `greedy`; let simulators act on `behavior`."
    )
    epsilon: Epsilon | None = Field(None, description="Overrides the learner's own.")


class WaitQuery(RequestModel):
    wait: Seconds = Field(0, description="How long to wait for the batch to be applied.")


class BatchQuery(WaitQuery):
    tag: Token | None = Field(None, description="Kept on the receipt, to find the batch by.")


class UploadQuery(BatchQuery):
    format: UploadFormat
    ended: bool = Field(False, description="Every episode ended: the table needs no flag column.")
    unordered: bool = Field(
        False, description="The rows are not ordered in time: the batch is no evidence of drift."
    )
