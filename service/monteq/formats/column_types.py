"""Validation of Arrow arrays, and normalization to the few types that `Column` supports."""

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from contextlib import suppress
from types import NoneType
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from monteq.errors import InvalidInput
from monteq.formats.budget import ReadBudget
from monteq.formats.header import TIME_COLUMN, Header

TEXT = pa.string()
DICTIONARY_TEXT = pa.dictionary(pa.int32(), TEXT)
_BINARY_TYPES = {pa.binary(), pa.large_binary()}
_TEXT_CASTABLE_TYPES = {TEXT, pa.null(), pa.date32(), pa.large_string(), *_BINARY_TYPES}
_LIST_TYPE_IDS = {pa.list_(TEXT).id, pa.large_list(TEXT).id, pa.list_(TEXT, 1).id}
_VIEW_TYPES = {pa.string_view(), pa.binary_view()}
# These roles are needed without dictionary encoding, so they are decoded and budgeted here.
_DECODED_ROLES = ("episode", "step", "legal_actions", TIME_COLUMN)
_MAX_NESTING_DEPTH = 3  # an RLlib line, a step's legal actions, an action's dimensions


def build_normalized_table(
    columns: dict[str, pa.Array], header: Header, budget: ReadBudget
) -> pa.Table:
    """Normalize `columns` to numbers, booleans, strings, string dictionaries and lists of those."""
    arrays = []
    for role, array in columns.items():
        try:
            _validate_array(array, budget)
            arrays.append(_normalize_array(array, budget, decode=role in _DECODED_ROLES))
        except pa.ArrowException as error:
            detail = f"the column cannot be read: {str(error)[:200]!r}"
            raise InvalidInput(detail, column=header.name_by_role[role]) from None
    return pa.Table.from_arrays(arrays, list(columns))


def concatenate_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Concatenate `tables`. A column whose type differs between them is cast to text."""
    types_by_name = defaultdict(set)
    for schema in {table.schema for table in tables}:
        for field in schema:
            types_by_name[field.name].add(field.type)
    mixed_names = {
        name for name, column_types in types_by_name.items() if len(column_types - {pa.null()}) > 1
    }
    return pa.concat_tables(
        [cast_columns_to_text(table, mixed_names) for table in tables], promote_options="default"
    ).combine_chunks()


def cast_columns_to_text(table: pa.Table, names: Container[str]) -> pa.Table:
    """Cast the columns in `names` to text, skipping those that `table` lacks."""
    for index, name in enumerate(table.column_names):
        if name in names:
            column = table.column(index)
            text = to_text_array(column.to_pylist()) if _is_list(column.type) else column.cast(TEXT)
            table = table.set_column(index, name, text)
    return table


def to_text_array(values: list[Any]) -> pa.Array:
    """Convert to a string array: strings unchanged, NaN as null, and other values as JSON."""
    if set(map(type, values)) <= {int, NoneType}:
        with suppress(OverflowError):
            return pa.array(values, pa.int64()).cast(TEXT)
    return pa.array(map(_to_text, values), TEXT, size=len(values))


def _to_text(value: Any) -> str | bytes | None:
    if isinstance(value, float):
        return None if math.isnan(value) else repr(value)
    return value if value is None or isinstance(value, str) else msgspec.json.encode(value)


def _validate_array(array: pa.Array, budget: ReadBudget) -> None:
    """Run full validation, which alone finds corrupt offsets.

    Dictionary indices are bounds-checked with numpy instead, which is faster.
    """
    array.validate()
    _consume_view_budget(array, budget)
    if types.is_dictionary(array.type):
        array.dictionary.validate(full=True)
        (indices := array.indices).validate(full=True)
        if len(indices) and not indices.null_count:
            codes = indices.to_numpy()
            if codes.min() >= 0 and codes.max() < len(array.dictionary):
                return
    array.validate(full=True)


def _consume_view_budget(array: pa.Array, budget: ReadBudget, depth: int = 0) -> None:
    """Charge `budget` for the total length of string views.

    All views may reference one long string, and even validation reads it once per view.
    """
    data_type = array.type
    if types.is_primitive(data_type):
        return
    if depth > _MAX_NESTING_DEPTH + 1:
        raise pa.ArrowInvalid("its type is nested too deeply")
    if data_type in _VIEW_TYPES and len(array):
        views = np.frombuffer(array.buffers()[1], "<u4", 4 * (array.offset + len(array)))
        budget.consume(byte_count=int(views[4 * array.offset :: 4].sum(dtype=np.int64)))
    elif isinstance(data_type, pa.BaseExtensionType):
        _consume_view_budget(array.storage, budget, depth + 1)
    elif types.is_dictionary(data_type):
        _consume_view_budget(array.dictionary, budget, depth + 1)
    elif _is_list(data_type) or types.is_run_end_encoded(data_type):
        _consume_view_budget(array.values, budget, depth + 1)
    elif data_type.num_fields:
        raise pa.ArrowInvalid(f"its type {data_type} is not supported")


def _is_list(data_type: pa.DataType) -> bool:
    return data_type.id in _LIST_TYPE_IDS


def _normalize_array(array: pa.Array, budget: ReadBudget, *, decode: bool = False) -> pa.Array:
    data_type = array.type
    if types.is_float16(data_type):
        return array.cast(pa.float32())
    if types.is_integer(data_type) or types.is_floating(data_type) or types.is_boolean(data_type):
        return array
    if types.is_temporal(data_type) and not types.is_interval(data_type) and decode:
        # Used only for ordering.
        return array.view(pa.int64() if data_type.bit_width == 64 else pa.int32())
    if data_type in _TEXT_CASTABLE_TYPES or data_type in _VIEW_TYPES:
        return array.cast(TEXT)
    if types.is_decimal(data_type):  # Arrow formats a zero with a large scale as 0E-10
        return pc.replace_substring_regex(array.cast(TEXT), r"^0E.*", "0")
    if isinstance(data_type, pa.BaseExtensionType):
        return _normalize_array(array.storage, budget, decode=decode)
    if types.is_fixed_size_binary(data_type) and decode:  # a UUID
        return pa.array([value and value.hex() for value in array.to_pylist()], TEXT)
    if types.is_dictionary(data_type):
        return _normalize_dictionary(array.indices, array.dictionary, budget, decode)
    if types.is_run_end_encoded(data_type):
        rows = np.arange(array.offset, array.offset + len(array))
        runs = np.searchsorted(array.run_ends.to_numpy(), rows, side="right")
        return _normalize_dictionary(pa.array(runs), array.values, budget, decode)
    if _is_list(data_type):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        budget.consume(byte_count=8 * int(lengths.sum()))
        offsets = pa.array(np.append(0, lengths.cumsum()), pa.int32())
        values = _normalize_array(array.flatten(), budget)
        return pa.ListArray.from_arrays(offsets, values, mask=array.is_null())
    raise pa.ArrowInvalid(f"its type {data_type} is not supported")


def _cast_to_int32(indices: pa.Array) -> pa.Array:
    """Widen dictionary indices, which could overflow when dictionaries are concatenated."""
    if indices.null_count:
        return indices.cast(pa.int32())
    return pa.array(indices.to_numpy().astype(np.int32, copy=False))


def _normalize_dictionary(
    indices: pa.Array, values: pa.Array, budget: ReadBudget, decode: bool
) -> pa.Array:
    values = _normalize_array(values, budget, decode=decode)
    if values.type == DICTIONARY_TEXT or types.is_list(values.type):
        raise pa.ArrowInvalid(f"dictionary or run-end encoding of {values.type} is not supported")
    if len(values) > len(indices):
        reencoded = indices.dictionary_encode()
        indices, values = reencoded.indices, values.take(reencoded.dictionary)
    if values.type == TEXT and not decode and not values.null_count:
        return pa.DictionaryArray.from_arrays(_cast_to_int32(indices), values, safe=False)
    if values.type == TEXT:
        budget.consume(byte_count=pc.sum(pc.binary_length(values).take(indices)).as_py() or 0)
    return values.take(indices)
