"""Parsing of JSON bodies into pydantic models, with a JSON pointer in each error."""

from codecs import BOM_UTF8
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from monteq.errors import InvalidInput, TooLarge


def read_model[Model: BaseModel](model: type[Model], body: bytes, max_values: int) -> Model:
    check_value_count(body, max_values)
    return validate_model(model, parse_json(body))


def check_value_count(body: bytes, limit: int) -> None:
    """Bound the value count before parsing, since a 2-byte value can take 50 bytes once parsed."""
    if len(body) > limit and (count := sum(map(body.count, b",[{"))) > limit:
        raise TooLarge(
            f"the JSON body (about {count:,} values) exceeds MONTEQ_MAX_JSON_VALUES={limit}: "
            "split it into several requests"
        )


def parse_json(body: bytes) -> Any:
    """Parse `body`, accepting NaN and Infinity so that validation can name their field."""
    try:
        return from_json(body.removeprefix(BOM_UTF8))
    except ValueError as error:
        raise InvalidInput(f"the body is not JSON in UTF-8: {error}") from None


def validate_model[Model: BaseModel](model: type[Model], document: Any, prefix: str = "") -> Model:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        details = error.errors(include_url=False, include_input=False, include_context=False)
        # A misspelled field also causes a missing-field error: report the misspelling.
        cause = min(details, key=lambda cause: cause["type"] != "extra_forbidden")
        detail = cause["msg"].removeprefix("Value error, ")
        if cause["type"] == "extra_forbidden":
            detail = "there is no such field"
        raise InvalidInput(detail, prefix + format_json_pointer(cause["loc"])) from None


def format_json_pointer(path: Iterable[int | str]) -> str:
    """Format `path` as an RFC 6901 JSON pointer."""
    return "".join(
        "/" + str(segment)[:200].replace("~", "~0").replace("/", "~1") for segment in path
    )
