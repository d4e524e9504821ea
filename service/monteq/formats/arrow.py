"""Reader for the Arrow IPC stream and file formats.

pyarrow cannot report a message's decompressed size without decompressing it, so sizes are read from
the message's FlatBuffer. Field numbers are those of Arrow's Message.fbs and File.fbs.
"""

import struct
from collections.abc import Iterator

import pyarrow as pa

from monteq.errors import InvalidInput
from monteq.formats.budget import ARRAY_OVERHEAD_BYTES, CHUNK_ROWS, ReadBudget
from monteq.formats.column_types import build_normalized_table
from monteq.formats.header import Header

MAGIC = b"ARROW1"
_BYTE, _SHORT, _INT, _LONG = "<B", "<H", "<i", "<q"


def read_arrow(data: pa.Buffer, header: Header, budget: ReadBudget) -> Iterator[pa.Table]:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if memoryview(data).cast("B")[: len(MAGIC)] == MAGIC:
        row_count = _consume_message_budget(_iter_file_messages(data), budget)
        reader = pa.ipc.open_file(data, options=options)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        row_count = _consume_message_budget(_iter_stream_messages(data), budget)
        batches = reader = pa.ipc.open_stream(data, options=options)
    column_indices = header.select_columns(reader.schema.names)
    if not column_indices:
        raise header.build_missing_column_error("episode")
    rows_read = 0
    for batch in batches:
        columns = {role: batch.column(index) for role, index in column_indices.items()}
        table = build_normalized_table(columns, header, budget)
        for start in range(0, table.num_rows, CHUNK_ROWS):
            yield table.slice(start, CHUNK_ROWS) if table.num_rows > CHUNK_ROWS else table
            rows_read += min(CHUNK_ROWS, table.num_rows - start)
            budget.report_progress(rows_read / row_count)


def _iter_stream_messages(data: pa.Buffer) -> Iterator[pa.Message]:
    stream = pa.BufferReader(data)
    end = 0
    for message in pa.ipc.MessageReader.open_stream(stream):
        end = stream.tell()
        yield message
    if end == data.size:
        raise InvalidInput(
            "the Arrow stream has no end-of-stream marker, so it may be truncated: "
            "close the writer before sending it"
        )
    if stream.tell() != data.size:
        raise InvalidInput(
            f"{data.size - stream.tell():,} bytes follow the Arrow end-of-stream marker: "
            "send one stream per request"
        )


def _iter_file_messages(data: pa.Buffer) -> Iterator[pa.Message]:
    buffer = memoryview(data).cast("B")
    if buffer[-len(MAGIC) :] != MAGIC:
        raise InvalidInput("the Arrow file has no footer: it is truncated or was not closed")
    end = len(buffer) - len(MAGIC) - 4
    footer = _FlatBufferTable(buffer[end - _read_integer(buffer, end, _INT) : end])
    for field in 2, 3:  # dictionaries, record batches
        for offset, _, _ in footer.read_structs(field, 3):
            yield pa.ipc.read_message(data.slice(offset))


def _consume_message_budget(messages: Iterator[pa.Message], budget: ReadBudget) -> int:
    """Charge the messages' rows and decompressed bytes to `budget`. Return the row count."""
    dictionary_sizes: dict[int, int] = {}
    row_count = dictionary_bytes = 0
    for message in messages:
        if message.type == "schema":
            continue
        message_header = _FlatBufferTable(memoryview(message.metadata)).read_table(2)
        if message.type == "record batch":
            # A record batch does not copy the dictionaries, but validates them again.
            length = message_header.read_integer(0, _LONG)
            size = _estimate_decompressed_size(message, message_header)
            budget.consume(row_count=length, byte_count=size + dictionary_bytes // 16)
            row_count += length
        elif message.type == "dictionary":
            dictionary_id = message_header.read_integer(0, _LONG)
            is_delta = message_header.read_integer(2, _BYTE)
            size = _estimate_decompressed_size(message, message_header.read_table(1))
            previous_size = dictionary_sizes.get(dictionary_id, 0)
            dictionary_sizes[dictionary_id] = size + (previous_size if is_delta else 0)
            dictionary_bytes += dictionary_sizes[dictionary_id] - previous_size
            budget.consume(byte_count=dictionary_sizes[dictionary_id])
        budget.report_progress(0)
    return row_count


def _estimate_decompressed_size(message: pa.Message, batch: _FlatBufferTable) -> int:
    buffers = batch.read_structs(2, 2)
    sizes = [length for _, length in buffers]
    has_legacy_compression = b"ARROW:experimental_compression" in message.metadata.to_pybytes()
    if batch.get_field_offset(3) or has_legacy_compression:
        body = memoryview(message.body)
        sizes += [_read_integer(body, offset, _LONG) for offset, length in buffers if length]
    # Null and run-end encoded arrays can be long while using almost no buffer bytes.
    min_size = sum(abs(length) + ARRAY_OVERHEAD_BYTES for length, _ in batch.read_structs(1, 2))
    return max(sum(map(abs, sizes)), min_size) + ARRAY_OVERHEAD_BYTES


def _read_integer(buffer: memoryview, offset: int, struct_format: str) -> int:
    """Unpack one integer. A negative `offset` raises `struct.error` instead of wrapping around."""
    return int(struct.unpack_from(struct_format, buffer, offset if offset >= 0 else len(buffer))[0])


class _FlatBufferTable:
    """The FlatBuffers table referenced by the offset stored at `pointer`."""

    def __init__(self, buffer: memoryview, pointer: int = 0) -> None:
        self._buffer = buffer
        self._start = pointer + _read_integer(buffer, pointer, _INT)
        self._vtable_offset = self._start - _read_integer(buffer, self._start, _INT)

    def get_field_offset(self, field: int) -> int:
        """Return the absolute offset of `field`, or 0 if it is absent."""
        entry = 4 + 2 * field
        if entry >= _read_integer(self._buffer, self._vtable_offset, _SHORT):
            return 0
        offset = _read_integer(self._buffer, self._vtable_offset + entry, _SHORT)
        return offset and self._start + offset

    def read_integer(self, field: int, struct_format: str) -> int:
        offset = self.get_field_offset(field)
        return offset and _read_integer(self._buffer, offset, struct_format)

    def read_table(self, field: int) -> _FlatBufferTable:
        return _FlatBufferTable(self._buffer, self.get_field_offset(field))

    def read_structs(self, field: int, word_count: int) -> list[tuple[int, ...]]:
        """Read a vector of structs, each as `word_count` 64-bit integers."""
        if not (offset := self.get_field_offset(field)):
            return []
        start = offset + _read_integer(self._buffer, offset, _INT) + 4
        end = start + 8 * word_count * _read_integer(self._buffer, start - 4, _INT)
        return list(struct.iter_unpack(f"<{word_count}q", self._buffer[start:end]))
