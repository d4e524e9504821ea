"""Reader for CSV delimited by commas, semicolons, tabs or pipes.

All columns are read as strings, so that 007 stays 007.
"""

import csv
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, compress, islice

import numpy as np
import pyarrow as pa
import pyarrow.csv

from monteq.core.arrays import Bools, Ints
from monteq.errors import InvalidInput
from monteq.formats.budget import ReadBudget
from monteq.formats.column_types import TEXT
from monteq.formats.header import ROW_NUMBER_COLUMN, Header
from monteq.formats.lines import MAX_LINE_BYTES, find_line_starts, iter_line_blocks
from monteq.formats.text_parsing import unescape_formulas

DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 50
_CONCLUSIVE_MATCH_COUNT = 3  # recognized names in a row that rule out a title line
_QUOTED_FIELD_PATTERN = rb'"(?:[^"]++|"")*+"'


def read_csv(data: pa.Buffer, header: Header, budget: ReadBudget) -> Iterator[pa.Table]:
    blocks = iter_line_blocks(data, budget)
    first_block = next(blocks, b"")
    names, delimiter, header_row, header_line_count = _find_header(first_block, header)
    lines = list(islice(_iter_lines(first_block), header_line_count))
    header.uses_decimal_comma = delimiter == ";"
    column_indices = header.select_columns(unescape_formulas(pa.array(names, TEXT)).to_pylist())
    if not column_indices:
        raise header.build_missing_column_error("episode")
    is_padded = lines[-1].count(f"{delimiter} ".encode()) >= len(names) - 1
    padding = re.compile(
        rb"(?<![^%b\r\n]) *+(%b)?" % (re.escape(delimiter).encode(), _QUOTED_FIELD_PATTERN)
    )
    body = chain([first_block[sum(map(len, lines)) :]], blocks)
    for block, rows in _iter_nonempty_row_blocks(body, delimiter.encode(), header_row + 1):
        budget.consume(row_count=len(rows), byte_count=4 * len(rows) * len(column_indices))
        unpadded = padding.sub(rb"\1", block) if is_padded else block
        table = _parse_block(unpadded, rows, delimiter, len(names), list(column_indices.values()))
        columns = [column.chunk(0) for column in table.columns]
        if b"'" in block:
            columns = list(map(unescape_formulas, columns))
        yield pa.table([*columns, rows], [*column_indices, ROW_NUMBER_COLUMN])


def _iter_lines(block: bytes) -> Iterator[bytes]:
    return (line[0] for line in re.finditer(rb"[^\r\n]*+(?:\r\n?|\n)", block))


def _find_header(block: bytes, header: Header) -> tuple[list[str], str, int, int]:
    """Find the row with the most recognized column names.

    Return (names, delimiter, row number, number of the row's last line).
    """
    best, best_score = ([""], ",", 0, 0), (0, False)
    for delimiter in DELIMITERS:
        lines = map(bytes.decode, _iter_lines(block))
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):  # with the wrong delimiter, a quote may never close
            for row_number, names in enumerate(islice(reader, MAX_TITLE_ROWS + 1), 1):
                if (score := (header.count_recognized_names(names), len(names) > 1)) > best_score:
                    best, best_score = (names, delimiter, row_number, reader.line_num), score
                if best_score >= (_CONCLUSIVE_MATCH_COUNT, True):
                    return best
    return best


def _iter_nonempty_row_blocks(
    blocks: Iterator[bytes], delimiter: bytes, first_row: int
) -> Iterator[tuple[bytes, Ints]]:
    """Yield blocks of complete, non-empty rows, with their spreadsheet row numbers.

    pyarrow reports no row numbers, and reads everything after an unclosed quote as one field.
    """
    field_character = rb"[^%b\r\n]" % re.escape(delimiter)
    quoted = rb"(?<!%b)%b(?= *+(?!%b))" % (field_character, _QUOTED_FIELD_PATTERN, field_character)
    complete_row = re.compile(
        rb'(?:[^"\r\n]++|%b|(?<=%b)")*+(?:\r\n?|\n)' % (quoted, field_character)
    )
    row_or_remainder = re.compile(complete_row.pattern + rb"|.+", re.DOTALL)
    blank_characters = b' \t\r\n"' + delimiter
    remainder = b""
    for block in filter(None, blocks):
        block, remainder = remainder + block, b""
        if row_count := _count_simple_rows(block, delimiter):
            rows: Ints = np.arange(row_count)
        else:
            records = row_or_remainder.findall(block)
            if not complete_row.fullmatch(records[-1]):
                remainder = records.pop()
            is_nonempty = [bool(record.strip(blank_characters)) for record in records]
            block = b"".join(compress(records, is_nonempty))
            rows, row_count = np.flatnonzero(is_nonempty), len(records)
        if block:
            yield block, rows + first_row
        first_row += row_count
        if len(remainder) > MAX_LINE_BYTES:
            break
    if remainder:
        detail = 'a quoted cell has no closing quote: escape a quote inside quotes as ""'
        raise InvalidInput(detail, row=first_row)


def _count_simple_rows(block: bytes, delimiter: bytes) -> int:
    """Return the row count if each line is one non-empty, correctly quoted row, and else 0.

    This vectorized check is conservative: 0 sends the block to the slower regex path.
    """
    text = np.frombuffer(block, np.uint8)
    starts = find_line_starts(text)

    def match_any(offsets: Ints, characters: bytes) -> Bools:
        lookup_table = np.zeros(256, bool)
        lookup_table[list(characters)] = True
        return lookup_table.take(text.take(offsets, mode="wrap"))  # index -1 is a line break

    if b"\r" in block:
        carriage_returns = np.flatnonzero(text == ord("\r"))
        if block.endswith(b"\r") or not match_any(carriage_returns + 1, b"\n").all():
            return 0
    blank_characters = b' \t\r\n"' + delimiter
    blank_starts = starts[match_any(starts, blank_characters)]
    if (match_any(blank_starts, b"\r\n") | match_any(blank_starts + 1, blank_characters)).any():
        return 0
    if b'"' in block:
        quotes, quote_neighbors = np.flatnonzero(text == ord('"')), b'\r\n"' + delimiter
        if len(quotes) % 2 or (quotes.searchsorted(starts) & 1).any():
            return 0
        outside_quotes = np.concatenate([quotes[::2] - 1, quotes[1::2] + 1])
        if not match_any(outside_quotes, quote_neighbors).all():
            return 0
    return len(starts)


def _parse_block(
    block: bytes, row_numbers: Ints, delimiter: str, column_count: int, column_indices: list[int]
) -> pa.Table:
    names = list(map(str, column_indices))
    if block.startswith(BOM_UTF8):
        block = b"\n" + block  # otherwise pyarrow strips the BOM from the first label
    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=len(block),
                column_names=list(map(str, range(column_count))),
            ),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                include_columns=names,
                column_types=dict.fromkeys(names, TEXT),
                check_utf8=False,  # validated by iter_line_blocks
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
    except pa.ArrowInvalid as error:
        if not (match := re.search(r"Row #(\d+): Expected \d+ columns, got (\d+)", str(error))):
            raise
        raise InvalidInput(
            f"the header has {column_count} cells and this row has {match[2]}: "
            f"give one cell per column, and quote any cell that contains {delimiter!r}",
            row=int(row_numbers[int(match[1]) - 1]),
        ) from None
