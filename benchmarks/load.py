"""Sending ready-made requests from a bare socket or from wrk, so that no client library is in the figure."""

import re
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

_INBOX = bytearray(100 << 20)


@dataclass(frozen=True)
class Request:
    path: str
    body: bytes
    header: str = "content-type: application/json"


def post(port: int, request: Request, times: int = 1, inbox: bytearray = _INBOX) -> tuple[list[float], memoryview]:
    """The seconds that each exchange took on one connection, and the last reply."""
    head = f"POST {request.path} HTTP/1.1\r\nhost: localhost\r\n{request.header}\r\n"
    parts = [f"{head}content-length: {len(request.body)}\r\n\r\n".encode(), request.body]
    if len(request.body) < 1 << 16:
        parts = [b"".join(parts)]
    seconds = []
    with _connect(port) as connection:
        for _ in range(times):
            start, filled = time.perf_counter(), 0
            for part in parts:
                connection.sendall(part)
            while (blank := inbox.find(b"\r\n\r\n", 0, filled)) < 0:
                filled = _receive(connection, inbox, filled, filled + 1)
            length = re.search(rb"(?i)content-length: *(\d+)", inbox[:blank])
            end = blank + 4 + int(length[1] if length else 0)
            _receive(connection, inbox, filled, end)
            seconds.append(time.perf_counter() - start)
            if inbox[9:12] != b"200":
                raise ConnectionError(bytes(inbox[: min(end, 600)]))
    return seconds, memoryview(inbox)[blank + 4 : end]


def raw_exchanges(port: int, body: bytes, back: int, times: int) -> list[float]:
    seconds = []
    with _connect(port) as connection:
        for _ in range(times):
            start = time.perf_counter()
            connection.sendall(len(body).to_bytes(8, "little") + back.to_bytes(8, "little"))
            connection.sendall(body)
            _receive(connection, _INBOX, 0, back)
            seconds.append(time.perf_counter() - start)
    return seconds


def requests_a_second(port: int, request: Request) -> float:
    """From wrk, over 16 connections."""
    with tempfile.TemporaryDirectory() as scratch:
        script = Path(scratch, "post.lua")
        script.write_text(
            f'wrk.method="POST"\nwrk.headers["content-type"]="application/json"\nwrk.body=[==[{request.body.decode()}]==]'
        )
        command = ["wrk", "-t1", "-c16", "-d1s", "-s", str(script), f"http://127.0.0.1:{port}{request.path}"]
        report = subprocess.check_output(command, text=True)
    rate = re.search(r"Requests/sec:\s*([\d.]+)", report)
    if not rate or "Non-2xx" in report:
        raise ConnectionError(report)
    return float(rate[1])


def _connect(port: int) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", port), timeout=120)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _receive(connection: socket.socket, inbox: bytearray, filled: int, until: int) -> int:
    while filled < until:
        if not (count := connection.recv_into(memoryview(inbox)[filled:])):
            raise ConnectionError("the server closed the connection")
        filled += count
    return filled
