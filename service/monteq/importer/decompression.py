"""Decompression of a file, and transcoding to UTF-8."""

import codecs
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa

from monteq.errors import InvalidInput, TooLarge, format_value
from monteq.formats.budget import translate_read_errors

CODEC_BY_SUFFIX = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
# Logs compress by a factor of 10 to 100. A far higher ratio would only fill the disk.
MAX_COMPRESSION_RATIO = 300
RATIO_CHECK_THRESHOLD_BYTES = 2**28
_BLOCK_BYTES = 2**20


def iter_blocks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(_BLOCK_BYTES), b"")


def iter_decompressed_blocks(path: Path, codec: str | None) -> Iterator[bytes]:
    with path.open("rb") as file, translate_read_errors(codec or "text"):
        yield from iter_blocks(pa.CompressedInputStream(file, codec) if codec else file)


def convert_to_utf8(blocks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    try:
        "".encode(encoding)  # also rejects non-text codecs
        yield from map(str.encode, codecs.iterdecode(blocks, encoding))
    except LookupError:
        detail = f"--encoding {format_value(encoding)} is not a text encoding such as cp1252"
        raise InvalidInput(detail) from None
    except UnicodeError as error:
        raise InvalidInput(f"the file is not valid {encoding}: {error}") from None


def check_decompressed_size(size: int, path: Path) -> None:
    if size > max(RATIO_CHECK_THRESHOLD_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size):
        raise TooLarge(
            f"{format_value(path.name)} decompresses to more than {MAX_COMPRESSION_RATIO} times "
            "its size: if that is expected, decompress it first, or save it as CSV"
        )


def write_blocks(blocks: Iterable[bytes], output_file: IO[bytes], source_path: Path) -> None:
    for block in blocks:
        output_file.write(block)
        check_decompressed_size(output_file.tell(), source_path)
    output_file.flush()
    if not output_file.tell():
        raise InvalidInput(f"{format_value(source_path.name)} is empty")
