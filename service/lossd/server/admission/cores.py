"""How many of the machine's cores a call gets: all of them if no other is running, and otherwise its worker's share."""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lossd.cpu_quota import cpu_quota
from lossd.settings import Settings


class Cores:
    def __init__(self, settings: Settings) -> None:
        self._all = settings.threads or cpu_quota()
        self._share = settings.threads or max(self._all // settings.worker_count, 1)
        # The one folder that the workers have in common.
        self._folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR") if self._share < self._all else None
        self._thread = threading.local()

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Every running call holds a shared lock, which the kernel drops even if its worker is killed."""
        if not self._folder:
            self._use(self._all)
            yield
            return
        lock = os.open(self._folder, os.O_RDONLY)
        try:
            alone = _locks_alone(lock)
            fcntl.flock(lock, fcntl.LOCK_SH)
            self._use(self._all if alone else self._share)
            yield
        finally:
            os.close(lock)

    def _use(self, count: int) -> None:
        if getattr(self._thread, "count", None) != count:
            torch.get_num_threads()  # a thread's first use of torch would otherwise reset its count
            torch.set_num_threads(count)
            self._thread.count = count


def _locks_alone(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
