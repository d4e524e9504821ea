"""Chunked reading of a log on disk."""

import mmap
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Literal, Self
from urllib.parse import unquote, urlencode

import numpy as np
import pyarrow as pa
import xxhash

from monteq.errors import InvalidInput, format_value
from monteq.formats.budget import ReadBudget, translate_read_errors
from monteq.formats.column_types import TEXT, cast_columns_to_text
from monteq.formats.header import BATCH_COLUMN, ROW_NUMBER_COLUMN, Header
from monteq.formats.uploads import READERS
from monteq.importer.decompression import (
    CODEC_BY_SUFFIX,
    convert_to_utf8,
    iter_blocks,
    iter_decompressed_blocks,
    write_blocks,
)
from monteq.schemas.batches import UploadFormat

type ProgressCallback = Callable[[float], None]
type SourceFormat = UploadFormat | Literal["xlsx"]

FORMAT_BY_SUFFIX: dict[str, SourceFormat] = {
    **dict.fromkeys([".csv", ".tsv", ".txt"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], "arrow"),
    **dict.fromkeys([".xlsx", ".xlsm"], "xlsx"),
}
_ID_COLUMNS = "episode", BATCH_COLUMN  # compared across chunks, so they need a single type
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
FILE_ROW_STRIDE = 2**40  # directory-wide row number = file index * stride + row number in the file


class LogSource:
    """A file of steps, a directory of Parquet part files, or a Minari dataset directory.

    Input that needs decompression, transcoding or conversion to CSV goes through a temporary file.
    """

    def __init__(
        self,
        path: Path,
        format: SourceFormat | None = None,
        encoding: str | None = None,
        sheet_name: str | None = None,
    ) -> None:
        self.path, self._encoding, self._sheet_name = path, encoding, sheet_name
        self.is_minari = any(
            (path / subdirectory / "metadata.json").is_file() for subdirectory in ("data", ".")
        )
        self._part_paths = _list_parquet_parts(path) if path.is_dir() and not self.is_minari else []
        self._codec = None if path.is_dir() else CODEC_BY_SUFFIX.get(path.suffix.lower())
        self._format = "parquet" if path.is_dir() else _detect_format(path, format)
        if encoding and self._format not in ("csv", "jsonl"):
            raise InvalidInput("--encoding applies only to CSV and JSON Lines")
        if sheet_name and self._format != "xlsx":
            raise InvalidInput("--sheet applies only to an Excel workbook")
        self._needs_conversion = bool(self._codec or encoding or self._format == "xlsx")
        self._digest: str | None = None

    def __enter__(self) -> Self:
        self._temporary_file = TemporaryFile()
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        """Translate directory-wide row numbers in an error to a part file's name and row."""
        self._temporary_file.close()
        if self._part_paths and isinstance(error, InvalidInput) and error.row is not None:
            file_index, row = divmod(error.row, FILE_ROW_STRIDE)

            def format_row_reference(match: re.Match[str]) -> str:
                other_index, row = divmod(int(match[0]), FILE_ROW_STRIDE)
                name = self._get_relative_name(self._part_paths[other_index])
                return f"{row} of {name}" if other_index != file_index else str(row)

            detail = re.sub(r"(?<=(?:of|in) row )\d+", format_row_reference, error.detail)
            file_name = self._get_relative_name(self._part_paths[file_index])
            raise InvalidInput(detail, file_name, row=row, column=error.column) from None

    def compute_identity(self, file_index: int | None) -> tuple[str, str, str]:
        """Return (name, digest, partition) of the part file at `file_index`, or of the whole log.

        A single file's digest depends only on its content, so a renamed or compressed copy matches.
        """
        if self._digest:
            return self.path.name, self._digest, ""
        digest = xxhash.xxh3_128()
        all_paths = self._part_paths or filter(
            Path.is_file, [self.path, *sorted(self.path.rglob("*"))]
        )
        part_path = (
            self._part_paths[file_index] if self._part_paths and file_index is not None else None
        )
        for path in [part_path] if part_path else all_paths:
            if self._part_paths:  # two small part files may have equal content
                digest.update(os.fsencode(self._get_relative_name(path)))
            with path.open("rb") as file:
                for block in iter_blocks(file):
                    digest.update(block)
        if part_path:
            partition = urlencode(self._parse_partition(part_path))
            return self._get_relative_name(part_path), digest.hexdigest(), partition
        return self.path.resolve().name, digest.hexdigest(), ""

    def list_directory_digests(self, by_part: bool) -> list[str]:
        """Return the digest of each part file or of all together. A single file has none."""
        indices = range(len(self._part_paths)) if by_part or not self._part_paths else [None]
        return [self.compute_identity(index)[1] for index in indices]

    def iter_chunks(self, header: Header, progress: ProgressCallback) -> Iterator[pa.Table]:
        """Yield non-empty tables with columns named by role, and with a ROW_NUMBER_COLUMN."""
        is_empty = True
        for chunk in filter(len, self._read_chunks(header, progress)):
            is_empty = False
            yield chunk
        if is_empty:
            raise InvalidInput(f"{format_value(self.path.name)} has no steps")
        if unmatched := header.renames.keys() - header.name_by_role.keys():
            raise header.build_missing_column_error(min(unmatched))

    def _read_chunks(self, header: Header, progress: ProgressCallback) -> Iterator[pa.Table]:
        if self.is_minari:
            from monteq.importer.minari import read_minari

            yield from _add_row_numbers(read_minari(self.path, progress))
        elif self._part_paths:
            for file_index, part_path in enumerate(self._part_paths):
                yield from self._read_part(file_index, part_path, header)
                progress((file_index + 1) / len(self._part_paths))
        elif self._needs_conversion:
            if self._digest is None:
                self._convert_to_temporary_file(header)
            format = "csv" if self._format == "xlsx" else self._format
            yield from _read_file(self._temporary_file, format, header, progress)
        elif self._format != "xlsx":
            with self.path.open("rb") as file:
                yield from _read_file(file, self._format, header, progress)

    def _convert_to_temporary_file(self, header: Header) -> None:
        digest = xxhash.xxh3_128()

        def hash_blocks(blocks: Iterator[bytes]) -> Iterator[bytes]:
            for block in blocks:
                digest.update(block)
                yield block

        if self._format == "xlsx":
            from monteq.importer.excel import convert_worksheet_to_csv

            blocks = hash_blocks(convert_worksheet_to_csv(self.path, self._sheet_name, header))
        else:
            blocks = hash_blocks(iter_decompressed_blocks(self.path, self._codec))
        if self._encoding:
            blocks = convert_to_utf8(blocks, self._encoding)
        write_blocks(blocks, self._temporary_file, self.path)
        self._digest = digest.hexdigest()

    def _read_part(self, file_index: int, part_path: Path, header: Header) -> Iterator[pa.Table]:
        partition = self._parse_partition(part_path)
        name_by_role = header.select_column_names(list(partition))
        row_offset = file_index * FILE_ROW_STRIDE
        try:
            with part_path.open("rb") as file:
                for chunk in _read_file(file, "parquet", header, None, row_offset):
                    for role in name_by_role.keys() - set(chunk.column_names):
                        value = pa.scalar(partition[name_by_role[role]], TEXT)
                        chunk = chunk.append_column(role, pa.repeat(value, len(chunk)))
                    yield cast_columns_to_text(chunk, _ID_COLUMNS)
        except InvalidInput as error:
            file_name = self._get_relative_name(part_path)
            raise InvalidInput(error.detail, file_name, column=error.column) from None

    def _parse_partition(self, part_path: Path) -> dict[str, str | None]:
        """Return the column values of Hive partition directories such as day=3."""
        segments = (
            segment.partition("=") for segment in part_path.relative_to(self.path).parts[:-1]
        )
        return {
            unquote(name): None if value == _NULL_PARTITION else unquote(value)
            for name, equals, value in segments
            if equals
        }

    def _get_relative_name(self, part_path: Path) -> str:
        return part_path.relative_to(self.path).as_posix()


def _detect_format(path: Path, requested_format: SourceFormat | None) -> SourceFormat:
    size = path.stat().st_size
    if not path.is_file():
        raise InvalidInput("a log is read more than once, so it must be a file and not a pipe")
    if not size:
        raise InvalidInput(f"{format_value(path.name)} is empty")
    uncompressed_path = path.with_suffix("") if path.suffix.lower() in CODEC_BY_SUFFIX else path
    if not (format := requested_format or FORMAT_BY_SUFFIX.get(uncompressed_path.suffix.lower())):
        raise InvalidInput(
            f"cannot infer a format from the name {format_value(path.name)}: extract an archive, "
            "save a spreadsheet as .xlsx or CSV, or give --format"
        )
    return format


def _list_parquet_parts(directory: Path) -> list[Path]:
    """List part files in natural order, skipping Spark's and Hadoop's `_*` and `.*` paths."""
    paths = [
        path
        for path in directory.rglob("*")
        if FORMAT_BY_SUFFIX.get(path.suffix.lower()) == "parquet"
        and path.is_file()
        and not any(name.startswith(("_", ".")) for name in path.relative_to(directory).parts)
    ]
    if not paths:
        raise InvalidInput(
            f"the directory {format_value(str(directory))} has no .parquet files and no Minari "
            "dataset: give the path of a file"
        )
    return sorted(
        paths, key=lambda path: re.sub(r"\d+", lambda match: match[0].zfill(20), str(path))
    )


def _read_file(
    file: IO[bytes],
    format: UploadFormat,
    header: Header,
    progress: ProgressCallback | None,
    row_offset: int = 0,
) -> Iterator[pa.Table]:
    def release_pages(fraction: float) -> None:
        if hasattr(mapping, "madvise"):  # absent on Windows, which trims the working set itself
            mapping.madvise(mmap.MADV_DONTNEED)
        if progress:
            progress(fraction)

    with translate_read_errors(format):
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        chunks = READERS[format](pa.py_buffer(mapping), header, ReadBudget(progress=release_pages))
        for chunk in _add_row_numbers(chunks, row_offset):
            yield cast_columns_to_text(chunk, _ID_COLUMNS) if format == "jsonl" else chunk


def _add_row_numbers(chunks: Iterator[pa.Table], row_offset: int = 0) -> Iterator[pa.Table]:
    for chunk in chunks:
        if ROW_NUMBER_COLUMN not in chunk.column_names:
            row_numbers = np.arange(len(chunk)) + (row_offset + 1)
            chunk = chunk.append_column(ROW_NUMBER_COLUMN, pa.array(row_numbers))
        row_offset += len(chunk)
        yield chunk
