"""`curve`: a loss as a function of one number, with its derivatives by that number. Each point is a row of one call."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias, get_args

import numpy as np
import torch
from pydantic import BaseModel, Field, FiniteFloat
from torch import Tensor
from torch.nn.functional import logsigmoid

from lossd.engine.abscissas import contents_of, describe_curve, example_layout, held_at
from lossd.engine.call import Call, bind
from lossd.engine.compute import answer
from lossd.engine.requests import params_model
from lossd.engine.task import Task
from lossd.limits import Limits
from lossd.spec import Content, Option
from lossd.spec.declaration import Loss
from lossd.validation import Model, parse
from lossd_client.errors import InvalidError, clip, suggest
from lossd_client.wire.dtypes import Array
from lossd_client.wire.json_form import Document

Link: TypeAlias = Callable[[Tensor], list[Tensor]]  # from a number to one element, or to one for each of two classes
# What the prediction is given where that is not the number itself, and in words.
_PREDICTIONS: dict[Content, tuple[Link, str]] = {
    Content.PROBABILITIES: (lambda x: [x.sigmoid(), (-x).sigmoid()], "probabilities"),
    Content.DISTRIBUTION: (lambda x: [x.sigmoid(), (-x).sigmoid()], "probabilities"),
    Content.LOG_DISTRIBUTION: (lambda x: [logsigmoid(x), logsigmoid(-x)], "log-probabilities"),
    Content.POSITIVE: (lambda x: [x.exp()], "the exponential"),
    Content.BOXES: (lambda x: [x, 0 * x, x + 1, 0 * x + 1], "corners"),
}
_OTHERS: dict[Content, Link] = {
    Content.PROBABILITIES: lambda p: [p, 1 - p],
    Content.DISTRIBUTION: lambda p: [p, 1 - p],
    Content.LOG_DISTRIBUTION: lambda p: [p.log(), (-p).log1p()],
    Content.CLASS_ID_LISTS: lambda first: [first, 0 * first - 1],
    Content.WEIGHTS: lambda weight: [weight, weight],
    Content.MASK: lambda kept: [kept, kept],
    Content.SIGNS: lambda sign: [sign, -sign],
    Content.BOXES: _PREDICTIONS[Content.BOXES][0],
}
_OVER_CLASSES = {Content.LOGITS, Content.DISTRIBUTION, Content.LOG_DISTRIBUTION, Content.CLASS_ID_LISTS}
_RELATIVE = {Content.REAL, Content.LOG_LIKELIHOODS}  # the prediction is measured from the next input like it


class CurveRequest(Model):
    params: dict[str, Any] = Field({}, description="As in the loss's own request, but for the reduction.")
    held: dict[str, FiniteFloat] = Field({}, description="Other numbers for the inputs that the loss's `curve` lists.")
    start: float | None = Field(None, ge=-1e30, le=1e30)
    stop: float | None = Field(None, ge=-1e30, le=1e30)
    points: int = Field(401, ge=2, le=4001)


class CurveReply(BaseModel):
    x: list[float]
    values: list[float | str]
    slopes: list[float | str] = Field(description="By x.")
    second_derivatives: list[float | str] | None = Field(description="By x, where the loss has them.")
    given: str | None = Field(description="What the prediction holds, if not x itself.")
    warnings: list[dict[str, str]]


def prepare(loss: Loss, document: Mapping[str, Any], limits: Limits, device: str = "auto") -> Task:
    request, curve = parse(CurveRequest, document), describe_curve(loss)
    if not curve:
        raise InvalidError(f"{loss.name} is not a function of one number, so it has no curve", "inputs", "curve")
    for name in request.held.keys() - curve["held"].keys():
        raise InvalidError(f"{clip(name)} cannot be held; {suggest(name, curve['held'])}", f"held.{name}", "param")
    start, stop = (curve[end] if getattr(request, end) is None else getattr(request, end) for end in ("start", "stop"))
    steps = torch.arange(request.points, dtype=torch.float64)
    x = (start * steps.flip(0) + stop * steps) / (request.points - 1)

    params = vars(parse(params_model(loss), request.params, "params"))
    if reason := loss.coupling(params):
        raise InvalidError(f"{loss.name} has no curve here: {reason}", "params", "curve")
    rows = _Rows(loss, contents_of(loss, params), request.held)
    inputs = {name: rows.tensor(name, x).numpy() for name in rows.contents}
    unreduced = _unreduced(loss)
    for name in unreduced.keys() & request.params.keys():
        raise InvalidError(f"a curve takes no {name}, since each point has its own loss", f"params.{name}", "param")
    asked = {"inputs": inputs, "params": request.params | unreduced, "grad": [loss.prediction]}
    asked |= {"dtype": "float64" if loss.plain else "float32", "row_totals": _is_always_reduced(loss)}
    call = bind(loss, asked | {"hessian": asked["grad"] if loss.plain else False}, limits, device)
    return Task(call.cost, partial(_trace, call, rows, x))


class _Rows(NamedTuple):
    """The inputs, in the layout of the loss's example, with one point a row."""

    loss: Loss
    contents: dict[str, Content]
    held: Mapping[str, float]

    def tensor(self, name: str, x: Tensor) -> Tensor:
        layout = example_layout(self.loss)
        rank, content = len(layout.axes[name]), self.contents[name]
        if name == self.loss.prediction:
            like = [other for other in self.contents if other != name and self.contents[other] is content]
            numbers = x + self._number(like[0]) if like and content in _RELATIVE else x
            columns = _PREDICTIONS[content][0](numbers) if content in _PREDICTIONS else _beside_zero(numbers)
        else:
            numbers = torch.full_like(x, self._number(name))
            columns = _OTHERS.get(content, _beside_zero)(numbers)
        shape, width = [1] * rank, len(columns) if content is Content.BOXES else self._classes(name)
        stacked, row_axis = torch.stack(columns[:width], -1), layout.row_axes.get(name)
        last = rank - 1 - (row_axis == rank - 1)
        if width > 1:
            shape[layout.class_axes.get(name, last)] = width
        if row_axis is None:
            return stacked[0].reshape(shape)
        return stacked.reshape(len(x), *shape[:row_axis], *shape[row_axis + 1 :]).movedim(0, row_axis)

    def _number(self, name: str) -> float:
        return self.held.get(name, held_at(self.loss, name))

    def _classes(self, name: str) -> int:
        """Two, for an input with a class axis in a loss that sets classes against each other."""
        layout, contents = example_layout(self.loss), set(self.contents.values())
        competing = contents & _OVER_CLASSES or (Content.CLASS_IDS in contents and layout.class_axes)
        content, rank = self.contents[name], len(layout.axes[name])
        along_classes = name in layout.class_axes or (content in _OVER_CLASSES and rank > 1)
        return 2 if competing and along_classes and content is not Content.CLASS_IDS else 1


def _beside_zero(numbers: Tensor) -> list[Tensor]:
    return [numbers, 0 * numbers]


def _trace(call: Call, rows: _Rows, x: Tensor) -> Document:
    try:
        reply = answer(call)
    except InvalidError:  # only running a loss shows whether it has second derivatives
        reply = answer(replace(call, hessian=()))
    name = call.loss.prediction
    losses, scale = _row_losses(reply, len(x)) if call.row_totals else (reply["outputs"]["loss"], 1.0)
    if len(x) not in losses.shape:
        raise InvalidError(f"{call.loss.name} does not give a loss for each row, so it has no curve", "inputs", "curve")

    def by_row(array: Array | Tensor) -> Tensor:
        return torch.as_tensor(array).double().movedim(call.layout.row_axes[name], 0).reshape(len(x), -1)

    # The chain rule, from the prediction's elements to x.
    with torch.inference_mode(False), torch.enable_grad():
        leaf = x.clone().requires_grad_()
        first = torch.stack([_slope(each, leaf) for each in by_row(rows.tensor(name, leaf)).T], 1)
        second = torch.stack([_slope(each, leaf) for each in first.T], 1).detach()
    first, moving = first.detach(), first.any(0)
    grads = scale * by_row(reply["grads"][name])
    curvature = None
    if (
        "hessians" in reply and int(moving.sum()) == 1
    ):  # two elements that move together would need more than the diagonal
        curvature = (scale * by_row(reply["hessians"][name]) * first**2 + grads * second)[:, moving].sum(1).tolist()
    return {
        "x": x.tolist(),
        "values": np.moveaxis(losses, losses.shape.index(len(x)), 0).reshape(len(x), -1).sum(1, np.float64).tolist(),
        "slopes": (grads * first)[:, moving].sum(1).tolist(),
        "second_derivatives": curvature,
        "given": _PREDICTIONS.get(rows.contents[name], (None, None))[1],
        "warnings": [each for each in reply["warnings"] if each["code"] in ("no_effect", "not_finite")],
    }


def _slope(elements: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad((elements + 0 * x).sum(), x, create_graph=True)[0]


def _row_losses(reply: Document, count: int) -> tuple[Array, float]:
    """Each row's part of the sum, and the factor that makes the call's gradient the gradient of that sum."""
    loss, total, weight = float(reply["outputs"]["loss"]), reply["totals"]["sum"], reply["totals"]["weight"]
    return reply["outputs"]["row_sum"], 1.0 if abs(loss - total) < abs(loss * weight - total) else weight


def _unreduced(loss: Loss) -> dict[str, str]:
    name = loss.option_names.get(Option.REDUCTION)
    return {name: "none"} if name and "none" in _choices(params_model(loss).model_fields[name].annotation) else {}


def _choices(annotation: Any) -> list[Any]:
    return [choice for part in get_args(annotation) for choice in (_choices(part) or [part])]


@cache
def _is_always_reduced(loss: Loss) -> bool:
    document = {"inputs": loss.example_inputs, "params": loss.example_params | _unreduced(loss)}
    return not answer(bind(loss, document, Limits.model_construct(), "cpu"))["outputs"]["loss"].ndim
