"""The columns of a step table. Readers, writers and validation all derive from them."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from monteq.core.arrays import Floats
from monteq.errors import InvalidInput, format_value
from monteq.schemas.fields import MAX_DURATION, MAX_POLICY_ID
from monteq.schemas.mdps import MdpSpec


class NumericStepColumn(NamedTuple):
    """An optional numeric column. An episode provides it for all of its steps or for none."""

    field: str  # the Batch field, which is empty if no episode provides the column
    argument: str  # the key in a JSON episode, and the client's keyword argument
    column: str  # the column name in a table
    default: float  # the value throughout an episode that omits the column
    minimum: float
    maximum: float
    display_name: str
    range_description: str  # `minimum` and `maximum`, for error messages
    is_integer: bool = False

    def drop_if_all_default(self, values: Floats) -> Floats:
        """Return an empty array if all `values` are the default, so that batches are canonical."""
        is_default = np.isnan(values) if math.isnan(self.default) else values == self.default
        return np.empty(0) if is_default.all() else values


PROBABILITY = NumericStepColumn(
    field="probabilities",
    argument="behavior_probabilities",
    column="behavior_probability",
    default=math.nan,
    minimum=math.ulp(0),
    maximum=1,
    display_name="probability",
    range_description="above 0 and at most 1",
)
DURATION = NumericStepColumn(
    field="durations",
    argument="durations",
    column="duration",
    default=1,
    minimum=0,
    maximum=MAX_DURATION,
    display_name="duration",
    range_description=f"from 0 to {MAX_DURATION:g}",
)
POLICY_ID = NumericStepColumn(
    field="policy_ids",
    argument="policy_ids",
    column="monteq_policy_id",  # many logs have an unrelated column named policy_id
    default=0,
    minimum=0,
    maximum=MAX_POLICY_ID,
    display_name="policy id",
    range_description=f"(an integer from 0 to {MAX_POLICY_ID})",
    is_integer=True,
)
NUMERIC_STEP_COLUMNS = (PROBABILITY, DURATION, POLICY_ID)

# The table column for each `field` of a BatchValidationError.
COLUMN_BY_FIELD = {
    "states": "state",
    "actions": "action",
    "rewards": "reward",
    "final": "next_state",
    "legal_actions": "legal_actions",
    **{column.argument: column.column for column in NUMERIC_STEP_COLUMNS},
}
STEP_COLUMNS = (
    "episode",
    "step",
    *COLUMN_BY_FIELD.values(),
    "terminated",
    "truncated",
    "continued",
)
# A dimension may use one of these names; `resolve_column_names` then renames the column.
_RENAMABLE_COLUMNS = {DURATION.column, POLICY_ID.column, "continued"}
_SEPARATOR_PATTERN = re.compile(r"[\s_-]+")


def normalize_column_name(name: str) -> str:
    """Casefold `name` and replace each run of separators with an underscore."""
    return _SEPARATOR_PATTERN.sub("_", name.strip().casefold())


def resolve_column_names(dimensions: Iterable[str]) -> dict[str, str]:
    """Map each step column to its name, with underscores appended until no dimension has it."""
    reserved = set(map(normalize_column_name, dimensions))
    names = {column: column for column in STEP_COLUMNS}
    for column in _RENAMABLE_COLUMNS:
        while names[column] in reserved:
            names[column] += "_"
    return names


def check_dimension_names(spec: MdpSpec) -> None:
    reserved = set(STEP_COLUMNS) - _RENAMABLE_COLUMNS
    for field, space, prefixes in (
        ("states", spec.states, ("", "next_")),
        ("actions", spec.actions, ("",)),
    ):
        for axis, dimension in enumerate(space.dimensions or ()):
            columns = {prefix + normalize_column_name(dimension.name) for prefix in prefixes}
            if conflicts := columns & reserved:
                raise InvalidInput(
                    f"uploads have a column per dimension, and {format_value(min(conflicts))} is "
                    "taken: give this dimension another name",
                    f"/{field}/dimensions/{axis}/name",
                )
            reserved |= columns
