"""From cases to requests that the loss accepts."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lossd.engine.call import Call, bind
from lossd.engine.evaluation import evaluate
from lossd.limits import Limits
from lossd.spec import Kind, Option, Role
from lossd.spec.declaration import Loss
from lossd.verify.vectors.cases import Case, cases, defaults, option_values, optional_inputs
from lossd.verify.vectors.drawing import Draw
from lossd.verify.vectors.shaping import proposals
from lossd_client.errors import InvalidError, LimitError
from lossd_client.wire.dtypes import Array
from lossd_client.wire.json_form import Document

MOST_ELEMENTS, MOST_WORK = 600_000, 6e8  # of one vector
# Not the server's own limits, so that a seed means the same vectors on any server.
LIMITS = Limits.model_construct()


class Sample(NamedTuple):
    """A vector's request, yet to be answered."""

    name: str
    group: str
    request: Document
    any_answer: bool = False  # otherwise it is left out unless its answer is finite


def samples(
    loss: Loss, dtype: np.dtype[Any], seed: int, *, strict: bool, grad: Collection[str] | None
) -> Iterator[Sample]:
    for case in cases(loss, dtype):
        if (strict or not case.strict) and (found := _first_accepted(loss, case, dtype, seed)):
            request, call = found
            request["grad"] = [name for name in call.grad if _is_checked(name, call.roles[name], case, grad)]
            if case.upstream and request["grad"]:
                shape = evaluate(call).outputs[loss.outputs[0]].shape
                request["grad_outputs"] = {loss.outputs[0]: upstream(shape, dtype, _generator(seed, case))}
            yield Sample(case.name, case.group, request, case.strict or case.edge == "masked")


def upstream(shape: tuple[int, ...], dtype: np.dtype[Any], random: np.random.Generator) -> Array:
    return np.asarray(random.uniform(0.3, 3, shape) * random.choice([-1, 1], shape)).astype(dtype)


def _generator(seed: int, case: Case) -> np.random.Generator:
    return np.random.default_rng([seed, case.seed])


def _is_checked(name: str, role: Role, case: Case, grad: Collection[str] | None) -> bool:
    if grad is not None:
        return case.gradient and name in grad
    return case.gradient and not role.frozen and (case.target_gradient or role.kind is Kind.PREDICTION)


def _first_accepted(loss: Loss, case: Case, dtype: np.dtype[Any], seed: int) -> tuple[Document, Call] | None:
    """Some options mean nothing without an optional input or another option, and some inputs need an option."""
    helped = [case, replace(case, optional=optional_inputs(loss))]
    if case.longest < 2**11 and (case.soft or case.optional or case.params.keys() - loss.option_names.values()):
        others = ((name, value) for name, value in option_values(loss) if name not in loss.option_names.values())
        helped += (replace(case, params={name: value, **case.params}) for name, value in others)
    for each in helped:
        if found := _request(loss, each, dtype, seed):
            idle = [each for each in found[1].warnings if each.code == "no_effect"]
            if not idle or (len(case.params) > 1 and case.optional):  # every option at once, whichever have effect
                return found
    return None


def _request(loss: Loss, case: Case, dtype: np.dtype[Any], seed: int) -> tuple[Document, Call] | None:
    required = {name: loss.example[name] for name, param in loss.params.items() if param.default is param.empty}
    params = required | _spelt(loss) | {**case.params}
    for shapes in proposals(loss, case):
        try:
            layout = loss.layout(defaults(loss) | params, shapes)
            if layout.elements > MOST_ELEMENTS or not _has_its_size(case, shapes.values()):
                return None
            draw = Draw(loss, case, defaults(loss) | params, shapes, layout, dtype, _generator(seed, case))
            inputs = draw.inputs()
            if _is_ordinary(draw, inputs, seed):
                return None
            call = bind(loss, {"inputs": inputs, "params": params, "grad": True}, LIMITS, "cpu")
        except LimitError:
            return None
        except InvalidError:
            continue
        return ({"inputs": inputs, "params": params}, call) if call.cost.work <= MOST_WORK else None
    return None


def _is_ordinary(draw: Draw, inputs: dict[str, Array], seed: int) -> bool:
    """Whether what was to be special about the numbers means nothing for this loss."""
    case = draw.case
    dense = any(declared.role.dense for declared in draw.loss.inputs.values())
    if not case.edge and (not case.soft or dense or case.target_gradient):
        return False
    plain = replace(case, edge=None) if case.edge else replace(case, soft=False)
    others = replace(draw, case=plain, random=_generator(seed, case)).inputs()
    return all(np.array_equal(array, inputs[name]) for name, array in others.items())


def _spelt(loss: Loss) -> dict[str, Any]:
    """A function along an axis is always told which, since torch's default depends on the rank."""
    axis = loss.axis or loss.option_names.get(Option.AXIS)
    if axis and loss.outputs[0] != "loss" and loss.params[axis].default is not loss.params[axis].empty:
        return {axis: loss.params[axis].default}
    return {}


def _has_its_size(case: Case, shapes: Collection[tuple[int, ...]]) -> bool:
    """A case that stretches an axis which the loss lacks would only repeat another."""
    return case.longest < 2**8 or any(case.longest in shape for shape in shapes)
