"""Starting the server. All that can be refused without torch is refused first."""

import logging
import os
import socket
import sys
from importlib.metadata import version

from lossd.server import log
from lossd.server.scoreboard import Scoreboard
from lossd.settings import ListeningSettings
from lossd.store import open_store
from lossd_client.errors import InvalidError, LossdError

_SPARE_FILES = 256  # for the store, imports and the event loop
_log = logging.getLogger("lossd")


def serve(settings: ListeningSettings) -> None:
    for name in [name for name in os.environ if name.upper() == "LOSSD_TOKEN"]:
        del os.environ[name]  # so that no child program inherits it
    settings = settings.model_copy(update={"max_connections": _make_room_for(settings.max_connections)})
    with _bind(settings.host, settings.port) as listener:
        log.configure(settings)
        _check_store(settings)
        _log_start(settings, *listener.getsockname()[:2])
        if settings.worker_count == 1:
            from lossd.server import worker

            worker.run(settings, listener, Scoreboard())
        else:
            from lossd.server.supervisor import Supervisor

            Supervisor(settings, listener).run()


def _make_room_for(connections: int) -> int:
    """Raises the limit on open files, often 1024 or 256, and returns how many of the connections then fit under it."""
    if sys.platform == "win32":
        return connections
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = connections + _SPARE_FILES if hard == resource.RLIM_INFINITY else min(connections + _SPARE_FILES, hard)
    if 0 <= soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return min(connections, max(files - _SPARE_FILES, files // 2))


def _check_store(settings: ListeningSettings) -> None:
    try:
        open_store(settings.store, settings).check_usable()
    except LossdError as error:
        if "store" in settings.model_fields_set:
            raise
        # Nobody asked for a store, and losses need none: a read-only home must not keep them from being served.
        _log.warning("networks cannot be stored in %s: %s", settings.store, error)


def _bind(host: str, port: int) -> socket.socket:
    """Nothing is accepted until a worker is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InvalidError(f"cannot listen on {host}:{port}: {error.strerror}; change --host or --port") from None
    return listener


def _log_start(settings: ListeningSettings, host: str, port: int) -> None:
    values = settings.model_dump()
    facts = {"version": version("lossd"), "workers": settings.worker_count, "needs_token": settings.token is not None}
    facts |= {name: values[name] for name in ("device", "store", "threads", "allowed_hosts", "allowed_origins")}
    facts["limits"] = {name: value for name, value in values.items() if name.startswith("max_") or "timeout" in name}
    _log.info("lossd is starting at http://%s:%d", f"[{host}]" if ":" in host else host, port, extra=facts)
