"""A minimal reader for Thrift's compact protocol, to extract sizes from Parquet metadata."""

from typing import Any

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST = range(1, 10)
STRUCT = 12
MAX_DEPTH = 12

# Keyed by (field id, type id), since Thrift skips a field that has an unexpected type.
type StructFields = dict[tuple[int, int], Any]


class ThriftReader:
    """Reads integers, structs and struct lists. Corrupt input raises ValueError or IndexError."""

    def __init__(self, buffer: memoryview, position: int) -> None:
        if position < 0:
            raise ValueError(f"offset {position} is negative")
        self._buffer, self.position = buffer, position

    def read_struct(self, depth: int = 0) -> StructFields:
        fields: StructFields = {}
        field_id = 0
        while byte := self._read_byte():
            type_id = byte & 15
            field_id = field_id + (byte >> 4) if byte >> 4 else self._read_value(I16, depth)
            if (field_id, type_id) in fields or not 0 < field_id < 2**15:
                raise ValueError("a Thrift field id is duplicated or out of range")
            fields[field_id, type_id] = (
                None if type_id in (TRUE, FALSE) else self._read_value(type_id, depth)
            )
        return fields

    def _read_value(self, type_id: int, depth: int) -> Any:
        if type_id in (I16, I32, I64):
            zigzag = self._read_varint(64 if type_id == I64 else 32)
            return zigzag >> 1 ^ -(zigzag & 1)
        if type_id == STRUCT and depth < MAX_DEPTH:
            return self.read_struct(depth + 1)
        if type_id == LIST and depth < MAX_DEPTH:
            count, type_id = divmod(self._read_byte(), 16)
            count = self._read_varint(32) if count == 15 else count
            if count > len(self._buffer) - self.position:
                raise ValueError(f"a Thrift list of {count:,} items is longer than the file")
            values = [self._read_value(type_id, depth + 1) for _ in range(count)]
            return values if type_id == STRUCT else []
        if type_id not in (TRUE, FALSE, BYTE, DOUBLE, BINARY):
            raise ValueError(f"Thrift type {type_id} is unsupported or nested too deeply")
        size = self._read_varint(32) if type_id == BINARY else 8 if type_id == DOUBLE else 1
        self.position += size
        return None

    def _read_byte(self) -> int:
        self.position += 1
        return self._buffer[self.position - 1]

    def _read_varint(self, bits: int) -> int:
        value = 0
        for shift in range(0, bits, 7):
            value |= ((byte := self._read_byte()) & 127) << shift
            if byte < 128:
                return value & (1 << bits) - 1
        raise ValueError(f"a Thrift varint exceeds {bits} bits")
