"""Result tables as NumPy arrays, one row per state. Missing values are NaN, or None for actions."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from monteq.client.connection import Connection, JsonObject, build_resource_path
from monteq.core.arrays import Bools, Floats, Ints
from monteq.core.mdp import Mdp
from monteq.core.spaces import UNKNOWN_INDEX, Labels, Space
from monteq.errors import InvalidInput, format_value
from monteq.schemas.mdps import MdpInfo

# A state or an action: a number, a string, or a tuple of those in a product space.
Element = Any
_DTYPES: dict[object, type] = {Floats: np.float64, Ints: np.int64, Bools: np.bool_}


def to_hashable(element: Element) -> Hashable:
    """Convert a list or array to a tuple, which is hashable and safe from later mutation."""
    if isinstance(element, np.ndarray):
        element = element.tolist()
    return tuple(element) if isinstance(element, list) else element


def to_hashable_tuple(elements: Iterable[Element]) -> tuple[Hashable, ...]:
    items = tuple(elements)
    return items if set(map(type, items)) <= {int, str, tuple} else tuple(map(to_hashable, items))


def replace_nan(value: Any) -> Any:
    """Replace NaN with None, the API's missing value, in nested lists and arrays."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "biuf" and not np.isnan(value).any():
            return value
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(replace_nan, value))
    return None if isinstance(value, float | np.floating) and math.isnan(value) else value


def parse_elements(values: list[Any]) -> list[Element]:
    return [tuple(value) if type(value) is list else value for value in values]


def fetch_mdp(connection: Connection, name: str) -> Mdp:
    """Fetch an MDP's spaces and restrictions, without its transitions."""
    document = connection.get(build_resource_path("mdps", name), transitions=False)
    return Mdp(MdpInfo.model_validate(document))


@dataclass(frozen=True, eq=False)
class Table:
    _PER_ACTION_FIELDS: ClassVar[tuple[str, ...]] = ()

    _mdp: Mdp = field(repr=False)
    states: list[Element] = field(repr=False)

    @classmethod
    def _from_document(cls, document: JsonObject, mdp: Mdp) -> Self:
        columns: JsonObject = {}
        for column in fields(cls)[1:]:
            value = document.get(column.name)
            if column.type in _DTYPES:
                value = np.array(value, _DTYPES[column.type])
                if column.name in cls._PER_ACTION_FIELDS:  # an empty table keeps its column count
                    value = value.reshape(-1, len(document["actions"]))
            elif isinstance(value, list):
                value = parse_elements(value)
            columns[column.name] = value
        return cls(mdp, **columns)

    @cached_property
    def _space(self) -> Space:
        return Labels(self.states) if self._mdp.open else self._mdp.states

    def row(self, state: Element) -> int:
        """Return the row index of `state`. A continuous value maps to the row of its bin."""
        row = self._space.index(to_hashable(state))
        if row == UNKNOWN_INDEX:
            raise InvalidInput(f"{format_value(state)} is not among the table's states")
        return row


@dataclass(frozen=True, eq=False)
class Values(Table):
    version: int
    values: Floats
    standard_errors: Floats
    visits: Ints
    reason: str | None


@dataclass(frozen=True, eq=False)
class ActionValues(Table):
    """The arrays have a column per action."""

    _PER_ACTION_FIELDS = ("q", "c", "log_c", "standard_errors", "visits")

    version: int
    actions: list[Element]
    q: Floats
    c: Floats
    log_c: Floats
    standard_errors: Floats
    visits: Ints
    reason: str | None


@dataclass(frozen=True, eq=False)
class Choices(Table):
    """`rivals` marks the legal actions that are not significantly worse than the greedy one."""

    _PER_ACTION_FIELDS = ("rivals", "legal")

    version: int
    actions: list[Element]
    greedy: list[Element | None] = field(repr=False)
    baseline: list[Element | None] | None = field(repr=False)
    settled: Bools
    rivals: Bools
    legal: Bools
    reason: str | None


@dataclass(frozen=True, eq=False)
class Solution(Table):
    """The optimal ε-greedy policy under the MDP's known dynamics."""

    _PER_ACTION_FIELDS = ("q",)

    epsilon: float
    reward_rate: float | None
    actions: list[Element]
    greedy: list[Element | None] = field(repr=False)
    values: Floats
    q: Floats


@dataclass(frozen=True, eq=False)
class SavedTable(Table):
    """A saved policy's actions and values, with its provenance."""

    name: str
    mdp: str
    learner: str
    version: int
    episodes: int
    actions: list[Element]
    greedy: list[Element | None] = field(repr=False)
    values: Floats
    standard_errors: Floats
