"""Another activation, whether the file has the right one as a node or spells it out."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lossd.networks.execution.plan import PlannedNode
from lossd.verify.networks.graph_runner import first_output
from lossd.verify.networks.segment import Segment
from lossd.verify.networks.slips.slip import LayerSlip, of_value, on_result

_USUAL: dict[str, Callable[[Tensor], Tensor]] = {
    "GELU by the tanh approximation": partial(functional.gelu, approximate="tanh"),
    "exact GELU": functional.gelu,
    "GELU by the sigmoid approximation": lambda x: x * torch.sigmoid(1.702 * x),
    "ReLU": torch.relu,
    "SiLU": functional.silu,
    "leaky ReLU with slope 0.01": functional.leaky_relu,
}
_RARE: dict[str, Callable[[Tensor], Tensor]] = {
    "ReLU6": functional.relu6,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "ELU": functional.elu,
    "SELU": functional.selu,
    "softplus": functional.softplus,
    "Mish": functional.mish,
    "hard swish": functional.hardswish,
    "hard sigmoid": functional.hardsigmoid,
    **{f"leaky ReLU with slope {s}": partial(functional.leaky_relu, negative_slope=s) for s in (0.1, 0.2, 0.3)},
}
_BENDING = {
    *("Celu", "Clip", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Max", "Mish", "Relu", "Selu"),
    *("Sigmoid", "Softplus", "Softsign", "Swish", "Tanh"),
}
_ARITHMETIC = {"Add", "Cast", "Div", "Min", "Mul", "Neg", "Pow", "Sub"}


class Region(NamedTuple):
    """Steps that make each element of their result from the same element of one value, and nothing else."""

    source: str
    last: PlannedNode
    values: frozenset[str]
    bends: bool  # it is more than a polynomial


def regions(segment: Segment) -> list[Region]:
    found: dict[str, Region] = {}
    inner: set[str] = set()
    for step in segment.layers:
        operands = [name for name in step.inputs if name and math.prod(segment.shape(name)) != 1]
        earlier = [found[name] for name in operands if name in found]
        sources = {found[name].source if name in found else name for name in operands}
        if step.node.op in _BENDING | _ARITHMETIC and len(sources) == 1:
            values = frozenset(step.outputs).union(*(region.values for region in earlier))
            bends = step.node.op in _BENDING or any(region.bends for region in earlier)
            found[first_output(step)] = Region(sources.pop(), step, values, bends)
            inner.update(operands)
    return [region for name, region in found.items() if region.bends and name not in inner]


def slips(segment: Segment) -> Iterator[LayerSlip]:
    places = {(region.source, first_output(region.last)): region.last for region in regions(segment)}
    if not segment.outline.exported:  # where two activations follow each other, each is a layer
        places |= {(step.inputs[0], first_output(step)): step for step in segment.layers if step.node.op in _BENDING}
    for (source, _), step in places.items():
        smooth = step.node.op != "Relu"
        for name, function in (_USUAL | _RARE).items():
            change = of_value(source, function)
            yield LayerSlip(
                "other-option",
                step,
                f"activation: {name}",
                f"the activation is {name}",
                change,
                name in _RARE,
                subtle=smooth and "GELU" in name,
            )
    for step in segment.layers[-1:]:
        words = "the result has been through a ReLU, as when the next layer overwrites it in place"
        yield LayerSlip("one-edit", step, "followed by ReLU", words, on_result(torch.relu))
        for name, softmax in {"softmax": torch.softmax, "log-softmax": torch.log_softmax}.items():
            change = on_result(partial(softmax, dim=-1))
            yield LayerSlip(
                "one-edit", step, f"followed by {name}", f"the result has been through a {name}", change, True
            )
