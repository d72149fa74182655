"""Five times the server's capacity for a minute, arriving at a fixed rate whatever the server does.

python -m benchmarks.overload [--seconds 60]
"""

import argparse
import asyncio
import json
import math
import re
import statistics
import time
from collections import Counter
from typing import TypeAlias

import safetensors.torch
import torch
import uvloop
from torch.nn import functional

from benchmarks import bodies
from benchmarks.targets import LOSSD, Running, running

Connection: TypeAlias = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_HEALTH = b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n"


def question() -> tuple[bytes, float]:
    """A small body that takes tens of milliseconds, so that sending the load costs far less than answering it."""
    seed = torch.Generator().manual_seed(0)
    hidden, weight = torch.randn(512, 8, generator=seed), torch.randn(2048, 8, generator=seed)
    labels = torch.randint(2048, (512,), generator=seed)
    body = safetensors.torch.save({"input": hidden, "linear_weight": weight, "target": labels})
    head = "POST /v1/losses/linear_cross_entropy HTTP/1.1\r\nhost: localhost\r\naccept: application/json\r\n"
    head += f"content-type: application/x-safetensors\r\ncontent-length: {len(body)}\r\n\r\n"
    return head.encode() + body, functional.cross_entropy(hidden.double() @ weight.double().T, labels).item()


class Caller:
    def __init__(self, port: int) -> None:
        self.port, self.outcomes = port, Counter[str]()
        self._idle: list[Connection] = []
        self._request, self._loss = question()

    async def ask(self) -> None:
        connection = self._idle.pop() if self._idle else await asyncio.open_connection("127.0.0.1", self.port)
        status, body = await exchange(connection, self._request)
        self._idle.append(connection)
        wrong = status == "200" and not math.isclose(
            json.loads(body)["outputs"]["loss"]["data"][0], self._loss, rel_tol=1e-6
        )
        self.outcomes["wrong" if wrong else status] += 1

    async def ask_until(self, end: float) -> None:
        while time.monotonic() < end:
            await self.ask()


async def exchange(connection: Connection, request: bytes) -> tuple[str, bytes]:
    reader, writer = connection
    writer.write(request)
    head = await reader.readuntil(b"\r\n\r\n")
    return head[9:12].decode(), await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))


async def capacity(port: int, callers: int) -> float:
    caller, start = Caller(port), time.monotonic()
    await asyncio.gather(*(caller.ask_until(start + 5) for _ in range(callers)))
    return caller.outcomes["200"] / (time.monotonic() - start)


async def health_times(port: int, end: float) -> list[float]:
    seconds = []
    while (start := time.monotonic()) < end:
        connection = await asyncio.open_connection("127.0.0.1", port)
        if (await exchange(connection, _HEALTH))[0] != "200":
            raise RuntimeError("the health check failed")
        seconds.append(time.monotonic() - start)
        connection[1].close()
        await asyncio.sleep(0.05)
    return seconds


async def overload(server: Running, duration: float) -> None:
    peak = max([await capacity(server.port, callers) for callers in (2, 4, 8, 16)])
    caller, idle = Caller(server.port), server.megabytes()
    server.reset_peak()
    start = time.monotonic()
    async with asyncio.TaskGroup() as tasks:
        health = tasks.create_task(health_times(server.port, start + duration))
        for arrival in range(round(5 * peak * duration)):
            await asyncio.sleep(start + arrival / (5 * peak) - time.monotonic())
            tasks.create_task(caller.ask())
    useful = caller.outcomes["200"] / (time.monotonic() - start)
    print(f"peak {peak:.1f} answers a second; at five times that, {useful:.1f} ({useful / peak:.0%})")
    print("replies:", dict(caller.outcomes))
    print(f"/healthz p99 {statistics.quantiles(health.result(), n=100)[-1] * 1e3:.0f} ms")
    print(f"memory {idle:.0f} MB before, {server.megabytes('VmHWM'):.0f} MB at the peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    with running(LOSSD) as server:
        bodies.wait_for_answer(server, settle=True)
        uvloop.run(overload(server, options.seconds))


if __name__ == "__main__":
    main()
