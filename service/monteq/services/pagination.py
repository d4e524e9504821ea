"""Pagination of tables and lists, search among states, and limits on response size."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from pydantic_core import from_json
from sqlalchemy import Table

from monteq.core.arrays import Ints
from monteq.core.spaces import UNKNOWN_INDEX, FlatSpace, Labels, Product, Range, Space, get_axes
from monteq.errors import InvalidInput, TooLarge, format_value
from monteq.schemas.queries import ListQuery, PageQuery
from monteq.services.context import AppContext
from monteq.storage import catalog

DEFAULT_PAGE_CELLS = 100_000
MAX_PAGE_CELLS = 1_000_000
MAX_RESPONSE_ELEMENT_BYTES = 256 * 2**20  # for the states and actions that one response lists
SEARCH_CHUNK_SIZE = 16_384
_NUMBER_BYTES = 8
_SEARCH_POINTER = "/query/search"

type AxisIndices = range | Ints  # on one axis: an interval, or the labels that contain a substring


def paginate_states(
    query: PageQuery, state_count: int, action_count: int
) -> tuple[Ints, int | None]:
    """Return the page's state indices and the next page's offset."""
    stop = min(_get_page_end(query, action_count), state_count)
    states = np.arange(min(query.offset, stop), stop, dtype=np.int32)
    return states, stop if stop < state_count else None


def paginate_matches(
    query: PageQuery, chunks: Iterable[Ints], action_count: int
) -> tuple[Ints, int | None]:
    """Paginate the states in `chunks`, consuming only as many chunks as the page needs."""
    stop, match_count = _get_page_end(query, action_count), 0
    page: list[Ints] = [np.zeros(0, np.int32)]
    for chunk in chunks:
        if match_count + len(chunk) > query.offset:
            page.append(chunk[max(query.offset - match_count, 0) : stop - match_count])
        if (match_count := match_count + len(chunk)) > stop:
            break
    return np.concatenate(page), stop if match_count > stop else None


def _get_page_end(query: PageQuery, action_count: int) -> int:
    limit = min(query.limit or DEFAULT_PAGE_CELLS // action_count, MAX_PAGE_CELLS // action_count)
    return query.offset + max(limit, 1)


def paginate_catalog(
    context: AppContext, table: Table, query: ListQuery
) -> tuple[Sequence[catalog.Record], int | None]:
    with context.database.connect() as connection:
        rows = catalog.list_rows(connection, table, query.offset, query.limit + 1)
    return rows[: query.limit], query.offset + query.limit if len(rows) > query.limit else None


def estimate_element_bytes(space: Space, indices: Ints) -> int:
    """Estimate the serialized size of these elements of `space`."""
    coordinates = (
        np.unravel_index(indices, space.shape) if isinstance(space, Product) else [indices]
    )
    size = 0
    for axis, coordinate in zip(get_axes(space), coordinates, strict=True):
        if isinstance(axis, Labels):
            distinct, counts = np.unique(coordinate, return_counts=True)
            size += int(counts @ [len(label.encode()) for label in axis.decode(distinct)])
        size += _NUMBER_BYTES * len(coordinate)
    return size


def check_response_size(size: int, remedy: str) -> None:
    if size > MAX_RESPONSE_ELEMENT_BYTES:
        raise TooLarge(
            f"the response's states and actions would take {size:,} bytes, and the limit is "
            f"{MAX_RESPONSE_ELEMENT_BYTES:,} bytes: {remedy}"
        )


def check_row_size(actions: Space) -> None:
    """Check that the smallest page, which is one state with all its actions, is within limits."""
    if actions.size > MAX_PAGE_CELLS:
        raise TooLarge(
            f"a page may have {MAX_PAGE_CELLS:,} cells, and a single state has {actions.size:,} "
            "actions: use `act`"
        )
    if not isinstance(actions, Range):
        check_response_size(estimate_element_bytes(actions, np.arange(actions.size)), "use `act`")


def iter_matching_states(
    space: Space, search: str | None, display_space: Space | None = None
) -> Iterator[Ints]:
    """Yield chunks of matching state indices in table order, but exact label matches first.

    `search` refers to `display_space` if given. A bare integer still matches that state.
    """
    if search is None:
        return _iter_index_chunks(range(space.size))
    searched = display_space or space
    if isinstance(searched, Labels):
        return _iter_index_chunks(_find_labels_containing(searched, search))
    try:
        pattern = from_json(search)
    except ValueError:
        detail = f"{format_value(search)} is not JSON: search for {searched}"
        raise InvalidInput(detail, _SEARCH_POINTER) from None
    if not isinstance(searched, Product):
        return _iter_index_chunks(_parse_index_range(searched, pattern))
    if isinstance(space, Range) and isinstance(pattern, int):
        return _iter_index_chunks(_parse_index_range(space, pattern))
    if not isinstance(pattern, list) or len(pattern) != len(searched.shape):
        detail = f"{format_value(search)} is not {searched}, with null as a wildcard"
        raise InvalidInput(detail, _SEARCH_POINTER)
    axis_indices = list(map(_match_axis, searched.dimensions.values(), pattern, strict=True))
    return _iter_product_indices(searched, axis_indices)


def _match_axis(axis: FlatSpace, pattern: Any) -> AxisIndices:
    match axis, pattern:
        case Labels() as labels, {"contains": str(text), **other_keys} if not other_keys:
            return _find_labels_containing(labels, text)
    return _parse_index_range(axis, pattern)


def _parse_index_range(axis: FlatSpace, pattern: Any) -> range:
    """Parse null, an element, or [first, last]."""
    if pattern is None:
        return range(axis.size)
    if isinstance(pattern, list) and len(pattern) == 2:
        first = _parse_range_bound(axis, pattern[0], 0)
        last = _parse_range_bound(axis, pattern[1], axis.size - 1)
        return range(max(first, 0), min(last + 1, axis.size))
    index = _get_element_index(axis, pattern)
    return range(index, index + 1)


def _parse_range_bound(axis: FlatSpace, bound: Any, default_index: int) -> int:
    """Return the index of a bound. An integer bound may lie outside the axis."""
    if bound is None:
        return default_index
    if isinstance(axis, Range) and isinstance(bound, int):
        return bound - axis.start
    return _get_element_index(axis, bound)


def _get_element_index(axis: FlatSpace, element: Any) -> int:
    if (index := axis.index(element)) == UNKNOWN_INDEX:
        raise InvalidInput(f"{format_value(element)} is not {axis}", _SEARCH_POINTER)
    return index


def _find_labels_containing(axis: Labels, text: str) -> Ints:
    """Return the exact match first, then case-insensitive matches, then substring matches."""
    labels, substring = axis.labels, text.strip().casefold()
    matches = [index for index, label in enumerate(labels) if substring in label.casefold()]
    matches.sort(key=lambda index: (labels[index] != text, labels[index].casefold() != substring))
    return np.array(matches, np.int32)


def _iter_index_chunks(indices: AxisIndices) -> Iterator[Ints]:
    for start in range(0, len(indices), SEARCH_CHUNK_SIZE):
        stop = min(start + SEARCH_CHUNK_SIZE, len(indices))
        yield _take_indices(indices, np.arange(start, stop, dtype=np.int32))


def _take_indices(indices: AxisIndices, positions: Ints) -> Ints:
    return positions + indices.start if isinstance(indices, range) else indices[positions]


def _iter_product_indices(space: Product, axis_indices: list[AxisIndices]) -> Iterator[Ints]:
    # Axes searched by substring vary slowest, so that their exact matches come first.
    axes = sorted(range(len(axis_indices)), key=lambda axis: isinstance(axis_indices[axis], range))
    shape = [len(axis_indices[axis]) for axis in axes]
    for chunk in _iter_index_chunks(range(math.prod(shape))):
        positions = dict(zip(axes, np.unravel_index(chunk, shape), strict=True))
        yield space.combine(
            [_take_indices(indices, positions[axis]) for axis, indices in enumerate(axis_indices)]
        )
