"""What was last read from the store, kept within a budget of bytes."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_ENTRIES = 256


class Cache:
    """Drops the least recently used entries, but never the newest. Keys name contents, so no entry goes stale."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()
        self._loading = threading.RLock()  # a burst of requests for one large network reads it once

    def get(self, key: Hashable, size: int, load: Callable[[], T]) -> T:
        entry = self._find(key)
        if entry is None:
            with self._loading:
                entry = self._find(key) or self._add(key, (load(), size))
        value: T = entry[0]
        return value

    def _find(self, key: Hashable) -> tuple[Any, int] | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def _add(self, key: Hashable, entry: tuple[Any, int]) -> tuple[Any, int]:
        with self._lock:
            held = entry[1] + sum(size for _, size in self._entries.values())
            while self._entries and (held > self._budget or len(self._entries) >= _MOST_ENTRIES):
                _, (_, size) = self._entries.popitem(last=False)
                held -= size
            self._entries[key] = entry
        return entry
