"""A real `lossd serve` on loopback."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx


@dataclass
class Server:
    port: int
    process: subprocess.Popen
    log: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(folder, *flags, lossd=(sys.executable, "-m", "lossd"), **settings):
    """Settings are given in lower case, as in `max_body="1MB"`. The store is `folder/store` unless one is named."""
    port, log = free_port(), Path(folder) / f"server-{time.monotonic_ns()}.log"
    settings = {"store": Path(folder) / "store", "workers": 1} | settings
    variables = {f"LOSSD_{name.upper()}": str(value) for name, value in settings.items()}
    command = [*lossd, "serve", "--port", str(port), *flags]
    with log.open("wb") as output:
        process = subprocess.Popen(command, env=os.environ | variables, stdout=output, stderr=output)
    server = Server(port, process, log)
    try:
        _wait_until_ready(server)
        yield server
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()


def _wait_until_ready(server):
    deadline = time.monotonic() + 180
    with httpx.Client() as http:
        while server.process.poll() is None and time.monotonic() < deadline:
            try:
                http.get(f"{server.url}/readyz")
            except httpx.TransportError:
                time.sleep(0.1)
            else:
                return
    raise RuntimeError(f"the server did not start:\n{server.log.read_text()}")
