"""Conversion of JSON episodes to a batch, one field at a time, with no Python loop over steps."""

import math
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import attrgetter, iadd
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from monteq.core.arrays import Bools, Floats, Ints, to_floats
from monteq.core.batch import (
    FINAL_MISSING,
    FINAL_TERMINATED,
    Batch,
    compute_offsets,
    drop_if_all_false,
    locate_in_segments,
)
from monteq.core.batch_validation import BatchValidationError, BatchValidator
from monteq.core.columns import NUMERIC_STEP_COLUMNS, NumericStepColumn
from monteq.core.spaces import (
    Labels,
    Product,
    Range,
    Space,
    describe_mismatch,
    extract_measurements,
    get_axes,
    get_measured_axes,
    is_enumerable,
    mark_invalid_rows,
    to_coordinates,
)
from monteq.errors import InvalidInput, format_value
from monteq.formats.documents import format_json_pointer, parse_json
from monteq.formats.json_numbers import NULL_LENGTH, read_numbers
from monteq.formats.single_episode import RawEpisode, try_convert_episode


class _RequestBody(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    episodes: list[RawEpisode]


_SMALL_FIELD_BYTES = 100  # up to this size, decoding to Python objects is faster
_SMALL_BODY_BYTES = 2000
_BODY_DECODER = msgspec.json.Decoder(_RequestBody)
_NUMBERS_DECODER = msgspec.json.Decoder(list[list[float] | None])
_ELEMENTS_DECODER = msgspec.json.Decoder(list[list[Any] | None])


def read_episodes(body: bytes, validator: BatchValidator) -> Batch:
    """Parse and validate the body of `POST /episodes`."""
    try:
        episodes = _decode_json(_BODY_DECODER, body.removeprefix(BOM_UTF8)).episodes
        is_small = len(episodes) == 1 and len(body) <= _SMALL_BODY_BYTES
        batch = try_convert_episode(episodes[0], validator.mdp) if is_small else None
        batch = batch or _to_batch(episodes, validator)
        validator.validate(batch)
    except BatchValidationError as error:
        raise _to_input_error(error, episodes[error.episode], validator.mdp.states) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        # msgspec reports only a byte offset. The usual cause is a NaN, so locate its field.
        _reject_non_finite(parse_json(body), [])
        raise InvalidInput(f"the body is not JSON: {error}") from None
    return batch


def _decode_json[T](decoder: msgspec.json.Decoder[T], text: bytes, field: str | None = None) -> T:
    """Decode the request body or, given `field`, an array of that field of each episode."""
    try:
        return decoder.decode(text)
    except msgspec.ValidationError as error:
        detail, _, path = str(error).rpartition(" - at `$")
        if not detail:
            detail, path = path, ""
        segments = re.findall(r"\w+", path) + re.findall(r"field `(.*)`$", detail, re.DOTALL)
        if field:
            segments = ["episodes", *segments[:1], field, *segments[1:]]
        raise InvalidInput(detail[:300], format_json_pointer(segments)) from None


def _reject_non_finite(value: Any, path: list[int | str]) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        hint = ": write null for a missing value" * ("states" in path and math.isnan(value))
        raise InvalidInput(f"{value} is not a finite number{hint}", format_json_pointer(path))
    if isinstance(value, list | dict):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            _reject_non_finite(child, [*path, key])


def _to_batch(episodes: list[RawEpisode], validator: BatchValidator) -> Batch:
    if not episodes:
        raise InvalidInput("a batch needs at least one episode", "/episodes")
    mdp = validator.mdp
    lengths, rewards = _read_number_field(episodes, "rewards")
    _reject_if_any(lengths <= 0, "rewards", "an episode needs at least one step")
    validator.check_size(len(rewards))
    offsets = compute_offsets(lengths)
    optional: dict[str, Any] = {}
    if mdp.open:
        text = _join_raw_field(episodes, "states")
        counts, elements = _decode_lists(text, "states", _ELEMENTS_DECODER)
        space = Labels.from_values(elements)
        all_states, state_values, optional["labels"] = space.encode(elements), None, space.labels
    else:
        counts, all_states, state_values = _read_element_field(episodes, "states", mdp.states)
    final_counts, terminated = counts - lengths, ~_read_flags(episodes, "truncated")
    detail = "give one state for each reward, or one more with the final state"
    _reject_if_any(final_counts >> 1 != 0, "states", detail)
    states, finals = _split_final_states(all_states, offsets, final_counts, FINAL_MISSING)
    finals[terminated] = FINAL_TERMINATED
    measurements: dict[str, Floats | None] = {}
    if state_values is not None:
        measurements["states"], final_values = _split_final_states(
            state_values, offsets, final_counts, np.nan
        )
        measurements["finals"] = np.where(terminated[:, None], np.nan, final_values)
    actions, measurements["actions"] = _read_actions(episodes, lengths, mdp.actions)
    for step_column in NUMERIC_STEP_COLUMNS:
        optional[step_column.field] = _read_step_numbers(episodes, lengths, step_column)
    optional["legal_offsets"], optional["legal_actions"], measurements["legal_actions"] = (
        _read_legal_actions(episodes, lengths, mdp.actions)
    )
    optional["continued"] = drop_if_all_false(_read_flags(episodes, "continued"))
    optional["measurements"] = {
        name: rows for name, rows in measurements.items() if rows is not None
    }
    return Batch(offsets, states, actions, rewards, finals, **optional)


def _read_flags(episodes: list[RawEpisode], field: str) -> Bools:
    return np.fromiter(map(attrgetter(field), episodes), bool, len(episodes))


def _split_final_states(
    all_states: NDArray[Any], offsets: Ints, final_counts: Ints, fill_value: float
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return (step states, final states). `final_counts` is 1 per included final state, else 0."""
    finals = np.full((len(final_counts), *all_states.shape[1:]), fill_value, all_states.dtype)
    if len(all_states) == offsets[-1]:
        return all_states, finals
    with_final = final_counts.nonzero()[0]
    final_indices = offsets[with_final + 1] + np.arange(len(with_final))
    finals[with_final] = all_states[final_indices]
    is_step = np.ones(len(all_states), bool)
    is_step[final_indices] = False
    return all_states[is_step], finals


def _read_actions(
    episodes: list[RawEpisode], lengths: Ints, space: Space
) -> tuple[Ints, Floats | None]:
    counts, actions, numbers = _read_element_field(episodes, "actions", space)
    if space.size > 1 or numbers is not None:
        detail = "actions can be omitted only where the MDP has just one"
        _reject_if_any(counts == NULL_LENGTH, "actions", detail)
    return _expand_to_steps(actions, counts, lengths, "actions", 0), numbers


def _read_step_numbers(
    episodes: list[RawEpisode], lengths: Ints, step_column: NumericStepColumn
) -> Floats:
    counts, values = _read_number_field(episodes, step_column.argument)
    if counts[counts.argmax()] == NULL_LENGTH:
        return values
    return step_column.drop_if_all_default(
        _expand_to_steps(values, counts, lengths, step_column.argument, step_column.default)
    )


def _read_legal_actions(
    episodes: list[RawEpisode], lengths: Ints, space: Space
) -> tuple[Ints, Ints, Floats | None]:
    per_episode = list(map(attrgetter("legal_actions"), episodes))
    unreported = np.empty(0, np.int64), np.empty(0, np.int32), None
    if per_episode.count(None) == len(per_episode):
        return unreported
    counts, per_step = _flatten_lists(per_episode)
    sizes, actions = _flatten_lists(per_step)
    sizes = _expand_to_steps(sizes, counts, lengths, "legal_actions", NULL_LENGTH)
    if (empty := sizes == 0).any():
        episode, step = locate_in_segments(compute_offsets(lengths), int(empty.argmax()))
        raise BatchValidationError(
            "legal_actions", episode, step, "lacks the action that was taken"
        )
    if not actions:
        return unreported
    return compute_offsets(np.maximum(sizes, 0)), *_encode_elements(actions, space)


def _expand_to_steps(
    values: NDArray[Any], counts: Ints, lengths: Ints, field: str, fill_value: float
) -> NDArray[Any]:
    """Return one value per step, with `fill_value` for the episodes that lack `field`."""
    is_present = counts != NULL_LENGTH
    _reject_if_any(is_present & (counts != lengths), field, "give one entry for each reward")
    if is_present[is_present.argmin()]:
        return values
    expanded = np.full(lengths.sum(), fill_value, values.dtype)
    expanded[np.repeat(is_present, lengths)] = values
    return expanded


def _read_number_field(episodes: list[RawEpisode], field: str) -> tuple[Ints, Floats]:
    """Return each episode's length of `field`, and the concatenated values."""
    text = _join_raw_field(episodes, field)
    if parsed := read_numbers(text, len(episodes), rank=0, allow_booleans=False):
        return parsed.lengths, parsed.numbers
    counts, numbers = _decode_lists(text, field, _NUMBERS_DECODER)
    return counts, to_floats(numbers)


def _read_element_field(
    episodes: list[RawEpisode], field: str, space: Space
) -> tuple[Ints, Ints, Floats | None]:
    """Return each episode's length of `field`, the indices in `space`, and any measurements."""
    text = _join_raw_field(episodes, field)
    if (
        len(text) > _SMALL_FIELD_BYTES
        and is_enumerable(space)
        and (parsed := _try_read_integer_elements(text, len(episodes), space))
    ):
        return *parsed, None
    counts, elements = _decode_lists(text, field, _ELEMENTS_DECODER)
    return counts, *_encode_elements(elements, space)


def _encode_elements(elements: list[Any], space: Space) -> tuple[Ints, Floats | None]:
    if not is_enumerable(space):
        coordinates = to_coordinates(space, elements)
        return mark_invalid_rows(coordinates), coordinates
    indices = space.encode(elements)
    if not get_measured_axes(space):
        return indices, None
    return indices, extract_measurements(space, elements, indices)


def _try_read_integer_elements(
    text: bytes, episode_count: int, space: Space
) -> tuple[Ints, Ints] | None:
    axes = get_axes(space)
    ranges = [axis for axis in axes if isinstance(axis, Range)]
    rank = len(axes) if isinstance(space, Product) else 0
    parsed = ranges == axes and read_numbers(text, episode_count, rank, allow_booleans=True)
    if not parsed:
        return None
    numbers = parsed.numbers.astype(np.int64) if parsed.all_integers else parsed.numbers
    coordinates = [
        axis.encode_numbers(numbers[index :: len(axes)]) for index, axis in enumerate(ranges)
    ]
    indices = space.combine(coordinates) if isinstance(space, Product) else coordinates[0]
    return parsed.lengths, indices


def _join_raw_field(episodes: list[RawEpisode], field: str) -> bytes:
    return b",".join(map(attrgetter(field), episodes))


def _decode_lists(
    text: bytes, field: str, decoder: msgspec.json.Decoder[Any]
) -> tuple[Ints, list[Any]]:
    return _flatten_lists(_decode_json(decoder, b"[%b]" % text, field))


def _flatten_lists(lists: Sequence[Any]) -> tuple[Ints, list[Any]]:
    """Return each list's length (NULL_LENGTH for None), and the concatenated items."""
    counts: Iterable[int] = map(len, lists)
    if None in lists:
        counts = (NULL_LENGTH if items is None else len(items) for items in lists)
    return np.fromiter(counts, np.int64, len(lists)), reduce(iadd, filter(None, lists), [])


def _reject_if_any(invalid: Bools, field: str, detail: str) -> None:
    if invalid[episode := invalid.argmax()]:
        raise InvalidInput(detail, f"/episodes/{episode}/{field}")


def _to_input_error(
    error: BatchValidationError, episode: RawEpisode, states: Space
) -> InvalidInput:
    field = "states" if error.field == "final" else error.field
    pointer = f"/episodes/{error.episode}/{field}"
    if error.step is None:
        return InvalidInput(f"the episode {error.detail}", pointer)
    step, raw = error.step + (error.field == "final"), getattr(episode, field)
    values = msgspec.json.decode(raw) if isinstance(raw, msgspec.Raw) else raw
    detail = error.detail
    if field == "states" and not is_enumerable(states):
        detail = describe_mismatch(states, values[step])
    return InvalidInput(f"{format_value(values[step])} {detail}", f"{pointer}/{step}")
