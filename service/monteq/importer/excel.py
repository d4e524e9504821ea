"""Row-for-row conversion of an Excel worksheet to CSV, for the CSV reader."""

import csv
import io
import warnings
import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import openpyxl

from monteq.errors import InvalidInput, format_value
from monteq.formats.budget import translate_read_errors
from monteq.formats.delimited import MAX_TITLE_ROWS
from monteq.formats.header import Header
from monteq.importer.decompression import check_decompressed_size

MAX_ROWS = 2**20  # Excel's own limit
_BLOCK_LENGTH = 2**20


def convert_worksheet_to_csv(path: Path, sheet_name: str | None, header: Header) -> Iterator[bytes]:
    """Yield blocks of CSV. A formula gives its cached value."""
    # openpyxl warns about styles and extensions that saving would lose.
    with (
        path.open("rb") as file,
        translate_read_errors("xlsx"),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            check_decompressed_size(sum(info.file_size for info in ZipFile(file).infolist()), path)
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook:
                yield from _encode_csv_blocks(
                    _iter_rows(_select_worksheet(workbook, sheet_name, header))
                )
        except (BadZipFile, zlib.error, SyntaxError, TypeError) as error:
            raise ValueError(error) from None


def _select_worksheet(workbook: Any, sheet_name: str | None, header: Header) -> Any:
    sheets = workbook.worksheets
    if sheet_name is None:
        visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
        candidates = [sheet for sheet in visible if _has_header(sheet, header)] or visible[:1]
    else:
        candidates = [sheet for sheet in sheets if sheet.title == sheet_name]
    if len(candidates) != 1:
        names = ", ".join(format_value(sheet.title) for sheet in candidates or sheets)
        raise InvalidInput(f"select the log's worksheet with --sheet: one of {names}")
    return candidates[0]


def _has_header(sheet: Any, header: Header) -> bool:
    rows = islice(_iter_rows(sheet), MAX_TITLE_ROWS + 1)
    return any(
        header.count_recognized_names([str(name) for name in row if name]) > 1 for row in rows
    )


def _iter_rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # the declared dimensions are often wrong
    for index, row in enumerate(sheet.iter_rows(values_only=True)):
        if index == MAX_ROWS:
            raise ValueError(f"it has more than {MAX_ROWS:,} rows")
        yield row


def _encode_csv_blocks(rows: Iterator[tuple[Any, ...]]) -> Iterator[bytes]:
    """Encode `rows`, dropping cells to the right of the first rows, since they have no header."""
    first_rows = list(islice(rows, MAX_TITLE_ROWS + 1))
    width = max(map(len, first_rows), default=0)
    writer = csv.writer(text := io.StringIO())
    for row in chain(first_rows, rows):
        writer.writerow([*row[:width], *[None] * (width - len(row))] if row else ())
        if text.tell() > _BLOCK_LENGTH:
            yield text.getvalue().encode()
            text.seek(0)
            text.truncate()
    yield text.getvalue().encode()
