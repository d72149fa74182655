"""Keeping several workers running. This process imports neither torch nor the application."""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import cast

from lossd.server import log
from lossd.server.scoreboard import Scoreboard, Slot
from lossd.settings import Settings
from lossd_client.errors import LossdError

_MOST_SILENT_SECONDS = 120  # starting, or decoding a large JSON body, keeps a worker silent for a while
_EXIT_SECONDS = 5
_SPAWN = multiprocessing.get_context("spawn")
_log = logging.getLogger("lossd")


class Supervisor:
    def __init__(self, settings: Settings, listener: socket.socket) -> None:
        self._settings, self._listener = settings, listener
        self._slots = cast(Sequence[Slot], _SPAWN.RawArray(Slot, settings.worker_count))
        self._workers: list[BaseProcess] = []
        self._signal: str | None = None

    def run(self) -> None:
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda number, _: setattr(self, "_signal", signal.Signals(number).name))
        try:
            self._workers += map(self._start, range(len(self._slots)))
            while not self._signal:
                self._tend()
            _log.info("stopping on %s", self._signal, extra={"signal": self._signal})
        finally:
            self._stop()
        _log.info("stopped", extra={"signal": self._signal})

    def _start(self, index: int) -> BaseProcess:
        process = _SPAWN.Process(target=_work, args=(self._settings, self._listener, self._slots, index))
        process.start()
        return process

    def _tend(self) -> None:
        quiet = not wait([worker.sentinel for worker in self._workers], 0.25)
        for index, (worker, slot) in enumerate(zip(self._workers, self._slots, strict=True)):
            if worker.is_alive():
                slot.silent_seconds += 0.25 * quiet
                if slot.silent_seconds > _MOST_SILENT_SECONDS:
                    _log.error("worker %d has been silent for %d s, and is killed", worker.pid, _MOST_SILENT_SECONDS)
                    worker.kill()
                    worker.join(_EXIT_SECONDS)
            elif not self._signal:
                self._replace(index, worker, slot)

    def _replace(self, index: int, worker: BaseProcess, slot: Slot) -> None:
        status, failure = worker.exitcode or 0, slot.failure.decode(errors="ignore")
        names = {each.value: each.name for each in signal.Signals}
        signal_name = names.get(-status, f"signal {-status}") if status < 0 else None
        cause = f"was killed by {signal_name}" if signal_name else f"exited with status {status}"
        if not any(each.has_served for each in self._slots):
            raise LossdError(failure or f"a worker {cause} as it started")
        facts = {"worker_pid": worker.pid, "signal": signal_name, "exit_status": None if signal_name else status}
        _log.error("worker %d %s, and is replaced", worker.pid, cause, extra=facts | {"cause": failure or None})
        slot.vacate()
        self._workers[index] = self._start(index)

    def _stop(self) -> None:
        self._listener.close()  # or the kernel would go on queueing connections that no worker will accept
        for worker in self._workers:
            worker.terminate()
        end = time.monotonic() + self._settings.shutdown_timeout + _EXIT_SECONDS
        for worker in self._workers:
            worker.join(max(end - time.monotonic(), 0))
            worker.kill()


def _work(settings: Settings, listener: socket.socket, slots: Sequence[Slot], index: int) -> None:
    from lossd.server import worker

    log.configure(settings)
    threading.Thread(target=_die_with_supervisor, daemon=True).start()
    try:
        worker.run(settings, listener, Scoreboard(slots, index))
    except LossdError as error:
        slots[index].report_failure(str(error))
    except Exception:
        _log.exception("the worker failed")
    sys.exit(1)


def _die_with_supervisor() -> None:
    """A worker that outlived it would keep the port from its successor."""
    cast(BaseProcess, multiprocessing.parent_process()).join()
    _log.error("stopped, because the supervising process has died")
    os._exit(1)
