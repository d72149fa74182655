"""`AsyncClient` beside `Client`: the CPU time of many gathered calls, and the time of one large download.

python -m benchmarks.python_client [--calls 1000] [--megabytes 64] [--rounds 5]
"""

import argparse
import asyncio
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from benchmarks.rounds import interleaved
from lossd_client import AsyncClient, Client, NetworkBuilder

PAIR = {"input": [3.0], "target": [1.0]}


@contextmanager
def serving() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as store:
        command = [sys.executable, "-m", "lossd", "serve", "--workers", "1", "--port", str(port), "--store", store]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
            try:
                yield f"http://127.0.0.1:{port}"
            finally:
                server.terminate()


def compare(title: str, clock: Callable[[], float], rounds: int, runs: Mapping[str, Callable[[], object]]) -> None:
    def seconds(run: Callable[[], object]) -> float:
        start = clock()
        run()
        return clock() - start

    figures = interleaved({name: partial(seconds, run) for name, run in runs.items()}, rounds)
    listed = ", ".join(f"{name} {1000 * figure:.0f} ms" for name, figure in figures.items())
    print(f"{title}: {listed}; AsyncClient takes {figures['AsyncClient'] / figures['Client']:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for flag, default in (("--calls", 1000), ("--megabytes", 64), ("--rounds", 5)):
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    with serving() as url, Client(url) as client, asyncio.Runner() as runner:
        client.wait_until_ready()
        awaited = AsyncClient(url)

        def looped() -> None:
            assert all(client.compute("mse_loss", PAIR).loss == 4 for _ in range(options.calls))

        async def gathered() -> None:
            results = await asyncio.gather(*(awaited.compute("mse_loss", PAIR) for _ in range(options.calls)))
            assert all(result.loss == 4 for result in results)

        async def download() -> None:
            await awaited.weights("large")

        title = f"CPU time of {options.calls} calls, in a loop and gathered"
        compare(
            title, time.process_time, options.rounds, {"Client": looped, "AsyncClient": lambda: runner.run(gathered())}
        )
        client.put_network("large", NetworkBuilder({"x": [1024]}).add("dense", "dense", units=256 * options.megabytes))
        runs = {"Client": lambda: client.weights("large"), "AsyncClient": lambda: runner.run(download())}
        compare(f"downloading {options.megabytes} MB", time.perf_counter, options.rounds, runs)


if __name__ == "__main__":
    main()
