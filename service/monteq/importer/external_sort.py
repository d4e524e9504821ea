"""External sort that groups rows by episode, in order of the episodes' first appearance.

Rows are partitioned twice. Hash partitioning by id collects each episode's rows, which gives its
first position. Range partitioning by that position, with sampled bounds, orders the buckets.
"""

import io
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import IO

import numpy as np
import pyarrow as pa

from monteq.core.arrays import Ints
from monteq.formats.batch_to_table import serialize_table
from monteq.formats.column_types import (
    DICTIONARY_TEXT,
    TEXT,
    cast_columns_to_text,
    concatenate_tables,
)
from monteq.formats.header import Header
from monteq.formats.step_table import StepTable
from monteq.importer.batching import merge_chunks

BUCKET_ROWS = 2**19
SAMPLES_PER_BUCKET = 256
_POSITION_COLUMN = "Position"


class DiskBuckets:
    """Buckets of rows in one anonymous temporary file, which cannot outlive the process."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._extents: dict[int, list[tuple[int, int]]] = defaultdict(list)

    def partition_rows(self, table: pa.Table, buckets: Ints) -> None:
        counts = np.bincount(buckets)
        sort_keys = buckets.astype(np.min_scalar_type(len(counts)))  # enables numpy's radix sort
        table, start = table.take(sort_keys.argsort(kind="stable")), 0
        for bucket in np.flatnonzero(counts).tolist():
            body = serialize_table(table.slice(start, counts[bucket]))
            self._extents[bucket].append((self._file.seek(0, io.SEEK_END), self._file.write(body)))
            start += counts[bucket]

    def __iter__(self) -> Iterator[pa.Table]:
        for bucket in sorted(self._extents):
            tables = []
            for offset, length in self._extents[bucket]:
                self._file.seek(offset)
                tables.append(pa.ipc.open_stream(self._file.read(length)).read_all())
            yield concatenate_tables(tables)


def sort_by_episode(
    chunks: Iterable[pa.Table], row_count: int, header: Header, progress: Callable[[float], None]
) -> Iterator[pa.Table]:
    bucket_count = row_count // BUCKET_ROWS + 1
    with ExitStack() as files:
        by_id = DiskBuckets(id_file := files.enter_context(TemporaryFile()))
        by_position = DiskBuckets(files.enter_context(TemporaryFile()))
        rows_read = 0
        for chunk in merge_chunks(map(decode_dictionaries, chunks), BUCKET_ROWS):
            ids = StepTable(chunk, header)["episode"].to_episode_ids()
            positions = np.arange(len(chunk)) + rows_read
            chunk = chunk.append_column(_POSITION_COLUMN, pa.array(positions))
            by_id.partition_rows(chunk, _hash_ids(ids) % bucket_count)
            rows_read += len(chunk)
            progress(0.3 * rows_read / row_count)
        stride = max(BUCKET_ROWS // SAMPLES_PER_BUCKET, 1)
        samples = [
            np.sort(_find_first_positions(table, header))[::stride].copy() for table in by_id
        ]
        fractions = np.arange(1, bucket_count) / bucket_count
        bounds = np.quantile(np.concatenate(samples), fractions).astype(np.int64)
        for bucket_index, table in enumerate(by_id):
            first_positions = _find_first_positions(table, header)
            table = table.drop_columns(_POSITION_COLUMN)
            table = table.append_column(_POSITION_COLUMN, pa.array(first_positions))
            by_position.partition_rows(table, np.searchsorted(bounds, first_positions))
            progress(0.4 + 0.3 * bucket_index / bucket_count)
        id_file.close()
        for bucket_index, table in enumerate(by_position):
            order = table[_POSITION_COLUMN].to_numpy().argsort(kind="stable")
            yield table.drop_columns(_POSITION_COLUMN).take(order)
            progress(0.7 + 0.3 * bucket_index / bucket_count)


def decode_dictionaries(table: pa.Table) -> pa.Table:
    """Decode dictionary columns, or each slice would be stored with the whole dictionary."""
    names = [field.name for field in table.schema if field.type == DICTIONARY_TEXT]
    return cast_columns_to_text(table, names)


def _hash_ids(ids: pa.Array) -> Ints:
    if ids.type == TEXT:
        encoded = ids.cast(pa.binary()).dictionary_encode()
        hashes = np.fromiter(map(zlib.crc32, encoded.dictionary.to_pylist()), np.int64)
        return hashes.take(np.asarray(encoded.indices))
    mixed = np.asarray(ids).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(32)).astype(np.int64)


def _find_first_positions(table: pa.Table, header: Header) -> Ints:
    """Return, for each row, the position in the file of its episode's first row."""
    ids = StepTable(table, header)["episode"].to_episode_ids()
    ordinals = np.asarray(ids.dictionary_encode().indices)
    is_new = np.diff(np.maximum.accumulate(ordinals), prepend=-1) > 0
    first_positions: Ints = table[_POSITION_COLUMN].to_numpy()[is_new][ordinals]
    return first_positions
