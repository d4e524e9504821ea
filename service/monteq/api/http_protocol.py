"""uvicorn's HTTP/1.1 protocol, modified to decline upgrades.

This is the only module that uses uvicorn's private API: `HttpToolsProtocol` with its `parser`,
`url`, `headers`, `_should_upgrade` and `_unset_keepalive_if_required`. pyproject.toml therefore
has an upper bound on uvicorn's version.
"""

import asyncio
from typing import Any, cast

import httptools
from starlette.exceptions import HTTPException
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from monteq.api.responses import PROBLEM_MEDIA_TYPE, build_problem_response


class _CoalescingTransport:
    """Sends a response's head and body in one packet. uvicorn writes them separately."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._pending_head = transport, b""
        self._call_soon = asyncio.get_running_loop().call_soon
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if self._pending_head:
            self._transport.writelines((self._pending_head, data))
            self._pending_head = b""
        elif data.startswith(b"HTTP/1.1 2"):
            self._pending_head = data
            self._call_soon(self._flush)  # a response to HEAD has no body
        else:
            self._transport.write(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if self._pending_head and not self.is_closing():
            self.write(b"")


class Http11Protocol(HttpToolsProtocol):
    """Ignores `Upgrade` headers, such as Java's `h2c`, and keeps the body and the connection.

    httptools stops parsing after the headers of such a request, and uvicorn then drops the body.
    This class parses the request again without the header. Other requests cost nothing extra.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _CoalescingTransport(transport)))

    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserError:
                return self._reject_request("the request is not HTTP, or its URL exceeds 64 KB")
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    return self._reject_request("CONNECT is not supported: this is not a proxy")
                data = self._build_head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)

    def _should_upgrade(self) -> bool:
        """Make uvicorn's parser callbacks ignore the first parse of an upgrade request."""
        return True

    def _reject_request(self, detail: str) -> None:
        body = bytes(build_problem_response(HTTPException(400, detail)).body)
        head = (
            f"HTTP/1.1 400 Bad Request\r\ncontent-type: {PROBLEM_MEDIA_TYPE}\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        self.transport.close()

    def _build_head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join(lines) + b"\r\n\r\n"
