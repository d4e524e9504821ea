"""Ordering of a log's rows by a time column, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from monteq.core.columns import normalize_column_name
from monteq.formats.header import TIME_COLUMN, Header
from monteq.formats.step_table import StepTable
from monteq.importer import external_sort
from monteq.importer.batching import merge_chunks
from monteq.importer.sources import LogSource

_KEY_COLUMN = "Time"  # roles are lowercase, so none collides


def assign_time_role(source: LogSource, header: Header, name: str) -> str:
    """Return the role under which `header` reads the column `name`, adding one if it has none."""
    next(source.iter_chunks(header, lambda fraction: None))
    for role, column_name in header.name_by_role.items():
        if normalize_column_name(column_name) == normalize_column_name(name):
            return role
    header.add_column(TIME_COLUMN, name)
    if TIME_COLUMN not in next(source.iter_chunks(header, lambda fraction: None)).column_names:
        raise header.build_missing_column_error(TIME_COLUMN, " for --time")
    return TIME_COLUMN


class TimeOrderedChunks:
    """The rows of `read_chunks()` by ascending time, with ties in file order. It is re-iterable.

    Rows that are out of order are range-partitioned into `file`, by sampled bounds.
    """

    def __init__(
        self,
        read_chunks: Callable[[], Iterable[pa.Table]],
        header: Header,
        time_role: str,
        file: IO[bytes],
    ) -> None:
        self._read_chunks, self._header, self._time_role = read_chunks, header, time_role
        self._buckets: external_sort.DiskBuckets | None = None
        self.row_count, is_sorted = 0, True
        stride = max(external_sort.BUCKET_ROWS // external_sort.SAMPLES_PER_BUCKET, 1)
        samples, last_time = [], -np.inf
        for chunk in read_chunks():
            keys = self._compute_sort_keys(chunk, self.row_count)
            is_sorted &= bool((np.diff(keys.real, prepend=last_time) >= 0).all())
            samples.append(keys[-self.row_count % stride :: stride].copy())
            self.row_count, last_time = self.row_count + len(chunk), keys[-1].real
        if not is_sorted:
            bounds = np.sort(np.concatenate(samples))[:: external_sort.SAMPLES_PER_BUCKET]
            self._partition_rows(external_sort.DiskBuckets(file), bounds)

    def __iter__(self) -> Iterator[pa.Table]:
        if self._buckets is None:
            yield from self._read_chunks()
            return
        for table in self._buckets:
            order = table[_KEY_COLUMN].to_numpy().argsort(kind="stable")
            yield table.drop_columns(_KEY_COLUMN).take(order)

    def _compute_sort_keys(self, chunk: pa.Table, first_position: int) -> NDArray[Any]:
        """Return time + position · i, which numpy orders by time and then by position."""
        times = StepTable(chunk, self._header)[self._time_role].to_sort_keys()
        return times.astype(np.float64) + 1j * (first_position + np.arange(len(chunk)))

    def _partition_rows(self, buckets: external_sort.DiskBuckets, bounds: NDArray[Any]) -> None:
        position, chunks = 0, map(external_sort.decode_dictionaries, self._read_chunks())
        for chunk in merge_chunks(chunks, external_sort.BUCKET_ROWS):
            keys = self._compute_sort_keys(chunk, position)
            chunk = chunk.append_column(_KEY_COLUMN, pa.array(keys.real))
            buckets.partition_rows(chunk, np.searchsorted(bounds, keys))
            position += len(chunk)
        self._buckets = buckets
