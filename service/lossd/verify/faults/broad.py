"""Faults that can mimic others, and so are named after them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from inspect import Parameter
from typing import Any

import numpy as np
import torch

from lossd.verify.edits.steps import LARGEST_EPSILON
from lossd.verify.faults.options import defaults
from lossd.verify.faults.parts import each_term, rounded, with_inputs
from lossd.verify.faults.registry import Scope, fault
from lossd.verify.reference import Reference
from lossd.verify.tolerance import format_of
from lossd.verify.variants import Numbers, Variant
from lossd_client.wire.dtypes import DTYPES, NAMES

_NOISY_ELEMENTS, _MOST_ROUNDINGS, _MOST_LUCK = 8, 24, 0.002


def _has_defaults(reference: Reference) -> bool:
    loss = reference.loss
    optional = (not declared.required for declared in loss.inputs.values())
    return any(optional) or any(default is not Parameter.empty for default in defaults(loss).values())


@fault("option-ignored", _has_defaults, scope=Scope.BROAD, fix="Pass the option through, to the backward pass too.")
def option_ignored(reference: Reference) -> Iterator[Variant]:
    """An option or a weight was left at its default."""
    loss, inputs, params = reference.loss, reference.call.inputs, reference.params
    for name, default in defaults(loss).items():
        if default not in (Parameter.empty, params[name]) and reference.accepts({name: default}):
            yield Variant(name, params={name: default}, explanation=f"{name} was left at its default, {default!r}.")
        # A term that an option adds is more often left out than given its default.
        adds_term = isinstance(default, float) and default > LARGEST_EPSILON and params[name]
        if adds_term and reference.accepts({name: 0.0}):
            yield Variant(f"{name}, taken as 0", params={name: 0.0}, explanation=f"{name} was left out.", rare=True)
    for name in inputs:
        if not loss.inputs[name].required and reference.rebound(loss, _without(name, inputs), params):
            yield Variant(name, on_inputs=(partial(_without, name),), explanation=f"{name} was left out.")


def _without(dropped: str, given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name != dropped}


@fault(
    "lower-precision",
    scope=Scope.BROAD,
    rarity=1,
    fix="Compute in the type of the result, or declare the result as the narrower type.",
)
def lower_precision(reference: Reference) -> Iterator[Variant]:
    """The formula is right, but it was computed in a narrower type than the result claims."""
    for dtype in (DTYPES[name] for name in ("float32", "float16", "bfloat16")):
        if format_of(dtype).roundoff > format_of(reference.claimed).roundoff:
            narrowed, name = partial(rounded, dtype=dtype), NAMES[dtype]
            inputs = with_inputs(reference.floats, narrowed, f"inputs rounded to {name}")
            yield Variant(f"in {name}", precision=dtype, symptom=partial(_looks_rounded, reference.claimed, dtype))
            yield inputs
            yield replace(inputs + each_term(narrowed), detail=f"terms in {name}")


def _looks_rounded(claimed: np.dtype[Any], dtype: np.dtype[Any], got: Numbers, want: Numbers) -> bool:
    """Being close is no evidence. The numbers must fit the narrow type exactly, or scatter as its roundings would."""
    for path, tensor in got.items():
        # Zeros and short numbers such as 1.5 fit every type.
        long = int((tensor.frexp().mantissa * 8).frac().count_nonzero())
        luck = (format_of(claimed).roundoff / format_of(dtype).roundoff) ** long
        if torch.equal(rounded(tensor, dtype), tensor) and luck < _MOST_LUCK:
            return True
        deviations = (tensor / want[path] - 1)[want[path] != 0].nan_to_num(0) / format_of(dtype).roundoff
        visible = deviations[deviations.abs() > 1 / 16]
        many = len(visible) >= max(_NOISY_ELEMENTS, len(deviations) / 2)
        if many and abs(float(visible.sign().mean())) < 0.6 and visible.abs().median() < _MOST_ROUNDINGS:
            return True
    return False
