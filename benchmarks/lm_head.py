"""W5, in process: `linear_cross_entropy` beside naive torch, and at ten times the rows.

python -m benchmarks.lm_head [--rounds 3]
"""

import argparse
import multiprocessing
import os
import statistics
import time
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.peers.computation import check, head_inputs
from benchmarks.targets import megabytes

ROWS = 2048


class Run(NamedTuple):
    seconds: float
    peak: float
    answer: dict[str, list[float]]


def with_lossd(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    import lossd

    inputs = {"input": hidden, "linear_weight": weight, "target": labels}
    result = lossd.compute("linear_cross_entropy", inputs, grad=["input"], device="cpu")
    return torch.tensor(result.loss), torch.from_numpy(result.grads["input"])


def naive(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    leaf = hidden.detach().requires_grad_()
    loss = functional.cross_entropy(functional.linear(leaf, weight), labels)
    return loss.detach(), torch.autograd.grad(loss, leaf)[0]


def _measure(way: str, rows: int) -> Run:
    compute, inputs = {"lossd": with_lossd, "naive": naive}[way], head_inputs(rows)
    compute(inputs[0][:ROWS], inputs[1], inputs[2][:ROWS])
    start = time.perf_counter()
    loss, grad = compute(*inputs)
    seconds = time.perf_counter() - start
    return Run(seconds, megabytes(os.getpid(), "VmHWM"), {"loss": [loss.item()], "grad": grad[::64].flatten().tolist()})


def measure(way: str, rows: int) -> Run:
    """A warm call in a process of its own, so that the peak is its own too."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measure, (way, rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    pairs = [(measure("lossd", ROWS), measure("naive", ROWS)) for _ in range(parser.parse_args().rounds)]
    for ours, theirs in pairs:
        check(ours.answer, {name: torch.tensor(numbers) for name, numbers in theirs.answer.items()}, floor=1e-5)
    seconds, naive_seconds = (statistics.median(run.seconds for run in runs) for runs in zip(*pairs, strict=True))
    peak, naive_peak = (statistics.median(run.peak for run in runs) for runs in zip(*pairs, strict=True))
    large = measure("lossd", 10 * ROWS)
    print(f"naive torch  {naive_seconds:6.2f} s {naive_peak:6.0f} MB")
    print(f"lossd        {seconds:6.2f} s {peak:6.0f} MB", end="  ")
    print(f"{naive_seconds / seconds:.2f}x as fast, in {peak / naive_peak:.2f} of the memory")
    print(f"10x the rows {large.seconds:6.2f} s {large.peak:6.0f} MB", end="  ")
    print(f"{large.seconds / seconds:.1f}x the time, {large.peak / peak:.2f}x the memory")


if __name__ == "__main__":
    main()
