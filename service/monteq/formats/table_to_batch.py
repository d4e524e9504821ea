"""Conversion of a step table to a validated batch."""

from dataclasses import replace
from functools import reduce
from typing import Any, NoReturn

import numpy as np

from monteq.core.arrays import Bools, Floats, Ints
from monteq.core.batch import (
    FINAL_MISSING,
    FINAL_TERMINATED,
    Batch,
    compute_offsets,
    drop_if_all_false,
)
from monteq.core.batch_validation import BatchValidationError, BatchValidator
from monteq.core.columns import COLUMN_BY_FIELD, NUMERIC_STEP_COLUMNS, NumericStepColumn
from monteq.core.mdp import Mdp
from monteq.core.spaces import Labels, Product, Space, get_axes, get_binned_axes
from monteq.errors import InvalidInput
from monteq.formats.column import MISSING_INDEX, Column, unpack_booleans
from monteq.formats.coordinate_columns import read_final_coordinates, read_step_coordinates
from monteq.formats.layout_validation import reject_ambiguous_flags, validate_row_layout
from monteq.formats.step_table import StepTable

_DECISIONS_HINT = ". If each row is one decision, use `monteq import --rows decisions`"
_TRANSITIONS_HINT = ". If each row is one transition, use `monteq import --rows transitions`"


def convert_table_to_batch(table: StepTable, validator: BatchValidator, *, ended: bool) -> Batch:
    """Build and validate the batch. With `ended`, an episode that has no flag is terminated."""
    mdp = validator.mdp
    table, is_last = table.group_by_episode()
    offsets = np.flatnonzero(np.concatenate(([True], is_last)))
    space = _collect_open_states(table) if mdp.open else mdp.states
    measurements: dict[str, Floats] = {}
    if isinstance(space, Product) and not space.is_enumerable:
        measurements["states"] = read_step_coordinates(table, space)
        states: Ints = np.zeros(table.row_count, np.int32)
    else:
        states = _encode_elements(table, "state", space, mdp.state_description)
    actions, rewards = _encode_elements(table, "action", mdp.actions), table["reward"].to_floats()
    is_truncated = _find_truncated_rows(table, is_last, ended)
    finals = np.where(
        is_truncated.take(offsets[1:] - 1), np.int32(FINAL_MISSING), np.int32(FINAL_TERMINATED)
    )
    rows = _find_next_state_rows(table, is_truncated | ~is_last)
    if isinstance(space, Product) and not space.is_enumerable:
        has_final, measurements["finals"] = read_final_coordinates(
            table,
            space,
            measurements["states"],
            offsets,
            is_truncated,
            rows,
            validator.needs_final_states,
        )
        finals[has_final] = 0
    elif len(rows):
        _read_final_states(table, space, states, offsets, is_last, rows, finals)
    optional: dict[str, Any] = {
        step_column.field: _read_step_numbers(table, is_last, step_column)
        for step_column in NUMERIC_STEP_COLUMNS
    }
    optional["legal_offsets"], optional["legal_actions"] = _read_legal_actions(table, mdp.actions)
    optional["labels"] = space.labels if mdp.open and isinstance(space, Labels) else []
    optional["continued"] = _read_continued_flags(table, offsets)
    batch = Batch(offsets, states, actions, rewards, finals, **optional)
    try:
        validator.validate(batch)
    except BatchValidationError as error:
        _raise_input_error(error, table, batch)
    if mdp.measured_axes or mdp.binned_action_axes:
        batch = replace(batch, measurements=measurements | _read_binned_values(table, batch, mdp))
    if "terminated" not in table.roles:
        validate_row_layout(table, batch)
    return batch.normalize_labels() if mdp.open else batch


def _collect_open_states(table: StepTable) -> Labels:
    roles = ["state", *table.roles & {"next_state"}]
    return Labels.from_values(
        text for role in roles for text in table[role].to_dictionary()[0].to_pylist()
    )


def _get_columns_with_spaces(
    table: StepTable, role: str, space: Space
) -> list[tuple[Column, Space]]:
    spaces = [space] if role in table.roles else get_axes(space)
    return list(zip(table.get_element_columns(role), spaces, strict=True))


def _combine_coordinates(space: Space, coordinates: list[Ints]) -> Ints:
    if isinstance(space, Product) and len(coordinates) > 1:
        return space.combine(coordinates)
    return coordinates[0]


def _encode_elements(
    table: StepTable, role: str, space: Space, description: str | None = None
) -> Ints:
    is_singleton = (
        space.size == 1 and not get_binned_axes(space) and role not in table.header.string_roles
    )
    if is_singleton and not table.has_element_columns(role):
        return np.zeros(table.row_count, np.int32)
    coordinates = []
    for column, subspace in _get_columns_with_spaces(table, role, space):
        coordinates.append(indices := column.encode_elements(subspace))
        if indices.min() < 0:
            expected = description if description and subspace is space else subspace
            column.reject_if_any(indices < 0, f"is not {expected}")
    return _combine_coordinates(space, coordinates)


def _find_truncated_rows(table: StepTable, is_last: Bools, ended: bool) -> Bools:
    """Mark the last rows of truncated episodes. Precedence: `terminated`, `truncated`, `ended`."""
    if not ended and "terminated" not in table.roles:
        reject_ambiguous_flags(table.header, ", or set ended=true if no episode is truncated")
    is_truncated, undecided = np.zeros_like(is_last), is_last
    roles = [role for role in ("terminated", "truncated") if role in table.roles]
    for role in roles:
        is_true, is_false = (column := table[role]).to_boolean_masks()
        if (premature := is_true & ~is_last).any():
            detail = "comes before its episode's last row: give each episode a unique id, "
            detail += "or add a step column if the rows are out of order"
            column.reject_if_any(premature, detail + _DECISIONS_HINT * bool(is_true.all()))
        is_truncated |= undecided & (is_false if role == "terminated" else is_true)
        undecided = undecided & ~(is_true | is_false)
    if not ended and undecided.any():
        if not roles:
            hint = ": add terminated or truncated, or set ended=true if no episode is truncated"
            if 2 * np.count_nonzero(is_last) > len(is_last):
                synonyms = table.header.unrecognized_next_state_columns
                has_next_state = table.has_element_columns("next_state") or synonyms
                hint += _TRANSITIONS_HINT if has_next_state else _DECISIONS_HINT
            raise table.header.build_missing_column_error("terminated", hint)
        detail = "on an episode's last row does not say how it ends: write true or false"
        table[roles[0]].reject_if_any(undecided, detail)
    return is_truncated


def _find_next_state_rows(table: StepTable, is_relevant: Bools) -> Ints:
    """Return the relevant rows that have a non-null cell in a next-state column."""
    columns = (
        table.get_element_columns("next_state") if table.has_element_columns("next_state") else []
    )
    masks = [
        unpack_booleans(column.array.is_valid())
        for column in columns
        if column.array.null_count < table.row_count
    ]
    return np.flatnonzero(reduce(np.logical_or, masks) & is_relevant) if masks else np.empty(0, int)


def _read_final_states(
    table: StepTable,
    space: Space,
    states: Ints,
    offsets: Ints,
    is_last: Bools,
    rows: Ints,
    finals: Ints,
) -> None:
    """Check the next states in `rows`, and write those of episodes' last rows to `finals`."""
    columns = _get_columns_with_spaces(table, "next_state", space)
    coordinates = [column.take_rows(rows).encode_elements(subspace) for column, subspace in columns]
    is_filled = np.maximum.reduce(coordinates) != MISSING_INDEX
    rows, next_states = rows[is_filled], _combine_coordinates(space, coordinates)[is_filled]
    is_final = is_last[rows]
    if (mismatched := ~is_final & (next_states != states.take(rows + 1, mode="clip"))).any():
        table.reject_next_state(int(rows[mismatched.argmax()]))
    finals[np.searchsorted(offsets, rows[is_final], side="right") - 1] = next_states[is_final]


def _read_step_numbers(table: StepTable, is_last: Bools, step_column: NumericStepColumn) -> Floats:
    if (role := table.header.role_by_standard_column[step_column.column]) not in table.roles:
        return np.empty(0)
    values = (column := table[role]).to_floats()
    missing = np.isnan(values)
    if missing.all():
        return np.empty(0)
    if (changes := (missing[1:] != missing[:-1]) & ~is_last[:-1]).any():
        row = int(changes.argmax())
        detail = f"is not a {step_column.display_name}: give one for each step of the episode"
        column.reject_cell(row if missing[row] else row + 1, detail)
    return step_column.drop_if_all_default(
        np.where(missing, step_column.default, values) if missing.any() else values
    )


def _read_continued_flags(table: StepTable, offsets: Ints) -> Bools:
    if (role := table.header.role_by_standard_column["continued"]) not in table.roles:
        return np.empty(0, bool)
    flags, _ = (column := table[role]).to_boolean_masks()
    continued = flags[offsets[:-1]]
    detail = "is true, but not on its episode's first row, which decides"
    column.reject_if_any(flags & ~np.repeat(continued, np.diff(offsets)), detail)
    return drop_if_all_false(continued)


def _read_binned_values(table: StepTable, batch: Batch, mdp: Mdp) -> dict[str, Floats]:
    """Read the raw values of the binned dimensions. `batch` must already be validated."""

    def read_values(role: str, space: Space, rows: Ints | None = None) -> Floats:
        values = [
            (column if rows is None else column.take_rows(rows)).to_measurements(subspace)
            for column, subspace in _get_columns_with_spaces(table, role, space)
            if get_binned_axes(subspace)
        ]
        return np.hstack(values)

    measurements = {}
    if mdp.binned_axes and mdp.is_enumerable:
        measurements["states"] = read_values("state", mdp.states)
        measurements["finals"] = np.full((batch.episodes, len(mdp.binned_axes)), np.nan)
        if (has_final := batch.finals >= 0).any():
            measurements["finals"][has_final] = read_values(
                "next_state", mdp.states, batch.offsets[1:][has_final] - 1
            )
    if mdp.binned_action_axes:
        measurements["actions"] = read_values("action", mdp.actions)
        if len(batch.legal_actions):
            legal = table["legal_actions"].as_lists().flatten_lists()
            measurements["legal_actions"] = legal.to_measurements(mdp.actions)
    return measurements


def _read_legal_actions(table: StepTable, space: Space) -> tuple[Ints, Ints]:
    if "legal_actions" in table.roles:
        lengths, actions = (column := table["legal_actions"]).encode_element_lists(space)
        column.reject_if_any(lengths == 0, "lacks the action that was taken")
        if len(actions):
            return compute_offsets(np.maximum(lengths, 0)), actions
    return np.empty(0, np.int64), np.empty(0, np.int32)


def _raise_input_error(error: BatchValidationError, table: StepTable, batch: Batch) -> NoReturn:
    role = table.header.role_by_standard_column[COLUMN_BY_FIELD[error.field]]
    first, end = batch.offsets[error.episode : error.episode + 2].tolist()
    if error.step is not None:
        table.reject_element(role, first + error.step, error.detail)
    row = table.get_row_number(end - 1 if error.field == "final" else first)
    role = role if role in table.roles else (table.header.dimension_roles.get(role) or [role])[0]
    column = table.header.name_by_role.get(role, role)
    hint = f". {hint}" if (hint := table.header.suggest_column(role)) else ""
    raise InvalidInput(f"the episode {error.detail}{hint}", row=row, column=column)
