"""The child processes of this process. Each holds one model and runs one call at a time."""

import atexit
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lossd.cpu_quota import cpu_quota
from lossd.limits import Limits, checkpoint
from lossd.networks.onnx_runtime import child as program
from lossd.networks.onnx_runtime.child import Arrays, Channel
from lossd_client.errors import InvalidError, LimitError
from lossd_client.wire.dtypes import Array

_POLL_SECONDS = 0.05
_WORK_PER_SECOND = 2e10  # onnxruntime's work cannot be priced, so LOSSD_MAX_WORK applies as time
_LEAST_SECONDS = 30
# What Python needs to find its libraries. Tokens and keys stay behind.
_PASSED_ON = ("HOME", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE")


class Child:
    def __init__(self, memory: int) -> None:
        self.memory = memory
        self.model: Hashable = None  # the key of the one that it holds
        self.last_used = time.monotonic()
        self._limit_seconds = self._started = 0.0
        self._link, theirs = socket.socketpair()
        environment = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", program.__file__, *map(str, (os.getpid(), memory, cpu_quota()))],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment | {"ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C goes to lossd, which lets running calls finish
            )
        self._channel = Channel(self._link, _POLL_SECONDS, self._check_time)

    @property
    def usable(self) -> bool:
        """It is given up well before it would exit by itself, so that no call races with that."""
        return self.process.poll() is None and time.monotonic() - self.last_used < 0.75 * program.IDLE_SECONDS

    def ask(self, request: Mapping[str, Any], arrays: Arrays, limits: Limits) -> tuple[str | None, dict[str, Array]]:
        """onnxruntime's error, or the outputs. An exchange that is cut short kills the child."""
        self._started, self._limit_seconds = time.monotonic(), max(limits.max_work / _WORK_PER_SECOND, _LEAST_SECONDS)
        try:
            self._channel.send(request, arrays)
            reply, outputs = self._channel.receive(lambda size: limits.check("max_reply", size, "the model's output"))
        except BaseException as error:
            self.kill()
            if isinstance(error, EOFError | ConnectionError):
                raise InvalidError(f"onnxruntime {self._ending()} on this model or input", code="crashed") from None
            raise
        return reply.get("error"), outputs

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self._link.close()

    def _check_time(self) -> None:
        checkpoint()
        if time.monotonic() - self._started > self._limit_seconds:
            raise LimitError(f"onnxruntime ran for over {self._limit_seconds:g} s, and was stopped (LOSSD_MAX_WORK)")

    def _ending(self) -> str:
        status = self.process.returncode
        return f"crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"


class ChildPool:
    def __init__(self) -> None:
        self.idle: list[Child] = []  # the longest unused first
        self._busy = 0
        self._changed = threading.Condition()

    @contextmanager
    def child_for(self, model: Hashable, limits: Limits) -> Iterator[Child]:
        """One that holds the model if there is one, else a new one if there is room, else the longest unused."""
        with self._changed:
            while self._busy >= limits.max_children:
                checkpoint()
                self._changed.wait(_POLL_SECONDS)
            for stale in [each for each in self.idle if not each.usable or each.memory != limits.max_memory]:
                self.idle.remove(stale)
                stale.kill()
            child = next((each for each in reversed(self.idle) if each.model == model), None)
            if child is None and self.idle and self._busy + len(self.idle) >= limits.max_children:
                child = self.idle[0]
            if child:
                self.idle.remove(child)
            self._busy += 1
        try:
            child = child or Child(limits.max_memory)
            yield child
        finally:
            with self._changed:
                self._busy -= 1
                if child and child.process.returncode is None:
                    child.last_used = time.monotonic()
                    self.idle.append(child)
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            while self.idle:
                self.idle.pop().kill()


_pools: dict[int, ChildPool] = {}


def pool() -> ChildPool:
    """A forked process gets its own, as two processes on one socket would read each other's answers."""
    return _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), ChildPool())


atexit.register(lambda: pool().close())
