"""Reader for JSON Lines: one object per step, or RLlib's one object of lists per run of steps.

pyarrow parses homogeneous blocks, using a schema inferred from earlier lines: its own inference
would turn date-like labels into timestamps. It rejects a state such as [14, 3, true] and any field
whose type varies, so Python parses those blocks, into text columns.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.json
from pydantic_core import from_json

from monteq.core.mdp import OPEN_STATE_DESCRIPTION
from monteq.errors import InvalidInput, format_value
from monteq.formats.budget import ReadBudget
from monteq.formats.column_types import TEXT, to_text_array
from monteq.formats.header import ROW_NUMBER_COLUMN, Header
from monteq.formats.lines import find_line_starts, iter_line_blocks

_OBJECT_DECODER = msgspec.json.Decoder(dict[str, Any])
_SAMPLE_LINES = 100
_BYTES_PER_THREAD = 2**18  # pyarrow's unit of parallel work
_SCALAR_TYPES = {pa.null(), pa.bool_(), pa.int64(), pa.float64(), TEXT}


def read_json_lines(data: pa.Buffer, header: Header, budget: ReadBudget) -> Iterator[pa.Table]:
    first_row, schema = 1, None
    for block in iter_line_blocks(data, budget):
        if first_row == 1:
            with suppress(ValueError, RecursionError):
                sample = block.split(b"\n", _SAMPLE_LINES)[:-1]
                schema = _infer_schema(list(map(_OBJECT_DECODER.decode, sample)), header)
        if schema is not None and (table := _try_read_with_schema(block, schema)) is not None:
            name_by_role = header.select_column_names(table.column_names)
            columns = {role: table[name] for role, name in name_by_role.items()}
            row_numbers, first_row = np.arange(len(table)) + first_row, first_row + len(table)
        else:
            lines = block.splitlines()
            nonblank_rows = [row for row, line in enumerate(lines, first_row) if line.strip()]
            records = _parse_records(
                [lines[row - first_row] for row in nonblank_rows], nonblank_rows
            )
            first_row += len(lines)
            columns, row_numbers = _to_text_columns(records, nonblank_rows, header)
            schema = _infer_schema(records[:: len(records) // _SAMPLE_LINES + 1], header)
        budget.consume(row_count=len(row_numbers), byte_count=4 * len(row_numbers) * len(columns))
        if len(row_numbers):
            yield pa.table([*columns.values(), row_numbers], [*columns, ROW_NUMBER_COLUMN])


def _infer_schema(records: list[dict[str, Any]], header: Header) -> pa.Schema | None:
    """Infer the field types, or return None if pyarrow would parse them differently from Python."""
    try:
        field_types = {field.name: field.type for field in pa.infer_type(records or [{}])}
    except pa.ArrowException, OverflowError:
        return None
    name_by_role = header.select_column_names(list(field_types))
    for role, name in name_by_role.items():
        # The sampled lines may contain only nulls, or only integers.
        if field_types[name] == pa.null():
            field_types[name] = field_types[name_by_role.get(role.removeprefix("next_"), name)]
        if role in header.number_roles and field_types[name] in (pa.null(), pa.int64()):
            field_types[name] = pa.float64()
        item_type = field_types[name]
        while pa.types.is_list(item_type) and role != "episode":
            item_type = item_type.value_type
        is_invalid_string = role in header.string_roles and field_types[name] != TEXT
        if item_type not in _SCALAR_TYPES or is_invalid_string:
            return None
    return pa.schema(field_types)


def _try_read_with_schema(block: bytes, schema: pa.Schema) -> pa.Table | None:
    """Parse `block` with pyarrow, or return None unless each line is one object of `schema`."""
    text = np.frombuffer(block, np.uint8)
    starts = find_line_starts(text)
    # An omitted field still takes memory in its column, so bound objects times fields.
    field_count = sum(1 + str(field_type).count(":") for field_type in schema.types)
    object_count = np.count_nonzero(text == ord("{"))
    if (text[starts] != ord("{")).any() or object_count * field_count > len(block):
        return None
    max_line_length = np.diff(starts, append=len(block)).max()  # a pyarrow block must fit a line
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(block_size=max(_BYTES_PER_THREAD, 2 * int(max_line_length))),
            pyarrow.json.ParseOptions(schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)
    except pa.ArrowException:
        return None
    return table if len(table) == len(starts) else None


def _parse_records(lines: list[bytes], row_numbers: list[int]) -> list[dict[str, Any]]:
    with suppress(ValueError, RecursionError):  # an error to locate, or a NaN
        return list(map(_OBJECT_DECODER.decode, lines))
    return list(map(_parse_record, lines, row_numbers, strict=True))


def _parse_record(line: bytes, row: int) -> dict[str, Any]:
    try:
        record = from_json(line)
    except ValueError as error:
        cause = str(error).replace("line 1 column", "character")
        detail = f"the line is not JSON ({cause}): write one object per line"
        raise InvalidInput(detail, row=row) from None
    if not isinstance(record, dict):
        raise InvalidInput("the line is not a JSON object: write one object per line", row=row)
    return record


def _to_text_columns(
    records: list[dict[str, Any]], row_numbers: list[int], header: Header
) -> tuple[dict[str, pa.Array], Any]:
    names = list(dict.fromkeys(chain.from_iterable(records)))
    columns = {
        role: list(map(dict.get, records, repeat(name)))
        for role, name in header.select_column_names(names).items()
    }
    if list in map(type, columns.get("episode", ())):
        columns, row_numbers = _flatten_list_records(columns, row_numbers, header)
    for role in columns:
        _check_value_types(columns, role, row_numbers, header)
    return {role: to_text_array(values) for role, values in columns.items()}, np.array(row_numbers)


def _flatten_list_records(
    columns: dict[str, list[Any]], row_numbers: list[int], header: Header
) -> tuple[dict[str, list[Any]], list[int]]:
    """Expand records that hold a list in every field to one row per step."""
    lengths = [len(ids) if isinstance(ids, list) else 1 for ids in columns["episode"]]
    for role, lists in columns.items():
        for row, length, values in zip(row_numbers, lengths, lists, strict=True):
            if not isinstance(values, list) or len(values) != length:
                detail = f"expected a list of {length} values, one per step of the line"
                if isinstance(values, str) and role.endswith("state"):
                    detail = "compressed observations are pickles, which are never read: "
                    detail += "write them with output_compress_columns=[]"
                raise InvalidInput(detail, row=row, column=header.name_by_role[role])
    flat = {role: list(chain.from_iterable(lists)) for role, lists in columns.items()}
    return flat, np.repeat(row_numbers, lengths).tolist()


def _check_value_types(
    columns: dict[str, list[Any]], role: str, row_numbers: list[int], header: Header
) -> None:
    """Reject objects, and non-strings as open states: cast to text, they would pass as labels."""
    values = columns[role]
    invalid_types: set[type] = {dict}
    detail = "is an object: give each of its fields as a column, or as an array's item"
    if role in header.string_roles:
        invalid_types, detail = {dict, list, bool, int, float}, f"is not {OPEN_STATE_DESCRIPTION}"
    if invalid_types.isdisjoint(map(type, values)):
        return
    terminated = columns.get("terminated") if role == "next_state" else None
    for index, value in enumerate(values):
        is_unused = terminated and terminated[index] == 1
        if type(value) in invalid_types and value == value and not is_unused:  # NaN means missing
            row, name = row_numbers[index], header.name_by_role[role]
            raise InvalidInput(f"{format_value(value)} {detail}", row=row, column=name)
