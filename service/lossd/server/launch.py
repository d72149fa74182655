"""Starting uvicorn. The supervising process imports neither torch nor the application."""

import asyncio
import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
from datetime import UTC, datetime
from functools import partial
from typing import Any

import orjson
import uvicorn
from starlette.types import ASGIApp
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from lossd.server.admission import heap
from lossd.settings import Settings
from lossd_client.errors import InvalidError, LossdError

_LOGGED_FACTS = ("request_id", "method", "path", "status", "seconds")
_LOG_CONFIG = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"json": {"()": f"{__name__}.JsonLines"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "json"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {"lossd": {"level": "INFO"}},
}
_log = logging.getLogger("lossd")


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": datetime.fromtimestamp(record.created, UTC), "level": record.levelname.lower()}
        entry |= {"pid": record.process, "message": record.getMessage()} | {
            key: vars(record)[key] for key in _LOGGED_FACTS if key in vars(record)
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return orjson.dumps(entry).decode()


class _Supervisor(Multiprocess):
    def keep_subprocess_alive(self) -> None:
        for worker in self.processes:
            worker.child_conn.close()  # or a worker that dies while it is pinged is waited for until the timeout
        super().keep_subprocess_alive()

    def terminate_all(self) -> None:
        for listener in self.sockets:
            listener.close()  # or the kernel would go on queueing connections that no worker will accept
        super().terminate_all()


def serve(settings: Settings) -> None:
    protocol: Any = partial(_protocol, settings)
    config = uvicorn.Config(
        partial(_load_app, settings),
        factory=True,
        host=settings.host,
        port=settings.port,
        workers=settings.worker_count,
        http=protocol,
        ws="none",
        lifespan="on",
        proxy_headers=False,
        server_header=False,
        date_header=False,
        access_log=False,
        log_config=_LOG_CONFIG,
        timeout_keep_alive=75,  # longer than proxies keep theirs, so that they never reuse one as it closes
        timeout_graceful_shutdown=settings.shutdown_timeout,
        timeout_worker_healthcheck=60,  # decoding a large JSON body can hold the GIL for over the default 5 s
    )
    listener = _bind(settings.host, settings.port)
    host, port = listener.getsockname()[:2]
    _log.info("lossd is starting at http://%s:%d", f"[{host}]" if ":" in host else host, port)
    if settings.worker_count == 1:
        # uvicorn raises the signal again once it has drained. An ordinary exit would wait for the compute threads.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        return uvicorn.Server(config).run([listener])
    with tempfile.TemporaryDirectory(prefix="lossd-metrics-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        supervisor = _Supervisor(config, [listener])
        supervisor.run()
    if any(worker.exitcode == STARTUP_FAILURE for worker in supervisor.processes):
        sys.exit(2)
    return None


def _bind(host: str, port: int) -> socket.socket:
    """Before torch loads, so that a taken port is told at once. Nothing is accepted until a worker is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InvalidError(f"cannot listen on {host}:{port}: {error.strerror}; change --host or --port") from None
    listener.set_inheritable(True)
    return listener


def _load_app(settings: Settings) -> ASGIApp:
    heap.keep()
    # torch's waiting threads must soon stop spinning, or they starve the event loops and the other workers.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    if parent := multiprocessing.parent_process():
        threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    import torch

    from lossd.server.app import create_app

    torch.set_num_threads(1)  # for the event loop; the compute threads set their own count
    torch.get_num_threads()
    try:
        app = create_app(settings)
    except LossdError as error:
        if not parent:
            raise
        _log.error("%s", error)
        sys.exit(STARTUP_FAILURE)
    gc.freeze()  # or every full collection would walk all of torch's objects, stalling the loop for 100 ms
    _log.info("ready")
    return app


def _protocol(settings: Settings, **arguments: Any) -> asyncio.Protocol:
    from lossd.server.transport.protocol import Protocol

    return Protocol(settings, **arguments)


def _die_with(parent: multiprocessing.process.BaseProcess) -> None:
    """A worker that outlived a killed supervisor would keep the port from its successor."""
    parent.join()
    signal.raise_signal(signal.SIGKILL)
