"""One step changed: another operator, something done to a result, or an edit inside a fused layer's formula."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lossd.verify.edits import catalogue, source
from lossd.verify.edits.steps import Edit
from lossd.verify.edits.tracing import Trace, record
from lossd.verify.edits.transforms import NEGATED, OF_MATRICES, OF_NUMBERS, OF_TENSORS
from lossd.verify.networks.graph_runner import Application, first_output
from lossd.verify.networks.segment import Segment
from lossd.verify.networks.slips import formulas
from lossd.verify.networks.slips.slip import LayerSlip, as_node, on_result
from lossd.verify.networks.slips.wiring import swapping
from lossd.verify.rounding import format_of
from lossd_client.wire.dtypes import DTYPES

_SIBLINGS = (
    ("Add", "Sub", "Mul", "Div"),
    ("Sum", "Mean", "Max", "Mul", "Sub"),
    ("MaxPool", "AveragePool"),
    ("GlobalAveragePool", "GlobalMaxPool"),
    ("ReduceMean", "ReduceSum", "ReduceMax"),
    ("Softmax", "LogSoftmax"),
    ("Sin", "Cos"),
)
_ROUNDED: dict[str, Callable[[Tensor], Tensor]] = {
    "float16": Tensor.half,
    "bfloat16": Tensor.bfloat16,
    "TF32": lambda x: (x.float().view(torch.int32) + (1 << 12) & -(1 << 13)).view(torch.float32),
}
_WITH_FORMULAS = ("Attention", "Normalization", "ReduceMean", "Softmax")
_WINDOW = ("auto_pad", "ceil_mode", "kernel_shape", "pads", "strides")
_SCALED_BY_SIZES = {"AveragePool", "Gather", "GlobalAveragePool", "MatMul", "ReduceMean", "ReduceSum", "Einsum"}


class LayerFormula(NamedTuple):
    function: Callable[..., Tensor]
    tensors: dict[str, Tensor]
    options: dict[str, Any]


def siblings(segment: Segment) -> Iterator[LayerSlip]:
    for step in segment.layers:
        op, is_arithmetic = step.node.op, step.node.op in _SIBLINGS[0]
        for other in next((group for group in _SIBLINGS if op in group), ()):
            if other != op and not (is_arithmetic and len(segment.float_operands(step, data=True)) < 2):
                words = f"{other} is computed in place of {op}"
                yield LayerSlip("one-edit", step, words, words, partial(_as_operator, other), rare=is_arithmetic)
        if op in ("Sub", "Div", "MatMul") and segment.shape(step.inputs[0]) == segment.shape(step.inputs[1]):
            words = f"the operands of its {op} change places"
            yield LayerSlip("one-edit", step, words, words, partial(swapping, 0, 1), rare=True)


def _as_operator(op: str, applied: Application) -> Any:
    step = applied.step
    if op.endswith("Pool") and step.node.attributes:  # each pool has attributes that the other lacks
        window = {name: value for name, value in step.node.attributes.items() if name in _WINDOW}
        return applied.results(node=replace(step.node, op=op, attributes=window))
    return as_node(step, op)(applied)


def factors(segment: Segment) -> Iterator[LayerSlip]:
    for step in segment.layers:
        if step.node.op in _SCALED_BY_SIZES or step is segment.layers[-1]:
            sizes = {
                size for name in (*step.inputs[:1], first_output(step)) for size in segment.shape(name) if size > 1
            }
            sizes.add(math.prod(segment.shape(step.inputs[0])) // max(math.prod(segment.shape(first_output(step))), 1))
            named = {str(n): float(n) for n in (2, *sizes) if n > 1} | {
                f"the square root of {n}": n**0.5 for n in sizes if n > 1
            }
            for name, value in named.items():
                for verb, factor in (("multiplied", value), ("divided", 1 / value)):
                    words, change = (
                        f"the result of its {step.node.op} is {verb} by {name}",
                        on_result(partial(torch.mul, other=factor)),
                    )
                    yield LayerSlip("constant-factor", step, f"{verb} by {name}", words, change)


def transforms(segment: Segment) -> Iterator[LayerSlip]:
    for step in segment.layers:
        if segment.outline.is_result(first_output(step)) and not step.operation.view:
            for transform in (*OF_NUMBERS, *OF_TENSORS, *OF_MATRICES):
                words, change = f"the result is {transform.words}", on_result(transform.function)
                yield LayerSlip("one-edit", step, transform.words, words, change, rare=transform is not NEGATED)


def in_formulas(segment: Segment) -> Iterator[LayerSlip]:
    """Layers of one kind and shape have the same steps, so one trace serves them all."""
    traced: dict[object, tuple[Trace[Tensor], list[Any]]] = {}
    for step in segment.layers:
        if formula := _formula(Application(step, segment.right)):
            kind = formula.function, str(formula.options), *(tensor.shape for tensor in formula.tensors.values())
            if kind not in traced:
                with torch.no_grad():
                    trace = record(partial(_call, formula.function), formula.tensors, formula.options)
                traced[kind] = trace, list(catalogue.slips(trace, gradients=segment.differentiates))
            trace, edits = traced[kind]
            for edit, rare, *_ in edits:
                change, shown = partial(_replayed, trace, edit), partial(source.show, trace, edit)
                yield LayerSlip("one-edit", step, str(hash(edit.identity)), "", change, rare, shown=shown)


def narrowed(segment: Segment) -> Iterator[LayerSlip]:
    """Autocast and TF32 round the operands of a product, and a checkpoint may have been saved in 16 bits."""
    held = format_of(segment.precisions[segment.target.path]).roundoff
    for name, rounded in _ROUNDED.items() if held < format_of(DTYPES["float16"]).roundoff else ():
        for step in segment.layers:
            weights, data = (list(segment.float_operands(step, data=each)) for each in (False, True))
            if weights and (data or step.operation.sparse) and name != "TF32":
                matrices = [place for place in weights if len(segment.shape(step.node.inputs[place])) > 1]
                for what, places in {"weights": weights, "weights but the bias": matrices}.items():
                    words, change = f"the {what} are rounded to {name}", partial(_with_rounded, rounded, places)
                    yield LayerSlip("lower-precision", step, f"{what} in {name}", words, change)
            if segment.runner.terms[first_output(step)]:
                words = f"the product is of numbers that are rounded to {name}"
                yield LayerSlip(
                    "lower-precision", step, f"product in {name}", words, partial(_with_rounded, rounded, [0, 1])
                )


def _with_rounded(rounded: Callable[[Tensor], Tensor], positions: list[int], applied: Application) -> list[Tensor]:
    operands = {place: applied.operand(place) for place in positions}
    return applied.results({place: rounded(each).to(each.dtype) for place, each in operands.items()})


def _call(function: Callable[..., Tensor], tensors: dict[str, Tensor], options: dict[str, Any]) -> Tensor:
    return function(**tensors, **options)


def _replayed(trace: Trace[Tensor], edit: Edit, applied: Application) -> Tensor:
    formula = _formula(applied)
    assert formula
    applied.values.work += trace.work
    return trace.replay([edit], formula.tensors, formula.options).reshape(applied.shape)


def _formula(applied: Application) -> LayerFormula | None:
    step, attributes = applied.step, applied.step.node.attributes
    if not step.node.op.endswith(_WITH_FORMULAS):
        return None
    x, eps = applied.operand(0), float(attributes.get("epsilon", 1e-5))

    def operand(position: int, default: float = 0) -> Tensor:
        return applied.operand(position) if any(step.node.inputs[position : position + 1]) else x.new_tensor(default)

    def by_channel(*names: str) -> dict[str, Tensor]:
        return {name: operand(place).reshape(-1, *[1] * (x.ndim - 2)) for place, name in enumerate(names, 1)}

    def over(axes: Any) -> dict[str, Any]:
        return {"axes": tuple(axes), "count": float(math.prod(x.shape[axis] for axis in axes))}

    last_axes = range(attributes.get("axis", -1) % max(x.ndim, 1), x.ndim)
    match step.node.op:
        case "LayerNormalization":
            tensors = {"x": x, "weight": operand(1, 1), "bias": operand(2)}
            return LayerFormula(formulas.normalization, tensors, over(last_axes) | {"eps": eps})
        case "RMSNormalization":
            return LayerFormula(
                formulas.rms_normalization, {"x": x, "weight": operand(1)}, {"axes": tuple(last_axes), "eps": eps}
            )
        case "BatchNormalization" if not step.operation.updates:
            tensors = {"x": x, **by_channel("weight", "bias", "mean", "variance")}
            return LayerFormula(formulas.batch_normalization, tensors, {"eps": eps})
        case "BatchNormalization" | "InstanceNormalization":
            axes = [0] * bool(step.operation.updates) + list(range(2, x.ndim))
            return LayerFormula(
                formulas.normalization, {"x": x, **by_channel("weight", "bias")}, over(axes) | {"eps": eps}
            )
        case "ReduceMean" if len(applied.shape) == x.ndim:
            return LayerFormula(
                formulas.mean, {"x": x}, over([a for a, n in enumerate(applied.shape) if n != x.shape[a]])
            )
        case "Softmax" if not attributes.get("flatten") or len(last_axes) == 1:
            return LayerFormula(formulas.softmax, {"x": x}, {"axis": last_axes[0]})
        case "Attention" if x.ndim == 4 and not attributes.get("is_causal"):
            mask = operand(3)
            mask = (
                torch.zeros_like(mask, dtype=x.dtype).masked_fill(~mask, -math.inf)
                if mask.dtype == torch.bool
                else mask
            )
            tensors = {"query": x, "key": operand(1), "value": operand(2), "mask": mask}
            return LayerFormula(formulas.attention, tensors, {"scale": attributes.get("scale") or x.shape[-1] ** -0.5})
    return None
