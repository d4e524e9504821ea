"""Reading request bodies, with limits on each body's size, their total size and idle time."""

import asyncio
import gzip
import io
import zlib
from collections.abc import Coroutine
from typing import cast

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import Message

from monteq.errors import (
    BacklogFull,
    InvalidInput,
    Stalled,
    TooLarge,
    UnknownEncoding,
    format_value,
)
from monteq.settings import MIB, Settings

# Small bodies have a reserve beyond MONTEQ_MAX_INCOMING_BYTES, so that many large uploads cannot
# block `act` or another learner's batches.
SMALL_BODY_BYTES, SMALL_BODY_RESERVE_BYTES = 2**16, 16 * MIB


class BodyReader:
    """Counts the buffered bytes of all requests. Follow each `read` with a `release`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._buffered_bytes = 0

    async def read(self, request: Request) -> bytes:
        headers = dict(request.scope["headers"])
        self._check_size(int(headers.get(b"content-length", 0)))
        encoding = headers.get(b"content-encoding", b"").lower()
        if encoding in (b"", b"identity"):
            return await self._receive_body(request)
        if encoding not in (b"gzip", b"x-gzip"):
            received = format_value(encoding.decode("latin-1"))
            raise UnknownEncoding(f"Content-Encoding must be identity or gzip, got {received}")
        compressed = await self._receive_body(request)
        try:
            return await self._decompress_gzip(compressed)
        finally:
            self.release(len(compressed))

    def release(self, size: int) -> None:
        self._buffered_bytes -= size

    async def _receive_body(self, request: Request) -> bytes:
        chunks, size = [], 0
        try:
            while True:
                message = await self._receive_message(request)
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                chunks.append(chunk := message.get("body", b""))
                size += len(chunk)
                self._reserve_bytes(len(chunk), size)
                if not message.get("more_body"):
                    return chunk if len(chunks) == 1 else await _join_chunks(chunks, size)
        except BaseException as error:
            self.release(size)
            if isinstance(error, TimeoutError | ClientDisconnect):
                raise Stalled(f"the body stalled after {size:,} bytes") from None
            raise

    async def _receive_message(self, request: Request) -> Message:
        # A timer costs more than reading a small body, so set one only if no data is buffered.
        coroutine = cast(Coroutine[None, None, Message], request.receive())
        receiving = asyncio.Task(coroutine, loop=asyncio.get_running_loop(), eager_start=True)
        if receiving.done():
            return receiving.result()
        return await asyncio.wait_for(receiving, self._settings.stalled_body_seconds)

    async def _decompress_gzip(self, compressed: bytes) -> bytes:
        """Decompress in chunks, so that the limits stop a decompression bomb early."""
        chunks, size = [], 0
        try:
            with gzip.open(io.BytesIO(compressed)) as file:
                while chunk := await asyncio.to_thread(file.read, MIB):
                    chunks.append(chunk)
                    size += len(chunk)
                    self._reserve_bytes(len(chunk), size)
            return await _join_chunks(chunks, size)
        except BaseException as error:
            self.release(size)
            if isinstance(error, gzip.BadGzipFile | EOFError | zlib.error):
                detail = "the body is not gzip, or is corrupt or truncated"
                raise InvalidInput(detail, "/headers/Content-Encoding") from None
            raise

    def _reserve_bytes(self, chunk_size: int, size: int) -> None:
        """Count `chunk_size` more bytes of a body, whose `size` includes them."""
        self._buffered_bytes += chunk_size
        self._check_size(size)
        reserve = SMALL_BODY_RESERVE_BYTES if size <= SMALL_BODY_BYTES else 0
        if self._buffered_bytes > max(self._settings.max_incoming_bytes + reserve, size):
            raise BacklogFull(
                f"buffered request bodies ({self._buffered_bytes:,} bytes) exceed "
                f"MONTEQ_MAX_INCOMING_BYTES={self._settings.max_incoming_bytes:,}"
            )

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise TooLarge(f"the body exceeds MONTEQ_MAX_BODY_BYTES={limit:,}: split it")


async def _join_chunks(chunks: list[bytes], size: int) -> bytes:
    """Join a large body in a thread, as copying it takes tens of milliseconds."""
    return b"".join(chunks) if size <= 8 * MIB else await asyncio.to_thread(b"".join, chunks)
