"""Error responses in the problem details format of RFC 9457."""

from pydantic import BaseModel, Field

from monteq import errors
from monteq.schemas.fields import Omittable

PROBLEM_TYPE_PREFIX = "urn:monteq:problem:"
# Clients match on these strings, so they do not follow the class names.
PROBLEM_TYPES: dict[type[errors.MonteqError], tuple[int, str]] = {
    errors.Unauthorized: (401, "unauthorized"),
    errors.Forbidden: (403, "forbidden"),
    errors.NotFound: (404, "not-found"),
    errors.Stalled: (408, "stalled"),
    errors.Conflict: (409, "conflict"),
    errors.TooLarge: (413, "too-large"),
    errors.UnknownEncoding: (415, "unknown-encoding"),
    errors.InvalidInput: (422, "invalid-input"),
    errors.BacklogFull: (429, "backlog-full"),
    errors.Unavailable: (503, "unavailable"),
}


class Fault(BaseModel):
    pointer: str = Field(description="A JSON pointer into the body, or /query/<parameter>.")
    detail: str
    row: Omittable[int] = Field(None, description="In a file: the row, counted from 1.")
    column: Omittable[str] = None


class Problem(BaseModel):
    type: str = Field(description="Stable, such as `urn:monteq:problem:invalid-input`.")
    title: str
    status: int
    detail: str
    errors: Omittable[list[Fault]] = None
