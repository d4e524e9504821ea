"""Conversion of a batch to an Arrow table with one row per step: the inverse of an upload."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from monteq.core.arrays import Bools, Floats, Ints
from monteq.core.batch import FINAL_MISSING, FINAL_TERMINATED, Batch
from monteq.core.columns import NUMERIC_STEP_COLUMNS, resolve_column_names
from monteq.core.coordinates import compute_coordinates
from monteq.core.mdp import Mdp
from monteq.core.spaces import (
    Bins,
    FlatSpace,
    Labels,
    Product,
    Range,
    Space,
    get_axes,
    get_binned_axes,
    get_dimension_names,
)


def convert_batch_to_table(
    batch: Batch, mdp: Mdp, first_episode: int = 0, *, lean: bool = False
) -> pa.Table:
    """Build the step table of `batch`, numbering its episodes from `first_episode`.

    All batches of one MDP get the same schema, with nulls for absent fields. With `lean`, the table
    has only the columns that this batch needs, in the narrowest lossless types.
    """
    lengths, last_rows = np.diff(batch.offsets), batch.offsets[1:] - 1

    def scatter_rows(rows: Ints, values: NDArray[Any], fill_value: float = 0) -> NDArray[Any]:
        column = np.full((batch.steps, *values.shape[1:]), fill_value, values.dtype)
        column[rows] = values
        return column

    states = Labels(batch.labels) if mdp.open else mdp.states
    raw_values = batch.measurements
    names = resolve_column_names(get_dimension_names(states) + get_dimension_names(mdp.actions))
    id_type = np.min_scalar_type(-batch.episodes) if lean else np.dtype(np.int64)
    ids = np.arange(first_episode, first_episode + batch.episodes, dtype=id_type)
    columns = {"episode": np.repeat(ids, lengths)}
    if not lean:
        episode_starts = np.repeat(batch.offsets[:-1], lengths)
        columns["step"] = (np.arange(batch.steps) - episode_starts).astype(np.int32)
    columns |= build_element_columns(states, batch.states, "state", raw_values.get("states"))
    columns |= build_element_columns(
        mdp.actions, batch.actions, "action", raw_values.get("actions")
    )
    columns["reward"] = _try_downcast_rewards(batch.rewards) if lean else batch.rewards
    columns["terminated"] = scatter_rows(last_rows, batch.finals == FINAL_TERMINATED)
    if not lean:
        columns["truncated"] = scatter_rows(last_rows, batch.finals != FINAL_TERMINATED)
    if not lean or batch.finals.max() >= 0:
        finals = scatter_rows(last_rows, batch.finals, FINAL_MISSING)
        values = scatter_rows(last_rows, raw_values["finals"]) if "finals" in raw_values else None
        columns |= build_element_columns(states, finals, "state", values, prefix="next_")
    for step_column in NUMERIC_STEP_COLUMNS:
        name = names[step_column.column]
        data_type = pa.int64() if step_column.is_integer else pa.float64()
        if len(numbers := getattr(batch, step_column.field)):
            columns[name] = pa.array(numbers, from_pandas=True).cast(data_type)  # NaN becomes null
        elif not lean:
            columns[name] = pa.nulls(batch.steps, data_type)
    if not lean or len(batch.legal_offsets):
        columns["legal_actions"] = _build_legal_actions_column(batch, mdp.actions)
    if not lean or len(batch.continued):
        first_rows = batch.offsets[: len(batch.continued)]
        columns[names["continued"]] = scatter_rows(first_rows, batch.continued)
    return pa.table(columns)


def serialize_batch(batch: Batch, mdp: Mdp) -> bytes:
    """Encode `batch` as an Arrow IPC stream for upload."""
    return serialize_table(convert_batch_to_table(batch, mdp, lean=True))


def _try_downcast_rewards(rewards: Floats) -> NDArray[Any]:
    """Cast to int8 if that is lossless, as it is for most rewards."""
    with np.errstate(invalid="ignore"):
        downcast = rewards.astype(np.int8)
    return downcast if np.array_equal(downcast, rewards) else rewards


def serialize_table(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue().to_pybytes())


def build_element_columns(
    space: Space, indices: Ints, name: str, measurements: Floats | None = None, prefix: str = ""
) -> dict[str, pa.Array]:
    """Decode `indices` to one column, or one per dimension. A negative index becomes null."""
    if isinstance(space, Product) and not space.is_enumerable:
        coordinates = compute_coordinates(space, indices, measurements)
        columns = _build_coordinate_columns(space, coordinates, indices < 0, keep_nan=bool(prefix))
        return {prefix + name: column for name, column in columns.items()}
    axis_values = {}
    if measurements is not None:
        axis_values = dict(zip(get_binned_axes(space), measurements.T, strict=True))
    if not isinstance(space, Product):
        return {prefix + name: _build_dimension_column(space, indices, axis_values.get(0))}
    columns, remaining = {}, indices
    for axis, (name, dimension) in reversed(list(enumerate(space.dimensions.items()))):
        quotient = remaining // dimension.size  # stays negative; `//` is faster than `%` in numpy
        axis_indices = np.where(indices < 0, indices, remaining - quotient * dimension.size)
        values = axis_values.get(axis)
        columns[prefix + name] = _build_dimension_column(dimension, axis_indices, values)
        remaining = quotient
    return dict(reversed(columns.items()))


def _build_coordinate_columns(
    space: Product, coordinates: Floats, is_absent: Bools, *, keep_nan: bool
) -> dict[str, pa.Array]:
    """Write missing values as null.

    With `keep_nan`, a state without any value stays NaN, to distinguish it from an absent state.
    """
    is_null = np.isnan(coordinates)
    if keep_nan:
        is_null[is_null.all(axis=1)] = False
    is_null[is_absent] = True
    columns = {}
    for (name, axis), values, mask in zip(
        space.dimensions.items(), coordinates.T, is_null.T, strict=True
    ):
        if isinstance(axis, Labels | Range):
            start, dtype = (axis.start, np.int64) if isinstance(axis, Range) else (0, np.int32)
            indices: Any = np.where(mask, -1, values - start).astype(dtype)
            columns[name] = _build_dimension_column(axis, indices, None)
        else:
            columns[name] = pa.array(values, mask=mask if mask.any() else None)
    return columns


def _build_dimension_column(space: FlatSpace, indices: Ints, values: Floats | None) -> pa.Array:
    missing = indices < 0 if len(indices) and indices.min() < 0 else None
    if isinstance(space, Bins):
        if values is None:
            values = space.midpoints.take(indices, mode="clip")
        return pa.array(values, mask=missing)
    if isinstance(space, Labels):
        labels = pa.array(space.labels, pa.string())
        return pa.DictionaryArray.from_arrays(pa.array(indices, mask=missing), labels, safe=False)
    assert isinstance(space, Range)
    dtype = np.min_scalar_type(-abs(space.start) - space.size)
    return pa.array(indices.astype(dtype) + dtype.type(space.start), mask=missing)


def _build_legal_actions_column(batch: Batch, space: Space) -> pa.Array:
    measurements = batch.measurements.get("legal_actions")
    columns = build_element_columns(space, batch.legal_actions, "action", measurements)
    dimensions = list(columns.values())
    actions = dimensions[0]
    if isinstance(space, Product):
        # An Arrow list has one item type; the reader parses numbers back from strings.
        item_type = "float64" if get_binned_axes(space) else "int64"
        if any(isinstance(axis, Labels) for axis in get_axes(space)):
            item_type = "string"
        flat = pa.concat_arrays([dimension.cast(item_type) for dimension in dimensions])
        order = np.arange(len(flat)).reshape(len(dimensions), -1).T.ravel()
        offsets = np.arange(len(actions) + 1, dtype=np.int32) * len(dimensions)
        actions = pa.ListArray.from_arrays(offsets, flat.take(order))
    elif isinstance(space, Labels):
        actions = actions.dictionary_decode()
    if not len(batch.legal_offsets):
        return pa.nulls(batch.steps, pa.list_(actions.type))
    unreported = pa.array(np.diff(batch.legal_offsets) == 0)
    legal_offsets = pa.array(batch.legal_offsets, "int32")
    return pa.ListArray.from_arrays(legal_offsets, actions, mask=unreported)
