"""HTTP transport: retries, pagination, and conversion of problem responses to exceptions."""

import json
import random
import re
import ssl
import time
from collections.abc import Iterator
from itertools import count
from typing import Any
from urllib.request import getproxies, proxy_bypass

import httpx
import numpy as np
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from monteq.errors import Conflict, InvalidInput, MonteqError, Unavailable, format_value
from monteq.hosts import is_loopback
from monteq.schemas.fields import MAX_INTEGER, NAME_PATTERN
from monteq.schemas.problems import PROBLEM_TYPE_PREFIX, PROBLEM_TYPES, Problem

type JsonObject = dict[str, Any]

RETRYABLE_STATUSES = {408, 429, 502, 503, 504}
# Servers close an idle connection after 5 s. Closing it earlier avoids a race with a new request.
KEEP_ALIVE_SECONDS = 2
# If a URL has never responded, a wrong URL is more likely than a restarting service.
INITIAL_CONNECT_RETRY_SECONDS = 2
MAX_TABLE_READ_ATTEMPTS = 5
SLOW_REQUEST_TIMEOUT_SECONDS = 3600

_ERRORS_BY_PROBLEM_TYPE = {
    PROBLEM_TYPE_PREFIX + name: error for error, (_, name) in PROBLEM_TYPES.items()
}


class Connection:
    """Retries any request: each is either idempotent or has an idempotency key."""

    def __init__(self, url: str, api_key: str, timeout: float, retry_seconds: float) -> None:
        if not re.fullmatch(r"[!-~]*", api_key):
            raise InvalidInput("api_key must be printable ASCII without spaces: copy the key again")
        parsed_url = _parse_url(url)
        self.url = str(parsed_url.copy_with(userinfo=b"")).rstrip("/")
        self._timeout, self._retry_seconds = timeout, retry_seconds
        self._has_received_response = False
        self._jitter_rng = random.Random()  # the simulator may depend on the global generator
        self._http = httpx.Client(
            base_url=parsed_url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            transport=_create_transport(parsed_url),
        )

    def close(self) -> None:
        self._http.close()

    def get(self, path: str, **query: Any) -> JsonObject:
        return self.parse_json(self.request("GET", path, query))

    def post(self, path: str, body: JsonObject, *, slow: bool = False, **query: Any) -> JsonObject:
        """Post JSON. `slow` extends the read timeout, since a retry would restart the work."""
        content, headers = encode_json(drop_none_values(body)), {"Content-Type": "application/json"}
        return self.parse_json(self.request("POST", path, query, content, headers, slow=slow))

    def iter_items(self, path: str, field: str, **query: Any) -> Iterator[JsonObject]:
        """Yield the items in `field` of each page of a paginated list."""
        offset = 0
        while offset is not None:
            page = self.get(path, offset=offset, **query)
            yield from page[field]
            offset = page["next_offset"]

    def get_table(self, path: str, **query: Any) -> JsonObject:
        """Fetch and concatenate a table's pages, restarting if the version changes between them."""
        for attempt in range(MAX_TABLE_READ_ATTEMPTS):
            # A busy learner changes version often, so a retry requests the largest page size.
            query["limit"] = MAX_INTEGER if attempt else None
            table = self.get(path, **query)
            try:
                while (offset := table["next_offset"]) is not None:
                    page = self.get(path, offset=offset, version=table.get("version"), **query)
                    _append_page(table, page)
            except Conflict:
                continue
            return table
        raise Conflict(
            f"the learner's version changed during each of {MAX_TABLE_READ_ATTEMPTS} attempts to "
            "read its table: save a policy and read that, or pause the simulators"
        )

    def request(
        self,
        method: str,
        path: str,
        query: JsonObject | None = None,
        content: bytes | None = None,
        headers: dict[str, str] | None = None,
        *,
        slow: bool = False,
    ) -> httpx.Response:
        query = drop_none_values(query or {})
        read_timeout = self._timeout + query.get("wait", 0) + SLOW_REQUEST_TIMEOUT_SECONDS * slow
        timeout = httpx.Timeout(self._timeout, read=read_timeout)
        request = self._http.build_request(
            method, path, params=query, content=content, headers=headers, timeout=timeout
        )
        first_failure_time = None
        for attempt in count():
            # The first retry is immediate: the usual cause is a connection that was just closed.
            delay = min(0.05 * (2 ** min(attempt, 10) - 1), 5) * self._jitter_rng.uniform(0.5, 1)
            retry_seconds = self._retry_seconds
            try:
                response = self._http.send(request)
            except httpx.TransportError as transport_error:
                cause = str(transport_error) or type(transport_error).__name__
                error: MonteqError = Unavailable(
                    f"no response from {self.url} ({cause}): "
                    "start the service with `monteq serve`, or set MONTEQ_URL to its URL"
                )
                if not self._has_received_response:
                    retry_seconds = min(retry_seconds, INITIAL_CONNECT_RETRY_SECONDS)
            else:
                self._has_received_response = True
                # The consumed stream and its response form a reference cycle, which would keep
                # the request and response bodies in memory until the next garbage collection.
                response.stream = httpx.ByteStream(b"")
                already_deleted = attempt and method == "DELETE" and response.status_code == 404
                if response.is_success or already_deleted:
                    break
                error = self._parse_error(response)
                if response.status_code not in RETRYABLE_STATUSES:
                    raise error
                if (retry_after := response.headers.get("Retry-After", "")).isdecimal():
                    delay += int(retry_after)
            first_failure_time = first_failure_time or time.monotonic()
            if time.monotonic() + delay >= first_failure_time + retry_seconds:
                raise error
            time.sleep(delay)
        return response

    def parse_json(self, response: httpx.Response) -> JsonObject:
        try:
            document: JsonObject = from_json(response.content)
        except ValueError:
            raise self._parse_error(response) from None
        return document

    def _parse_error(self, response: httpx.Response) -> MonteqError:
        try:
            problem = Problem.model_validate_json(response.content)
        except ValidationError:
            error_class = Unavailable if response.status_code in RETRYABLE_STATUSES else MonteqError
            return error_class(
                f"{self.url} returned {response.status_code} {response.reason_phrase} with a body "
                "that is not a Monteq response: check the URL and any proxy"
            )
        error_class = _ERRORS_BY_PROBLEM_TYPE.get(problem.type, MonteqError)
        if error_class is InvalidInput and problem.errors:
            first = problem.errors[0]
            return InvalidInput(first.detail, first.pointer, row=first.row, column=first.column)
        return error_class(problem.detail)


def _create_transport(parsed_url: httpx.URL) -> httpx.HTTPTransport:
    """Select the proxy here: httpx parses every proxy variable, and raises on common values."""
    proxy = None
    if not is_loopback(parsed_url.host) and not proxy_bypass(parsed_url.netloc.decode()):
        proxies = getproxies()
        proxy = proxies.get(parsed_url.scheme) or proxies.get("all")
    # Loading CA certificates costs 20 ms. Plain HTTP gets an empty context, which trusts none.
    is_plain_http = parsed_url.scheme == "http" and not proxy
    try:
        return httpx.HTTPTransport(
            verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if is_plain_http else True,
            proxy=f"http://{proxy}" if proxy and "://" not in proxy else proxy,
            limits=httpx.Limits(keepalive_expiry=KEEP_ALIVE_SECONDS),
        )
    except ImportError, ValueError, httpx.InvalidURL:  # their messages may contain a password
        raise InvalidInput(
            f"the environment's proxy for {parsed_url.host} cannot be used: add that host to "
            "NO_PROXY or, for a socks5:// proxy, `pip install 'httpx[socks]'`"
        ) from None


def _parse_url(url: str) -> httpx.URL:
    if re.search(r"//.*[/?#].*@", url):  # part of the password would be parsed as the host
        raise InvalidInput("in the password of url, encode / as %2F, ? as %3F and # as %23")
    try:
        parsed_url = httpx.URL(url)
        if parsed_url.scheme in ("http", "https") and parsed_url.host and not parsed_url.query:
            return parsed_url
    except httpx.InvalidURL:
        pass
    raise InvalidInput("the service's URL must look like http://127.0.0.1:8000")


def _append_page(table: JsonObject, page: JsonObject) -> None:
    for field, value in page.items():
        if isinstance(value, list) and field != "actions":
            table[field] += value
        elif field == "next_offset" or value is not None:
            table[field] = value


def build_resource_path(collection: str, name: str) -> str:
    """Return a resource's URL path. Validating `name` keeps it from selecting another route."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise InvalidInput(f"{format_value(name)} is not a name: use letters, digits, _, . and -")
    return f"/v1/{collection}/{name}"


def drop_none_values(fields: JsonObject) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}


def encode_json(document: object) -> bytes:
    """Serialize to JSON, keeping NaN so that the service can report which field contains it."""
    return json.dumps(document, separators=(",", ":"), default=_to_json_value).encode()


def _to_json_value(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, range):
        return list(value)
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    raise InvalidInput(f"{format_value(value)} is not JSON serializable")
