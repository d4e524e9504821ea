"""Splitting of a text file into blocks of complete lines."""

from codecs import BOM_UTF8
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from monteq.core.arrays import Ints
from monteq.errors import InvalidInput, TooLarge
from monteq.formats.budget import ReadBudget

BLOCK_BYTES = 2**20
MAX_LINE_BYTES = 2**23


def iter_line_blocks(data: pa.Buffer, budget: ReadBudget) -> Iterator[bytes]:
    """Yield blocks that are valid UTF-8 and end with a line break."""
    buffer = memoryview(data).cast("B")
    start = len(BOM_UTF8) if bytes(buffer[: len(BOM_UTF8)]) == BOM_UTF8 else 0
    while start < len(buffer):
        for size in BLOCK_BYTES, MAX_LINE_BYTES:
            block = bytes(buffer[start : start + size])
            if start + size >= len(buffer):
                break
            # A carriage return at the very end may be half of a CRLF.
            if block := block[: max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1]:
                break
        else:
            raise TooLarge(f"a line exceeds the limit of {MAX_LINE_BYTES:,} bytes")
        _check_encoding(block, buffer[:start])
        start += len(block)
        budget.consume(byte_count=len(block))
        yield block if block.endswith((b"\n", b"\r")) else block + b"\n"
        budget.report_progress(start / len(buffer))


def find_line_starts(block: NDArray[np.uint8]) -> Ints:
    return np.append(0, np.flatnonzero(block[:-1] == ord("\n")) + 1)


def _check_encoding(block: bytes, preceding: memoryview) -> None:
    if block.isascii():
        return
    try:
        block.decode()
    except UnicodeDecodeError as error:
        starts = range(0, len(preceding), BLOCK_BYTES)
        line_count = sum(
            bytes(preceding[start : start + BLOCK_BYTES]).count(b"\n") for start in starts
        )
        raise InvalidInput(
            f"the byte {block[error.start]:#04x} is not UTF-8: save the file in that encoding "
            '(in a spreadsheet, as "CSV UTF-8") and uncompressed, or specify its encoding with '
            "`monteq import --encoding`, such as cp1252 or utf-16",
            row=line_count + len(block[: error.start + 1].splitlines()),
        ) from None
