"""Each operator's CPU time on one core against its price, on awkward shapes, forward and with gradients.

python -m benchmarks.operator_prices [OPERATOR ...]
"""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lossd.devices import CPU
from lossd.limits import Limits
from lossd.networks.execution import Executor
from lossd.networks.graph import Graph, Node, Port
from lossd.networks.operators import OPERATORS
from lossd.networks.operators.spec import type_name
from lossd.numerics.backward import gradients
from lossd_client.errors import LossdError

WORK_PER_SECOND = 2e10
TARGET = 10  # the most that a time may be of its price
LEAST_SECONDS = 1e-4  # of a price: below this, the time is that of measuring
N = 1 << 17


class Use(NamedTuple):
    """A tuple among the inputs is the shape of a tensor of the type under trial; a list holds values."""

    op: str
    inputs: Sequence[Any]
    attributes: dict[str, Any]


def use(op: str, *inputs: Any, **attributes: Any) -> Use:
    return Use(op, inputs, attributes)


def indices(below: int, *shape: int) -> Tensor:
    return torch.randint(below, shape)


def plain_uses(op: str) -> Iterator[Use]:
    """Tried on every operator: thin axes, broadcasting, and reducing or picking along a short axis."""
    yield use(op, (N // 2, 2))
    yield use(op, (2, N // 4, 2))
    yield use(op, (N // 2, 2), axis=0)
    yield use(op, (N // 2, 1), (2,))
    if op.startswith("Reduce"):
        yield use(op, (N // 2, 2), [1])
        yield use(op, (2, N // 2), [0])


def convolutions(op: str) -> Iterator[Use]:
    yield use(op, (1, 2000, 1, 1), (2000, 1, 1, 1), group=2000)
    yield use(op, (100, 30, 1, 1), (30, 1, 1, 1), group=30)
    yield use(op, (20, 30, 5, 5), (30, 1, 2, 2), group=30, dilations=[2, 2])
    yield use(op, (3000, 1, 2), (1, 1, 2))
    yield use(op, (1, 1, 3000), (1, 1, 300))
    yield use(op, (1, 1, 50, 50), (1, 1, 20, 20), strides=[2, 1])
    yield use(op, (1, 32, 16, 16), (32, 32, 3, 3), pads=[1, 1, 1, 1])
    yield use(op, (1, 2, 12, 12, 12), (2, 2, 3, 3, 3))


def pools(op: str) -> Iterator[Use]:
    yield use(op, (N // 4, 1, 2, 2), kernel_shape=[1, 1])
    yield use(op, (1, 1, 64, 64), kernel_shape=[32, 32], pads=[0, 20, 0, 0])
    yield use(op, (1, 1, 2000), kernel_shape=[500])
    yield use(op, (1, 2, 16, 16, 16), kernel_shape=[4, 4, 4])


def recurrences(op: str, gates: int) -> Iterator[Use]:
    for steps, rows, size in ((100, 1, 1), (8, 1, 256), (2, 10_000, 1)):
        yield use(op, (steps, rows, 1), (1, gates * size, 1), (1, gates * size, size))


def special_uses() -> Iterator[Use]:
    for op in ("Conv", "ConvTranspose"):
        yield from convolutions(op)
    for op in ("MaxPool", "AveragePool"):
        yield from pools(op)
    for op, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        yield from recurrences(op, gates)
    for a, b in (((N, 1, 1), (N, 1, 1)), ((1, N), (N, 1)), ((400, 1), (1, 400)), ((160, 160), (160, 160))):
        yield from (use("MatMul", a, b), use("Gemm", a, b), use("Einsum", a, b, equation="...ij,...jk"))
    for shape in ((N // 8, 1, 1, 1), (1, 1, 400, 1), (1, 2, 64, 256)):
        yield use("Attention", shape, shape, shape, is_causal=1)
    for rows, channels in ((N // 2, 2), (2, N // 2)):
        x, each = (rows, channels, 1), (channels,)
        yield use("BatchNormalization", x, each, each, each, each, training_mode=1)
        yield use("InstanceNormalization", x, each, each)
        yield use("GroupNormalization", x, each, each, num_groups=2)
        yield from (use(op, x[:2], each) for op in ("LayerNormalization", "RMSNormalization", "PRelu"))
        for op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"):
            yield use(op, x[:2], indices(channels, rows))
        for axis in (0, 1):
            yield from (use("CumSum", x, axis), use("TopK", x, [2], axis=axis), use("Concat", x, x, axis=axis))
            yield from (use("Gather", x, indices(2, 2), axis=axis), use("SequenceAt", x, 0, axis=axis))
    yield from (use("Gather", (N,), indices(N, N)), use("GatherElements", (N,), indices(N, N)))
    yield from (use("GatherND", (N, 2), indices(2, N, 2)), use("OneHot", indices(2, N), 2, (2,)))
    for reduction in ("none", "mul", "max"):
        yield use("ScatterElements", (N,), indices(N, N), (N,), reduction=reduction)
        yield use("ScatterND", (N, 2), indices(2, N, 2), (N,), reduction=reduction)
    for mode in ("constant", "reflect"):
        yield use("Pad", (N // 2, 2), [1, 1, 1, 1], mode=mode)
    for mode in ("nearest", "linear", "cubic"):
        yield use("Resize", (N // 2, 2), None, None, [N // 2, 3], mode=mode)
        yield use("Resize", (N // 2,), None, None, [N], mode=mode)
    yield use("RotaryEmbedding", (N // 2, 1, 1, 2), (2, 1), (2, 1), indices(2, N // 2, 1))
    yield from (
        use("DepthToSpace", (N // 4, 4, 1, 1), blocksize=2),
        use("SpaceToDepth", (N // 4, 1, 2, 2), blocksize=2),
    )
    yield from (use("Expand", (1, 2), [N, 2]), use("Tile", (1, 2), [N, 2]), use("Reshape", (N // 2, 2), [-1]))
    yield from (use("Slice", (N // 2, 2), [-1], [-3], [1], [-1]), use("Unsqueeze", (N,), [0]), use("Trilu", (N, 1, 1)))
    yield from (use("ConstantOfShape", [N]), use("Range", 0, N, 1), use("Cast", (N,), to=7))
    yield from (use("Where", indices(2, N) > 0, (N,), (N,)), use("Dropout", (N,), 0.5, 1), use("Clip", (N,), (), ()))


def tensor_of(given: Any, dtype: torch.dtype) -> Tensor:
    if not isinstance(given, tuple):
        return torch.as_tensor(given)
    values = (1 + torch.rand(given[::-1]) * (1 if dtype.is_floating_point else 100)).to(dtype)
    return values.permute(tuple(reversed(range(len(given)))))  # as a Transpose before it would leave it


def measure(use: Use, dtype: torch.dtype, backward: bool) -> tuple[float, float]:
    """The price and the time, in seconds."""
    names = tuple("" if each is None else f"x{place}" for place, each in enumerate(use.inputs))
    inputs = {name: tensor_of(each, dtype) for name, each in zip(names, use.inputs, strict=True) if name}
    ports = {name: Port(type_name(tensor.dtype)) for name, tensor in inputs.items()}
    graph = Graph(ports, {"y": Port()}, (Node(use.op, names, ("y",), use.attributes),))
    graph.check(Limits())
    plan = Executor(graph, Limits()).plan(inputs, gradients=backward)
    leaves = {name: each.requires_grad_() for name, each in inputs.items() if backward and each.is_floating_point()}

    def seconds() -> float:
        start = time.process_time()
        gradients([(plan.run(inputs, CPU).outputs["y"], None)], leaves)
        return time.process_time() - start

    price, taken = plan.cost.work / WORK_PER_SECOND, seconds()
    return price, min(taken, seconds()) if taken > price else taken  # a kernel's first call sets it up


def trials(op: str) -> Iterator[tuple[float, str]]:
    """The time over the price, and what it was measured on."""
    special = [each for each in special_uses() if each.op == op]
    for each in special or plain_uses(op):
        kinds = [*product((torch.float32, torch.float64, torch.float16, torch.bfloat16), (False, True))]
        for dtype, backward in [*kinds, (torch.int64, False), (torch.bool, False)]:
            try:
                price, taken = measure(each, dtype, backward)
            except LossdError:
                continue  # it does not take such inputs
            shapes = " ".join(str(list(shape)) for shape in each.inputs if isinstance(shape, tuple | list))
            ratio = taken / max(price, LEAST_SECONDS)
            yield ratio, f"{type_name(dtype)} {shapes} {each.attributes or ''}{' backward' * backward}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", default=sorted(OPERATORS))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    worst = {op: max(trials(op), default=(float("inf"), "no use of it ran")) for op in parser.parse_args().operators}
    for op, (ratio, description) in sorted(worst.items(), key=lambda item: item[1]):
        print(f"{ratio:7.1f}x  {op}: {description}")
    over = sum(ratio > TARGET for ratio, _ in worst.values())
    print(f"{over} of {len(worst)} operators take over {TARGET} times their price")
    sys.exit(over > 0)


if __name__ == "__main__":
    main()
