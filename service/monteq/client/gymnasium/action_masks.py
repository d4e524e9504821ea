"""Decodes an `action_mask`, in any form that Gymnasium's `Space.sample` accepts."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from monteq.client.gymnasium.spaces import iter_axes
from monteq.client.tables import Element
from monteq.errors import InvalidInput, format_value

MAX_CACHED_MASKS = 10_000
_MULTI_BINARY_VALUES = {0: (0,), 1: (1,), 2: (0, 1)}  # the legal values, by mask entry


def make_mask_decoder(space: Space[Any]) -> Callable[[Any], tuple[Element, ...] | None]:
    """Return a function from a mask, or None, to the legal actions. It runs at every step."""
    if not isinstance(space, spaces.Discrete):
        return lambda mask: (
            None if mask is None else _enumerate_combinations(*_decode_per_dimension(space, mask))
        )
    values = range(int(space.start), int(space.start) + int(space.n))
    cache: dict[object, tuple[int, ...]] = {}

    def decode_cached(mask: Any) -> tuple[int, ...] | None:
        if mask is None:
            return None
        key = mask.tobytes() if type(mask) is np.ndarray else tuple(mask)
        if key not in cache:
            if len(cache) >= MAX_CACHED_MASKS:
                cache.clear()
            cache[key] = _decode_mask(values, mask)
        return cache[key]

    return decode_cached


@lru_cache(256)
def _enumerate_combinations(*legal_values: tuple[int, ...]) -> tuple[Element, ...]:
    return tuple(product(*legal_values))


def _decode_per_dimension(space: Space[Any], mask: Any) -> Iterator[tuple[int, ...]]:
    """Yield the legal values of each dimension of the flattened space."""
    axes = list(iter_axes(space, "action"))
    ranges = [axis for axis in axes if isinstance(axis, range)]
    if len(ranges) < len(axes):
        raise InvalidInput("action_mask is not supported for continuous actions")
    if mask is None:
        yield from map(tuple, ranges)
    elif isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        if mask.keys() != space.keys():
            raise InvalidInput(
                f"action_mask must have the keys {format_value(list(space.keys()))}, "
                f"got {format_value(list(mask))}"
            )
        for key, subspace in space.items():
            yield from _decode_per_dimension(subspace, mask[key])
    elif isinstance(space, spaces.Tuple) and _get_sequence_length(mask) == len(space):
        for subspace, submask in zip(space, mask, strict=True):
            yield from _decode_per_dimension(subspace, submask)
    elif isinstance(space, spaces.MultiBinary) and np.shape(mask) == space.shape:
        if not set(entries := np.ravel(mask).tolist()) <= _MULTI_BINARY_VALUES.keys():
            raise InvalidInput(
                "a MultiBinary action_mask must contain only 0, 1 and 2 (either value)"
            )
        yield from map(_MULTI_BINARY_VALUES.__getitem__, entries)
    else:
        yield from map(_decode_mask, ranges, _split_mask(mask, ranges), strict=True)


def _split_mask(mask: Any, ranges: list[range]) -> list[Any]:
    """Split a nested or concatenated mask into one mask per range."""
    masks, sizes = list(_iter_leaf_masks(mask)), list(map(len, ranges))
    if len(masks) == 1 and len(ranges) > 1 and _get_sequence_length(masks[0]) == sum(sizes):
        return np.split(np.asarray(masks[0]), np.cumsum(sizes)[:-1])
    if len(masks) != len(ranges):
        raise InvalidInput(f"action_mask has {len(masks)} masks for {len(ranges)} dimensions")
    return masks


def _iter_leaf_masks(mask: Any) -> Iterator[Any]:
    if _get_sequence_length(mask) and _get_sequence_length(mask[0]) is not None:
        for submask in mask:
            yield from _iter_leaf_masks(submask)
    else:
        yield mask


def _get_sequence_length(mask: Any) -> int | None:
    is_sequence = isinstance(mask, list | tuple) or (isinstance(mask, np.ndarray) and mask.ndim)
    return len(mask) if is_sequence else None


def _decode_mask(values: range, mask: Any) -> tuple[int, ...]:
    if np.shape(mask) != (len(values),):
        raise InvalidInput(f"action_mask must have shape {(len(values),)}, got {np.shape(mask)}")
    return tuple((np.flatnonzero(mask) + values.start).tolist())
