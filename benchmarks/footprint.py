"""Memory on W3 and W4, growth with W2's rows, W1 beside W4, and what the catalogue's size costs.

python -m benchmarks.footprint [memory] [after_a_pause] [growth] [small_beside_large] [catalogue]
"""

import json
import statistics
import sys
import threading
import time
from dataclasses import replace
from functools import partial

from benchmarks import bodies, load
from benchmarks.peers.computation import inputs
from benchmarks.rounds import interleaved, report
from benchmarks.targets import FASTAPI, LOSSD, Running, Target, running

ONE_WORKER = replace(LOSSD, variables={"LOSSD_WORKERS": "1"})
FEW_LOSSES = replace(ONE_WORKER, command=LOSSD.command.replace("-m lossd", "-m benchmarks.few_losses"))


def weigh(server: Running, request: load.Request) -> tuple[float, float, float]:
    """The median milliseconds, and megabytes over a warm idle server's at the peak and five seconds later."""
    if server.target.kind == "lossd":
        bodies.compile_kernels(lambda: load.post(server.port, request))
        time.sleep(4)
    idle = server.megabytes()
    server.reset_peak()
    seconds, _ = load.post(server.port, request, 9)
    peak = server.megabytes("VmHWM")
    time.sleep(5)
    return statistics.median(seconds) * 1e3, peak - idle, server.megabytes() - idle


def memory() -> None:
    for name, target in {"lossd": LOSSD, "FastAPI": FASTAPI}.items():
        for workload in ("W3", "W4"):
            with running(target) as server:
                bodies.wait_for_answer(server, settle=True)
                request, idle = bodies.request(target.kind, workload), server.megabytes()
                _, peak, after = weigh(server, request)
            times = peak * 1e6 / len(request.body)
            print(
                f"{workload} {name:8} idle {idle:.0f} MB, peak +{peak:.0f} ({times:.2f}x the body), then {after:+.0f}"
            )


def after_a_pause() -> None:
    """Memory is given back between these calls, so each pays for fresh pages."""
    with running(ONE_WORKER) as server:
        bodies.wait_for_answer(server)
        for workload in ("W2", "W3"):
            pairs = []
            bodies.compile_kernels(partial(load.post, server.port, bodies.request("lossd", workload)))
            for _ in range(4):
                time.sleep(4)
                pairs.append(load.post(server.port, bodies.request("lossd", workload), 2)[0])
            cold, warm = (statistics.median(each) * 1e3 for each in zip(*pairs[1:], strict=True))
            print(f"{workload} after a pause {cold:.0f} ms, the next call {warm:.0f} ms ({cold / warm:.2f}x)")


def growth() -> None:
    logits, labels = inputs("W2")
    found = []
    for copies in (1, 10):
        tensors = {"input": logits.tolist() * copies, "target": labels.tolist() * copies}
        body = json.dumps({"inputs": tensors, "dtype": "float32", "grad": ["input"]}).encode()
        with running(LOSSD) as server:
            bodies.wait_for_answer(server, settle=True)
            found.append(weigh(server, load.Request("/v1/losses/cross_entropy", body)))
        print("W2 x{:<3} {:.0f} ms, peak +{:.0f} MB, then {:+.0f}".format(copies, *found[-1]))
    print(f"        {found[1][0] / found[0][0]:.1f}x the time, {found[1][1] / found[0][1]:.1f}x the memory")


def small_beside_large() -> None:
    for name, target in {"lossd": LOSSD, "lossd, 1 worker": ONE_WORKER, "FastAPI": FASTAPI}.items():
        with running(target) as server:
            bodies.wait_for_answer(server, settle=True)
            for workload, times in ("W1", 100), ("W4", 1):
                bodies.compile_kernels(partial(load.post, server.port, bodies.request(target.kind, workload), times))
            alone, beside = (_small_p99(server, large) for large in (False, True))
        print(f"W1 p99 {name:16} {alone:.2f} ms alone, {beside:.2f} ms while W4 runs")


def _small_p99(server: Running, beside_large: bool) -> float:
    """One request every 5 ms, each on a new connection so that it may meet the busy worker."""
    small, large, done = (*(bodies.request(server.target.kind, each) for each in ("W1", "W4")), threading.Event())

    def keep_busy() -> None:
        inbox = bytearray(len(large.body) + (1 << 20))
        while beside_large and not done.is_set():
            load.post(server.port, large, inbox=inbox)

    (busy := threading.Thread(target=keep_busy)).start()
    seconds, end = [], time.monotonic() + 8
    while time.monotonic() < end:
        seconds += load.post(server.port, small)[0]
        time.sleep(0.005)
    done.set()
    busy.join()
    return statistics.quantiles(seconds, n=100)[-1] * 1e3


def catalogue() -> None:
    def start_up(target: Target) -> float:
        start = time.perf_counter()
        with running(target) as server:
            bodies.wait_for_answer(server)
            return (time.perf_counter() - start) * 1e3

    def small(server: Running) -> float:
        return statistics.median(load.post(server.port, bodies.request("lossd", "W1"), 500)[0]) * 1e3

    report(
        "Start-up", interleaved({"lossd": lambda: start_up(ONE_WORKER), "few losses": lambda: start_up(FEW_LOSSES)}, 3)
    )
    with running(ONE_WORKER) as whole, running(FEW_LOSSES) as few:
        for server in whole, few:
            bodies.compile_kernels(partial(small, server))
        report("W1", interleaved({"lossd": lambda: small(whole), "few losses": lambda: small(few)}, 15))


if __name__ == "__main__":
    for measure in (memory, after_a_pause, growth, small_beside_large, catalogue):
        if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
            measure()
