"""Conversion between Gymnasium spaces and Monteq spaces. Nested spaces are flattened."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from monteq.client.connection import JsonObject
from monteq.client.gymnasium.discretization import BinsLike, Bounds, RolloutSample, choose_bins
from monteq.client.tables import Element
from monteq.errors import InvalidInput
from monteq.schemas.mdps import MAX_DIMENSIONS

# An integer Box counts as continuous only if it has more elements than this.
MAX_UNBINNED_ELEMENTS = 1_000_000


def build_space_spec(
    space: Space[Any],
    role: str,
    bins: BinsLike = None,
    sample_rollouts: Callable[[], RolloutSample] | None = None,
) -> JsonObject:
    """Build the spec of a "state" or "action" space. `sample_rollouts` helps to choose bins."""
    axes = list(iter_axes(space, role))
    specs = iter(choose_bins(axes, role, bins, sample_rollouts))
    dimensions = [
        next(specs) if isinstance(axis, Bounds) else {"size": len(axis), "start": axis.start}
        for axis in axes
    ]
    if isinstance(space, spaces.Discrete):
        return dimensions[0]
    return {
        "dimensions": [{"name": f"{role}_{index}"} | spec for index, spec in enumerate(dimensions)]
    }


def iter_axes(space: Space[Any], role: str) -> Iterator[range | Bounds]:
    match space:
        case spaces.Discrete():
            yield range(int(space.start), int(space.start) + int(space.n))
        case spaces.MultiDiscrete():
            for start, size in zip(space.start.flat, space.nvec.flat, strict=True):
                yield range(int(start), int(start) + int(size))
        case spaces.MultiBinary():
            yield from [range(2)] * int(np.prod(space.shape))
        case spaces.Tuple() | spaces.Dict():
            for subspace in space.values() if isinstance(space, spaces.Dict) else space:
                yield from iter_axes(subspace, role)
        case spaces.Box():
            yield from _get_box_axes(space, role)
        case _:
            raise InvalidInput(
                f"the {role} space must be Discrete, MultiDiscrete, MultiBinary, Box, or a Tuple "
                f"or Dict of those, got {type(space).__name__}: wrap the environment"
            )


def _get_box_axes(box: spaces.Box, role: str) -> list[range] | list[Bounds]:
    if box.low.size > MAX_DIMENSIONS:
        raise InvalidInput(
            f"a Box {role} space may have at most {MAX_DIMENSIONS} dimensions, got "
            f"{box.low.size:,}: wrap the environment to select the relevant ones"
        )
    bounds = list(zip(box.low.ravel().tolist(), box.high.ravel().tolist(), strict=True))
    is_integer = box.low.dtype.kind != "f"
    if is_integer and math.prod(high - low + 1 for low, high in bounds) <= MAX_UNBINNED_ELEMENTS:
        return [range(int(low), int(high) + 1) for low, high in bounds]
    return [Bounds.from_box_limits(low, high) for low, high in bounds]


def make_element_converter(space: Space[Any]) -> Callable[[Any], Element]:
    """Return a function from Gymnasium values to space elements. It runs at every step."""
    if isinstance(space, spaces.Discrete):
        return int
    if isinstance(space, spaces.Tuple) and all(
        isinstance(subspace, spaces.Discrete) for subspace in space
    ):
        return lambda value: tuple(map(int, value))
    if isinstance(space, spaces.Box):
        return lambda value: tuple(np.asarray(value).ravel().tolist())
    return lambda value: tuple(_flatten_value(space, value))


def _flatten_value(space: Space[Any], value: Any) -> Iterator[float]:
    if isinstance(space, spaces.Discrete):
        yield int(value)
    elif isinstance(space, spaces.Tuple):
        for subspace, item in zip(space, value, strict=True):
            yield from _flatten_value(subspace, item)
    elif isinstance(space, spaces.Dict):
        for key, subspace in space.items():
            yield from _flatten_value(subspace, value[key])
    else:
        yield from np.ravel(value).tolist()


def make_value_converter(space: Space[Any]) -> Callable[[Element], Any]:
    """Return a function from space elements to Gymnasium values."""
    if isinstance(space, spaces.Discrete):
        return int
    return lambda element: _unflatten_value(space, iter(element))


def _unflatten_value(space: Space[Any], numbers: Iterator[float]) -> Any:
    if isinstance(space, spaces.Discrete):
        return next(numbers)
    if isinstance(space, spaces.Tuple):
        return tuple(_unflatten_value(subspace, numbers) for subspace in space)
    if isinstance(space, spaces.Dict):
        return {key: _unflatten_value(subspace, numbers) for key, subspace in space.items()}
    shape = space.shape or ()
    value = np.array(list(islice(numbers, math.prod(shape)))).reshape(shape)
    if isinstance(space, spaces.Box):  # an outer bin's midpoint may be out of bounds
        value = np.asarray(np.clip(value, space.low, space.high))
    return value.astype(space.dtype)
