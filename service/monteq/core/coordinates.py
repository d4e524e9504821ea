"""Coordinates of the states in a batch, and their conversion back to states.

A state's coordinates are a float64 row with one entry per dimension: the number as it was sent
(NaN for null), or the index of a label. A space without named dimensions has one.
"""

import math
from typing import Any

import numpy as np

from monteq.core.arrays import Floats, Ints
from monteq.core.batch import Batch
from monteq.core.mdp import Mdp
from monteq.core.spaces import (
    Bins,
    FlatSpace,
    Labels,
    Product,
    Range,
    Space,
    get_axes,
    get_measured_axes,
    is_enumerable,
)


def get_state_coordinates(mdp: Mdp, batch: Batch) -> tuple[Floats, Floats]:
    """Return the states (steps, D) and the final states (episodes, D), NaN where `finals` < 0.

    The arrays may be those of `batch`: do not modify them.
    """
    return (
        compute_coordinates(mdp.states, batch.states, batch.measurements.get("states")),
        compute_coordinates(mdp.states, batch.finals, batch.measurements.get("finals")),
    )


def compute_coordinates(space: Space, indices: Ints, measurements: Floats | None = None) -> Floats:
    """Return the coordinates of the elements at `indices`, with NaN for a negative index.

    Without `measurements`, a bin is represented by its midpoint.
    """
    axes = get_axes(space)
    if not is_enumerable(space):
        return np.full((len(indices), len(axes)), np.nan) if measurements is None else measurements
    coordinates = np.empty((len(indices), len(axes)))
    axis_indices = np.unravel_index(np.maximum(indices, 0), [axis.size for axis in axes])
    for column, (axis, values) in enumerate(zip(axes, axis_indices, strict=True)):
        if isinstance(axis, Bins):
            coordinates[:, column] = axis.midpoints[values]
        else:
            coordinates[:, column] = values + (axis.start if isinstance(axis, Range) else 0)
    if measurements is not None:
        coordinates[:, get_measured_axes(space)] = measurements
    coordinates[indices < 0] = np.nan
    return coordinates


def decode_coordinates(space: Space, coordinates: Floats) -> list[Any]:
    """Return the elements, as the API accepts them, that have these valid `coordinates`."""
    columns = list(map(_decode_axis, get_axes(space), coordinates.T, strict=True))
    return list(map(list, zip(*columns, strict=True))) if isinstance(space, Product) else columns[0]


def _decode_axis(axis: FlatSpace, values: Floats) -> list[Any]:
    if isinstance(axis, Labels):
        return axis.decode(values.astype(np.int64))
    numbers: list[Any] = (values.astype(np.int64) if isinstance(axis, Range) else values).tolist()
    if np.isnan(values).any():
        return [None if math.isnan(number) else number for number in numbers]
    return numbers
