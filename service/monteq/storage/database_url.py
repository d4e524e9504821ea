"""Database URL parsing. No error message includes text that could be part of a password."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from sqlalchemy import exc, make_url

from monteq.errors import InvalidInput

_URL_FORMAT_MESSAGE = (
    "the database URL must be sqlite:///FILE or postgresql://USER:PASSWORD@HOST/DATABASE"
)
# libpq would end a password at a slash, and parse the rest as the database name.
_POSTGRES_URL_PATTERN = re.compile(
    r"postgres(?:ql)?(?:\+\w+)?://(?:(?P<user>[^:/?]*)(?::(?P<password>[^@]*))?@)?(?P<rest>.*)",
    re.DOTALL,
)


def parse_sqlite_path(url: str) -> Path | None:
    """Return the absolute path of the file, or None for a Postgres URL."""
    if _POSTGRES_URL_PATTERN.fullmatch(url):
        return None
    try:
        parsed = make_url(url)
    except exc.ArgumentError, ValueError:
        raise InvalidInput(_URL_FORMAT_MESSAGE) from None
    if parsed.get_backend_name() != "sqlite" or parsed.database in (None, "", ":memory:"):
        raise InvalidInput(_URL_FORMAT_MESSAGE)
    return Path(parsed.database).resolve()


def parse_postgres_options(url: str) -> dict[str, Any]:
    """Return libpq keywords. Accept multiple hosts, a socket directory and any libpq option."""
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict

    match = _POSTGRES_URL_PATTERN.fullmatch(url)
    assert match
    # In the second case the @ is in an option's value, as in HOST:5432/DATABASE?password=a@b.
    if "@" in match["rest"] or re.match(r"\d+[/,?].*\b\w+=", match["password"] or ""):
        raise InvalidInput("an @ in the database's password or options must be written as %40")
    try:
        options = conninfo_to_dict(f"postgresql://{match['rest']}")
    except ProgrammingError as error:
        unknown_option = re.match(r'invalid URI query parameter: "(\w+)"', str(error))
        detail = (
            f"Postgres has no connection option {unknown_option[1]}"
            if unknown_option
            else _URL_FORMAT_MESSAGE
        )
        raise InvalidInput(detail) from None
    if not re.fullmatch(r"[\d,]*", str(options.get("port", ""))):
        raise InvalidInput(_URL_FORMAT_MESSAGE)
    return {name: unquote(match[name]) for name in ("user", "password") if match[name]} | options
