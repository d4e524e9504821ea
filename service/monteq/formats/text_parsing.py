"""Parsing of numbers, labels, booleans and timestamps as people and spreadsheets format them."""

import re
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monteq.core.arrays import Bools, Floats, Ints
from monteq.core.spaces import UNKNOWN_INDEX, Labels
from monteq.formats.list_parsing import parse_list

_MISSING_VALUE_TOKENS = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"])
_BOOLEAN_TOKENS = pa.array(["false", "true", "no", "yes", "f", "t"])  # odd indices are true
_NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$"
_SPACE_PATTERN = "[ \u00a0\u202f']"
# Maps a pattern in which the thousands separator is unambiguous to that separator.
_THOUSANDS_SEPARATOR_PATTERNS = {
    r"^[+-]?[1-9]\d{0,2}(,\d{3})+(,\d{3}|\.\d+)$": ",",
    r"^[+-]?[1-9]\d{0,2}(\.\d{3})+(\.\d{3}|,\d+)$": r"\.",
    rf"^[+-]?[1-9]\d{{0,2}}({_SPACE_PATTERN}\d{{3}})+([.,]\d+)?$": _SPACE_PATTERN,
}
_INTEGRAL_DECIMAL_PATTERN = re.compile(r"(0|-?[1-9]\d*)[.,]0+", re.ASCII)
_TIMESTAMP_PATTERN = r"^\d{4}[-/]\d\d[-/]\d\d"
_FORMULA_PATTERN = r"^('*\s*[=+\-@]|'*[\t\r\n])"


def replace_missing_with_null(strings: pa.Array) -> pa.Array:
    """Replace missing-value tokens, such as NA or an empty string, with null."""
    return pc.if_else(pc.is_in(_trim_and_lowercase(strings), _MISSING_VALUE_TOKENS), None, strings)


def normalize_label(label: str) -> str:
    """Strip whitespace, apply Unicode NFC, and format 3.0 as 3 and a list as [a, b]."""
    label = normalize("NFC", label.strip())
    if items := parse_list(label):
        return f"[{', '.join(map(_strip_zero_fraction, items))}]"
    return _strip_zero_fraction(label)


def _strip_zero_fraction(text: str) -> str:
    return match[1] if (match := _INTEGRAL_DECIMAL_PATTERN.fullmatch(text)) else text


def encode_labels(strings: list[str], space: Labels) -> Ints:
    """Return indices in `space`. A string with no exact match is compared after normalization."""
    indices = space.encode(strings)
    if len(unknown := np.flatnonzero(indices == UNKNOWN_INDEX)):
        normalized = [normalize_label(strings[row]) for row in unknown.tolist()]
        indices[unknown] = space.encode(normalized)
        if UNKNOWN_INDEX in indices:
            index_by_label: dict[str, int] = {}
            for index, label in enumerate(map(normalize_label, space.labels)):
                index_by_label[label] = UNKNOWN_INDEX if label in index_by_label else index
            matches = [index_by_label.get(text, UNKNOWN_INDEX) for text in normalized]
            indices[unknown] = np.maximum(indices[unknown], matches)
    return indices


def try_parse_integers(strings: pa.Array) -> Ints | None:
    """Parse digits, or return None. A leading zero also gives None, to keep 007 distinct from 7."""
    if strings.null_count or not len(strings) or not strings[0].as_py().isdigit():
        return None
    offsets = np.frombuffer(strings.buffers()[1], np.int32, len(strings) + 1, 4 * strings.offset)
    characters, is_short = np.frombuffer(strings.buffers()[2], np.uint8), np.diff(offsets) == 1
    digits = characters[offsets[0] : offsets[-1]] - np.uint8(ord("0"))
    if digits.max() > 9:
        return None
    if is_short.all():
        return digits.view(np.int8)
    try:
        integers: Ints = strings.cast(pa.int64()).to_numpy()
    except pa.ArrowInvalid:
        return None
    return integers if (is_short | (characters.take(offsets[:-1]) > ord("0"))).all() else None


def _trim_and_lowercase(strings: pa.Array) -> pa.Array:
    return pc.ascii_lower(pc.utf8_trim_whitespace(strings))


def _match_pattern(strings: pa.Array, pattern: str) -> Bools:
    matches: Bools = pc.match_substring_regex(strings, pattern).to_numpy(zero_copy_only=False)
    return matches


def parse_numbers(strings: pa.Array) -> Floats:
    """Parse to floats: NaN if missing, 0 and 1 for booleans, and infinity if not numeric."""
    try:
        numbers: Floats = strings.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        strings = pc.replace_substring(_trim_and_lowercase(strings), "−", "-")
        for pattern, separator in _THOUSANDS_SEPARATOR_PATTERNS.items():
            if (grouped := _match_pattern(strings, pattern)).any():
                strings = pc.if_else(
                    grouped, pc.replace_substring_regex(strings, separator, ""), strings
                )
        strings = pc.replace_substring(strings, ",", ".")
        parsed = pc.if_else(_match_pattern(strings, _NUMBER_PATTERN), strings, "inf").cast(
            "float64"
        )
        booleans = pc.bit_wise_and(pc.index_in(strings, _BOOLEAN_TOKENS), 1)
        numbers = pc.if_else(
            pc.is_in(strings, _MISSING_VALUE_TOKENS), np.nan, pc.coalesce(booleans, parsed)
        ).to_numpy()
    return numbers


def detect_ambiguous_separators(strings: pa.Array, prefers_decimal_comma: bool) -> Bools:
    """Mark values such as 1,234 or 1.234 whose separator may be a thousands separator.

    A value such as 0,5 determines the column's decimal mark; otherwise `prefers_decimal_comma`
    does.
    """
    if not prefers_decimal_comma and not pc.any(pc.match_substring(strings, ",")).as_py():
        return np.zeros(len(strings), bool)
    has_point, has_comma = (_match_pattern(strings, mark) for mark in (r"\.", ","))
    grouped = _match_pattern(strings, r"^\s*[+−-]?[1-9]\d{0,2}[.,]\d{3}\s*$")
    uses_point, uses_comma = (has_point & ~grouped).any(), (has_comma & ~grouped).any()
    if uses_point and uses_comma:
        return grouped
    return grouped & (
        has_point if uses_comma or (prefers_decimal_comma and not uses_point) else has_comma
    )


def try_parse_times(strings: pa.Array) -> pa.Array | None:
    """Parse integers or ISO 8601 timestamps to int64, or return None for other formats.

    Timestamps are null from the first invalid one onward.
    """
    strings = pc.utf8_trim_whitespace(strings)
    first = strings[:1].fill_null("")
    if not _match_pattern(first, _TIMESTAMP_PATTERN)[0]:
        try:
            return strings.cast(pa.int64())  # exact; as floats, nanosecond timestamps could tie
        except pa.ArrowInvalid:
            return None
    strings = pc.replace_substring(strings, "/", "-")
    has_timezone = _match_pattern(first, r":\d\d.*(Z|[+-]\d\d(:?\d\d)?)$")[0]
    timestamp_type = pa.timestamp("ns", "UTC" if has_timezone else None)
    valid_count, invalid_count = 0, len(strings) + 1
    midpoint = len(strings)
    # Bisect, since pyarrow does not report the failing index.
    while invalid_count - valid_count > 1:
        try:
            strings[valid_count:midpoint].cast(timestamp_type)
            valid_count = midpoint
        except pa.ArrowInvalid:
            invalid_count = midpoint
        midpoint = (valid_count + invalid_count) // 2
    times = strings[:valid_count].cast(timestamp_type).view(pa.int64())
    return pa.concat_arrays([times, pa.nulls(len(strings) - valid_count, pa.int64())])


def escape_formulas(strings: pa.Array) -> pa.Array:
    """Prefix an apostrophe to strings that a spreadsheet would evaluate as formulas."""
    return pc.replace_substring_regex(strings, _FORMULA_PATTERN, r"'\1", max_replacements=1)


def unescape_formulas(strings: pa.Array) -> pa.Array:
    if not pc.any(pc.starts_with(strings, "'")).as_py():
        return strings
    return pc.replace_substring_regex(strings, "^'" + _FORMULA_PATTERN[1:], r"\1")
