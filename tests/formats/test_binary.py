"""Arrow and Parquet: column layouts, corrupt files and decompression bombs."""

import io
import uuid
from base64 import b64encode
from datetime import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from monteq.errors import TooLarge
from monteq.formats.batch_to_table import serialize_table
from tests.support.logs import (
    encode_parquet,
    expect_upload_error,
    make_validator,
    parse_json_fields,
    parse_upload,
    parse_upload_fields,
)

MIB = 2**20
VALIDATOR = make_validator({"labels": ["a", "b", "7"]}, {"size": 2})
COLUMNS = {
    "episode": [5, 5, 2],
    "step": [1, 0, 0],
    "state": ["7", "b", "a"],
    "action": [0, 1, 1],
    "reward": [2, 1, 3],
    "terminated": [True, False, True],
}
EXPECTED = parse_json_fields(
    [
        {"states": ["b", "7"], "actions": [1, 0], "rewards": [1, 2]},
        {"states": ["a"], "actions": [1], "rewards": [3]},
    ],
    VALIDATOR,
)
STATE_ARRAY = pa.array(COLUMNS["state"])
NUMBER_TYPES = "int8", "uint8", "int16", "uint32", "uint64", "float16", "float32", "string"


def encode_ipc(table, new_writer=pa.ipc.new_stream, row_count=None, **options):
    sink = io.BytesIO()
    with new_writer(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, row_count)
    return sink.getvalue()


def make_zero_table(row_count, **columns):
    zeros = np.zeros(row_count, np.int8)
    return pa.table(dict.fromkeys(["episode", "state", "action", "reward"], zeros) | columns)


@pytest.mark.parametrize(
    "columns",
    [
        *(
            {
                name: pa.array(COLUMNS[name]).cast(data_type)
                for name in ("episode", "step", "action", "reward")
            }
            for data_type in NUMBER_TYPES
        ),
        *(
            {"state": STATE_ARRAY.cast(data_type)}
            for data_type in ("large_string", "string_view", "binary")
        ),
        {
            "state": pa.DictionaryArray.from_arrays(
                pa.array([4, 3, 1], "int8"), ["x", "a", None, "b", "7"]
            )
        },
        {
            "state": pc.run_end_encode(STATE_ARRAY),
            "episode": pc.run_end_encode(pa.array([5, 5, 2])),
        },
        {"episode": pa.DictionaryArray.from_arrays([0, 2, 1], ["x", "y", "x"])},
        {"episode": pa.array([uuid.UUID(int=n).bytes for n in (5, 5, 2)], pa.uuid())},
        {"episode": pa.array([2**64 - 1, 2**64 - 1, 2**64 - 2], "uint64")},
        {"step": [datetime(2026, 1, 31, hour) for hour in (10, 9, 9)]},
        {"action": [False, True, True], "terminated": [1, None, 1]},
        {"reward": [Decimal("2.00"), Decimal(1), Decimal(3)]},
        {
            "next_state": pa.nulls(3),
            "behavior_probability": [np.nan] * 3,
            "legal_actions": pa.nulls(3),
        },
        {"info": [{"deep": [1]}] * 3},
    ],
    ids=lambda columns: str(pa.table(columns).schema.types[0]),
)
def test_equivalent_column_types_give_same_batch(columns):
    table = pa.table(COLUMNS | columns)
    for row_count in None, 2:
        assert (
            parse_upload_fields(encode_ipc(table, row_count=row_count), "arrow", VALIDATOR)
            == EXPECTED
        )
    if not pa.types.is_run_end_encoded(table["state"].type):
        if pa.types.is_dictionary(table["state"].type):
            table = table.set_column(2, "state", STATE_ARRAY.dictionary_encode())
        assert (
            parse_upload_fields(encode_parquet(table, row_group_size=2), "parquet", VALIDATOR)
            == EXPECTED
        )


@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
@pytest.mark.parametrize("new_writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_ipc_streams_and_files_are_read_with_any_compression(new_writer, compression):
    table = pa.table(COLUMNS | {"state": STATE_ARRAY.dictionary_encode()})
    assert (
        parse_upload_fields(
            encode_ipc(table, new_writer, 1, compression=compression), "arrow", VALIDATOR
        )
        == EXPECTED
    )


@pytest.mark.parametrize(
    "options",
    [
        {"data_page_version": "2.0", "compression": "zstd", "write_page_checksum": True},
        {"use_dictionary": False, "compression": "gzip", "store_schema": False},
        {"use_dictionary": False, "column_encoding": {"state": "DELTA_BYTE_ARRAY"}},
        {"use_dictionary": False, "column_encoding": {"state": "DELTA_LENGTH_BYTE_ARRAY"}},
    ],
)
def test_parquet_is_read_with_any_encoding(options):
    assert (
        parse_upload_fields(encode_parquet(pa.table(COLUMNS), **options), "parquet", VALIDATOR)
        == EXPECTED
    )


def test_int8_dictionaries_are_concatenated_without_overflow():
    labels = [[f"{prefix}-{n}" for n in range(100)] for prefix in "ab"]
    codes = np.arange(100, dtype=np.int8)
    states = pa.chunked_array([pa.DictionaryArray.from_arrays(codes, prefix) for prefix in labels])
    body = encode_ipc(make_zero_table(200, state=states))
    batch, _ = parse_upload(body, "arrow", make_validator({"open": True}), ended=True)
    assert batch.labels == labels[0] + labels[1]


@pytest.mark.parametrize(
    ("columns", "row", "fragment"),
    [
        ({"episode": [2.0**53, 2.0**53, 1]}, 1, "not exact as a float"),
        ({"episode": [1, None, 2]}, 2, "not a valid episode id"),
        ({"action": [0, 1, 2**32]}, 3, "is not an integer"),
        ({"action": pa.array([0, 1, 2**64 - 1], "uint64")}, 3, "is not an integer"),
        ({"reward": [[1], [1], [1]]}, 2, "list"),
        ({"reward": [datetime(2026, 1, 31)] * 3}, None, "timestamp"),
        ({"state": [{"a": 1}] * 3}, None, "struct"),
        ({"state": pa.array([b"\xff"] * 3)}, None, "UTF8"),
        ({"state": pa.DictionaryArray.from_arrays([0, 0, 9], ["a"], safe=False)}, None, "bounds"),
    ],
)
def test_invalid_column_is_rejected(columns, row, fragment):
    error = expect_upload_error(serialize_table(pa.table(COLUMNS | columns)), "arrow", VALIDATOR)
    assert (error.row, error.column) == (row, *columns)
    assert fragment in error.detail


@pytest.mark.parametrize(
    ("format", "body"),
    [
        ("arrow", encode_ipc(make_zero_table(3), row_count=1)),
        ("arrow", encode_ipc(make_zero_table(3), pa.ipc.new_file, row_count=1)),
        ("parquet", encode_parquet(make_zero_table(3))),
    ],
    ids=["stream", "file", "parquet"],
)
def test_file_truncated_at_any_byte_is_rejected(format, body):
    assert parse_upload(body, format, ended=True)[0].steps == 3
    for length in range(len(body)):
        expect_upload_error(body[:length], format, ended=True)


def test_concatenated_streams_are_rejected():
    assert (
        "one stream"
        in expect_upload_error(encode_ipc(make_zero_table(3)) * 2, "arrow", ended=True).detail
    )


def make_long_label_array(row_count):
    return pa.DictionaryArray.from_arrays(np.zeros(row_count, np.int8), ["x" * 2**16])


def make_overlapping_views(row_count):
    views = np.tile(np.array([2**16, 0x78787878, 0, 0], "<u4"), row_count)
    buffers = [None, pa.py_buffer(views), pa.py_buffer(b"x" * 2**16)]
    return pa.Array.from_buffers(pa.string_view(), row_count, buffers)


def make_single_list(values):
    return pa.LargeListArray.from_arrays([0, len(values)], values)


def encode_fixed_size_null_lists():
    """A file whose stored Arrow schema gives its null lists a fixed size."""
    table, sink = make_zero_table(1000, state=pa.nulls(1000, pa.list_(pa.int8()))), io.BytesIO()
    schema = table.schema.set(1, pa.field("state", pa.list_(pa.int8(), 10**5)))
    with pq.ParquetWriter(sink, table.schema, store_schema=False) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"ARROW:schema": b64encode(schema.serialize())})
    return sink.getvalue()


DECOMPRESSION_BOMBS = {
    "parquet nulls": encode_fixed_size_null_lists,
    "dictionary-encoded lists": lambda: encode_ipc(
        make_zero_table(1000, legal_actions=make_long_label_array(1000))
    ),
    "compressed": lambda: encode_ipc(make_zero_table(1, note=["x" * 20 * MIB]), compression="zstd"),
    "compressed file": lambda: encode_ipc(
        make_zero_table(1, note=["x" * 20 * MIB]), pa.ipc.new_file, compression="zstd"
    ),
    "compressed dictionary": lambda: encode_ipc(
        make_zero_table(1, state=pa.array(["x" * 20 * MIB]).dictionary_encode()), compression="zstd"
    ),
    "dictionary": lambda: encode_ipc(make_zero_table(1000, episode=make_long_label_array(1000))),
    "runs": lambda: encode_ipc(
        make_zero_table(1000, step=pa.RunEndEncodedArray.from_arrays([1000], ["x" * 2**16]))
    ),
    "rows of runs": lambda: encode_ipc(
        pa.table({"episode": pa.RunEndEncodedArray.from_arrays([2**30], [0])})
    ),
    "views": lambda: encode_ipc(make_zero_table(1000, state=make_overlapping_views(1000))),
    "list of nulls": lambda: encode_ipc(
        make_zero_table(
            1, legal_actions=make_single_list(pa.Array.from_buffers(pa.null(), 2**30, [None]))
        )
    ),
    "parquet page": lambda: encode_parquet(
        make_zero_table(1, state=["x" * 20 * MIB]), compression="zstd"
    ),
    "parquet dictionary": lambda: encode_parquet(
        make_zero_table(1000, episode=make_long_label_array(1000)), store_schema=False
    ),
    "parquet list": lambda: encode_parquet(
        make_zero_table(1, legal_actions=make_single_list(np.zeros(10**6, int)))
    ),
    "parquet rows": lambda: encode_parquet(make_zero_table(20_000)),
}


@pytest.mark.parametrize("bomb", DECOMPRESSION_BOMBS)
def test_decompression_bomb_is_rejected_before_allocation(bomb):
    body = DECOMPRESSION_BOMBS[bomb]()
    assert len(body) < MIB // 8
    default_pool = pa.default_memory_pool()
    pa.set_memory_pool(COUNTING_POOL)
    try:
        with pytest.raises(TooLarge):
            format = "parquet" if "parquet" in bomb else "arrow"
            parse_upload(
                body, format, make_validator(max_steps=10_000), ended=True, max_bytes=4 * MIB
            )
    finally:
        pa.set_memory_pool(default_pool)
    assert COUNTING_POOL.max_memory() < 4 * MIB


COUNTING_POOL = pa.proxy_memory_pool(pa.default_memory_pool())  # must outlive what it allocates


def test_delta_encoded_strings_are_charged_to_budget():
    table = make_zero_table(500, state=make_long_label_array(500).cast("string"))
    body = encode_parquet(
        table, use_dictionary=False, column_encoding={"state": "DELTA_BYTE_ARRAY"}
    )
    with pytest.raises(TooLarge):
        parse_upload(body, "parquet", ended=True, max_bytes=4 * MIB)


def test_ignored_parquet_columns_are_not_charged_to_budget():
    body = encode_parquet(make_zero_table(1, image=["x" * 20 * MIB]))
    assert parse_upload(body, "parquet", ended=True, max_bytes=MIB)[1] == ["image"]
