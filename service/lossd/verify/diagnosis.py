"""`verify`: whether a candidate's numbers are right, and if not, why."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import Field
from torch import Tensor

from lossd.engine.call import Call, bind
from lossd.engine.catalogue import find
from lossd.engine.evaluation import evaluate
from lossd.engine.task import Task
from lossd.limits import STEP_WORK, Cost, Limits
from lossd.spec import InputWarning, elementwise_cost
from lossd.spec.declaration import Loss
from lossd.validation import Model, TensorField, parse, read_tensors
from lossd.verify import tolerance
from lossd.verify.reference import Reference
from lossd.verify.search import Search, Suspect
from lossd_client.errors import DTypeError, InvalidError, clip, suggest
from lossd_client.wire.dtypes import DTYPES, FLOATS, NAMES, Array
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import UntypedTensor, WireTensor, values

UNEXPLAINED = {
    "slug": "unexplained",
    "explanation": "No known fault reproduces these numbers.",
    "fix": "Compare unreduced losses on a few rows, starting from the worst element, and add one option at a time.",
    "detail": "",
}

# Passes, forward or backward: about this many try every single cause. Pairs get a fixed amount of work on top.
_SINGLE_PASSES, _FEWEST_PAIR_PASSES, _PAIR_WORK = 180, 30, 6e9
_PASS_OVERHEAD = 40 * STEP_WORK
_BYTES_PER_ELEMENT = 24 * 8  # the candidate, the reference and the allowance, beside a variant and its errors


class Candidate(Model):
    """The numbers that another implementation gave. Their dtype is the precision that it claims."""

    outputs: dict[str, TensorField] | None = Field(None, description="By output name.")
    grads: dict[str, TensorField] | None = Field(None, description="By input name.")


def prepare(loss: Loss | str, document: Mapping[str, Any], limits: Limits, device: str = "auto") -> Task:
    loss = find(loss) if isinstance(loss, str) else loss
    request = dict(document)
    given = _read_candidate(request.pop("candidate", None))
    grads = [path.removeprefix("grads.") for path in given if path.startswith("grads.")]
    for output in (path.removeprefix("outputs.") for path in given if path.startswith("outputs.")):
        if output not in loss.outputs:
            message = f"{loss.name} has no output {clip(output)}; {suggest(output, loss.outputs)}"
            raise InvalidError(message, f"candidate.outputs.{output}", "candidate")
    # Binding the request as it stands refuses a bad `grad`, even one that the candidate leaves unanswered.
    asked = bind(loss, request, limits, device).grad if request.get("grad") else ()
    request |= {"grad": grads} if grads else {"grad": False, "grad_outputs": None}
    call = _bind_for_candidate(loss, request, limits, device)
    if unchecked := [each for each in asked if each not in grads]:
        message = f"the candidate has no gradient for {', '.join(unchecked)}, so that was not checked"
        call.warnings.append(InputWarning("unchecked", message))
    passes = max(int(_PAIR_WORK / (call.cost.work + _PASS_OVERHEAD)), _FEWEST_PAIR_PASSES)
    cost = price(call, _SINGLE_PASSES + passes) + Cost(memory=8 * sum(values(tensor).size for tensor in given.values()))
    limits.admit(cost)
    return Task(cost, lambda: _diagnose(call, given, limits, passes))


def price(call: Call, passes: int) -> Cost:
    """The engine's price counts a forward and a backward pass, and a block of rows; a reference is held whole."""
    whole = (call.loss.cost(call.layout) if call.loss.cost else elementwise_cost(call.layout.elements)).memory
    memory = 2 * whole + _BYTES_PER_ELEMENT * call.layout.elements
    return Cost(memory, passes * (call.cost.work + _PASS_OVERHEAD))


def _bind_for_candidate(loss: Loss, request: Document, limits: Limits, device: str) -> Call:
    try:
        return bind(loss, request, limits, device)
    except InvalidError as error:
        if error.field == "grad":
            raise InvalidError(str(error), "candidate.grads", "candidate") from None
        raise


def _read_candidate(candidate: object) -> dict[str, WireTensor]:
    if not isinstance(candidate, Mapping):
        message = 'candidate must be an object with your results, such as {"outputs": {"loss": 1.5}}'
        raise InvalidError(message, "candidate", "candidate")
    parsed = parse(Candidate, read_tensors(candidate, ("outputs", "grads"), "candidate."), "candidate")
    given = {
        f"{section}.{name}": tensor for section, named in vars(parsed).items() for name, tensor in (named or {}).items()
    }
    if not given:
        raise InvalidError("candidate has nothing to check; give it outputs, grads or both", "candidate", "candidate")
    for path, tensor in given.items():
        if tensor is None:
            raise DTypeError(f'candidate.{clip(path)} is null; send NaN as the string "NaN"', f"candidate.{path}")
        if values(tensor).dtype not in FLOATS:
            message = f"candidate.{clip(path)} is {NAMES[values(tensor).dtype]}, but must be of a float type"
            raise DTypeError(message, f"candidate.{path}")
    return given


def _diagnose(call: Call, given: dict[str, WireTensor], limits: Limits, passes: int) -> Document:
    # The engine's own run refuses upstream gradients of the wrong shape, and has the warnings about the result.
    warnings = call.warnings + evaluate(call).warnings
    own = DTYPES.get(call.params.get("dtype") or "", call.dtype)
    precisions = {
        path: (own if path.startswith("outputs") else call.dtype) if isinstance(tensor, UntypedTensor) else tensor.dtype
        for path, tensor in given.items()
    }
    reference = Reference(call, precisions, limits)
    got = {path: reference.widened(_as_claimed(values(tensor), precisions[path])) for path, tensor in given.items()}
    expected = tolerance.expected(reference)
    if not any(tensor.numel() for tensor in (*got.values(), *expected.want.values())):
        raise InvalidError("candidate has nothing to check: its tensors are empty", "candidate", "candidate")
    search = Search(reference, expected, got, passes)
    checks = {path: _check(search, path, tensor) for path, tensor in got.items()}
    failed = not all(check["ok"] for check in checks.values())
    suspects, explained = search.causes() if failed else (search.suspicions(), True)
    return {
        "verdict": "fail" if failed else "suspect" if suspects else "pass",
        "checks": checks,
        "causes": [_cause(suspect) for suspect in suspects] + ([] if explained else [dict(UNEXPLAINED)]),
        "undetectable": [] if failed or suspects else search.undetectable(),
        "device": str(call.device),
        "warnings": [notice._asdict() for notice in warnings],
    }


def _as_claimed(array: Array, dtype: np.dtype[Any]) -> Array:
    """Bare numbers are decimals that stand for the nearest number of the call's type, unless they overflow it."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        nearest = array.astype(dtype).astype(np.float64)
    return np.where(np.isfinite(nearest), nearest, array)


def _check(search: Search, path: str, got: Tensor) -> Document:
    want, excess = search.want[path], search.excess.get(path)
    check: Document = {
        "ok": search.worst[path] <= 1,
        "dtype": NAMES[search.reference.precisions[path]],
        "shape": list(got.shape),
        "want_shape": list(want.shape),
        "wrong": want.numel() if excess is None else int((excess > 1).sum()),
        "count": want.numel(),
    }
    if excess is not None and excess.numel():
        index = tuple(map(int, np.unravel_index(int(excess.argmax()), excess.shape)))
        numbers = {"got": got, "want": want, "allowed": search.allowed[path]}
        check |= {"index": list(index)} | {name: float(tensor[index]) for name, tensor in numbers.items()}
    return check


def _cause(suspect: Suspect) -> Document:
    fault = suspect.fault
    return {"slug": fault.slug, "explanation": fault.explanation, "fix": fault.fix, "detail": suspect.variant.detail}
