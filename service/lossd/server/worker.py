"""One process that serves: it loads torch and the application, and runs uvicorn until a signal stops it."""

import gc
import logging
import math
import os
import signal
import socket
from types import FrameType

import uvicorn

from lossd.server.admission import heap
from lossd.server.scoreboard import Scoreboard
from lossd.settings import Settings

_log = logging.getLogger("lossd")


class _Server(uvicorn.Server):
    _signal: str | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._signal = signal.Signals(sig).name
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _log.info("stopping on %s", self._signal, extra={"signal": self._signal})
        await super().shutdown(sockets)


def run(settings: Settings, listener: socket.socket, scoreboard: Scoreboard) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, _exit)  # uvicorn raises the signal again once it has drained
    heap.keep()
    # torch's waiting threads must soon stop spinning, or they starve the event loops and the other workers.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    gc.disable()  # importing makes many objects, and no garbage
    import torch

    from lossd import devices
    from lossd.engine.backends.compiled.library import LIBRARY
    from lossd.precision import FULL_FLOAT32
    from lossd.server.app import create_app
    from lossd.server.transport.protocol import Protocol

    torch.set_num_threads(1)  # for the event loop; the compute threads set their own count
    torch.get_num_threads()  # a thread's first use of torch would otherwise reset its count
    LIBRARY.waits = False
    app = create_app(settings, scoreboard)
    gc.freeze()  # or every full collection would walk all of torch's objects, stalling the loop for 100 ms
    gc.enable()

    async def every_second() -> None:
        app.service.examine()
        app.service.release_memory_if_due()

    config = uvicorn.Config(
        app,
        http=Protocol,
        ws="none",
        lifespan="on",
        workers=len(scoreboard.slots),
        proxy_headers=False,
        server_header=False,
        date_header=False,
        access_log=False,
        log_config=None,
        timeout_keep_alive=75,  # longer than proxies keep theirs, so that they never reuse one as it closes
        timeout_graceful_shutdown=settings.shutdown_timeout,
        callback_notify=every_second,
        timeout_notify=0,
    )
    _log.info("ready", extra={"large_calls_on": str(devices.choose(settings.device, work=math.inf))})
    scoreboard.own.has_served = True
    with FULL_FLOAT32:
        _Server(config).run([listener])


def _exit(number: int, _: FrameType | None) -> None:
    """An ordinary exit would wait for the compute threads."""
    _log.info("stopped", extra={"signal": signal.Signals(number).name})
    os._exit(0)
