"""Conversion of concatenated episode arrays to a `Batch`, and of a `Batch` to JSON episodes."""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monteq.client.connection import JsonObject
from monteq.client.tables import Element
from monteq.core.arrays import Bools, Floats, Ints
from monteq.core.batch import (
    FINAL_MISSING,
    FINAL_TERMINATED,
    Batch,
    compute_offsets,
    drop_if_all_false,
)
from monteq.core.columns import NUMERIC_STEP_COLUMNS
from monteq.core.coordinates import compute_coordinates, decode_coordinates
from monteq.core.mdp import Mdp
from monteq.core.spaces import (
    UNKNOWN_INDEX,
    Bins,
    Labels,
    Product,
    Range,
    Space,
    decode_or_none,
    describe_mismatch,
    extract_measurements,
    get_measured_axes,
    is_enumerable,
    mark_invalid_rows,
    to_coordinates,
)
from monteq.errors import InvalidInput, format_value

type ColumnLike = NDArray[Any] | Sequence[Any]
_STEP_COLUMNS_BY_ARGUMENT = {column.argument: column for column in NUMERIC_STEP_COLUMNS}


def build_batch_from_arrays(
    mdp: Mdp,
    *,
    lengths: ColumnLike,
    states: ColumnLike,
    actions: ColumnLike | None,
    rewards: ColumnLike,
    legal_actions: ColumnLike | None = None,
    truncated: ColumnLike | None = None,
    final_states: ColumnLike | None = None,
    continued: ColumnLike | None = None,
    **numeric_columns: ColumnLike | None,
) -> Batch:
    """Build a batch, validating shapes and space membership. The service validates the rest.

    The keys of `numeric_columns` are `NumericStepColumn.argument` names.
    """
    offsets = compute_offsets(_parse_lengths(lengths))
    step_count, episode_count = int(offsets[-1]), len(lengths)
    if actions is None and mdp.actions.size > 1:
        raise InvalidInput(f"is required, as the MDP has {mdp.actions.size:,} actions", "/actions")
    by_step = {"states": states, "actions": actions, "rewards": rewards}
    _check_lengths(step_count, "step", **by_step, legal_actions=legal_actions, **numeric_columns)
    by_episode = {"truncated": truncated, "final_states": final_states, "continued": continued}
    _check_lengths(episode_count, "episode", **by_episode)

    is_truncated = _parse_flags(truncated, "truncated", episode_count)
    state_space = mdp.states
    fields: dict[str, Any] = {
        "continued": drop_if_all_false(_parse_flags(continued, "continued", episode_count))
    }
    if mdp.open:
        state_space = Labels.from_values(
            chain(to_list(states), () if final_states is None else final_states)
        )
        fields["labels"] = state_space.labels
    inputs = {"states": (state_space, states)}
    fields["states"] = _encode_and_validate(state_space, states, "states", mdp.state_description)
    fields["finals"] = np.where(is_truncated, np.int32(FINAL_MISSING), np.int32(FINAL_TERMINATED))
    if final_states is not None and is_truncated.any():
        inputs["finals"] = state_space, final_states
        fields["finals"][is_truncated] = _encode_and_validate(
            state_space, final_states, "final_states", mdp.state_description, is_truncated
        )[is_truncated]
    fields["actions"] = np.zeros(step_count, np.int32)
    if actions is not None:
        inputs["actions"] = mdp.actions, actions
        fields["actions"] = _encode_and_validate(mdp.actions, actions, "actions", str(mdp.actions))
    for argument, values in numeric_columns.items():
        if values is not None:
            column = _STEP_COLUMNS_BY_ARGUMENT[argument]
            fields[column.field] = column.drop_if_all_default(_parse_floats(values, argument))
    if legal_actions is not None:
        counts, fields["legal_actions"] = _encode_legal_actions(mdp.actions, legal_actions)
        fields["legal_offsets"] = compute_offsets(counts)
        if mdp.binned_action_axes and not isinstance(legal_actions, np.ndarray):
            inputs["legal_actions"] = mdp.actions, list(chain.from_iterable(legal_actions))
    measurements = {
        name: extract_measurements(space, elements, fields[name])
        for name, (space, elements) in inputs.items()
        if get_measured_axes(space)
    }
    return Batch(
        offsets, rewards=_parse_floats(rewards, "rewards"), measurements=measurements, **fields
    )


def convert_batch_to_episodes(batch: Batch, mdp: Mdp) -> Iterator[JsonObject]:
    """Yield JSON episodes that the service stores exactly as it stores `batch` sent as Arrow."""
    state_space = Labels(batch.labels) if mdp.open else mdp.states
    final_states = _decode_field(batch, "finals", state_space)
    columns = {
        "states": _decode_field(batch, "states", state_space),
        "actions": _decode_field(batch, "actions", mdp.actions),
        "rewards": batch.rewards.tolist(),
    }
    if len(batch.legal_offsets):
        actions = _decode_field(batch, "legal_actions", mdp.actions)
        spans = pairwise(batch.legal_offsets.tolist())
        columns["legal_actions"] = [actions[start:stop] or None for start, stop in spans]
    for index, (start, stop) in enumerate(pairwise(batch.offsets.tolist())):
        episode: JsonObject = {name: values[start:stop] for name, values in columns.items()}
        for column in NUMERIC_STEP_COLUMNS:
            values = getattr(batch, column.field)[start:stop]
            if len(values) and not np.isnan(values).all():
                episode[column.argument] = (
                    values.astype(int) if column.is_integer else values
                ).tolist()
        if batch.finals[index] != FINAL_TERMINATED:
            episode["truncated"] = True
        if final_states[index] is not None:
            episode["states"].append(final_states[index])
        if len(batch.continued) and batch.continued[index]:
            episode["continued"] = True
        yield episode


def to_list(column: ColumnLike) -> Sequence[Element]:
    return column.tolist() if isinstance(column, np.ndarray) else column


def _decode_field(batch: Batch, field: str, space: Space) -> list[Element]:
    """Decode indices to elements, with the measured values in place of bin midpoints."""
    indices = getattr(batch, field)
    if (largest := indices.max(initial=UNKNOWN_INDEX)) >= space.size:
        raise InvalidInput(f"expected indices below {space.size:,}, got {largest:,}", f"/{field}")
    if field not in batch.measurements:
        return decode_or_none(space, indices)
    coordinates = compute_coordinates(space, indices, batch.measurements[field])
    elements = iter(decode_coordinates(space, coordinates[indices >= 0]))
    return [next(elements) if index >= 0 else None for index in indices.tolist()]


def _parse_lengths(lengths: ColumnLike) -> Ints:
    array = np.asarray(lengths)
    if array.ndim != 1 or array.dtype.kind not in "iu" or not len(array) or array.min() < 1:
        detail = f"expected one positive integer per episode, got {format_value(lengths)}"
        raise InvalidInput(detail, "/lengths")
    return array.astype(np.int64, copy=False)


def _check_lengths(expected: int, unit: str, **columns: ColumnLike | None) -> None:
    for name, column in columns.items():
        if column is not None and len(column) != expected:
            detail = f"expected {expected:,} entries, one per {unit}, got {len(column):,}"
            raise InvalidInput(detail, f"/{name}")


def _parse_floats(column: ColumnLike, name: str) -> Floats:
    array = np.asarray(column)
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        raise InvalidInput(f"expected one number per step, got {format_value(column)}", f"/{name}")
    return np.ascontiguousarray(array, np.float64)


def _parse_flags(column: ColumnLike | None, name: str, episode_count: int) -> Bools:
    if column is None:
        return np.zeros(episode_count, bool)
    array = np.asarray(column)
    if array.ndim != 1 or array.dtype.kind not in "biu":
        raise InvalidInput(f"expected one bool per episode, got {format_value(column)}", f"/{name}")
    return array.astype(bool)


def _encode_and_validate(
    space: Space, elements: ColumnLike, name: str, expected: str, required: Bools | None = None
) -> Ints:
    indices = _encode_elements(space, elements)
    checked = indices if required is None else np.where(required, indices, 0)
    if checked[position := int(checked.argmin())] == UNKNOWN_INDEX:
        element = to_list(elements[position : position + 1])[0]
        mismatch = (
            f"is not {expected}" if is_enumerable(space) else describe_mismatch(space, element)
        )
        raise InvalidInput(f"{format_value(element)} {mismatch}", f"/{name}/{position}")
    return indices


def _encode_elements(space: Space, elements: ColumnLike) -> Ints:
    """Encode elements as indices, without converting a numeric array to a list."""
    if not is_enumerable(space):
        return mark_invalid_rows(to_coordinates(space, elements))
    if isinstance(elements, np.ndarray) and elements.dtype.kind in "biuf":
        if isinstance(space, Range | Bins) and elements.ndim == 1:
            return space.encode_numbers(elements)
        if isinstance(space, Product) and elements.shape[1:] == (len(space.shape),):
            return space.combine(
                list(map(_encode_elements, space.dimensions.values(), elements.T, strict=True))
            )
    return space.encode(to_list(elements))


def _encode_legal_actions(space: Space, legal_actions: ColumnLike) -> tuple[Ints, Ints]:
    """Return the number of legal actions at each step, and their concatenated indices."""
    if isinstance(legal_actions, np.ndarray):
        if legal_actions.dtype != bool or legal_actions.shape[1:] != (space.size,):
            raise InvalidInput(
                f"expected lists of actions or a boolean mask with {space.size} columns, got an "
                f"array of dtype {legal_actions.dtype} and shape {legal_actions.shape}",
                "/legal_actions",
            )
        return legal_actions.sum(axis=1), legal_actions.nonzero()[1].astype(np.int32)
    counts = np.fromiter(map(len, legal_actions), np.int64, len(legal_actions))
    actions = list(chain.from_iterable(legal_actions))
    indices = space.encode(actions)
    if len(indices) and indices[position := int(indices.argmin())] == UNKNOWN_INDEX:
        step = np.searchsorted(counts.cumsum(), position, side="right")
        detail = f"{format_value(actions[position])} is not {space}"
        raise InvalidInput(detail, f"/legal_actions/{step}")
    return counts, indices
