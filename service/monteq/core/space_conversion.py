"""Conversion of episodes and policies from a source MDP to a target MDP.

Dimensions are matched by name and elements by value: a label maps to the equal label, and a number
to the target bin that contains it or, in a continuous dimension, to itself. A space without
dimensions matches any one-dimensional space.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from monteq.core.arrays import UNKNOWN_INDEX, Floats, Ints
from monteq.core.batch import Batch, locate_in_segments
from monteq.core.batch_validation import BatchValidationError
from monteq.core.bins import Bins
from monteq.core.coordinates import compute_coordinates
from monteq.core.mdp import Mdp
from monteq.core.spaces import (
    FlatSpace,
    Labels,
    Product,
    Range,
    Space,
    get_axes,
    get_measured_axes,
    invalidate_outside_values,
    is_enumerable,
    mark_invalid_rows,
)
from monteq.errors import InvalidInput, format_value


def check_convertible(source: Mdp, target: Mdp) -> None:
    """Raise InvalidInput if `target` has a dimension that `source` lacks."""
    if target.open and not source.is_enumerable:
        raise InvalidInput(f"cannot have open states, since {source.non_enumerable_reason}")
    for field, source_space, target_space in (
        ("states", source.states, target.states),
        ("actions", source.actions, target.actions),
    ):
        if None in _match_dimensions(source_space, target_space):
            raise InvalidInput(
                _format_dimension_mismatch(field, source, source_space, target_space)
            )


def convert_batch(batch: Batch, source: Mdp, target: Mdp) -> Batch:
    """Re-encode `batch` for `target`. Elements outside its spaces become UNKNOWN_INDEX."""
    source_states = Labels(batch.labels) if source.open else source.states
    target_states = _to_label_space(source_states, batch) if target.open else target.states
    _check_missing_values(batch, source, target)
    changes: dict[str, Any] = {}
    measurements = {}
    for name, source_space, target_space in (
        ("states", source_states, target_states),
        ("actions", source.actions, target.actions),
        ("finals", source_states, target_states),
        ("legal_actions", source.actions, target.actions),
    ):
        indices = getattr(batch, name)
        converted, raw_values = _convert_elements(
            np.maximum(indices, 0), batch.measurements.get(name), source_space, target_space
        )
        changes[name] = np.where(indices < 0, indices, converted)
        if raw_values.size:
            measurements[name] = np.where(indices[:, None] < 0, np.nan, raw_values)
    if not _is_injective_action_mapping(source.actions, target.actions):
        changes["probabilities"] = np.empty(0)
    labels = target_states.labels if target.open and isinstance(target_states, Labels) else []
    return replace(batch, labels=labels, measurements=measurements, **changes)


def _check_missing_values(batch: Batch, source: Mdp, target: Mdp) -> None:
    """Raise if a continuous dimension has a missing value that `target` cannot represent."""
    matches = _match_dimensions(source.states, target.states)
    for (name, kind, _), match in zip(target.state_dimensions, matches, strict=False):
        if match is None or source.is_enumerable or kind == "continuous":
            continue
        detail = (
            f"has no value for {format_value(name)}, and only a continuous dimension can be "
            "missing: omit that dimension from the new MDP"
        )
        if (is_missing := np.isnan(batch.measurements["states"][:, match])).any():
            episode, step = locate_in_segments(batch.offsets, int(is_missing.argmax()))
            raise BatchValidationError("states", episode, step, detail)
        if (has_final := batch.finals >= 0).any():
            is_missing = has_final & np.isnan(batch.measurements["finals"][:, match])
            if is_missing.any():
                detail = f"ends in a state that {detail}"
                raise BatchValidationError("final", int(is_missing.argmax()), None, detail)


def convert_table(
    table: Floats, source: Mdp, target: Mdp, labels: Sequence[str] = (), merge: np.ufunc = np.fmax
) -> tuple[Floats, list[str]]:
    """Convert a (state, action) table, in which NaN is missing. `labels` name open-state rows.

    Each target state takes the row of the source state that contains it; a target bin is located
    by its midpoint. Dimensions that `target` lacks are averaged out. Source actions that map to
    the same target action are combined with `merge`.
    """
    for mdp in source, target:
        if not mdp.is_enumerable:
            raise InvalidInput(
                f"cannot be converted from the MDP {format_value(source.name)} to "
                f"{format_value(target.name)} as a table, since {mdp.non_enumerable_reason}"
            )
    source_states = Labels(labels) if source.open else source.states
    target_states = _to_label_space(source_states) if target.open else target.states
    if None in _match_dimensions(source.actions, target.actions):
        raise InvalidInput(
            _format_dimension_mismatch("actions", source, source.actions, target.actions)
        )
    if set(_match_dimensions(source_states, target_states)) == {None}:
        raise InvalidInput(
            _format_dimension_mismatch("states", source, source_states, target_states)
        )
    rows = _convert_rows(table, source_states, target_states)
    actions, _ = _convert_elements(
        np.arange(source.actions.size), None, source.actions, target.actions
    )
    converted = np.full((len(rows), target.actions.size), np.nan)
    pending = np.flatnonzero(actions != UNKNOWN_INDEX)
    while len(pending):  # each iteration merges one more source action into each target action
        target_actions, first_indices = np.unique(actions[pending], return_index=True)
        accumulated, incoming = converted[:, target_actions], rows[:, pending[first_indices]]
        has_nan = np.isnan(accumulated) | np.isnan(incoming)
        converted[:, target_actions] = np.where(
            has_nan, np.fmax(accumulated, incoming), merge(accumulated, incoming)
        )
        pending = np.delete(pending, first_indices)
    return converted, list(target_states.labels) if target.open and isinstance(
        target_states, Labels
    ) else []


def _convert_rows(table: Floats, source: Space, target: Space) -> Floats:
    source_axes, matches = get_axes(source), _match_dimensions(source, target)
    shape, action_count = [axis.size for axis in source_axes], table.shape[1]
    rows = table.reshape(*shape, action_count)
    if dropped_axes := tuple(set(range(len(shape))) - set(matches)):
        with np.errstate(invalid="ignore"):  # the mean of an empty slice is NaN
            counts = np.sum(~np.isnan(rows), axis=dropped_axes, keepdims=True)
            rows = np.nansum(rows, axis=dropped_axes, keepdims=True) / counts
    has_source = np.ones(target.size, bool)
    source_coordinates: list[Ints] = [np.zeros(target.size, np.int32)] * len(shape)
    coordinates = _to_coordinates(target, np.arange(target.size))
    for axis, match, coordinate in zip(get_axes(target), matches, coordinates, strict=True):
        if match is not None:
            source_coordinates[match] = _find_source_indices(axis, source_axes[match])[coordinate]
            has_source &= source_coordinates[match] != UNKNOWN_INDEX
    converted = np.full((target.size, action_count), np.nan)
    converted[has_source] = rows[tuple(coordinate[has_source] for coordinate in source_coordinates)]
    return converted


def _find_source_indices(target: FlatSpace, source: FlatSpace) -> Ints:
    """Return the index of the `source` element that contains each `target` element."""
    if isinstance(target, Bins) and isinstance(source, Range):
        return source.encode_numbers(np.floor(target.midpoints))
    return _convert_elements(np.arange(target.size), None, target, source)[0]


def _convert_elements(
    indices: Ints, measurements: Floats | None, source: Space, target: Space
) -> tuple[Ints, Floats]:
    """Return the elements' indices in `target`, and their coordinates along its measured axes."""
    source_axes, target_axes = get_axes(source), get_axes(target)
    source_coordinates = compute_coordinates(source, indices, measurements)
    coordinates = np.empty((len(indices), len(target_axes)))
    for column, match in enumerate(_match_dimensions(source, target)):
        assert match is not None
        coordinates[:, column] = _convert_axis_values(
            source_coordinates[:, match], source_axes[match], target_axes[column]
        )
    if not is_enumerable(target):
        return mark_invalid_rows(coordinates), coordinates
    converted = list(map(_encode_axis_values, target_axes, coordinates.T, strict=True))
    return (
        target.combine(converted) if isinstance(target, Product) else converted[0],
        coordinates.take(np.array(get_measured_axes(target), int), axis=1),
    )


def _convert_axis_values(values: Floats, source: FlatSpace, target: FlatSpace) -> Floats:
    """Convert coordinates along one axis, with infinity for those that are not on `target`.

    A label like "5" matches the number 5, since `import` creates such labels.
    """
    if isinstance(source, Labels):
        by_label = (
            target.encode(source.labels).astype(np.float64)
            if isinstance(target, Labels)
            else np.fromiter(map(_parse_numeric_label, source.labels), np.float64)
        )
        # The coordinate of an absent final state is NaN.
        converted = by_label[np.nan_to_num(values).astype(np.int64)]
    elif isinstance(target, Labels):
        if isinstance(source, Bins):
            values = source.midpoints[source.encode_numbers(values)]
        distinct, inverse = np.unique(values, return_inverse=True)
        labels = list(map(str, distinct.tolist()))
        if not isinstance(source, Bins):
            labels = [label.removesuffix(".0") for label in labels]
        converted = target.encode(labels)[inverse].astype(np.float64)
    else:
        converted = values.copy()
    invalidate_outside_values(target, converted)
    return converted


def _encode_axis_values(axis: FlatSpace, values: Floats) -> Ints:
    return (Range(axis.size) if isinstance(axis, Labels) else axis).encode_numbers(values)


def _parse_numeric_label(label: str) -> float:
    try:
        return float(label)
    except ValueError:
        return math.inf if label else math.nan


def _to_coordinates(space: Space, indices: Ints) -> Sequence[Ints]:
    return np.unravel_index(indices, space.shape) if isinstance(space, Product) else [indices]


def _match_dimensions(source: Space, target: Space) -> list[int | None]:
    """Return the index of the matching `source` dimension, or None, for each one of `target`."""
    if isinstance(source, Product) and isinstance(target, Product):
        axes = {name: axis for axis, name in enumerate(source.dimensions)}
        return list(map(axes.get, target.dimensions))
    rank = len(get_axes(target))
    return [0] if len(get_axes(source)) == rank == 1 else [None] * rank


def _format_dimension_mismatch(field: str, mdp: Mdp, source: Space, target: Space) -> str:
    source_description, target_description = (
        f"the dimensions {format_value(list(space.dimensions))}"
        if isinstance(space, Product)
        else "no dimensions"
        for space in (source, target)
    )
    return (
        f"comes from the MDP {format_value(mdp.name)}, whose {field} have "
        f"{source_description}, and these have {target_description}: dimensions are matched by name"
    )


def _to_label_space(states: Space, batch: Batch | None = None) -> Labels:
    """Return `states` as open-state labels; with `batch`, numeric states only if it visits them."""
    axis = get_axes(states)[0]
    if isinstance(axis, Labels) or batch is None:
        return Labels(map(str, axis.decode(np.arange(axis.size))))
    visited = np.union1d(batch.states, batch.finals[batch.finals >= 0])
    return Labels(map(str, axis.decode(visited)))


def _is_injective_action_mapping(source: Space, target: Space) -> bool:
    """Return whether actions map one to one. Splits and merges invalidate logged probabilities."""
    source_axes, matches = get_axes(source), _match_dimensions(source, target)
    if len(matches) < len(source_axes):
        return False
    for axis, match in zip(get_axes(target), matches, strict=True):
        source_axis = source_axes[match or 0]
        if isinstance(source_axis, Bins):
            if not (isinstance(axis, Bins) and np.array_equal(source_axis.edges, axis.edges)):
                return False
        else:
            converted, _ = _convert_elements(np.arange(source_axis.size), None, source_axis, axis)
            if np.bincount(converted[converted != UNKNOWN_INDEX], minlength=1).max() > 1:
                return False
    return True
