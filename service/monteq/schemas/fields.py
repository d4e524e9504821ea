"""Field types and base models shared by all schemas."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema

NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$"
MAX_LABEL_LENGTH = 4096
MAX_INTEGER = 2**53 - 1  # the largest integer that every JSON parser represents exactly
MAX_REWARD = 1e100  # the square of a sum of 10^50 such rewards still fits a float
MAX_DURATION = 1e100
MAX_POLICY_ID = 2**48 - 1

_SCALARS = [{"type": "integer"}, {"type": "number"}, {"type": "string"}]

Name = Annotated[
    str, Field(pattern=NAME_PATTERN, description="Letters, digits, `_`, `.` and `-`; at most 128.")
]
# Membership depends on the space, so pydantic accepts any value and the space validates it.
_ARRAY = {"type": "array", "items": {"anyOf": [*_SCALARS, {"type": "null"}]}}
SpaceElement = Annotated[Any, WithJsonSchema({"anyOf": [*_SCALARS, _ARRAY]})]
Probability = Annotated[float, Field(ge=0, le=1, strict=True)]
Reward = Annotated[float, Field(ge=-MAX_REWARD, le=MAX_REWARD, strict=True)]
Duration = Annotated[float, Field(ge=0, le=MAX_DURATION, strict=True)]
Count = Annotated[int, Field(ge=0, le=MAX_INTEGER)]
Role = Literal["read", "write", "admin"]  # each role includes the permissions of those before it

T = TypeVar("T")
Omittable = Annotated[T | None, Field(exclude_if=lambda value: value is None)]
# Validation of a long list stops at the first error instead of collecting millions.
Column = Annotated[list[T], Field(fail_fast=True)]


class RequestModel(BaseModel):
    """The base class of request models. Unknown fields are rejected."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Page(BaseModel):
    next_offset: int | None = Field(description="The next page's `offset`; null on the last page.")
