"""Servers on a thread of the test's own process: they start at once, and a test can put a fault into them."""

import socket
import threading
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import wraps

import httpx
import pytest
import uvicorn

from lossd.engine import catalogue
from lossd.engine.backends.compiled.library import LIBRARY
from lossd.server.app import create_app
from lossd.server.transport.protocol import Protocol
from lossd.settings import Settings


class Session(httpx.Client):
    @property
    def port(self):
        return self.base_url.port


@pytest.fixture
def start(tmp_path):
    """`start(max_queue=0)` gives a session with a new server. It listens on loopback, whatever `host` it is told."""
    with ExitStack() as stack:

        def started(**given):
            settings = Settings(store=str(tmp_path / "store"), workers=1, threads=1, **given)
            options = {"ws": "none", "lifespan": "off", "proxy_headers": False, "log_config": None}
            config = uvicorn.Config(create_app(settings), http=Protocol, **options)
            server = uvicorn.Server(config)
            listener = socket.create_server(("127.0.0.1", 0))
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            threading.Thread(target=server.run, args=([listener],), daemon=True).start()
            stack.callback(setattr, server, "should_exit", True)
            session = stack.enter_context(Session(base_url=url, timeout=60))
            session.connections = server.server_state.connections
            return session

        yield started


@dataclass
class Rigged:
    """A loss that counts the blocks of rows it is given, waits while it is held, and raises `fault` if there is one."""

    path: str
    blocks: list = field(default_factory=list)
    free: threading.Event = field(default_factory=threading.Event)
    fault: Exception | None = None


@pytest.fixture
def rigged(monkeypatch):
    loss = catalogue.find("l1_loss")
    rig, function = Rigged(f"/v1/losses/{loss.name}"), loss.function
    rig.free.set()

    @wraps(function)
    def run(*inputs, **arguments):
        rig.blocks.append(threading.current_thread())
        rig.free.wait(60)
        if rig.fault:
            raise rig.fault
        return function(*inputs, **arguments)

    monkeypatch.setattr(loss, "function", run)
    monkeypatch.setattr(LIBRARY, "kernel_for", lambda _: None)  # a compiled kernel would not call it
    yield rig
    rig.free.set()
