"""Whether two frameworks agree, and if not, which of their quirks bear on the call."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lossd.devices import CPU, to_torch
from lossd.engine.call import Call
from lossd.frameworks.declaration import FRAMEWORK_LOSSES, Quirk
from lossd.frameworks.translation import arguments_of
from lossd.verify.candidate import Candidate
from lossd_client.wire.dtypes import FLOATS, NAMES, Array
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import values

_ROUNDINGS = 16  # that two right answers may be apart, relative to the largest element


class FrameworkResult(NamedTuple):
    call: Call
    then: str | None
    value: Array
    grads: dict[str, Array]


def judge(answer: FrameworkResult, reference: FrameworkResult) -> Document:
    if answer.value.size != reference.value.size:
        shapes = f"The result has shape {list(answer.value.shape)}, not {list(reference.value.shape)}."
        return {
            "agrees": False,
            "differs_in": ["value"],
            "reasons": [*_texts(_quirks(answer), gradient_only=False), shapes],
        }
    coarsest = max(answer.value.dtype, reference.value.dtype, answer.call.dtype, key=_epsilon)
    rounding = _ROUNDINGS * _epsilon(coarsest)
    value = _Gap.between(answer.value, reference.value)
    grads = [
        _Gap.between(grad, reference.grads[name]) for name, grad in answer.grads.items() if name in reference.grads
    ]
    # The gradient of a softmax's sum is 0, reached by cancelling numbers near 1.
    floor = float(answer.call.loss.outputs[0] != "loss")
    value_gaps = [value] if not value.size <= rounding * value.scale else []
    grad_gaps = [gap for gap in grads if not gap.size <= rounding * max(gap.scale, floor)]

    reasons = []
    if gaps := value_gaps + grad_gaps:
        quirks = _quirks(answer) + _quirks(reference)
        reasons = _texts(quirks, gradient_only=False) + (_texts(quirks, gradient_only=True) if grad_gaps else [])
        reasons = reasons or [_arithmetic(gaps, answer.call, rounding, NAMES[coarsest])]
    differs_in = ["value"] * bool(value_gaps) + ["gradient"] * bool(grad_gaps)
    return {"agrees": not gaps, "differs_in": differs_in, "difference": value.size, "reasons": reasons}


def matches(answer: FrameworkResult, candidate: Candidate, printed: Mapping[str, Tensor | float]) -> bool:
    """Whether a framework gives the candidate's numbers. It must give some, and none that differ."""
    given = {f"outputs.{candidate.call.loss.outputs[0]}": answer.value}
    given |= {f"grads.{name}": grad for name, grad in answer.grads.items()}

    def is_near(path: str) -> bool:
        got, wanted = (array.astype(np.float64).ravel() for array in (values(candidate.tensors[path]), given[path]))
        slack = torch.as_tensor(printed[path]).cpu().numpy().ravel()
        if got.size != wanted.size or slack.size not in (1, got.size):
            return False
        epsilon = max(map(_epsilon, (given[path].dtype, answer.call.dtype, values(candidate.tensors[path]).dtype)))
        roundings = _ROUNDINGS if epsilon < 1e-4 else 1  # a 16-bit result is a wider one, rounded once
        return np.allclose(got, wanted, 0, roundings * epsilon * _largest(wanted) + slack, equal_nan=True)

    shared = given.keys() & candidate.tensors.keys()
    return bool(shared) and all(map(is_near, shared))


class _Gap(NamedTuple):
    size: float  # the largest difference; not finite where only one side is
    scale: float  # the reference's largest finite element

    @classmethod
    def between(cls, got: Array, wanted: Array) -> "_Gap":
        got, wanted = (array.astype(np.float64).ravel() for array in (got, wanted))
        apart = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
        with np.errstate(all="ignore"):
            return cls(float(np.abs(got[apart] - wanted[apart]).max(initial=0)), _largest(wanted))


def _quirks(answer: FrameworkResult) -> list[Quirk]:
    call = answer.call
    if call.loss.plain:
        return []
    inputs = {name: to_torch(array, CPU) for name, array in call.inputs.items()}
    arguments = arguments_of(call.loss, {"reduction": answer.then or "none"} | inputs | dict(call.params))
    return [quirk for quirk in FRAMEWORK_LOSSES[call.loss.name].quirks if quirk.applies(arguments)]


def _texts(quirks: list[Quirk], *, gradient_only: bool) -> list[str]:
    return [quirk.text for quirk in quirks if quirk.gradient_only == gradient_only]


def _arithmetic(gaps: list[_Gap], call: Call, rounding: float, dtype: str) -> str:
    """What is left when no quirk bears on the call."""
    if not all(np.isfinite(gap.size) for gap in gaps):
        return f"Only one of the two is finite here: a formula overflows {dtype}, or meets 0 times infinity."
    largest = max(_largest(array) for array in call.inputs.values() if array.dtype in FLOATS)
    if all(gap.size <= _ROUNDINGS * rounding * max(1, largest, gap.scale) for gap in gaps):
        return f"The difference is rounding: its formula loses digits in {dtype} on this input."
    return "No known quirk explains the difference."


def _largest(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _epsilon(dtype: np.dtype[Any]) -> float:
    return float(torch.finfo(getattr(torch, NAMES[dtype])).eps)
