"""`compare`: one input, put to every framework that has the loss, with the reasons why their answers differ."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, Field
from torch import Tensor

from lossd.devices import CPU, to_numpy, to_torch
from lossd.engine.call import Call, bind
from lossd.engine.catalogue import find
from lossd.engine.evaluation import evaluate
from lossd.engine.task import Task
from lossd.frameworks.declaration import FRAMEWORK_LOSSES, ArgumentMapping, FrameworkLoss
from lossd.frameworks.translation import Translation, arguments_of, counterparts, to_framework, to_plain
from lossd.limits import Cost, Limits, checkpoint
from lossd.spec import Kind
from lossd.spec.declaration import Loss
from lossd.validation import TensorField
from lossd.verify.candidate import Candidate, PrintedDecimals, print_errors, read
from lossd.verify.compare_reasons import FrameworkResult, judge, matches
from lossd.verify.diagnosis import price
from lossd.verify.tolerance import PRINT_PASSES
from lossd_client.errors import InvalidError, LimitError, LossdError
from lossd_client.wire.dtypes import NAMES
from lossd_client.wire.json_form import Document


class TranslatedCall(BaseModel):
    text: str
    inputs: Annotated[dict[str, str], Field(description="Where each input comes from, and how it was converted.")]
    params: Annotated[dict[str, Any], Field(description="Those that are not at their default.")]
    then: Annotated[Literal["mean", "sum"] | None, Field(description="A reduction left to the caller; applied here.")]


class ComparedLoss(BaseModel):
    name: str
    framework: str | None
    call: TranslatedCall
    outputs: dict[str, TensorField]
    grads: Annotated[dict[str, TensorField], Field(description="By the inputs of the request.")]
    agrees: Annotated[bool, Field(description="With the first result, up to rounding.")]
    differs_in: list[Literal["value", "gradient"]]
    matches: Annotated[bool | None, Field(description="The request's candidate, up to rounding and printing.")] = None
    difference: Annotated[float | str | None, Field(description="The largest, in value; absent if shapes differ.")] = (
        None
    )
    reasons: list[str]
    notes: Annotated[list[str], Field(description="How calling it differs.")]
    warnings: list[dict[str, str]]


class SkippedLoss(BaseModel):
    name: str
    reason: str


class Comparison(BaseModel):
    """The reply. The first result is the reference: the plain loss, where one takes the call."""

    loss: str
    results: list[ComparedLoss]
    skipped: list[SkippedLoss]
    device: str
    warnings: list[dict[str, str]]


@dataclass
class _Entry:
    """One framework's call. Its tensors descend from the request's, so autograd can carry gradients back."""

    call: Call
    translation: Translation


def prepare(name: str, document: Mapping[str, Any], limits: Limits, device: str = "auto") -> Task:
    loss = find(name)
    candidate = read(loss, document, limits, device) if "candidate" in document else None
    of_candidate = ("candidate", *PrintedDecimals.model_fields) if candidate else ()
    asked = bind(loss, {key: value for key, value in document.items() if key not in of_candidate}, limits, device)
    for field in ("grad_outputs", "row_totals"):
        if getattr(asked, field):
            raise InvalidError(
                f"compare takes no {field}, since the frameworks' outputs differ in shape", field, "param"
            )
    # Translated inputs are dropped once priced, and made again in turn, so that only one set is ever held.
    costs = [entry.call.cost for entry in _Plan(asked, limits).entries()]
    replies = sum(cost.reply for cost in costs)
    copies = 6 * 8 * asked.layout.elements
    cost = Cost(max(cost.memory for cost in costs) + copies + replies, sum(cost.work for cost in costs), replies)
    cost += price(candidate.call, PRINT_PASSES) if candidate else Cost()
    limits.admit(cost)
    return Task(cost, partial(_compare, asked, candidate, limits))


def _compare(asked: Call, candidate: Candidate | None, limits: Limits) -> Document:
    plan, results = _Plan(asked, limits), []
    reference = None
    printed = print_errors(candidate, limits) if candidate else {}
    for entry in plan.entries():
        checkpoint()
        answer, warnings = _answer(entry, plan.leaves)
        reference = reference or answer
        loss = entry.call.loss
        results.append(
            {
                "name": loss.name,
                "framework": None if loss.plain else loss.name.partition(".")[0],
                "call": _describe(loss, entry.translation),
                "outputs": {loss.outputs[0]: answer.value},
                "grads": answer.grads,
                **judge(answer, reference),
                **({"matches": matches(answer, candidate, printed)} if candidate else {}),
                "notes": list(FRAMEWORK_LOSSES[loss.name].notes) if loss.name in FRAMEWORK_LOSSES else [],
                "warnings": warnings,
            }
        )
    return {
        "loss": results[0]["name"],
        "results": results,
        "skipped": [{"name": name, "reason": reason} for name, reason in plan.skipped.items()],
        "device": str(asked.device),
        "warnings": [notice._asdict() for notice in asked.warnings],
    }


class _Plan:
    def __init__(self, asked: Call, limits: Limits) -> None:
        self.asked, self.limits = asked, limits
        self.inputs = {
            name: to_torch(array, CPU).requires_grad_(name in asked.grad) for name, array in asked.inputs.items()
        }
        self.leaves = {name: self.inputs[name] for name in asked.grad}
        self.skipped: dict[str, str] = {}

    def entries(self) -> Iterator[_Entry]:
        """The reference first, and the call that was asked for exactly as it came."""
        own = _Entry(self.asked, _as_it_is(self.asked.loss, self.inputs | dict(self.asked.params)))
        with torch.enable_grad():
            reference = self._plain() or own
        yield reference
        for dialect, like in counterparts(reference.call.loss):
            with torch.enable_grad():
                entry = own if dialect.loss is self.asked.loss else self._translated(reference, dialect, like)
            if entry:
                yield entry

    def _plain(self) -> _Entry | None:
        dialect = FRAMEWORK_LOSSES.get(self.asked.loss.name)
        if not dialect or not dialect.mappings:
            return None
        # Plain losses never broadcast, so it is done for them.
        names = self.asked.layout.broadcast
        inputs = self.inputs | dict(
            zip(names, torch.broadcast_tensors(*map(self.inputs.__getitem__, names)), strict=True)
        )
        try:
            plain, arguments = to_plain(dialect, arguments_of(dialect.loss, inputs | dict(self.asked.params)))
            return self._bound(plain, _as_it_is(plain, arguments))
        except LossdError as error:
            self._skip(dialect.mappings[0].counterpart, error)
            return None

    def _translated(self, reference: _Entry, dialect: FrameworkLoss, like: ArgumentMapping) -> _Entry | None:
        # The reference's own arrays have the types that their roles gave them: class ids are integers.
        arguments = arguments_of(reference.call.loss, _typed(reference))
        try:
            if not like.precondition.holds(arguments):
                raise InvalidError(f"it needs {like.precondition.text}")
            return self._bound(dialect.loss, to_framework(dialect, like, arguments))
        except LossdError as error:
            self._skip(dialect.loss.name, error)
            return None

    def _bound(self, loss: Loss, translation: Translation) -> _Entry:
        inputs = {name: value for name, value in translation.arguments.items() if name in loss.inputs}
        dtype = NAMES[self.asked.dtype]
        narrowed = dtype == "float64" and not loss.plain and not FRAMEWORK_LOSSES[loss.name].has_float64
        document = {
            "inputs": {name: to_numpy(tensor.detach().contiguous()) for name, tensor in inputs.items()},
            "params": {name: value for name, value in translation.arguments.items() if name not in inputs},
            "grad": [
                name
                for name, tensor in inputs.items()
                if tensor.requires_grad and loss.inputs[name].role.kind is not Kind.CONSTANT
            ],
            "dtype": "float32" if narrowed else dtype,
        }
        return _Entry(bind(loss, document, self.limits, str(self.asked.device)), translation)

    def _skip(self, name: str, error: LossdError) -> None:
        if isinstance(error, LimitError):
            raise error
        self.skipped[name] = str(error)


def _typed(entry: _Entry) -> dict[str, Any]:
    arguments = entry.translation.arguments
    return arguments | {
        name: to_torch(array, CPU) for name, array in entry.call.inputs.items() if not arguments[name].requires_grad
    }


def _as_it_is(loss: Loss, arguments: Mapping[str, Any]) -> Translation:
    given = {
        name: value for name, value in arguments.items() if name in loss.inputs or value != loss.params[name].default
    }
    return Translation(given, {name: name for name in loss.inputs if name in given}, None)


def _answer(entry: _Entry, leaves: dict[str, Tensor]) -> tuple[FrameworkResult, list[dict[str, str]]]:
    call, then = entry.call, entry.translation.then
    result = evaluate(call)
    value, share = result.outputs[call.loss.outputs[0]], 1.0
    if then:
        count = 1 if then == "sum" else value.size
        with np.errstate(all="ignore"):
            value, share = np.asarray(value.sum(dtype=np.float64) / count).astype(value.dtype), 1 / max(count, 1)
    grads = {}
    if result.grads:
        roots = [entry.translation.arguments[name] for name in result.grads]
        upstreams = [
            (to_torch(grad, CPU) * share).to(root.dtype)
            for root, grad in zip(roots, result.grads.values(), strict=True)
        ]
        found = torch.autograd.grad(roots, list(leaves.values()), upstreams, retain_graph=True, allow_unused=True)
        grads = {
            name: to_numpy(grad.contiguous()) for name, grad in zip(leaves, found, strict=True) if grad is not None
        }
    return FrameworkResult(call, then, value, grads), [notice._asdict() for notice in call.warnings + result.warnings]


def _describe(loss: Loss, translation: Translation) -> Document:
    params = {name: value for name, value in translation.arguments.items() if name not in loss.inputs}
    origins = {name: translation.inputs_from[name] for name in loss.inputs if name in translation.inputs_from}
    tensors = [f"{name}={origin if origin.isidentifier() else f'<{origin}>'}" for name, origin in origins.items()]
    options = [f"{name}={value!r}" for name, value in params.items()]
    is_class = not loss.plain and FRAMEWORK_LOSSES[loss.name].is_class
    brackets = [options, tensors] if is_class else [tensors + options]
    then = translation.then and ("sum" if translation.then == "sum" else "mean")
    text = loss.name + "".join(f"({', '.join(each)})" for each in brackets) + (f".{then}()" if then else "")
    return {"text": text, "inputs": origins, "params": params, "then": then}
