"""How full the store is, without listing a large one for every write."""

import time

from lossd.store.backend import Backend
from lossd.store.history import ROOT

_REST = 20  # a count is trusted for this many times as long as it took


class Usage:
    """Other processes write too, so this is a recent count plus this process's own writes since."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._bytes = 0
        self._trusted_until = 0.0

    def count(self) -> int:
        started = time.monotonic()
        self._bytes = sum(entry.size for entry in self._backend.entries(ROOT))
        self._trusted_until = started + _REST * (time.monotonic() - started)
        return self._bytes

    def estimate(self) -> int:
        return self._bytes if time.monotonic() < self._trusted_until else self.count()

    def add(self, size: int) -> None:
        self._bytes += size
