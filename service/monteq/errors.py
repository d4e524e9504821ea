"""Monteq's exception types. `schemas/problems.py` maps them to HTTP statuses."""

import reprlib
from unicodedata import is_normalized


class MonteqError(Exception):
    """The base class of Monteq's exceptions."""


class InvalidInput(MonteqError):
    """Invalid input, located by a JSON pointer or by a file's row and column."""

    def __init__(
        self, detail: str, pointer: str = "", *, row: int | None = None, column: str | None = None
    ) -> None:
        components = [
            pointer,
            row is not None and f"row {row}",
            column and f"column {format_value(column)}",
        ]
        location = ", ".join(component for component in components if component)
        super().__init__(f"{location}: {detail}" if location else detail)
        self.detail, self.pointer, self.row, self.column = detail, pointer, row, column


class NotFound(MonteqError):
    """The requested resource does not exist."""


class Conflict(MonteqError):
    """The request conflicts with the stored state."""


class TooLarge(MonteqError):
    """The request exceeds a size limit."""


class UnknownEncoding(MonteqError):
    """The body's Content-Encoding is not gzip."""


class Stalled(MonteqError):
    """Reading the request body timed out. Nothing was stored."""


class BacklogFull(MonteqError):
    """The backlog exceeds its limit. The request can be retried."""


class Unavailable(MonteqError):
    """The database is unreachable, locked or full. The request can be retried."""


class Unauthorized(MonteqError):
    """The API key is missing or unknown."""


class Forbidden(MonteqError):
    """The caller's role does not permit the request."""


def format_value(value: object) -> str:
    """Format user input for an error message: truncated, quoted and with escapes."""
    text = _SHORT_REPR.repr(value)
    # Escape text that is not NFC: a decomposed accent renders like the composed one but differs.
    return text if is_normalized("NFC", text) else text.encode("ascii", "backslashreplace").decode()


_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxstring = 60


def format_number(value: float) -> str:
    """Format with five significant digits, and an exponent only for extreme magnitudes."""
    return f"{value:.5g}" if abs(value) < 1e4 or abs(value) >= 1e15 else f"{value:.0f}"
