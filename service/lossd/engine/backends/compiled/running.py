"""A kernel on all the blocks of a call."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from typing import TypeAlias

import numpy as np
import torch

from lossd.engine.backends.compiled.kernel import Kernel, Totals
from lossd.engine.backends.compiled.library import read_arrays
from lossd.engine.backends.compiled.program import DIVISOR, Key
from lossd.engine.call import Call
from lossd.limits import checkpoint
from lossd_client.wire.buffers import allocate
from lossd_client.wire.dtypes import DTYPES, Array

Block: TypeAlias = slice | None


def weights(kernel: Kernel, call: Call, blocks: list[Block]) -> list[float] | None:
    """Each block's part of what a mean divides by, unless the kernel declines to say."""
    if (weigh := kernel.weigh) is None:
        return [float(kernel.count * (_size(call, rows) if kernel.by_rows else 1)) for rows in blocks]
    whole = read_arrays(call)
    totals = _on_threads(lambda rows: weigh(_block(kernel, whole, rows), _size(call, rows)), blocks)
    return None if None in totals else [each[0] for each in totals if each]


def allocate_outputs(kernel: Kernel, call: Call) -> dict[str, Array]:
    rows = (call.layout.rows,) if kernel.by_rows else ()
    return {name: allocate((*rows, *each.shape), DTYPES[each.element]) for name, each in kernel.outputs.items()}


def run(
    kernel: Kernel, call: Call, blocks: list[Block], weight: float, outputs: dict[str, Array], grads: dict[str, Array]
) -> list[Totals | None]:
    """Fills the outputs and gradients, and gives each block's sums of `Terms.mean_summands` and of `Terms.addends`.

    A block that the kernel declines has None, and its inputs intact.
    """
    whole = read_arrays(call) | {("grads", name): grad for name, grad in grads.items()}
    whole |= {("outputs", name): output for name, output in outputs.items()}
    whole[DIVISOR] = np.array(weight)
    overwritten = [("grads", name) for name, grad in grads.items() if grad is call.inputs[name]]

    def compute(rows: Block) -> Totals | None:
        block = _block(kernel, whole, rows)
        drafts = {key: np.empty_like(block[key]) for key in overwritten}
        totals = kernel.compute({**block, **drafts}, _size(call, rows))
        if totals is None:
            return None
        for key, draft in drafts.items():
            np.copyto(block[key], draft)
        return totals[0], totals[kernel.has_second_total]

    return _on_threads(compute, blocks)


def _size(call: Call, rows: Block) -> int:
    return call.layout.rows if rows is None else rows.stop - rows.start


def _block(kernel: Kernel, whole: Mapping[Key, Array], rows: Block) -> Mapping[Key, Array]:
    if rows is None:
        return whole
    return {key: array[rows] if key in kernel.split else array for key, array in whole.items()}


def _on_threads(compute: Callable[[Block], Totals | None], blocks: list[Block]) -> list[Totals | None]:
    """As many as torch would use, this one among them. Each takes the next block that is left."""
    if len(blocks) == 1:
        return [compute(blocks[0])]
    results: list[Totals | None] = [None] * len(blocks)
    left = iter(list(enumerate(blocks)))

    def work() -> None:
        for at, rows in left:
            checkpoint()  # only the caller's own thread has a deadline
            results[at] = compute(rows)

    helpers: list[Future[None]] = []
    with suppress(RuntimeError):  # no thread starts once Python has begun to exit
        for _ in range(min(torch.get_num_threads(), len(blocks)) - 1):
            helpers.append(_pool(os.getpid()).submit(work))
    try:
        work()
    finally:
        list(left)
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
    return results


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked one inherits no threads."""
    return ThreadPoolExecutor(os.cpu_count(), "lossd-kernel")
