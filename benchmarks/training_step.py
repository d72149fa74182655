"""A loss and its backward pass through `lossd.functional` and through torch, on one thread.

python -m benchmarks.training_step [--rows 512] [--classes 8192] [--rounds 15]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import lossd
from benchmarks.rounds import interleaved, report
from lossd.server.admission import heap


def step(cross_entropy: Callable[..., Tensor], logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
    leaf = logits.detach().requires_grad_()
    loss = cross_entropy(leaf, labels)
    loss.backward()
    return loss, leaf.grad


def milliseconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for flag, default in (("--rows", 512), ("--classes", 8192), ("--rounds", 15)):
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    heap.keep()  # without this torch spends most of its time on fresh pages
    torch.set_num_threads(1)
    torch.manual_seed(0)
    logits, labels = torch.randn(options.rows, options.classes), torch.randint(options.classes, (options.rows,))
    losses: dict[str, Callable[..., Tensor]] = {
        "lossd": lossd.functional.cross_entropy,
        "torch": torch.nn.functional.cross_entropy,
    }
    steps = {name: partial(step, loss, logits, labels) for name, loss in losses.items()}
    torch.testing.assert_close(steps["lossd"](), steps["torch"](), rtol=1e-4, atol=1e-10)
    figures = interleaved({name: partial(milliseconds, run) for name, run in steps.items()}, options.rounds)
    report(f"cross_entropy of {options.rows}x{options.classes} float32, forward and backward", figures)


if __name__ == "__main__":
    main()
