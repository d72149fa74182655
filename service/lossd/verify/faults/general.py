"""Faults that can mimic others, and so are named after them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from lossd.spec import Kind
from lossd.verify.faults.parts import claimed, each_term, rounded
from lossd.verify.faults.registry import fault
from lossd.verify.reference import Numbers, Reference, Tensors, Variant
from lossd.verify.tolerance import format_of
from lossd_client.wire.dtypes import DTYPES

_NOISY_ELEMENTS = 8


@fault(
    needs=lambda loss: (
        any(param.default is not param.empty for param in loss.params.values())
        or not all(declared.required for declared in loss.inputs.values())
    ),
    general=True,
    fix="Pass the option through, to the backward pass too.",
)
def option_ignored(reference: Reference) -> Iterator[Variant]:
    """An option or a weight was left at its default."""
    loss, inputs = reference.loss, reference.call.inputs

    def without(dropped: str, given: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if name != dropped}

    for name, param in loss.params.items():
        value = reference.params[name]
        if param.default not in (param.empty, value) and reference.rebound(
            loss, inputs, without(name, {**reference.params})
        ):
            yield Variant(name, params={name: param.default})
        # A term that an option adds is more often left out than given its default.
        if name in ("l2_reg", "margin") and value and param.default:
            yield Variant(f"{name}, taken as 0", params={name: 0.0})
    for name in inputs:
        if not loss.inputs[name].required and reference.rebound(loss, without(name, inputs), reference.params):
            yield Variant(name, feeds=(partial(without, name),))


@fault(general=True, fix="Compute in the type of the result, or declare the result as the narrower type.")
def lower_precision(reference: Reference) -> Iterator[Variant]:
    """The formula is right, but it was computed in a narrower type than the result claims."""
    floats = reference.named(Kind.PREDICTION, Kind.TARGET, Kind.CONSTANT)

    def narrowed(dtype: np.dtype[Any], inputs: Tensors) -> Tensors:
        return inputs | {name: rounded(inputs[name], dtype) for name in floats if name in inputs}

    for name in ("float32", "float16", "bfloat16"):
        dtype = DTYPES[name]
        if format_of(dtype).roundoff > format_of(claimed(reference)).roundoff:
            feeds = (partial(narrowed, dtype),)
            yield Variant(f"in {name}", precision=dtype, telltale=partial(_looks_rounded, dtype))
            yield Variant(f"inputs rounded to {name}", feeds=feeds)
            yield replace(each_term(partial(rounded, dtype=dtype), f"terms in {name}"), feeds=feeds)


def _looks_rounded(dtype: np.dtype[Any], got: Numbers, want: Numbers) -> bool:
    """Being close is no evidence. The numbers must fit the narrow type exactly, or scatter as its roundings would."""
    for path, tensor in got.items():
        if torch.equal(rounded(tensor, dtype), tensor):
            return True
        deviations = (tensor / want[path] - 1)[want[path] != 0].nan_to_num(0) / format_of(dtype).roundoff
        visible = deviations[deviations.abs() > 1 / 16]
        if len(visible) >= max(_NOISY_ELEMENTS, len(deviations) / 2) and abs(float(visible.sign().mean())) < 0.6:
            return True
    return False
