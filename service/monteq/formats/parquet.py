"""Reader for Parquet. Only the columns that have a role are read.

The footer may understate sizes, so they are read from the page headers. pyarrow does not expose
those, and its `RowGroupMetaData.column` aborts the process on a corrupt footer. Field numbers are
those of parquet.thrift.
"""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from monteq.formats.budget import CHUNK_ROWS, ReadBudget, limit_row_count
from monteq.formats.column_types import build_normalized_table
from monteq.formats.header import Header
from monteq.formats.thrift import I32, I64, LIST, STRUCT, StructFields, ThriftReader

_MIN_PAGE_BYTES = 4096  # minimum charge, which bounds the number of tiny pages
_FOOTER_EXPANSION_FACTOR = 100  # parsed size / serialized size
_PHYSICAL_TYPE_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}
_DELTA_ENCODINGS = (6, 7)
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_HEADER_FIELD_BY_PAGE_TYPE = {_DATA_PAGE: 5, _DICTIONARY_PAGE: 7, _DATA_PAGE_V2: 8}


class _PageHeader(NamedTuple):
    uncompressed_size: int
    value_count: int
    encoding: int | None


def read_parquet(data: pa.Buffer, header: Header, budget: ReadBudget) -> Iterator[pa.Table]:
    buffer = memoryview(data).cast("B")
    if bytes(buffer[-4:]) != b"PAR1":
        raise ValueError("it has no Parquet footer, so it may be truncated or encrypted")
    footer_start = len(buffer) - 8 - int.from_bytes(buffer[-8:-4], "little")
    footer = ThriftReader(buffer, footer_start)
    budget.consume(byte_count=(len(buffer) - footer_start) * _FOOTER_EXPANSION_FACTOR)
    file = pq.ParquetFile(data)
    row_groups, row_count = footer.read_struct()[4, LIST], file.metadata.num_rows
    budget.check_row_count(row_count)

    schema = file.schema_arrow  # rebuilt on each access
    name_by_role = header.select_column_names(schema.names)
    if not name_by_role:
        raise header.build_missing_column_error("episode")
    for name in name_by_role.values():
        values_per_null = _count_values_per_null(schema.field(name).type)
        budget.consume(byte_count=8 * row_count * values_per_null)
    prefixes = tuple(f"{name}." for name in name_by_role.values())
    leaves = {
        index: leaf
        for index, leaf in enumerate(file.schema)
        if f"{leaf.path}.".startswith(prefixes)
    }
    dictionary_columns, chunk_rows = _consume_page_budget(buffer, row_groups, leaves, budget)
    file = pq.ParquetFile(
        data,
        metadata=file.metadata,
        read_dictionary=dictionary_columns,
        pre_buffer=False,
        page_checksum_verification=True,
    )
    rows_read = 0
    for group in range(file.num_row_groups):
        for batch in file.iter_batches(
            chunk_rows, [group], name_by_role.values(), use_threads=False
        ):
            columns = {role: batch.column(name) for role, name in name_by_role.items()}
            text_bytes = sum(map(_count_text_bytes, columns.values()))
            budget.consume(row_count=batch.num_rows, byte_count=text_bytes)
            yield build_normalized_table(columns, header, budget)
            rows_read += batch.num_rows
            budget.report_progress(rows_read / max(row_count, rows_read, 1))
    if rows_read != row_count:
        raise ValueError(f"its footer declares {row_count:,} rows, and it has {rows_read:,}")


def _count_values_per_null(data_type: pa.DataType) -> int:
    """Count the values that one null allocates in a type with fixed-size lists."""
    data_type = getattr(data_type, "storage_type", data_type)
    fields = map(data_type.field, range(data_type.num_fields))
    child_count = sum(_count_values_per_null(field.type) for field in fields)
    if pa.types.is_fixed_size_list(data_type):
        return int(data_type.list_size * max(child_count, 1))
    return child_count


def _count_text_bytes(array: pa.Array) -> int:
    """Count the bytes that page sizes do not cover: each chunk has its own dictionary copy."""
    if pa.types.is_dictionary(array.type):
        return int(array.dictionary.nbytes)
    return 0 if pa.types.is_primitive(array.type) else int(array.nbytes)


def _consume_page_budget(
    buffer: memoryview,
    row_groups: list[StructFields],
    leaves: dict[int, pq.ColumnSchema],
    budget: ReadBudget,
) -> tuple[list[int], int]:
    """Charge `budget` for all pages. Return (columns to read as dictionaries, rows per chunk)."""
    dictionary_columns, max_row_bytes = [], 1
    for index, leaf in leaves.items():
        width = _PHYSICAL_TYPE_WIDTHS.get(leaf.physical_type) or max(leaf.length, 8)
        pages = []
        for group in row_groups:
            for page in _iter_page_headers(buffer, group[1, LIST][index][3, STRUCT]):
                size = max(page.uncompressed_size, page.value_count * width, _MIN_PAGE_BYTES)
                budget.consume(byte_count=size)
                pages.append(page)
                if len(pages) % 16 == 0:
                    budget.report_progress(0)
        if leaf.physical_type != "BYTE_ARRAY":
            continue
        if not any(page.encoding in _DELTA_ENCODINGS for page in pages):
            dictionary_columns.append(index)
            continue
        # pyarrow materializes delta-encoded strings, and each can be as long as the largest page.
        max_page_bytes = max(page.uncompressed_size for page in pages)
        if leaf.max_repetition_level:  # one row can hold all the values
            budget.consume(byte_count=max_page_bytes * sum(page.value_count for page in pages))
        max_row_bytes += max_page_bytes
    return dictionary_columns, min(
        max(budget.max_bytes // max_row_bytes, 1), limit_row_count(CHUNK_ROWS, len(leaves))
    )


def _iter_page_headers(buffer: memoryview, chunk: StructFields) -> Iterator[_PageHeader]:
    remaining, start, dictionary_start = chunk[5, I64], chunk[9, I64], chunk.get((11, I64), 0)
    reader = ThriftReader(buffer, dictionary_start if 0 < dictionary_start < start else start)
    while remaining > 0:
        page = reader.read_struct()
        page_type, size, compressed_size = page[1, I32], page[2, I32], page[3, I32]
        field = _HEADER_FIELD_BY_PAGE_TYPE.get(page_type)
        details = page[field, STRUCT] if field else {}
        value_count = details.get((1, I32), 0)
        if min(size, compressed_size, value_count) < 0:
            raise ValueError("a page declares a negative size")
        encoding = details.get((4 if page_type == _DATA_PAGE_V2 else 2, I32))
        yield _PageHeader(size, value_count, encoding)
        reader.position += compressed_size
        remaining -= value_count if page_type != _DICTIONARY_PAGE else 0
