"""Admission, and the threads that compute: what keeps a worker's memory and waiting time bounded."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from starlette.types import Receive

from lossd.limits import Deadline, checkpoint, under
from lossd.server import metrics
from lossd.server.admission import heap
from lossd.server.admission.cores import Cores
from lossd.settings import Settings
from lossd_client.errors import UnavailableError
from lossd_client.wire.buffers import KEPT_SECONDS

T = TypeVar("T")

# More than one, so that a long call or a slow store does not hold up the rest.
_COMPUTE_THREADS = 3
_FULL = "the server holds as many bytes as it may (LOSSD_MAX_IN_FLIGHT); try again shortly"


class Scheduler:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pool = ThreadPoolExecutor(_COMPUTE_THREADS, "compute")
        self._cores = Cores(settings)
        self._bytes = 0
        self._counting = threading.RLock()  # a body grows on a compute thread as it is inflated
        self._unsent = 0
        self._calls = 0
        self._release: asyncio.TimerHandle | None = None
        self._memory = 0.0
        self._memory_freed = threading.Condition()

    def admit(self, count: int, held: int) -> None:
        """Let a request's bytes grow from `held` to `count`, or refuse. A lone request is never too large for this."""
        with self._counting:
            others = self._bytes - held
            if others and count > held and others + count > self._settings.max_in_flight:
                raise UnavailableError(_FULL)
            self.hold(count - held)

    def hold(self, count: int) -> None:
        """Count bytes that exist already; a negative count releases them."""
        with self._counting:
            self._bytes += count
            metrics.BYTES_IN_FLIGHT.set(self._bytes)

    @contextmanager
    def sending(self, count: int) -> Iterator[None]:
        self._unsent += count
        self.hold(count)
        try:
            yield
        finally:
            self._unsent -= count
            self.hold(-count)

    def check_unsent(self, count: float) -> None:
        """Before making a large reply. Uploads do not count here, or those admitted would all refuse each other."""
        if self._unsent and self._unsent + count > self._settings.max_in_flight:
            raise UnavailableError(_FULL)

    def check_queue(self) -> None:
        if self._calls >= _COMPUTE_THREADS + self._settings.max_queue:
            raise UnavailableError("the server's queue is full (LOSSD_MAX_QUEUE); try again shortly")

    async def run(self, work: Callable[[], T], receive: Receive) -> T:
        """Run on a compute thread. The work stops at its next checkpoint if the client leaves."""
        self.check_queue()
        deadline = Deadline(self._settings.compute_timeout, time.monotonic())

        def job() -> T:
            if time.monotonic() - deadline.started > deadline.seconds:
                raise UnavailableError(
                    "the call waited too long for its turn (LOSSD_COMPUTE_TIMEOUT); try again shortly"
                )
            with under(deadline), self._cores.taken():
                checkpoint()
                return work()

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            deadline.abandoned = True

        self._count_calls(1)
        watcher = asyncio.create_task(watch())
        try:
            return await asyncio.get_running_loop().run_in_executor(self._pool, job)
        finally:
            deadline.abandoned = True  # when cancelled at shutdown
            watcher.cancel()
            self._count_calls(-1)

    @contextmanager
    def memory(self, count: float) -> Iterator[None]:
        """On a compute thread: wait until the running calls, with this one, fit `max_memory` together."""
        count = int(count)
        with self._memory_freed:
            while self._memory and self._memory + count > self._settings.max_memory:
                self._memory_freed.wait(0.25)
                checkpoint()
            self._memory += count
        try:
            yield
        finally:
            with self._memory_freed:
                self._memory -= count
                self._memory_freed.notify_all()

    def _count_calls(self, change: int) -> None:
        self._calls += change
        metrics.CALLS_IN_FLIGHT.set(self._calls)
        if self._release:
            self._release.cancel()
        if not self._calls:
            self._release = asyncio.get_running_loop().call_later(KEPT_SECONDS, self._pool.submit, heap.release)
