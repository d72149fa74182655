"""From plans to vectors: a request, the right numbers, and the error that each is allowed."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.metadata import version
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lossd.devices import to_numpy
from lossd.engine.call import Call, bind
from lossd.engine.catalogue import find
from lossd.engine.evaluation import evaluate
from lossd.engine.task import Task
from lossd.limits import Cost, Limits
from lossd.spec import Kind
from lossd.spec.declaration import Loss
from lossd.verify import tolerance
from lossd.verify.diagnosis import price
from lossd.verify.reference import Reference
from lossd.verify.vectors.drawing import Draw
from lossd.verify.vectors.plans import Plan, optional_inputs, plans
from lossd.verify.vectors.shaping import proposals
from lossd_client.errors import DTypeError, InvalidError, LimitError, clip, suggest
from lossd_client.wire.dtypes import DTYPES, FLOATS, NAMES, Array
from lossd_client.wire.json_form import Document

Sections: TypeAlias = dict[str, dict[str, Array]]  # `outputs` and `grads`, each by name


class _Case(NamedTuple):
    name: str
    request: Document
    call: Call
    strict: bool


def prepare(name: str, dtype: str, seed: int, limits: Limits, *, strict: bool = False) -> Task:
    """The reply holds `vectors`. They are worked out on the CPU, so that a seed means the same on any server."""
    loss = find(name)
    if DTYPES.get(dtype) not in FLOATS:
        raise DTypeError(f"dtype is {clip(dtype)}; {suggest(dtype, (NAMES[each] for each in FLOATS))}", "dtype")
    if seed < 0:
        raise InvalidError(f"seed is {clip(seed)}, but must be 0 or more", "seed", "param")
    chosen = (plan for plan in plans(loss, half=dtype == "float16") if strict or not plan.strict)
    cases = list(_cases(loss, chosen, DTYPES[dtype], seed, limits))
    costs = [price(case.call, tolerance.PASSES) + Cost(reply=8 * 4 * case.call.layout.elements) for case in cases]
    cost = sum(costs, Cost())
    limits.admit(cost)
    return Task(cost, lambda: {"vectors": list(_vectors(cases, limits))})


def _cases(loss: Loss, chosen: Iterable[Plan], dtype: np.dtype[Any], seed: int, limits: Limits) -> Iterator[_Case]:
    for plan in chosen:
        # Some options mean nothing without an optional input, and some inputs need an option.
        helped = replace(plan, optional=optional_inputs(loss))
        if plan.soft and "soft_label" in loss.params:
            helped = replace(plan, params={**plan.params, "soft_label": True})
        if request := _request(loss, plan, dtype, seed, limits) or _request(loss, helped, dtype, seed, limits):
            yield _Case(plan.name, request, bind(loss, request, limits, "cpu"), plan.strict)


def _request(loss: Loss, plan: Plan, dtype: np.dtype[Any], seed: int, limits: Limits) -> Document | None:
    # `dim` is always spelt out, since torch's default for it depends on the rank.
    spelt = {name for name, param in loss.params.items() if param.default is param.empty or name == "dim"}
    defaults = {name: param.default for name, param in loss.params.items() if param.default is not param.empty}
    params = {name: defaults[name] if name in defaults else loss.example[name] for name in spelt} | dict(plan.params)
    for shapes in proposals(loss, plan):
        random = np.random.default_rng([seed, zlib.crc32(plan.name.encode())])
        try:
            layout = loss.layout(defaults | params, shapes)
            inputs = Draw(loss, plan, defaults | params, shapes, layout, dtype, random).inputs()
            request: Document = {"inputs": inputs, "params": params}
            call = bind(loss, request | {"grad": True}, limits, "cpu")
        except LimitError:
            raise
        except InvalidError:
            continue
        request["grad"] = [
            name for name in call.grad if plan.every_gradient or call.roles[name].kind is Kind.PREDICTION
        ]
        if plan.upstream:
            shape = evaluate(call).outputs[loss.outputs[0]].shape
            upstream = random.uniform(0.3, 3, shape) * random.choice([-1, 1], shape)
            request["grad_outputs"] = {loss.outputs[0]: np.asarray(upstream).astype(dtype)}
        return request
    return None


def _vectors(cases: list[_Case], limits: Limits) -> Iterator[Document]:
    source = f"lossd {version('lossd')}"
    for case in cases:
        expect, allowed = _answer(case.call, limits)
        finite = {section: all(np.isfinite(each).all() for each in named.values()) for section, named in expect.items()}
        empty = not any(output.size for output in expect["outputs"].values())
        if empty or not (case.strict or all(finite.values())):
            continue
        heading = {"source": source, "loss": case.call.loss.name}
        name = f"{case.call.loss.name}/{case.name}"
        if finite["grads"]:
            yield {"id": name, **heading, "request": case.request, **_judgement(expect, allowed, case.call.dtype)}
        # A twin without gradients, so that a kernel that has no backward pass is tested as well.
        if "grad_outputs" not in case.request:
            request: Document = {**case.request, "grad": []}
            judgement = _judgement(expect | {"grads": {}}, allowed | {"grads": {}}, case.call.dtype)
            yield {"id": f"{name}/forward", **heading, "request": request, **judgement}


def _answer(call: Call, limits: Limits) -> tuple[Sections, Sections]:
    paths = [*(f"outputs.{name}" for name in call.loss.outputs), *(f"grads.{name}" for name in call.grad)]
    expected = tolerance.expected(Reference(call, dict.fromkeys(paths, call.dtype), limits))
    expect: Sections = {"outputs": {}, "grads": {}}
    allowed: Sections = {"outputs": {}, "grads": {}}
    for path in paths:
        section, _, name = path.partition(".")
        exact = to_numpy(expected.want[path])
        with np.errstate(all="ignore"):
            expect[section][name] = exact.astype(call.dtype)
            rounding = np.nan_to_num(np.abs(expect[section][name].astype(np.float64) - exact), posinf=0)
        allowed[section][name] = np.asarray(to_numpy(expected.allowed[path]) + rounding)
    return expect, allowed


def _judgement(expect: Sections, allowed: Sections, dtype: np.dtype[Any]) -> Document:
    """`rtol` and `atol` are for runners that take only those two. They admit all that `allowed` does."""
    rtol = 2 * tolerance.ROUNDINGS * tolerance.format_of(dtype).roundoff
    atol = max(
        float(
            np.max(allowed[section][name] - rtol * np.nan_to_num(np.abs(want.astype(np.float64)), posinf=0), initial=0)
        )
        for section, named in expect.items()
        for name, want in named.items()
    )
    return {"expect": expect, "allowed": allowed, "rtol": rtol, "atol": atol}
