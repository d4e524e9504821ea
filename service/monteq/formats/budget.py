"""Row and byte limits for reading a file. Readers charge the budget before they decompress."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from monteq.core.batch_validation import BatchValidator
from monteq.errors import InvalidInput, TooLarge

CHUNK_ROWS = 2**17  # rows per yielded table, where the reader controls the size
MAX_CHUNK_CELLS = 2**22  # 32 MiB of floats
ARRAY_OVERHEAD_BYTES = 512  # Arrow's fixed memory cost per array
_READ_ERRORS = pa.ArrowException, OSError, EOFError, ValueError, OverflowError


def limit_row_count(row_count: int, column_count: int) -> int:
    """Reduce a chunk's `row_count` for a wide table, so that its memory is bounded."""
    return min(row_count, MAX_CHUNK_CELLS // max(column_count, 1))


class ReadBudget:
    """Counts rows and decompressed bytes. Unlimited by default, for files that are streamed.

    Readers call `report_progress` with the fraction of the file that they have yielded.
    """

    def __init__(
        self,
        validator: BatchValidator | None = None,
        max_bytes: int = 2**62,
        progress: Callable[[float], None] = lambda fraction: None,
    ) -> None:
        self.max_bytes, self.report_progress = max_bytes, progress
        self._validator = validator
        self._row_count = self._byte_count = 0

    def check_row_count(self, row_count: int) -> None:
        if self._validator:
            self._validator.check_size(row_count)

    def consume(self, *, row_count: int = 0, byte_count: int = 0) -> None:
        if row_count < 0 or byte_count < 0:
            raise InvalidInput("the file is corrupt: it declares a negative size")
        self._row_count += row_count
        self._byte_count += byte_count
        self.check_row_count(self._row_count)
        if self._byte_count > self.max_bytes:
            raise TooLarge(
                f"the decompressed upload (at least {self._byte_count:,} bytes) exceeds "
                f"MONTEQ_MAX_UNPACKED_BYTES={self.max_bytes}: split it, or drop the ignored columns"
            )


@contextmanager
def translate_read_errors(format: str) -> Iterator[None]:
    """Raise InvalidInput for the many exception types by which pyarrow reports a corrupt file."""
    try:
        yield
    except (LookupError, struct.error, *_READ_ERRORS) as error:
        cause = repr(str(error).strip()[:300])[1:-1]
        if isinstance(error, LookupError | struct.error):
            cause = "it is corrupt or truncated"
        raise InvalidInput(f"the file cannot be read as {format}: {cause}") from None
