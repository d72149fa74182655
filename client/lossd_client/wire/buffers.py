"""Memory for large tensors."""

import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from lossd_client.wire.dtypes import Array

_REUSED_FROM_BYTES = 1 << 25  # malloc reuses smaller ones itself
KEPT_SECONDS = 3
_spare: deque[tuple[Array, float]] = deque(maxlen=2)  # each with the time at which it was released


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Uninitialised, and perhaps holding an earlier tensor's bytes: the caller must write all of it.

    A block is reused only once nothing refers to any view of it. numpy asks the kernel for huge pages for a new one.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _REUSED_FROM_BYTES:
        return np.empty(shape, dtype)
    block = _take(size)
    lease = np.frombuffer(block.data, np.uint8, size)  # numpy makes this, not `block`, the base of every view
    weakref.finalize(lease, lambda: _spare.append((block, time.monotonic())))
    _start_sweeper()
    return lease.view(dtype).reshape(shape)


def slices(parts: Iterable[bytes | memoryview], most: int) -> Iterator[memoryview]:
    return (memoryview(part)[start : start + most] for part in parts for start in range(0, len(part), most))


def _take(size: int) -> Array:
    with suppress(IndexError):
        while True:
            block, _ = _spare.pop()
            if size <= len(block) <= 2 * size:
                return block
    return np.empty(size, np.uint8)


@cache
def _start_sweeper() -> None:
    def sweep() -> None:
        while True:
            time.sleep(KEPT_SECONDS / 6)
            with suppress(IndexError):
                while _spare[0][1] + KEPT_SECONDS < time.monotonic():
                    _spare.popleft()

    threading.Thread(target=sweep, name="lossd-buffers", daemon=True).start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_sweeper.cache_clear)  # threads do not survive a fork
