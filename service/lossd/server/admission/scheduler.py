"""The queue and the threads that compute: what keeps a worker's working memory and waiting time bounded."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch
from starlette.types import Receive

from lossd.cpu_quota import cpu_quota
from lossd.limits import Deadline, checkpoint, under
from lossd.server.scoreboard import Scoreboard
from lossd.settings import Settings
from lossd_client.errors import UnavailableError

T = TypeVar("T")

# More than one, so that a long call or a slow store does not hold up the rest.
_COMPUTE_THREADS = 3
_STUCK_SECONDS = 60  # past its deadline


class Scheduler:
    def __init__(self, settings: Settings, scoreboard: Scoreboard) -> None:
        self._settings, self._scoreboard, self._slot = settings, scoreboard, scoreboard.own
        self._pool = ThreadPoolExecutor(_COMPUTE_THREADS, "compute")
        self._all_cores = settings.threads or cpu_quota()
        self._share_of_cores = settings.threads or max(self._all_cores // len(scoreboard.slots), 1)
        self._running: dict[int, Deadline] = {}  # by thread
        self._memory = 0
        self._changed = threading.Condition()

    def check_queue(self) -> None:
        if self._slot.in_flight_calls >= _COMPUTE_THREADS + self._settings.max_queue:
            raise UnavailableError("the server's queue is full (LOSSD_MAX_QUEUE); try again shortly")

    def is_stuck(self) -> bool:
        """Whether every thread is in a call that has long failed to stop."""
        overdue = time.monotonic() - self._settings.compute_timeout - _STUCK_SECONDS
        return sum(deadline.started < overdue for deadline in list(self._running.values())) == _COMPUTE_THREADS

    async def run(self, work: Callable[[], T], receive: Receive) -> T:
        """Run on a compute thread. The work stops at its next checkpoint if the client leaves."""
        self.check_queue()
        deadline = Deadline(self._settings.compute_timeout, time.monotonic())
        self._slot.in_flight_calls += 1
        watcher = asyncio.create_task(_abandon_on_disconnect(deadline, receive))
        try:
            return await asyncio.get_running_loop().run_in_executor(self._pool, self._compute, work, deadline)
        finally:
            deadline.abandoned = True  # when cancelled at shutdown
            watcher.cancel()
            self._slot.in_flight_calls -= 1

    @contextmanager
    def memory(self, count: float) -> Iterator[None]:
        """On a compute thread: wait until the running calls, with this one, fit `max_memory` together."""
        count = int(count)
        with self._changed:
            while self._memory and self._memory + count > self._settings.max_memory:
                self._changed.wait(0.25)
                checkpoint()
            self._memory += count
        try:
            yield
        finally:
            with self._changed:
                self._memory -= count
                self._changed.notify_all()

    def _compute(self, work: Callable[[], T], deadline: Deadline) -> T:
        if time.monotonic() - deadline.started > deadline.seconds:
            raise UnavailableError("the call waited too long for its turn (LOSSD_COMPUTE_TIMEOUT); try again shortly")
        alone = not any(slot.computing_calls for slot in self._scoreboard.slots)
        cores = self._all_cores if alone else self._share_of_cores
        if torch.get_num_threads() != cores:  # each thread has a count of its own
            torch.set_num_threads(cores)
        with self._changed:
            self._running[threading.get_ident()] = deadline
            self._slot.computing_calls += 1
        try:
            with under(deadline):
                checkpoint()
                return work()
        finally:
            with self._changed:
                del self._running[threading.get_ident()]
                self._slot.computing_calls -= 1


async def _abandon_on_disconnect(deadline: Deadline, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    deadline.abandoned = True
