"""Verify right ports of ResNet-50 and MiniLM, and ports with one fault planted in a random layer.

python -m benchmarks.ports --faults 5

The targets: every right port passes, the layer is named 19 times in 20 and the cause 4 times in 5, and a verdict takes
no more than ten forward passes. Times are CPU time in this process, on one thread.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import product
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from benchmarks.ports import models
from benchmarks.ports.in_onnxruntime import OnnxPort
from benchmarks.ports.in_torch import TorchPort
from lossd.local import LocalClient
from lossd_client import NetworkVerdict

T = TypeVar("T")
PORTS: dict[str, Any] = {"torch": TorchPort, "onnxruntime": OnnxPort}


class Trial(NamedTuple):
    fault: str  # empty for a right port
    slug: str
    layer: str
    verdict: NetworkVerdict
    passes: float
    roundings: float = 0  # by which a fault that passed moves its layer's values, in root mean square

    @property
    def names_layer(self) -> bool:
        return self.verdict.first == self.layer

    @property
    def names_cause(self) -> bool:
        return [cause["slug"] for cause in self.verdict.causes[:1]] == [self.slug]


def timed(function: Callable[[], T]) -> tuple[T, float]:
    started = time.process_time()
    return function(), time.process_time() - started


def roundings(faulty: Any, right: Any) -> float:
    one, other = torch.as_tensor(faulty), torch.as_tensor(right)
    return float((one.double() - other.double()).norm() / other.double().norm()) / (torch.finfo(one.dtype).eps / 2)


def trials(client: LocalClient, model: models.Model, port: Any, options: argparse.Namespace) -> Iterator[Trial]:
    random = np.random.default_rng(options.seed)
    inputs = model.draw_inputs(random)
    forward = statistics.median(timed(lambda: client.forward("model", inputs))[1] for _ in range(4))

    def judged(fault: Any = None, layer: str = "") -> Trial:
        inputs = model.draw_inputs(random)
        with port.planted(fault, layer, random) if fault else nullcontext():
            values = given = port.values(inputs)
        if options.only_output:
            given = {name: values[name] for name in client.describe_network("model")["outputs"] if name in values}
        verdict, seconds = timed(lambda: client.verify_network("model", inputs, candidate={"outputs": given}))
        if not fault:
            return Trial("", "", layer, verdict, seconds / forward)
        moved = roundings(values[layer], port.values(inputs)[layer]) if verdict else 0
        return Trial(fault.name, fault.slug, layer, verdict, seconds / forward, moved)

    judged()  # the first call plans the graph
    yield from (judged() for _ in range(options.right))
    kinds: dict[str, list[tuple[Any, str]]] = defaultdict(list)
    for fault, layers in port.sites:
        for layer in layers if fault.name in (options.kinds or [fault.name]) else ():
            kinds[fault.name].append((fault, layer))
    order = random.permutation(list(kinds))
    for turn in range(options.faults if kinds else 0):
        sites = kinds[order[turn % len(order)]]
        fault, layer = sites[random.integers(len(sites))]
        yield judged(fault, layer)


def row(label: str, done: list[Trial]) -> str:
    right, faulty = [each for each in done if not each.fault], [each for each in done if each.fault]
    known = [each for each in faulty if each.slug != "unexplained"]
    invented = sum(any(c["slug"] not in (each.slug, "unexplained") for c in each.verdict.causes[:1]) for each in faulty)
    passes = [each.passes for each in known] or [0]
    cells = (
        f"{sum(bool(each.verdict) for each in right)} of {len(right)}",
        f"{sum(each.names_layer for each in faulty)} of {len(faulty)}",
        f"{sum(each.names_cause for each in known)} of {len(known)}",
        invented,
        f"{statistics.median(passes):.1f}, {max(passes):.1f}",
    )
    return f"| {label} | {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["resnet", "minilm"], choices=["resnet", "minilm"])
    parser.add_argument("--ports", nargs="+", default=list(PORTS), choices=list(PORTS))
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float16"])
    parser.add_argument("--right", type=int, default=2, help="right ports of each model, runtime and type")
    parser.add_argument("--faults", type=int, default=8, help="faulty ones; the kinds of fault take turns")
    parser.add_argument("--kinds", nargs="+", help="only these kinds of fault")
    parser.add_argument("--only-output", action="store_true", help="give no layer's value")
    parser.add_argument("--side", type=int, default=224, help="of ResNet-50's one image")
    parser.add_argument("--rows", type=int, default=2, help="of 64 tokens each, for MiniLM")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="a line for each trial")
    options = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    torch.set_num_threads(1)
    print("| Port | Right ports pass | Layer named | Cause named | Wrong cause | Forward passes: median, most |")
    print("|---" * 6 + "|")
    everything: list[Trial] = []
    for name in options.models:
        model = models.resnet(options.side) if name == "resnet" else models.minilm(options.rows)
        with tempfile.TemporaryDirectory() as folder:
            client = LocalClient(store=folder, device="cpu", on_warning=lambda _: None)
            client.put_network("model", model.onnx)
            for runtime, dtype in product(options.ports, options.dtypes):
                port, done = PORTS[runtime](model, dtype, model.draw_inputs(np.random.default_rng(0))), []
                for trial in trials(client, model, port, options):
                    done.append(trial)
                    if options.verbose:
                        print(f"  {trial.fault or 'right'} {trial.layer}: {trial.verdict!r}, {trial.passes:.1f} passes")
                print(row(f"{name}, {runtime}, {dtype}", done), flush=True)
                everything += done
                options.seed += 1
    print(row("All", everything))
    for each in everything:
        if each.fault and each.verdict:
            print(f"passed: {each.fault} in {each.layer}, which moves its values by {each.roundings:.2g} roundings")


if __name__ == "__main__":
    main()
