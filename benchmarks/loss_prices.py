"""Each loss's price beside what it really takes on autograd, on shapes that are long in one axis or in all.

python -m benchmarks.loss_prices [--milliseconds 20] [--only NAME,NAME]

It exits with 1 if a call took far more CPU time, memory or reply than admission had counted on.
"""

import argparse
import ctypes
import gc
import math
import os
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.targets import megabytes
from lossd.engine import catalogue, compute
from lossd.engine.backends.compiled.library import LIBRARY
from lossd.engine.call import Call, bind
from lossd.limits import Limits
from lossd.spec import Content
from lossd.spec.declaration import Loss
from lossd_client.errors import LossdError
from lossd_client.wire.dtypes import Array
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import REPLY_SECTIONS

_WORK_A_SECOND = 2e10
_NOISE_BYTES = 4e6  # what a call's resident memory may move by for other reasons
_MOST = {"time": 10.0, "memory": 1.5, "reply": 1.01}  # over the price
_MOST_ELEMENTS = 1e6
_LIMITS = Limits()


class Ratios(NamedTuple):
    time: float
    memory: float
    reply: float
    case: str


def stretched(example: Call, axes: set[str], factor: int) -> dict[str, Array]:
    """The example's inputs, repeated along the axes of these names."""
    inputs = {}
    for name, array in example.inputs.items():
        inputs[name] = np.tile(array, [factor if axis in axes else 1 for axis in example.layout.axes[name]])
        if counted := _counted_axis(example, name):
            inputs[name] = inputs[name] * (factor if counted in axes else 1)
    return inputs


def _counted_axis(example: Call, name: str) -> str | None:
    """For lengths, the axis whose elements they count."""
    content, layout = example.roles[name].content, example.layout
    if content not in (Content.INPUT_LENGTHS, Content.TARGET_LENGTHS) or example.inputs[name].ndim > 1:
        return None
    transcripts = (other for other, role in example.roles.items() if role.content is Content.TRANSCRIPTS)
    counted = example.loss.prediction if content is Content.INPUT_LENGTHS else next(transcripts)
    return next(axis for axis in layout.axes[counted] if axis not in (*layout.axes[name], example.loss.class_axis))


def cases(loss: Loss, work: float) -> Iterator[tuple[str, Document]]:
    """Requests that are priced at about this much work."""
    request: Document = catalogue.example(loss) | {"grad": True}
    example = bind(loss, request, _LIMITS)
    names = sorted({axis for axes in example.layout.axes.values() for axis in axes if axis})
    for axes in dict.fromkeys([*(frozenset([name]) for name in names), frozenset(names)]):
        with suppress(LossdError):  # an axis of a fixed size, say
            for step in range(1, 25):
                inputs = stretched(example, set(axes), math.ceil(2 ** (step / max(len(axes), 1))))
                large = sum(array.size for array in inputs.values()) > _MOST_ELEMENTS  # yet perhaps priced as small
                if large or bind(loss, request | {"inputs": inputs}, _LIMITS).cost.work >= work:
                    break
            shapes = " ".join("x".join(map(str, array.shape)) for array in inputs.values())
            for dtype in ("float64", "float16"):
                yield f"{loss.name} {shapes} {dtype}", request | {"inputs": inputs, "dtype": dtype}
            unreduced = {"params": request["params"] | {"reduction": "none"}, "grad": False}
            yield f"{loss.name} {shapes} unreduced", request | {"inputs": inputs} | unreduced
            yield f"{loss.name} {shapes} hessian", request | {"inputs": inputs, "hessian": request["grad"]}


def measure(loss: Loss, case: str, request: Document) -> Ratios:
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, started = megabytes(os.getpid(), "VmRSS"), time.process_time()
    task = compute.prepare(loss.name, request, _LIMITS, "cpu")
    reply = task.run()
    seconds, held = time.process_time() - started, (megabytes(os.getpid(), "VmHWM") - before) * 1e6
    sent = sum(array.nbytes for section in REPLY_SECTIONS for array in reply.get(section, {}).values())
    cost = task.cost
    return Ratios(
        seconds * _WORK_A_SECOND / cost.work,
        held / (cost.memory + cost.reply + _NOISE_BYTES),
        sent / (cost.reply + 100),
        case,
    )


def study(losses: list[Loss], work: float) -> Iterator[Ratios]:
    for loss in losses:
        for case, request in cases(loss, work):
            with suppress(LossdError):  # not every loss has every type, reduction or derivative
                first = measure(loss, case, request)
                suspect = any(getattr(first, kind) > most / 2 for kind, most in _MOST.items() if kind != "reply")
                yield measure(loss, case, request) if suspect else first  # the first may have imported something


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--milliseconds", type=float, default=20, help="the price of each call")
    parser.add_argument("--only", help="names of losses")
    options = parser.parse_args()
    torch.set_num_threads(1)
    losses = [catalogue.find(name) for name in (options.only.split(",") if options.only else catalogue.losses())]
    gc.freeze()
    with patch.object(LIBRARY, "kernel_for", return_value=None):  # as on a server whose kernels are not ready
        results = list(study(losses, options.milliseconds / 1e3 * _WORK_A_SECOND))
    measured = {each.case.partition(" ")[0] for each in results}
    print(
        f"{len(results)} calls of {len(measured)} losses; none of {[e.name for e in losses if e.name not in measured]}"
    )
    over = 0
    for kind, most in _MOST.items():
        ranked = sorted(((getattr(each, kind), each.case) for each in results), reverse=True)
        over += (count := sum(ratio > most for ratio, _ in ranked))
        print(
            f"{kind} over its price: median {statistics.median(ratio for ratio, _ in ranked):.2f}, {count} over {most}"
        )
        print(*(f"  {ratio:8.2f}  {case}" for ratio, case in ranked[: max(count, 5)]), sep="\n")
    sys.exit(over > 0)


if __name__ == "__main__":
    main()
