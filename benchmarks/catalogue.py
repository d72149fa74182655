"""Every plain loss with its gradient, in process on one thread, beside eager torch.

python -m benchmarks.catalogue [--chart docs/images/catalogue.png] [--only PART_OF_A_NAME ...] [--growth]
"""

import argparse
import statistics
import time
import tracemalloc
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import lossd
from benchmarks.catalogue_cases import Case, cases, draw, in_torch
from benchmarks.rounds import interleaved
from lossd.devices import to_torch
from lossd.server.admission import heap
from lossd_client.wire.buffers import KEPT_SECONDS
from lossd_client.wire.dtypes import Array

Call = Callable[[], Any]


def calls(case: Case) -> tuple[Call, Call]:
    """lossd's and torch's. An unreduced output gets a random upstream gradient."""
    inputs, trained = draw(case)
    tensors = {name: to_torch(array) for name, array in inputs.items()}
    with torch.no_grad():
        shape = in_torch(case, tensors).shape
    upstream = np.random.default_rng(1).random(shape).astype(case.dtype) if shape else None
    options: dict[str, Any] = {} if upstream is None else {"grad_outputs": {case.loss.outputs[0]: upstream}}
    ours = partial(lossd.compute, case.name, inputs, case.params, grad=trained, device="cpu", **options)

    def theirs(tensors: Mapping[str, Tensor] = tensors) -> list[Tensor]:
        leaves = {name: tensors[name].detach().requires_grad_() for name in trained}
        output = in_torch(case, {**tensors, **leaves})
        seed = None if upstream is None else to_torch(upstream).to(output.dtype)
        return [output.detach(), *torch.autograd.grad(output, list(leaves.values()), seed)]

    result = ours()
    wide = theirs({name: each.double() if each.is_floating_point() else each for name, each in tensors.items()})
    _check(case, [result.outputs[case.loss.outputs[0]], *result.grads.values()], wide, inputs)
    return ours, theirs


def _check(case: Case, found: list[Array], wanted: list[Tensor], inputs: Mapping[str, Array]) -> None:
    """Against torch in float64."""
    if case.name == "ctc_loss":  # torch's gradient is that of the logits, so it holds the probabilities as well
        wanted[1] -= to_torch(inputs["log_probs"]).double().exp() / (inputs["targets"].size)
    allowed = 1e-5 if case.dtype == "float32" else 1e-2
    for got, want in zip(found, wanted, strict=True):
        floor = allowed * float(want.abs().max()) * (1 if case.loss.widens_itself else 1e-3)
        np.testing.assert_allclose(got.astype(np.float64), want.numpy(), allowed, floor, err_msg=case.label)


def milliseconds(call: Call, clock: Callable[[], float]) -> float:
    start = clock()
    call()
    return 1000 * (clock() - start)


def growth(case: Case, clock: Callable[[], float]) -> None:
    """numpy's allocations are all that a kernel makes."""
    for times in (1, 10):
        shapes = {name: (times * shape[0], *shape[1:]) for name, shape in case.shapes.items()}
        inputs, trained = draw(replace(case, shapes=shapes, usual=(times * case.usual[0], *case.usual[1:])))
        call = partial(lossd.compute, case.name, inputs, case.params, grad=trained, device="cpu")
        call()
        time.sleep(KEPT_SECONDS + 1)  # or the gradient would take the last one's memory
        tracemalloc.start()
        gradients = sum(grad.nbytes for grad in call().grads.values())
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        took = interleaved({"lossd": partial(milliseconds, call, clock)}, 5)["lossd"]
        print(f"{case.label}, {times}x the rows: {took:.1f} ms, {peak / gradients:.2f}x its gradient's memory")


def chart(ratios: Mapping[str, float], picture: str) -> None:
    from matplotlib.figure import Figure

    labels = sorted(ratios, key=ratios.__getitem__)
    figure = Figure((8, 0.8 + 0.19 * len(labels)), layout="constrained")
    axes = figure.subplots()
    colours = ["#1f6feb" if ratios[label] >= 1 else "#cf222e" for label in labels]
    bars = axes.barh(labels, [ratios[label] - 1 for label in labels], left=1, color=colours)
    axes.bar_label(bars, [f"{ratios[label]:.2g}x" for label in labels], padding=3, fontsize=8)
    axes.set_xscale("log")
    axes.set_xticks([1], ["eager torch"])
    axes.minorticks_off()
    axes.tick_params(labelsize=8, left=False)
    axes.axvline(1, color="#57606a", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(x=0.08, y=0.01)
    axes.set_title("Speed over eager torch, with the gradient, on a log scale", fontsize=10, loc="left")
    axes.spines[["top", "right", "bottom", "left"]].set_visible(False)
    figure.savefig(picture, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", default=[""])
    parser.add_argument("--chart")
    parser.add_argument("--growth", action="store_true", help="time and memory at ten times the rows")
    parser.add_argument("--cpu-time", action="store_true", help="steadier than the clock on a busy machine")
    arguments = parser.parse_args()
    clock = time.thread_time if arguments.cpu_time else time.perf_counter
    heap.keep()  # without this torch spends most of its time on fresh pages
    torch.set_num_threads(1)

    ratios = {}
    print(f"{'':42}{'lossd, ms':>10}{'torch, ms':>10}")
    for case in [case for case in cases() if any(part in case.label for part in arguments.only)]:
        probes = {
            name: partial(milliseconds, call, clock) for name, call in zip(("lossd", "torch"), calls(case), strict=True)
        }
        took = interleaved(probes, arguments.rounds)
        ratios[case.label] = took["torch"] / took["lossd"]
        print(f"{case.label:42}{took['lossd']:10.1f}{took['torch']:10.1f}{ratios[case.label]:8.2f}x", flush=True)
    print(f"Geometric mean of {len(ratios)} calls: {statistics.geometric_mean(ratios.values()):.2f}x")
    if own := [ratios[case.label] for case in cases() if case.is_torchs and case.label in ratios]:
        print(f"Of the {len(own)} beside torch's own function: {statistics.geometric_mean(own):.2f}x")
    print(
        "Slowest:", "; ".join(f"{label} {ratios[label]:.2f}x" for label in sorted(ratios, key=ratios.__getitem__)[:8])
    )
    if arguments.chart:
        chart(ratios, arguments.chart)
    for case in cases() if arguments.growth else ():
        if case.label in ("cross_entropy", "huber_loss", "cosine_embedding_loss"):
            growth(case, clock)


if __name__ == "__main__":
    main()
