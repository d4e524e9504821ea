"""Reading of states that are not enumerable from a step table, as coordinates."""

import numpy as np
import pyarrow.compute as pc

from monteq.core.arrays import Bools, Floats, Ints
from monteq.core.spaces import UNKNOWN_INDEX, Continuous, Labels, Product
from monteq.formats.column import Column, unpack_booleans
from monteq.formats.column_types import TEXT
from monteq.formats.list_parsing import parse_list
from monteq.formats.step_table import StepTable

# A next state may repeat the following row's state at the precision of float32.
_NEXT_STATE_TOLERANCE = 1e-6


def read_step_coordinates(table: StepTable, space: Product) -> Floats:
    """Return the validated coordinates of each row's state."""
    columns = table.get_element_columns("state")
    if "state" in table.roles:
        columns = _split_list_column(columns[0], space)
    coordinates = _read_coordinates(columns, space)
    is_required = np.ones(len(coordinates), bool)
    _fill_empty_labels(coordinates, space, is_required)
    _reject_invalid_cells(columns, space, coordinates, is_required)
    return coordinates


def read_final_coordinates(
    table: StepTable,
    space: Product,
    states: Floats,
    offsets: Ints,
    is_truncated: Bools,
    rows: Ints,
    needs_final_states: bool,
) -> tuple[Bools, Floats]:
    """Check the next states in `rows`. Return, per episode, (has a final state, its coordinates).

    Blank cells in every next-state column are ambiguous if all dimensions are continuous. They
    are a state without values if they are written as NaN, or if the learner needs the final state
    and every dimension has missing values elsewhere. Otherwise the final state is absent.
    """
    last_rows = offsets[1:] - 1
    has_final = np.zeros(len(last_rows), bool)
    finals = np.full((len(last_rows), len(space.shape)), np.nan)
    if needs_final_states and table.has_element_columns("next_state"):
        has_final = is_truncated[last_rows] & np.isnan(states).any(axis=0).all()
    if not len(rows):
        return has_final, finals
    columns = [column.take_rows(rows) for column in table.get_element_columns("next_state")]
    if "next_state" in table.roles:
        rows = rows[present := np.flatnonzero(~columns[0].mark_missing_tokens())]
        columns = _split_list_column(columns[0].take_rows(present), space)
    next_states = _read_coordinates(columns, space)
    has_value = ~np.isnan(next_states).all(axis=1)
    _fill_empty_labels(next_states, space, has_value)
    _reject_invalid_cells(columns, space, next_states, has_value)

    is_final = is_truncated[rows]
    checked = np.flatnonzero(has_value & ~is_final)
    actual, expected = next_states[checked], states[rows[checked] + 1]
    is_exact = [not isinstance(axis, Continuous) for axis in space.dimensions.values()]
    tolerances = np.where(is_exact, 0, _NEXT_STATE_TOLERANCE)
    with np.errstate(over="ignore"):
        is_equal = np.isclose(actual, expected, rtol=tolerances, atol=0, equal_nan=True).all(axis=1)
    if not is_equal.all():
        table.reject_next_state(int(rows[checked[is_equal.argmin()]]))
    if len(valueless := np.flatnonzero(is_final & ~has_value)):
        # In a column of lists, an absent state is a blank cell and not a list of nulls.
        is_state = "next_state" in table.roles or _mark_nan_cells(columns[0].take_rows(valueless))
        is_final[valueless] = is_state & (not any(is_exact))
    episodes = np.searchsorted(last_rows, rows[is_final])
    has_final[episodes], finals[episodes] = True, next_states[is_final]
    return has_final, finals


def _mark_nan_cells(column: Column) -> Bools:
    """Mark the cells that hold NaN, as opposed to null or another missing-value token."""
    text = pc.ascii_lower(column.array.cast(TEXT))
    return unpack_booleans(pc.equal(text, "nan").fill_null(False))


def _fill_empty_labels(coordinates: Floats, space: Product, rows: Bools) -> None:
    """Read a blank cell in `rows` as the empty label, in the dimensions that have one."""
    for values, axis in zip(coordinates.T, space.dimensions.values(), strict=True):
        if isinstance(axis, Labels) and (index := axis.index("")) != UNKNOWN_INDEX:
            values[rows & np.isnan(values)] = index


def _split_list_column(column: Column, space: Product) -> list[Column]:
    """Return a column per dimension of a column whose cells are whole states."""
    rank = len(space.shape)
    if rank == 1 and not _has_lists(column):
        return [column]
    lists = column.as_lists()
    lengths = pc.list_value_length(lists.array).fill_null(-1).to_numpy()
    if not len(lengths):
        return [lists.flatten_lists()] * rank
    column.reject_if_any(lengths != rank, f"is not {space}")
    return list(map(lists.get_list_element, range(rank)))


def _has_lists(column: Column) -> bool:
    first = column.array.drop_null()[:1].to_pylist()
    return bool(first) and (isinstance(first[0], list) or parse_list(str(first[0])) is not None)


def _read_coordinates(columns: list[Column], space: Product) -> Floats:
    by_axis = map(Column.to_axis_coordinates, columns, space.dimensions.values(), strict=True)
    return np.ascontiguousarray(np.array(list(by_axis)).T)


def _reject_invalid_cells(
    columns: list[Column], space: Product, coordinates: Floats, is_required: Bools
) -> None:
    """Raise for the first invalid cell, or missing cell of a required row, in reading order."""
    axes = list(space.dimensions.values())
    is_continuous = np.array([isinstance(axis, Continuous) for axis in axes])
    is_invalid = np.isinf(coordinates)
    if not is_continuous.all():
        is_invalid |= np.isnan(coordinates) & ~is_continuous & is_required[:, None]
    if is_invalid.any():
        row, axis = divmod(int(is_invalid.argmax()), len(axes))
        expected = "a finite number, or blank if missing" if is_continuous[axis] else axes[axis]
        columns[axis].reject_cell(row, f"is not {expected}")
