"""The same layer with another value of one option: an attribute, a number in its formula, or its padding."""

import inspect
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lossd.networks.execution.plan import PlannedNode
from lossd.networks.operators import OPERATORS, PlanningContext
from lossd.verify.edits.steps import LARGEST_EPSILON
from lossd.verify.faults.options import alternatives
from lossd.verify.networks.graph_runner import Application, first_output
from lossd.verify.networks.segment import Segment
from lossd.verify.networks.slips.activations import regions
from lossd.verify.networks.slips.slip import LayerSlip, as_node, on_operand

# Attributes that say how the file is laid out, not what a layer computes, and those that other slips cover.
_NO_OPTIONS = {"auto_pad", "flatten", "momentum", "seed", "stash_type", "storage_order", "training_mode", "wrap"}
_NO_OPTIONS_OF = {"Cast", "CastLike", "Gather", "Gemm", "Reshape"}
# The defaults of torch, Keras, Flax and transformers. Keras's ResNets have 1.001e-5, and Chainer's 2e-5.
_USUAL_EPSILONS, _ODD_EPSILONS = (1e-5, 1e-3, 1e-6, 1e-12), (1.001e-5, 2e-5)
# One of torch's modes is two of ONNX's attributes.
_RESAMPLINGS = {
    "nearest": ("nearest", "asymmetric"),
    "linear": ("linear", "half_pixel"),
    "linear with aligned corners": ("linear", "align_corners"),
}
_PADDING_MODES = {"reflect": "reflected", "replicate": "repeated from the edge", "circular": "wrapped around"}


def slips(segment: Segment) -> Iterator[LayerSlip]:
    inside_activations = {name for region in regions(segment) for name in region.values}
    for step in segment.layers:
        declared = inspect.signature(OPERATORS[step.node.op].rule).parameters
        options = {name: each for name, each in declared.items() if each.kind == each.KEYWORD_ONLY}
        if step.node.op not in _NO_OPTIONS_OF:
            yield from _attributes(segment, step, options)
        if "pads" in options:
            yield from _windows(segment, step)
        for name, (mode, places) in _RESAMPLINGS.items() if "nearest_mode" in options else ():
            change = as_node(step, mode=mode, coordinate_transformation_mode=places, nearest_mode="floor")
            yield LayerSlip("other-option", step, f"mode: {name}", f"the interpolation is {name}", change)
        for slip in _numbers(segment, step):
            yield slip._replace(rare=slip.rare or first_output(step) in inside_activations)


def _attributes(segment: Segment, step: PlannedNode, options: dict[str, inspect.Parameter]) -> Iterator[LayerSlip]:
    for name, option in options.items():
        if name in _NO_OPTIONS or name in PlanningContext._fields:
            continue
        value = step.node.attributes.get(name, option.default)
        if value is None and option.annotation == float | None:  # a scale that by default follows from a size
            others = _other_numbers(segment, step, 0.5)
        else:
            others = _other_numbers(segment, step, value) if isinstance(value, float) else _others(value, option)
        for other, rare in others:
            words = f"{name} is {_shown(other)}" + f", not {_shown(value)}" * (value is not None)
            yield LayerSlip(
                "other-option",
                step,
                f"{name}: {_shown(other)}",
                words,
                as_node(step, **{name: other}),
                rare,
                subtle=name == "epsilon" and not rare,
            )


def _others(value: Any, option: inspect.Parameter) -> Iterator[tuple[Any, bool]]:
    others = {other: rare for other, _, rare in reversed(list(alternatives(value, option.annotation)))}
    return ((other, rare) for other, rare in reversed(others.items()) if other not in (value, None))


def _numbers(segment: Segment, step: PlannedNode) -> Iterator[LayerSlip]:
    """An exporter that spells a layer out leaves its options as constants."""
    for position, name in segment.float_operands(step, data=False).items():
        if math.prod(segment.shape(name)) == 1 and name not in segment.runner.weights and not step.operation.view:
            value = float(segment.right[name])
            is_epsilon = step.node.op == "Add" and 0 < value <= LARGEST_EPSILON
            what = "epsilon" if is_epsilon else f"the number in its {step.node.op}"
            for other, rare in _other_numbers(segment, step, value):
                change = on_operand(position, partial(torch.full_like, fill_value=other))
                words = f"{what} is {_shown(other)}, not {_shown(value)}"
                yield LayerSlip(
                    "other-option",
                    step,
                    f"{what}: {_shown(other)}",
                    words,
                    change,
                    rare,
                    subtle=is_epsilon and not rare,
                )


def _other_numbers(segment: Segment, step: PlannedNode, value: float) -> Iterator[tuple[float, bool]]:
    others = {other: rare for other, _, rare in reversed(list(alternatives(value, float)))}
    if 0 <= value <= LARGEST_EPSILON and step.node.op.endswith(("Normalization", "Add")):
        others = dict.fromkeys(_USUAL_EPSILONS, False) | {
            other: True for other in (*reversed(others), *_ODD_EPSILONS) if other not in _USUAL_EPSILONS
        }
    else:
        sizes = {
            segment.shape(name)[-1] for each in segment.steps for name in each.inputs if name and segment.shape(name)
        }
        others |= {size**power: True for size in sorted(sizes)[-8:] if size for power in (0.5, -0.5, 1.0, -1.0)}
        others |= dict.fromkeys((0.3, 1 / 6), True) | dict.fromkeys((0.01, 0.1, 0.2), False)
    # A float32 in the file stands for the short number that it is nearest to.
    return ((float(other), rare) for other, rare in others.items() if not math.isclose(other, value, rel_tol=1e-6))


def _windows(segment: Segment, step: PlannedNode) -> Iterator[LayerSlip]:
    attributes, rank = step.node.attributes, len(segment.shape(step.node.inputs[0])) - 2
    kernel = attributes.get("kernel_shape") or segment.shape(step.node.inputs[1])[2:]
    strides, gaps = (list(attributes.get(name) or [1] * rank) for name in ("strides", "dilations"))
    reaches = [gap * (size - 1) for gap, size in zip(gaps, kernel, strict=True)]
    halves = [reach // 2 for reach in reaches]

    def slip(detail: str, words: str, rare: bool = False, **changed: Any) -> LayerSlip:
        return LayerSlip("other-option", step, detail, words, as_node(step, **changed), rare)

    def padded(words: str, pads: Sequence[int], rare: bool = False) -> LayerSlip:
        return slip(f"padding: {words}", f"the padding is {words}", rare, auto_pad="NOTSET", pads=list(pads))

    if any(reaches):
        words = 'the padding is TensorFlow\'s "same", which puts the odd row and column last'
        yield slip("padding: same", words, auto_pad="SAME_UPPER")
        yield padded("left out", [0] * 2 * rank)
        yield padded("half the window on each side", halves * 2)
        yield slip("padding: same, lower", 'the padding is "same" with the odd row first', auto_pad="SAME_LOWER")
        yield padded("all at the end", [0] * rank + reaches)
        yield padded("all at the start", reaches + [0] * rank)
        yield from _padding_modes(segment, step, kernel, strides, reaches)
    for size in (1, 2, 3):
        yield padded(f"{size} on each side", [size] * 2 * rank, rare=True)
        if strides != [size] * rank:
            yield slip(f"stride: {size}", f"the stride is {size}, not {strides}", True, strides=[size] * rank)
        if any(reaches) and gaps != [size] * rank:
            words, same = f"the dilation is {size}, not {gaps}", [size * (each - 1) // 2 for each in kernel] * 2
            yield slip(f"dilation: {size}", words, True, dilations=[size] * rank)
            yield slip(f"dilation: {size}, padded", words, True, dilations=[size] * rank, auto_pad="NOTSET", pads=same)
        if len(step.node.inputs) == 1:
            yield slip(f"window: {size}", f"the window is {size} wide", True, kernel_shape=[size] * rank)


def _padding_modes(
    segment: Segment, step: PlannedNode, kernel: Sequence[int], strides: Sequence[int], reaches: Sequence[int]
) -> Iterator[LayerSlip]:
    attributes, sizes = step.node.attributes, segment.shape(step.node.inputs[0])[2:]
    pads = list(attributes.get("pads") or [0] * 2 * len(kernel))
    if (auto := attributes.get("auto_pad", "")).startswith("SAME"):
        totals = [max((n - 1) // s * s + reach + 1 - n, 0) for n, s, reach in zip(sizes, strides, reaches, strict=True)]
        before = [total // 2 if auto == "SAME_UPPER" else total - total // 2 for total in totals]
        pads = before + [total - start for total, start in zip(totals, before, strict=True)]
    sides = [pads[axis + end] for axis in reversed(range(len(kernel))) for end in (0, len(kernel))]
    bare = replace(step.node, attributes=attributes | {"auto_pad": "NOTSET", "pads": [0] * len(pads)})

    def change(mode: str, applied: Application) -> list[Tensor]:
        return applied.results({0: functional.pad(applied.operand(0), sides, mode)}, bare)

    zeros = {"constant": "made of zeros, which count"} if len(step.node.inputs) == 1 else {}
    for mode, words in (_PADDING_MODES | zeros).items() if any(pads) else ():
        yield LayerSlip("other-option", step, f"padding mode: {mode}", f"the padding is {words}", partial(change, mode))


def _shown(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
