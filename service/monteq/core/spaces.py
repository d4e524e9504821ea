"""State and action spaces, and the encoding of their elements as indices and as coordinates.

An index counts from 0. Coordinates have one float per dimension: the number itself (NaN for null)
or a label's index. While they are being validated, infinity marks an invalid value.
"""

import math
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, count, islice, repeat
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from monteq.core.arrays import UNKNOWN_INDEX as UNKNOWN_INDEX
from monteq.core.arrays import Floats, Ints, coerce_to_float, coerce_to_floats
from monteq.core.arrays import to_floats as to_floats
from monteq.core.bins import Bins as Bins
from monteq.errors import InvalidInput, format_value
from monteq.schemas.fields import MAX_LABEL_LENGTH
from monteq.schemas.mdps import Dimension, SpaceSpec

# A product beyond either limit is not enumerable. The first is the maximum of MONTEQ_MAX_CELLS.
MAX_TABLE_CELLS = 10**9
MAX_TABLE_DIMENSIONS = 32
_MAX_DESCRIBED_DIMENSIONS = 12
_MAX_SCALAR_PATH_LENGTH = 16  # up to this length, a Python loop is faster than numpy


class Range:
    """A space of `size` consecutive integers, beginning at `start`."""

    def __init__(self, size: int, start: int = 0) -> None:
        self.size, self.start = size, start

    def __str__(self) -> str:
        return f"an integer from {self.start} to {self.start + self.size - 1}"

    def index(self, element: Any) -> int:
        try:
            integer = int(element)
        except TypeError, ValueError, OverflowError:
            return UNKNOWN_INDEX
        index = integer - self.start
        return index if integer == element and 0 <= index < self.size else UNKNOWN_INDEX

    def encode(self, elements: Sequence[Any]) -> Ints:
        if len(elements) > _MAX_SCALAR_PATH_LENGTH:
            with suppress(struct.error, OverflowError):
                return self.encode_numbers(to_floats(elements))
        return _encode_elementwise(self, elements)

    def encode_numbers(self, numbers: Floats | Ints) -> Ints:
        """Return int32 indices, so `size` must be that of an enumerable space."""
        start, stop = self.start, self.start + self.size
        if numbers.dtype.kind == "f":
            numbers = numbers.astype(np.float64, copy=False)  # float32 would round the bounds
        elif len(numbers) and start <= int(numbers.min()) and int(numbers.max()) < stop:
            return (numbers - np.int64(start) if start else numbers).astype(np.int32, copy=False)
        is_valid = (numbers >= start) & (numbers < stop) & (numbers == np.floor(numbers))
        return np.where(is_valid, numbers - np.int64(start), UNKNOWN_INDEX).astype(np.int32)

    def decode(self, indices: Ints) -> list[Any]:
        elements: list[int] = (indices + np.int64(self.start) if self.start else indices).tolist()
        return elements


class Labels:
    """A space of strings. For an open space it is extended as the log introduces new labels."""

    def __init__(self, labels: Iterable[str] = ()) -> None:
        self.labels: list[str] = []
        self._indices: dict[str, int] = {}
        self.extend(list(labels))

    @classmethod
    def from_values(cls, values: Iterable[Any]) -> Labels:
        """Create a space of the distinct valid strings in `values`, by first occurrence."""
        distinct = dict.fromkeys(filter(str.__instancecheck__, values))
        return cls(label for label in distinct if len(label) <= MAX_LABEL_LENGTH)

    def __str__(self) -> str:
        return f"one of {format_value(self.labels)}"

    @property
    def size(self) -> int:
        return len(self.labels)

    def extend(self, new_labels: Sequence[str]) -> None:
        self._indices.update(zip(new_labels, count(self.size), strict=False))
        self.labels.extend(new_labels)

    def index(self, element: Any) -> int:
        return (
            self._indices.get(element, UNKNOWN_INDEX) if isinstance(element, str) else UNKNOWN_INDEX
        )

    def encode(self, elements: Sequence[Any]) -> Ints:
        try:
            indices = map(self._indices.get, elements, repeat(UNKNOWN_INDEX))
            return np.fromiter(indices, np.int32, len(elements))
        except TypeError:  # a list or a dict is unhashable
            return _encode_elementwise(self, elements)

    def decode(self, indices: Ints) -> list[Any]:
        return list(map(self.labels.__getitem__, indices.tolist()))


class Continuous:
    """A dimension of finite numbers, in which None or NaN is a missing value. All have index 0."""

    size = 1

    def __str__(self) -> str:
        return "a finite number or null"

    def index(self, element: Any) -> int:
        return UNKNOWN_INDEX if math.isinf(coerce_to_float(element)) else 0

    def encode(self, elements: Sequence[Any]) -> Ints:
        return self.encode_numbers(coerce_to_floats(elements))

    def encode_numbers(self, numbers: Floats | Ints) -> Ints:
        return np.where(np.isinf(numbers), np.int32(UNKNOWN_INDEX), np.int32(0))

    def decode(self, indices: Ints) -> list[Any]:
        raise InvalidInput("the values of a continuous dimension cannot be listed")


type FlatSpace = Range | Labels | Bins | Continuous


class Product:
    """The Cartesian product of named dimensions, in row-major order.

    If it is not enumerable, `size` is 1 and every element has index 0.
    """

    def __init__(self, dimensions: dict[str, FlatSpace], max_size: float = math.inf) -> None:
        self.dimensions = dimensions
        self.shape = tuple(dimension.size for dimension in dimensions.values())
        self.has_continuous_dimension = Continuous in map(type, dimensions.values())
        self.is_enumerable = (
            not self.has_continuous_dimension
            and len(dimensions) <= MAX_TABLE_DIMENSIONS
            and math.prod(self.shape) <= max_size
        )
        self.size = math.prod(self.shape) if self.is_enumerable else 1

    def __str__(self) -> str:
        described = islice(self.dimensions.items(), _MAX_DESCRIBED_DIMENSIONS)
        descriptions = [f"{name}: {dimension}" for name, dimension in described]
        if omitted_count := len(self.shape) - len(descriptions):
            descriptions.append(f"and {omitted_count} more")
        return f"an array [{', '.join(descriptions)}]"

    def index(self, element: Any) -> int:
        if type(element) not in (list, tuple) or len(element) != len(self.shape):
            return UNKNOWN_INDEX
        index = 0
        for dimension, component in zip(self.dimensions.values(), element, strict=True):
            if (coordinate := dimension.index(component)) == UNKNOWN_INDEX:
                return UNKNOWN_INDEX
            index = index * dimension.size + coordinate
        return index if self.is_enumerable else 0

    def encode(self, elements: Sequence[Any]) -> Ints:
        rank = len(self.shape)
        if len(elements) <= _MAX_SCALAR_PATH_LENGTH or not _are_arrays(elements, rank):
            return _encode_elementwise(self, elements)
        if not self.is_enumerable:
            return mark_invalid_rows(to_coordinates(self, elements))
        flat = list(chain.from_iterable(elements))
        dimensions = enumerate(self.dimensions.values())
        return self.combine([dimension.encode(flat[axis::rank]) for axis, dimension in dimensions])

    def combine(self, coordinates: Sequence[Ints]) -> Ints:
        """Convert per-dimension indices to flat indices, propagating UNKNOWN_INDEX."""
        indices = np.zeros(len(coordinates[0]), np.int32)
        if self.is_enumerable:
            indices += coordinates[0]
            for size, coordinate in zip(self.shape[1:], coordinates[1:], strict=True):
                indices *= np.int32(size)
                indices += coordinate
        for coordinate in coordinates:
            if coordinate.min(initial=0) < 0:
                indices[coordinate < 0] = UNKNOWN_INDEX
        return indices

    def decode(self, indices: Ints) -> list[Any]:
        if not self.is_enumerable:
            raise InvalidInput("the states cannot be listed: they are continuous or too many")
        axes = zip(self.dimensions.values(), np.unravel_index(indices, self.shape), strict=True)
        return list(map(list, zip(*(space.decode(axis) for space, axis in axes), strict=True)))


type Space = FlatSpace | Product


class DimensionInfo(NamedTuple):
    name: str
    kind: Literal["continuous", "integer", "label", "binned"]
    size: int | None  # None if continuous


def describe_dimensions(space: Space, flat_name: str) -> list[DimensionInfo]:
    """List the dimensions. A flat space is one dimension, named `flat_name`."""

    def describe_axis(name: str, axis: FlatSpace) -> DimensionInfo:
        if isinstance(axis, Continuous):
            return DimensionInfo(name, "continuous", None)
        if isinstance(axis, Range):
            return DimensionInfo(name, "integer", axis.size)
        return DimensionInfo(name, "label" if isinstance(axis, Labels) else "binned", axis.size)

    names = get_dimension_names(space) or [flat_name]
    return list(map(describe_axis, names, get_axes(space), strict=True))


def is_enumerable(space: Space) -> bool:
    return not isinstance(space, Product) or space.is_enumerable


def get_axes(space: Space) -> list[FlatSpace]:
    """Return the dimensions of a product space, or a flat space as its only axis."""
    return list(space.dimensions.values()) if isinstance(space, Product) else [space]


def get_binned_axes(space: Space) -> tuple[int, ...]:
    return tuple(
        axis for axis, dimension in enumerate(get_axes(space)) if isinstance(dimension, Bins)
    )


def get_measured_axes(space: Space) -> tuple[int, ...]:
    """Return the axes whose values an index does not determine, so that a batch stores them."""
    return get_binned_axes(space) if is_enumerable(space) else tuple(range(len(get_axes(space))))


def get_dimension_names(space: Space) -> list[str]:
    return list(space.dimensions) if isinstance(space, Product) else []


def to_coordinates(space: Space, elements: Sequence[Any] | NDArray[Any]) -> Floats:
    """Return coordinates (elements, dimensions), with infinity for each invalid value."""
    axes = get_axes(space)
    rank = len(axes)
    if isinstance(elements, np.ndarray):
        shape = (rank,) if isinstance(space, Product) else ()
        is_numeric = elements.dtype.kind in "biuf" and Labels not in map(type, axes)
        if not is_numeric or elements.shape[1:] != shape:
            return to_coordinates(space, elements.tolist())
        coordinates = np.array(elements, np.float64, order="C").reshape(-1, rank)
    else:
        if isinstance(space, Product):
            if not _are_arrays(elements, rank):
                invalid = [math.inf] * rank
                elements = [row if _are_arrays([row], rank) else invalid for row in elements]
            elements = list(chain.from_iterable(elements))
        if Labels not in map(type, axes):
            coordinates = coerce_to_floats(elements).reshape(-1, rank).copy()
        else:
            coordinates = np.empty((len(elements) // rank, rank))
            for column, axis in enumerate(axes):
                encode = axis.encode if isinstance(axis, Labels) else coerce_to_floats
                coordinates[:, column] = encode(elements[column::rank])
    for column, axis in enumerate(axes):
        invalidate_outside_values(axis, coordinates[:, column])
    return coordinates


def invalidate_outside_values(axis: FlatSpace, values: Floats) -> None:
    """Overwrite the coordinates that are not on `axis` with infinity."""
    if isinstance(axis, Bins):
        values[np.isnan(values)] = np.inf
    elif not isinstance(axis, Continuous):
        start = axis.start if isinstance(axis, Range) else 0
        is_valid = (values >= start) & (values < start + axis.size) & (values == np.floor(values))
        values[~is_valid] = np.inf


def mark_invalid_rows(coordinates: Floats) -> Ints:
    """Return the indices in a space that is not enumerable: 0, or UNKNOWN_INDEX if invalid."""
    indices = np.zeros(len(coordinates), np.int32)
    indices[np.flatnonzero(np.isinf(coordinates)) // coordinates.shape[1]] = UNKNOWN_INDEX
    return indices


def extract_measurements(
    space: Space, elements: Sequence[Any] | NDArray[Any], indices: Ints
) -> Floats:
    """Return the coordinates along the measured axes, with NaN where `indices` < 0."""
    measurements = to_coordinates(space, elements).take(get_measured_axes(space), axis=1)
    measurements[indices < 0] = np.nan
    return measurements


def describe_mismatch(space: Space, element: Any) -> str:
    """Return a predicate that says why `element` is not in `space`."""
    if isinstance(space, Product) and not space.is_enumerable and type(element) in (list, tuple):
        if len(element) != len(space.shape):
            return f"has {len(element)} values, expected {len(space.shape)}: {space}"
        for (name, axis), value in zip(space.dimensions.items(), element, strict=True):
            if axis.index(value) == UNKNOWN_INDEX:
                return f"has {format_value(value)} as {format_value(name)}, expected {axis}"
    return f"is not {space}"


def _are_arrays(elements: Sequence[Any], length: int) -> bool:
    return set(map(type, elements)) <= {list, tuple} and set(map(len, elements)) <= {length}


def _encode_elementwise(space: Space, elements: Sequence[Any]) -> Ints:
    return np.fromiter(map(space.index, elements), np.int32, len(elements))


def build_space(spec: SpaceSpec, pointer: str = "", max_size: float = math.inf) -> Space:
    """Build the space that `spec` describes. An open space starts empty.

    A product of more than `max_size` elements is not enumerable.
    """
    if spec.dimensions is None:
        return _build_flat_space(spec, pointer)
    dimensions = {
        dimension.name: Continuous()
        if dimension.continuous
        else _build_flat_space(dimension, f"{pointer}/dimensions/{axis}")
        for axis, dimension in enumerate(spec.dimensions)
    }
    return Product(dimensions, max_size)


def build_state_space(spec: SpaceSpec, action_count: int) -> Space:
    return build_space(spec, "/states", MAX_TABLE_CELLS // action_count)


def build_enumerable_space(spec: SpaceSpec, pointer: str) -> Space:
    """Build a space of actions, or a display space."""
    for axis, dimension in enumerate(spec.dimensions or ()):
        if dimension.continuous:
            detail = "only states can be continuous: give this dimension `low`, `high` and `bins`"
            raise InvalidInput(detail, f"{pointer}/dimensions/{axis}/continuous")
    if (count := len(spec.dimensions or ())) > MAX_TABLE_DIMENSIONS:
        detail = f"expected at most {MAX_TABLE_DIMENSIONS} dimensions, got {count}"
        raise InvalidInput(detail, f"{pointer}/dimensions")
    return build_space(spec, pointer)


def _build_flat_space(spec: SpaceSpec | Dimension, pointer: str) -> FlatSpace:
    if spec.edges is not None:
        return Bins(spec.edges)
    if spec.low is not None and spec.high is not None and spec.bins is not None:
        bins = Bins.from_uniform_range(spec.low, spec.high, spec.bins)
        if (np.diff([spec.low, *bins.edges, spec.high]) <= 0).any():
            raise InvalidInput("the bins are too narrow for float64 precision", f"{pointer}/bins")
        return bins
    if spec.size is not None:
        return Range(spec.size, spec.start or 0)
    space = Labels(spec.labels or ())
    check_unique(space.encode(space.labels), space.labels, f"{pointer}/labels")
    return space


def encode_or_raise(space: Space, elements: Sequence[Any], pointer: str) -> Ints:
    """Encode `elements`, raising InvalidInput with a pointer to the first one not in `space`."""
    indices = space.encode(elements)
    if len(indices) and indices[position := int(indices.argmin())] == UNKNOWN_INDEX:
        raise make_element_error(space, elements[position], f"{pointer}/{position}")
    return indices


def make_element_error(space: Space, element: Any, pointer: str) -> InvalidInput:
    return InvalidInput(f"{format_value(element)} {describe_mismatch(space, element)}", pointer)


def decode_or_none(space: Space, indices: Ints) -> list[Any]:
    if len(indices) <= _MAX_SCALAR_PATH_LENGTH and min(indices.tolist(), default=0) >= 0:
        return space.decode(indices)
    elements = space.decode(np.maximum(indices, 0))
    for position in (indices < 0).nonzero()[0].tolist():
        elements[position] = None
    return elements


def check_unique(indices: Ints, elements: Sequence[Any], pointer: str) -> None:
    is_duplicate = np.ones(len(indices), bool)
    is_duplicate[np.unique(indices, return_index=True)[1]] = False
    if is_duplicate.any():
        position = int(is_duplicate.argmax())
        raise InvalidInput(
            f"{format_value(elements[position])} is listed twice", f"{pointer}/{position}"
        )
