"""Parsing of list literals as JSON, Python, numpy, DuckDB and Postgres format them."""

import re
from contextlib import suppress

import msgspec

_MAX_TEXT_LENGTH = 2**20
_CLOSING_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_QUOTED_PATTERN = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
# Consumes the rest of the text, since rescanning it from each later quote would be quadratic.
_UNCLOSED_QUOTE_PATTERN = r"""['"].*"""
_TOKEN_PATTERN = re.compile(
    rf"""{_QUOTED_PATTERN}|{_UNCLOSED_QUOTE_PATTERN}|\s++|[^\s,'"()\[\]{{}}]++|.""", re.DOTALL
)
# numpy 2 prints scalars and arrays as constructor calls.
_NUMPY_REPR_PATTERN = re.compile(
    r"np\.(True|False)_|np\.\w+\((.*)\)|array\((\[.*\])(?:,\s*dtype=[^\[\]]*)?\)", re.DOTALL
)
_ESCAPE_PATTERN = re.compile(r"""\\(?:[\\'"nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})""")
_LITERAL_PATTERN = re.compile(
    rf"{_QUOTED_PATTERN}|[\[(].*|[-+]?\.?\d[\d.e+-]*|True|False|nan", re.DOTALL
)


def parse_list(text: str) -> list[str] | None:
    """Return the items as strings, or None if `text` is not a list."""
    text = _unwrap_numpy_repr(text.strip())
    if len(text) > _MAX_TEXT_LENGTH or not text or text[-1] != _CLOSING_BRACKETS.get(text[0]):
        return None
    with suppress(ValueError, RecursionError):
        return list(map(str, msgspec.json.decode(text, type=list)))
    items = _split_top_level(text[1:-1], ",")
    if len(items) == 1:
        # numpy separates items by spaces. DuckDB omits quotes, so [go left] is one item.
        words = _split_top_level(items[0], " ")
        items = words if all(map(_LITERAL_PATTERN.fullmatch, words)) else items
    items = list(map(_unwrap_numpy_repr, items))
    if "" in items or any("..." in item.split() for item in items if item[0] not in "'\""):
        return None  # an item is empty, or numpy elided some
    if text[0] == "(" and not all(map(_LITERAL_PATTERN.fullmatch, items)):
        return None  # a label such as (none)
    if text[0] == "{" and ":" in text:
        return None  # an object
    try:
        return list(map(_strip_quotes, items))
    except ValueError:
        return None


def _split_top_level(text: str, separator: str) -> list[str]:
    """Split at each `separator` outside quotes and brackets, ignoring a trailing one."""
    groups: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN_PATTERN.findall(text):
        depth += (token in _CLOSING_BRACKETS) - (token in _CLOSING_BRACKETS.values())
        if not depth and (token.strip() or " ") == separator:
            groups.append([])
        else:
            groups[-1].append(token)
    items = ["".join(group).strip() for group in groups]
    return items if items[-1] else items[:-1]


def _strip_quotes(item: str) -> str:
    if not re.fullmatch(_QUOTED_PATTERN, item, re.DOTALL):
        return item
    text = _ESCAPE_PATTERN.sub(lambda match: match[0].encode().decode("unicode_escape"), item[1:-1])
    return text.encode().decode()  # raises for an escaped lone surrogate, which Arrow rejects


def _unwrap_numpy_repr(text: str) -> str:
    match = _NUMPY_REPR_PATTERN.fullmatch(text)
    return match[match.lastindex or 0] if match else text
