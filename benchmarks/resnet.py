"""`evaluate` with every gradient on microsoft/resnet-50, beside eager torch. The target is 1.2 times torch's time.

python -m benchmarks.resnet --batch 1 8
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import ResNetForImageClassification

from lossd.limits import Limits
from lossd.networks import Networks
from lossd.networks.onnx_import import read_model_file
from lossd.store import open_store

TARGET = 1.2


def load() -> torch.nn.Module:
    module: torch.nn.Module = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return module.eval()


def export(module: torch.nn.Module, path: Path) -> None:
    shapes = [{0: "batch", 2: "height", 3: "width"}]
    torch.onnx.export(
        module, (torch.zeros(2, 3, 224, 224),), path, dynamic_shapes=shapes, optimize=False, verbose=False
    )


def contenders(module: torch.nn.Module, networks: Networks, batch: int, side: int) -> dict[str, Callable[[], float]]:
    images, labels = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))
    tensors = {"inputs": {"pixel_values": images.numpy()}, "targets": {"target": labels.numpy()}}

    def eager() -> float:
        loss = F.cross_entropy(module(images).logits, labels)
        torch.autograd.grad(loss, list(module.parameters()))
        return loss.item()

    def ours() -> float:
        reply = networks.evaluate("resnet", {**tensors, "loss": "cross_entropy", "grad": True}).run()
        return float(reply["outputs"]["loss"])

    return {"torch": eager, "lossd": ours}


def median_seconds(runs: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The contenders take turns, so that a slow spell of the machine falls on both."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--side", type=int, default=224, help="the images' height and width")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    module, limits = load(), Limits()
    with tempfile.TemporaryDirectory() as folder:
        networks, file = Networks(open_store(f"{folder}/store", limits), limits, "cpu"), Path(folder, "resnet.onnx")
        export(module, file)
        networks.put_onnx("resnet", read_model_file(file)).run()
        print(f"threads: {torch.get_num_threads()}; medians of {options.rounds}; the target is {TARGET}x")
        print("| Batch | torch | lossd | Ratio |\n|---|---|---|---|")
        for batch in options.batch:
            runs = contenders(module, networks, batch, options.side)
            torch.testing.assert_close(runs["lossd"](), runs["torch"](), rtol=1e-4, atol=0)  # which warms both up
            took = median_seconds(runs, options.rounds)
            print(f"| {batch} | {took['torch']:.3f} s | {took['lossd']:.3f} s | {took['lossd'] / took['torch']:.2f}x |")


if __name__ == "__main__":
    main()
