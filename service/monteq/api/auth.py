"""Access control: any local client if the service listens on loopback, and otherwise API keys."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import get_args

from starlette.types import ASGIApp, Receive, Scope, Send

from monteq.api.responses import build_problem_response
from monteq.errors import Forbidden, Unauthorized
from monteq.hosts import is_loopback
from monteq.schemas.fields import Role
from monteq.services import api_keys

# Keys are reloaded this often. An unknown key may be new, so it triggers an earlier reload, which
# is rate-limited so that unauthenticated clients cannot keep the database busy.
KNOWN_KEY_TTL_SECONDS, UNKNOWN_KEY_TTL_SECONDS = 0.25, 0.05
# While a large commit locks the database, the reload for a known key times out and its cached role
# is used. MAX_STALE_SECONDS ensures that a revocation still takes effect within a second.
REFRESH_TIMEOUT_SECONDS, MAX_STALE_SECONDS = 0.05, 0.9
_ROLE_RANKS = {role: rank for rank, role in enumerate(get_args(Role))}


class LoopbackOnlyMiddleware:
    """Checks Host and Origin: any web page can post to loopback, and read it by DNS rebinding."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        if _is_loopback_request(headers.get(b"host"), headers.get(b"origin")):
            return await self._app(scope, receive, send)
        error = Forbidden(
            "without API keys, the service accepts only a localhost Host and no cross-origin "
            "requests: behind a proxy, set MONTEQ_REQUIRE_KEY=true"
        )
        return await build_problem_response(error)(scope, receive, send)


@lru_cache(64)
def _is_loopback_request(host: bytes | None, origin: bytes | None) -> bool:
    address = re.fullmatch(rb"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))(?::\d+)?", host or b"")
    if not address or not is_loopback((address[1] or address[2]).decode()):
        return False
    return origin in (None, b"http://" + address[0])


class ApiKeyAuthorizer:
    def __init__(self, load_roles: Callable[[], Awaitable[dict[str, Role]]]) -> None:
        self._load_roles = load_roles
        self._roles_by_digest: dict[str, Role] = {}
        self._loaded_at = float("-inf")
        self._reload_task: asyncio.Task[None] | None = None

    async def authorize(self, authorization: str | None, required_role: Role) -> None:
        scheme, _, key = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthorized("send a key as `Authorization: Bearer KEY`")
        digest = api_keys.hash_key(key.strip())
        is_known, age = digest in self._roles_by_digest, time.monotonic() - self._loaded_at
        if age > (KNOWN_KEY_TTL_SECONDS if is_known else UNKNOWN_KEY_TTL_SECONDS):
            await self._refresh_roles(
                REFRESH_TIMEOUT_SECONDS if is_known and age < MAX_STALE_SECONDS else None
            )
        role = self._roles_by_digest.get(digest)
        if role is None:
            raise Unauthorized("this key is unknown or revoked")
        if _ROLE_RANKS[role] < _ROLE_RANKS[required_role]:
            raise Forbidden(
                f"the operation requires the role {required_role}, but the key has {role}"
            )

    async def _refresh_roles(self, timeout: float | None) -> None:
        if self._reload_task is None or self._reload_task.done():
            self._reload_task = asyncio.create_task(self._reload_roles())
            # Retrieve the exception, which asyncio would log if all waiters have timed out.
            self._reload_task.add_done_callback(asyncio.Task.exception)
        done, _ = await asyncio.wait([self._reload_task], timeout=timeout)
        for task in done:
            task.result()

    async def _reload_roles(self) -> None:
        started_at = time.monotonic()
        self._roles_by_digest, self._loaded_at = await self._load_roles(), started_at
