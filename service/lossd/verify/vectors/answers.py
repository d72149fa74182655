"""From requests to vectors: the right numbers, and the error that each is allowed."""

from collections.abc import Collection, Iterable, Iterator
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np

from lossd.devices import to_numpy
from lossd.engine.call import Call, bind
from lossd.engine.catalogue import find
from lossd.engine.evaluation import evaluate
from lossd.engine.task import Task
from lossd.limits import Cost, Limits, checkpoint
from lossd.spec import Content, Kind
from lossd.spec.declaration import Loss
from lossd.verify import tolerance
from lossd.verify.diagnosis import price
from lossd.verify.reference import Reference
from lossd.verify.vectors.requests import LIMITS, MOST_ELEMENTS, MOST_WORK, Sample, samples
from lossd_client.errors import DTypeError, InvalidError, clip, suggest
from lossd_client.wire import json_form
from lossd_client.wire.dtypes import DTYPES, FLOATS, NAMES, Array
from lossd_client.wire.json_form import Document

# The text of a loss's vectors, within which those above a certain size are taken in order.
_MOST_BYTES, _SMALL_BYTES, _ALLOWED_BYTES = 18e6, 5e4, 8
_POWERS = range(-308, 307)
_COST = Cost(memory=400 * MOST_ELEMENTS, work=3 * tolerance.PASSES * MOST_WORK, reply=_MOST_BYTES)


def prepare(
    name: str, dtype: str, seed: int, limits: Limits, *, strict: bool = False, grad: Collection[str] | None = None
) -> Task:
    """The reply holds `vectors`. They are worked out on the CPU, so that a seed means the same on any server.

    `grad` names the inputs whose gradients are asked for; by default, the predictions that training changes.
    """
    loss = find(name)
    check_choices(loss, dtype, seed, grad)
    limits.admit(_COST)
    chosen = samples(loss, DTYPES[dtype], seed, strict=strict, grad=grad)
    return Task(_COST, lambda: {"vectors": list(answered(loss, within_budget(loss, chosen), LIMITS))})


def check_choices(loss: Loss, dtype: str, seed: int, grad: Collection[str] | None) -> None:
    if DTYPES.get(dtype) not in FLOATS:
        raise DTypeError(f"dtype is {clip(dtype)}; {suggest(dtype, (NAMES[each] for each in FLOATS))}", "dtype")
    if seed < 0:
        raise InvalidError(f"seed is {clip(seed)}, but must be 0 or more", "seed", "param")
    able = [name for name, declared in loss.inputs.items() if (declared.role.dense or declared.role).differentiable]
    for name in grad or ():
        if name not in able:
            raise InvalidError(f"{loss.name} has no gradient by {clip(name)}; {suggest(name, able)}", "grad", "grad")


def within_budget(loss: Loss, chosen: Iterable[Sample]) -> Iterator[Sample]:
    """None takes over a third of the room. A sample whose gradients do not fit may still do without them."""
    left = _MOST_BYTES
    for sample in chosen:
        forward = {"inputs": sample.request["inputs"], "params": sample.request["params"], "grad": []}
        for each in (sample, sample._replace(request=forward)):
            if (size := _bytes(loss, each.request)) <= max(
                min(left, _MOST_BYTES / 3), _SMALL_BYTES
            ) or sample.any_answer:
                left -= size * (not sample.any_answer)
                yield each
                break


def _bytes(loss: Loss, request: Document) -> float:
    """About how long the text of a vector and its forward twin will be."""
    inputs, prediction = request["inputs"], request["inputs"][loss.prediction]
    heads = {name: array.ravel()[:256] for name, array in inputs.items() if array.size}
    given = sum(len(json_form.encode({"": head})) * inputs[name].size / head.size for name, head in heads.items())
    number = _ALLOWED_BYTES + (23 if prediction.dtype == np.float64 else 14)
    call = bind(loss, request, LIMITS, "cpu")
    outputs = sum(output.size for output in evaluate(call).outputs.values())
    gradients = sum(inputs[name].size for name in request["grad"])
    return float((given + number * outputs) * (2 if gradients else 1) + number * gradients)


def answered(loss: Loss, chosen: Iterable[Sample], limits: Limits) -> Iterator[Document]:
    source = f"lossd {version('lossd')}"
    for sample in chosen:
        checkpoint()
        call = bind(loss, sample.request, limits, "cpu")
        limits.admit(price(call, tolerance.PASSES))
        reference = _reference(call, sample, limits)
        # A mean may fit the type though one of its terms does not.
        if not sample.any_answer and (reference.right.values.abs() > tolerance.format_of(call.dtype).largest).any():
            continue
        answer = _answer(reference)
        finite = {
            section: all(np.isfinite(each).all() for each in named.values())
            for section, named in answer["expect"].items()
        }
        if not any(output.size for output in answer["expect"]["outputs"].values()):
            continue
        heading = {"source": source, "loss": loss.name, "group": sample.group}
        name = f"{loss.name}/{sample.name}"
        if call.grad and finite["grads"] and (finite["outputs"] or sample.any_answer):
            yield {"id": name, **heading, "request": sample.request, **answer, **_tolerances(answer, call.dtype)}
        # A twin without gradients, so that a kernel that has no backward pass is tested as well.
        if "grad_outputs" not in sample.request and (finite["outputs"] or sample.any_answer):
            answer = {field: sections | {"grads": {}} for field, sections in answer.items()}
            request = {**sample.request, "grad": []}
            yield {"id": f"{name}/forward", **heading, "request": request, **answer, **_tolerances(answer, call.dtype)}


def _reference(call: Call, sample: Sample, limits: Limits) -> Reference:
    paths = [*(f"outputs.{name}" for name in call.loss.outputs), *(f"grads.{name}" for name in call.grad)]
    # A kernel that takes 16-bit predictions beside float32 weights is a 16-bit kernel.
    predictions = [sample.request["inputs"][name] for name, role in call.roles.items() if role.kind is Kind.PREDICTION]
    dtype = min((array.dtype for array in predictions), key=lambda each: each.itemsize)
    return Reference(call, dict.fromkeys(paths, dtype), limits)


def _answer(reference: Reference) -> Document:
    """`expect`, `allowed` and `allowed_sums`, each with `outputs` and `grads` by name."""
    call, expected = reference.call, tolerance.expected(reference)
    answer: Document = {field: {"outputs": {}, "grads": {}} for field in ("expect", "allowed", "allowed_sums")}
    for path, dtype in reference.precisions.items():
        section, _, name = path.partition(".")
        exact = to_numpy(expected.want[path])
        with np.errstate(all="ignore"):
            answer["expect"][section][name] = exact.astype(dtype)
            further = np.nan_to_num(np.abs(exact.astype(dtype).astype(np.float64) - exact), posinf=0)
        # At a probability of 0 or 1, the gradient through a clamp is as good as the one-sided derivative.
        if section == "grads" and call.roles[name].content in (Content.PROBABILITIES, Content.DISTRIBUTION):
            further = further + np.where(np.isin(call.inputs[name].astype(np.float64), (0, 1)), np.abs(exact), 0)
        answer["allowed"][section][name] = _rounded_up(to_numpy(expected.allowed[path]) + further)
        if path in expected.sums:
            axis, allowed = expected.sums[path]
            sums = _rounded_up(to_numpy(allowed).sum(axis) + further.sum(axis))
            answer["allowed_sums"][section][name] = {"axis": axis, "allowed": sums}
    return answer


def _rounded_up(allowed: Array) -> Array:
    """To two digits, which keeps the text short."""
    usable = np.clip(np.nan_to_num(allowed), 1e-306, 1e306)
    powers = np.floor(np.log10(usable)) - 1
    places = 101 * (powers - _POWERS.start) + np.ceil(usable / 10**powers)
    return np.asarray(_short_decimals()[places.astype(np.intp)])


@cache
def _short_decimals() -> Array:
    return np.array([float(f"{digits}e{power}") for power in _POWERS for digits in range(101)])


def _tolerances(answer: Document, dtype: np.dtype[Any]) -> Document:
    """`rtol` and `atol` are for runners that take only those two. They admit all that `allowed` does."""
    rtol = 8 * tolerance.ROUNDINGS * tolerance.format_of(dtype).roundoff
    beyond = (
        answer["allowed"][section][name] - rtol * np.nan_to_num(np.abs(want.astype(np.float64)), posinf=0)
        for section, named in answer["expect"].items()
        for name, want in named.items()
    )
    return {"rtol": rtol, "atol": max(float(np.max(each, initial=0)) for each in beyond)}
