"""API keys. Only their hashes are stored. Keys are long and random, so a fast hash suffices."""

import hashlib
import re
import secrets
import time
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import Connection, delete, select

from monteq.errors import Conflict, InvalidInput, NotFound, format_value
from monteq.schemas.fields import NAME_PATTERN, Role
from monteq.services.context import AppContext
from monteq.storage import catalog, schema


class KeyInfo(NamedTuple):
    name: str
    role: Role
    created_at: datetime


def hash_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def create_key(context: AppContext, name: str, role: Role) -> str:
    """Return the new key, which cannot be retrieved later."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise InvalidInput(
            f"a key's name must be 1 to 128 letters, digits, _, . or -, got {format_value(name)}"
        )
    with context.database.begin_write() as connection:
        return _insert_key(connection, name, role)


def create_initial_admin_key(context: AppContext) -> str | None:
    """Create an admin key if no key exists. Among concurrent processes, only one does."""
    with context.database.begin_exclusive_write() as connection:
        if connection.execute(select(schema.keys).limit(1)).first():
            return None
        return _insert_key(connection, "first", "admin")


def list_keys(context: AppContext) -> list[KeyInfo]:
    rows = sorted(_fetch_key_rows(context), key=lambda row: row.name)
    return [
        KeyInfo(row.name, row.role, datetime.fromtimestamp(row.created_at, UTC)) for row in rows
    ]


def get_roles_by_digest(context: AppContext) -> dict[str, Role]:
    return {row.digest: row.role for row in _fetch_key_rows(context)}


def revoke_key(context: AppContext, name: str) -> None:
    with context.database.begin_write() as connection:
        if not connection.execute(delete(schema.keys).filter_by(name=name)).rowcount:
            raise NotFound(f"no key is named {format_value(name)}: see `monteq keys list`")


def _insert_key(connection: Connection, name: str, role: Role) -> str:
    key = f"monteq_{secrets.token_urlsafe(32)}"
    row = {"name": name, "role": role, "digest": hash_key(key), "created_at": time.time()}
    if not catalog.insert_row(connection, schema.keys, **row):
        raise Conflict(f"a key named {format_value(name)} already exists")
    return key


def _fetch_key_rows(context: AppContext) -> list[catalog.Record]:
    with context.database.connect() as connection:
        return list(connection.execute(select(schema.keys)))
