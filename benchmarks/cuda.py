"""W3 to W5 in process, host memory to host memory, beside plain torch on the same device. It needs no FastAPI.

python -m benchmarks.cuda [--device cuda] [--rounds 9]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

import lossd
from benchmarks.lm_head import ROWS, naive
from benchmarks.peers.computation import check, compute, head_inputs, inputs
from benchmarks.rounds import interleaved, report


def with_lossd(given: tuple[Tensor, ...], grad: bool, device: str) -> dict[str, Any]:
    head = len(given) == 3
    named = dict(zip(("input", "linear_weight", "target") if head else ("input", "target"), given, strict=True))
    name = "linear_cross_entropy" if head else "cross_entropy"
    result = lossd.compute(name, named, grad=["input"] if grad else False, device=device)
    return {"loss": result.loss, "grad": result.grads.get("input")}


def with_torch(given: tuple[Tensor, ...], grad: bool, device: str) -> dict[str, Any]:
    moved = [tensor.to(device) for tensor in given]
    if len(moved) == 3:
        return {name: tensor.cpu() for name, tensor in zip(("loss", "grad"), naive(*moved), strict=True)}
    return {name: tensor.cpu() for name, tensor in compute(moved[0], moved[1], grad).items()}


def milliseconds(ask: Callable[[], dict[str, Any]], want: dict[str, Tensor]) -> float:
    start = time.perf_counter()
    answer = ask()
    seconds = time.perf_counter() - start
    check(answer, want, floor=1e-5)
    return seconds * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    for workload in ("W3", "W4", "W5"):
        given, grad = head_inputs(ROWS) if workload == "W5" else inputs(workload), workload != "W3"
        ways = {
            "lossd": partial(with_lossd, given, grad, options.device),
            "lossd, auto": partial(with_lossd, given, grad, "auto"),
            "torch": partial(with_torch, given, grad, options.device),
        }
        want = ways["torch"]()
        probes = {name: partial(milliseconds, ask, want) for name, ask in ways.items()}
        report(workload, interleaved(probes, options.rounds))


if __name__ == "__main__":
    main()
