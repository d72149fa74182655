"""A kernel on all the blocks of a call."""

import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from lossd.engine.backends.compiled.kernel import Kernel, Totals
from lossd.engine.backends.compiled.program import DIVISOR, Key
from lossd.engine.call import Call
from lossd.limits import checkpoint
from lossd_client.wire.buffers import allocate
from lossd_client.wire.dtypes import DTYPES, Array

Block: TypeAlias = slice | None
_Compute: TypeAlias = Callable[[Mapping[Key, Array], int], Totals | None]


class KernelResult(NamedTuple):
    weight: float  # of the whole call
    outputs: dict[str, Array]
    # For each block, the sums of `Terms.mean_summands`, `Terms.addends` and the weights. None where it was declined.
    sums: list[tuple[float, float, float] | None]


def run(kernel: Kernel, call: Call, blocks: list[Block], grads: dict[str, Array]) -> KernelResult | None:
    """Fills in the gradients, and leaves a declined block's inputs intact. None declines the whole call."""
    whole = {("inputs", name): array for name, array in call.inputs.items()}
    for name, array in call.grad_outputs.items():
        whole["grad_outputs", name] = array
    rows = call.layout.rows
    if kernel.weigh:
        weights = [each[0] if each else math.nan for each in _on_blocks(kernel, kernel.weigh, whole, blocks, rows)]
    else:
        counts = [each.stop - each.start if each else rows if kernel.by_rows else 1 for each in blocks]
        weights = [float(kernel.count * count) for count in counts]
    if not 0 < abs(sum(weights)) < math.inf:
        return None
    weight, outputs, overwritten = math.fsum(weights), {}, []
    whole[DIVISOR] = np.array(weight)
    for name, each in kernel.outputs.items():
        shape = (rows, *each.shape) if each.has_rows else each.shape
        whole["outputs", name] = outputs[name] = allocate(shape, DTYPES[each.element])
    for name, grad in grads.items():
        whole["grads", name] = grad
        if grad is call.inputs[name]:
            overwritten.append(("grads", name))
    compute = partial(_by_way_of_drafts, kernel.compute, overwritten) if overwritten else kernel.compute
    totals, second = _on_blocks(kernel, compute, whole, blocks, rows), kernel.has_second_total
    return KernelResult(
        weight, outputs, [each and (each[0], each[second], weights[at]) for at, each in enumerate(totals)]
    )


def _by_way_of_drafts(compute: _Compute, keys: list[Key], arrays: Mapping[Key, Array], rows: int) -> Totals | None:
    drafts = {key: np.empty_like(arrays[key]) for key in keys}
    if totals := compute({**arrays, **drafts}, rows):
        for key, draft in drafts.items():
            np.copyto(arrays[key], draft)
    return totals


def _on_blocks(
    kernel: Kernel, compute: _Compute, whole: Mapping[Key, Array], blocks: list[Block], rows: int
) -> list[Totals | None]:
    if len(blocks) == 1:
        return [compute(whole, rows)]

    def on_block(block: slice) -> Totals | None:
        arrays = {key: array[block] if key in kernel.split else array for key, array in whole.items()}
        return compute(arrays, block.stop - block.start)

    return _on_threads(on_block, [block for block in blocks if block])


def _on_threads(compute: Callable[[slice], Totals | None], blocks: list[slice]) -> list[Totals | None]:
    """As many as torch would use, this one among them. Each takes the next block that is left."""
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
