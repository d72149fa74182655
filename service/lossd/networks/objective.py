"""The loss on a network's outputs. It runs as any other call of that loss does, checks and warnings included."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from lossd.devices import CPU, NUMPY_DTYPES, to_numpy, to_torch
from lossd.engine.call import Call, bind
from lossd.engine.catalogue import find
from lossd.engine.compute import answer
from lossd.engine.requests import params_model
from lossd.limits import Cost, Limits
from lossd.networks.graph import Graph
from lossd.networks.layers import LossChoice
from lossd.networks.metrics import accuracy
from lossd.networks.operators import Spec
from lossd.networks.operators.spec import type_name
from lossd.networks.passes import given_upstream, not_finite, read_upstream
from lossd.spec import InputWarning, Kind
from lossd.spec.declaration import Loss
from lossd.validation import parse
from lossd_client.errors import DTypeError, InvalidError, LossdError, NotFoundError, clip, suggest
from lossd_client.wire.dtypes import Array
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import WireTensor, values

Targets = Mapping[str, WireTensor]


@dataclass(frozen=True)
class Wishes:
    """What a call wants besides the loss."""

    grad: bool = False
    grad_outputs: Mapping[str, WireTensor] | None = None
    row_totals: bool = False
    metrics: bool = False


@dataclass
class Score:
    reply: Document  # outputs, and perhaps totals and metrics
    upstream: list[tuple[str, Tensor]]  # the loss's gradient by the network's outputs
    warnings: list[InputWarning] = field(default_factory=list)


class Objective(Protocol):
    @property
    def outputs(self) -> list[str]:
        """The values of the network that it reads."""

    @property
    def per_row(self) -> bool:
        """Whether the user asked for unreduced losses."""

    def price(self, outputs: Mapping[str, Spec], targets: Targets, wishes: Wishes) -> Cost:
        """Check all that can be checked before the network has run."""

    def row_axes(self, outputs: Mapping[str, tuple[int, ...]], targets: Targets) -> dict[str, int]:
        """The targets that have an entry for each row, and along which axis."""

    def score(self, outputs: Mapping[str, Tensor], targets: Targets, wishes: Wishes) -> Score: ...


def choose_objective(graph: Graph, own: LossChoice | None, asked: LossChoice | None, limits: Limits) -> Objective:
    """From the network's own loss and the request's, which replaces it or, having no name, amends it."""
    own, asked = own or LossChoice(), asked or LossChoice()
    name = asked.name or own.name
    output = asked.output or (own.output if isinstance(own.output, str) or name == own.name else None)
    params = asked.params if asked.name else own.params | asked.params
    if name is None:
        return _OwnLoss(_own_loss_output(graph, output, params))
    try:
        loss = find(name)
    except NotFoundError as error:
        raise NotFoundError(str(error), "loss.name") from None
    if loss.outputs[0] != "loss":
        raise InvalidError(f"{name} is not a loss; use it as a layer", "loss.name", "param")
    parsed = vars(parse(params_model(loss), params, "loss.params"))
    return _NamedLoss(loss, params, parsed, _predictions(graph, loss, output), limits)


@dataclass(frozen=True)
class _NamedLoss:
    loss: Loss
    given_params: Mapping[str, Any]
    params: Mapping[str, Any]
    predictions: dict[str, str]  # the network's value for each of these inputs of the loss
    limits: Limits

    @property
    def outputs(self) -> list[str]:
        return list(dict.fromkeys(self.predictions.values()))

    @property
    def per_row(self) -> bool:
        return self.params.get("reduction", "mean") in ("none", None)

    @property
    def _averaged_here(self) -> bool:
        return "reduction" not in self.params

    def price(self, outputs: Mapping[str, Spec], targets: Targets, wishes: Wishes) -> Cost:
        for name, spec in outputs.items():
            _require_floats(name, spec)
        # NaN passes the checks of a prediction's values, except where a framework insists on a probability.
        try:
            with np.errstate(invalid="ignore"):
                cost = self._bind(_stand_ins(outputs, math.nan), targets, wishes, CPU).cost
        except InvalidError as error:
            if (error.code, error.field) != ("out_of_range", "loss.output"):
                raise
            cost = self._bind(_stand_ins(outputs, 0.5), targets, wishes, CPU).cost
        sent_back = sum(outputs[name].nbytes for name in self.predictions.values()) if wishes.grad else 0
        return Cost(cost.memory + sent_back, cost.work, max(cost.reply - sent_back, 0))

    def row_axes(self, outputs: Mapping[str, tuple[int, ...]], targets: Targets) -> dict[str, int]:
        shapes = {name: outputs[output] for name, output in self.predictions.items()}
        shapes |= {name: values(tensor).shape for name, tensor in targets.items()}
        self._check_names(targets)
        with self._blamed():
            ordered = {name: shapes[name] for name in self.loss.inputs if name in shapes}
            axes = self.loss.layout(self.params, ordered).row_axes
        if any(axes.get(name) != 0 for name in self.predictions):
            problem = f"{self.loss.name} does not take the rows as its first axis, so it cannot train in batches"
            raise InvalidError(problem, "batch_size", "param")
        return {name: axis for name, axis in axes.items() if name in targets}

    def score(self, outputs: Mapping[str, Tensor], targets: Targets, wishes: Wishes) -> Score:
        device = outputs[self.outputs[0]].device
        call = self._bind({name: to_numpy(outputs[name]) for name in self.outputs}, targets, wishes, device)
        with self._blamed():
            reply = answer(call)
        upstream = [(self.predictions[name], to_torch(grad, device)) for name, grad in reply.pop("grads").items()]
        score = Score(reply, upstream, [InputWarning(**notice) for notice in reply.pop("warnings")])
        if self._averaged_here:
            _average(score, to_torch(reply["outputs"]["loss"]), wishes)
        if wishes.metrics:
            share = accuracy(call, next(iter(self.predictions)))
            reply["metrics"] = {} if share is None else {"accuracy": share}
        return score

    def _bind(self, outputs: Mapping[str, Any], targets: Targets, wishes: Wishes, device: torch.device) -> Call:
        self._check_names(targets)
        predictions = {name: outputs[output] for name, output in self.predictions.items()}
        document = {
            "inputs": {**targets, **predictions},
            "params": self.given_params,
            "grad": list(predictions) if wishes.grad else False,
            "grad_outputs": None if self._averaged_here else wishes.grad_outputs,
            "dtype": str(next(iter(predictions.values())).dtype),
            "row_totals": wishes.row_totals,
        }
        with self._blamed():
            return bind(self.loss, document, self.limits, str(device))

    def _check_names(self, targets: Targets) -> None:
        wanted = {name: each for name, each in self.loss.inputs.items() if name not in self.predictions}
        for name in targets:
            if name not in wanted:
                problem = "is the network's output" if name in self.predictions else "is unknown"
                message = f"targets.{clip(name)} {problem} for {self.loss.name}; {suggest(name, wanted)}"
                raise InvalidError(message, f"targets.{name}", "input")
        for name, declared in wanted.items():
            if declared.required and name not in targets:
                raise InvalidError(f"targets.{name} is required by {self.loss.name}", f"targets.{name}", "input")

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        """Point the loss's errors at the fields of the network's request."""
        try:
            yield
        except LossdError as error:
            section, _, name = (error.field or "").partition(".")
            if section == "params":
                error.field = f"loss.{error.field}"
            elif section == "inputs" and name in self.predictions:
                message = f"{name} of {self.loss.name} is the network's {clip(self.predictions[name])}, and {error}"
                raise type(error)(message, "loss.output", error.code) from None
            elif section == "inputs":
                error.field = f"targets.{name}"
            raise


@dataclass(frozen=True)
class _OwnLoss:
    """An output that is a loss already, as in an ONNX model that ends in a loss operator."""

    output: str
    per_row = False

    @property
    def outputs(self) -> list[str]:
        return [self.output]

    def price(self, outputs: Mapping[str, Spec], targets: Targets, wishes: Wishes) -> Cost:
        _require_floats(self.output, outputs[self.output])
        if targets or wishes.row_totals:
            fault = "targets" if targets else "row_totals"
            fix = "send its labels as inputs, or give loss.name"
            raise InvalidError(f"{clip(self.output)} is a loss already, and takes no {fault}; {fix}", fault, "input")
        return Cost()

    def row_axes(self, outputs: Mapping[str, tuple[int, ...]], targets: Targets) -> dict[str, int]:
        return {}

    def score(self, outputs: Mapping[str, Tensor], targets: Targets, wishes: Wishes) -> Score:
        losses = outputs[self.output].detach()
        upstream = [(self.output, torch.ones_like(losses))] if wishes.grad else []
        score = Score({"outputs": {}, "metrics": {}}, upstream)
        _average(score, losses, wishes)
        score.warnings = score.warnings or not_finite(score.reply["outputs"])
        return score


def _average(score: Score, losses: Tensor, wishes: Wishes) -> None:
    """Turn a score of the sum of `losses` into one of their mean."""
    given = given_upstream(wishes.grad_outputs, wishes.grad, ["loss"])
    factor = float(read_upstream("loss", given["loss"], (), torch.float64)) if given else 1
    score.reply["outputs"]["loss"] = to_numpy(losses.mean(dtype=torch.float64).to(losses.dtype))
    score.upstream = [(name, grad * (factor / max(losses.numel(), 1))) for name, grad in score.upstream]
    if not losses.numel():
        score.warnings.append(InputWarning("empty_mean", "the mean is over no rows, so it is nan"))


def _stand_ins(specs: Mapping[str, Spec], value: float) -> dict[str, Array]:
    """Arrays that take no memory, for outputs that do not exist yet."""
    return {
        name: np.broadcast_to(np.array(value, NUMPY_DTYPES[spec.dtype]), spec.shape) for name, spec in specs.items()
    }


def _require_floats(name: str, spec: Spec) -> None:
    if not spec.dtype.is_floating_point:
        raise DTypeError(f"the output {clip(name)} is {type_name(spec.dtype)}, but a loss needs floats", "loss.output")


def _predictions(graph: Graph, loss: Loss, output: str | dict[str, str] | None) -> dict[str, str]:
    able = [name for name, each in loss.inputs.items() if each.role.kind in (Kind.PREDICTION, Kind.TARGET)]
    first = next(name for name in able if loss.inputs[name].role.kind is Kind.PREDICTION)
    if not output and len(graph.outputs) > 1:
        problem = f"the network has several outputs, so loss.output must name one; {suggest('', graph.outputs)}"
        raise InvalidError(problem, "loss.output", "param")
    chosen = output if output and isinstance(output, dict) else {first: output or next(iter(graph.outputs))}
    for name, value in chosen.items():
        if name not in able:
            problem = f"{clip(name)} is not an input of {loss.name} that a network can give; {suggest(name, able)}"
            raise InvalidError(problem, "loss.output", "param")
        _check_output(graph, str(value))
    return {name: str(chosen[name]) for name in able if name in chosen}


def _own_loss_output(graph: Graph, output: str | dict[str, str] | None, params: Mapping[str, Any]) -> str:
    scalars = [name for name, port in graph.outputs.items() if port.shape == ()]
    output = output or (scalars[0] if len(scalars) == 1 else None)
    if params or not isinstance(output, str):
        raise InvalidError('the network has no loss; give one, as in "loss": {"name": "mse_loss"}', "loss", "param")
    _check_output(graph, output)
    return output


def _check_output(graph: Graph, name: str) -> None:
    if name not in graph.outputs and not any(name and name in node.outputs for node in graph.nodes):
        problem = f"the network has no output {clip(name)}; {suggest(name, graph.outputs)}"
        raise InvalidError(problem, "loss.output", "param")
