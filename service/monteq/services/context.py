"""The state that all services of a process share: settings, database and cache."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakValueDictionary

from cachetools import LRUCache

from monteq.settings import Settings
from monteq.storage.database import Database

_ENTRY_OVERHEAD_BYTES = 4096


class SupportsNbytes(Protocol):
    @property
    def nbytes(self) -> int: ...


@dataclass(frozen=True)
class CacheEntry[Value]:
    """A value that has no `nbytes` of its own, with its estimated size."""

    value: Value
    nbytes: int = 0


class Cache:
    """A thread-safe LRU cache, bounded in bytes.

    Keys are `(kind, owner_id, ...)`. They contain ids, never names, so a resource that reuses a
    name cannot get its predecessor's entries.
    """

    def __init__(self, capacity: int) -> None:
        # Sizes are capped, so that a value larger than `capacity` is still cached.
        max_size = capacity - capacity // 8
        self._items: LRUCache[Hashable, Any] = LRUCache(
            capacity, lambda value: min(value.nbytes + _ENTRY_OVERHEAD_BYTES, max_size)
        )
        self._lock = threading.Lock()
        self._key_locks: WeakValueDictionary[Hashable, threading.RLock] = WeakValueDictionary()

    def peek(self, key: Hashable) -> Any:
        with self._lock:
            return self._items.get(key)

    def put(self, key: Hashable, value: SupportsNbytes) -> None:
        with self._lock:
            self._items[key] = value

    def get_or_load[Value: SupportsNbytes](self, key: Hashable, load: Callable[[], Value]) -> Value:
        with self.get_key_lock(key):
            value: Value | None = self.peek(key)
            if value is None:
                self.put(key, value := load())
            return value

    def get_key_lock(self, key: Hashable) -> threading.RLock:
        """Return the lock with which concurrent requests load a missing value only once."""
        with self._lock:
            return self._key_locks.setdefault(key, threading.RLock())

    def evict_owner(self, owner_id: int) -> None:
        with self._lock:
            for key in list(self._items):
                if isinstance(key, tuple) and key[1] == owner_id:
                    del self._items[key]


class AppContext:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = Database(settings.database_url.get_secret_value())
        self.cache = Cache(settings.cache_bytes)
