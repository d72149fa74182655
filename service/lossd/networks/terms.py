"""One loss on a network's outputs. It runs as any other call of that loss does, checks and warnings included."""

import math
from collections.abc import Iterator, Mapping, Sequence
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
from lossd.networks.classifiers import labels_for_positions, positions_are_due
from lossd.networks.loss_choice import LossChoice
from lossd.networks.metrics import count_correct
from lossd.networks.operators import Spec
from lossd.networks.operators.spec import type_name
from lossd.networks.output_choice import Fields, loss_output, prediction_outputs
from lossd.networks.passes import Upstream, given_upstream, not_finite, read_upstream
from lossd.networks.stored import Structure
from lossd.spec import InputWarning, Option, Terms
from lossd.spec.declaration import Loss
from lossd.validation import parse
from lossd_client.errors import DTypeError, InvalidError, LossdError, NotFoundError, clip, suggest
from lossd_client.wire.dtypes import Array
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import WireTensor, values

Targets = Mapping[str, WireTensor]


@dataclass(frozen=True)
class LossOptions:
    grad: bool = False
    grad_outputs: Mapping[str, WireTensor] | None = None
    dtype: str | None = None  # only a request's own rounds the targets
    row_totals: bool = False
    metrics: bool = False

    def scalar_upstream(self) -> float:
        given = given_upstream(self.grad_outputs, self.grad, ["loss"])
        return float(read_upstream("loss", given["loss"], (), torch.float64)) if given else 1.0


@dataclass
class LossResult:
    reply: Document  # outputs, and perhaps totals, metrics and terms
    upstream: Upstream  # the loss's gradient by the network's outputs
    warnings: list[InputWarning] = field(default_factory=list)


class ObjectiveTerm(Protocol):
    @property
    def name(self) -> str | None: ...

    @property
    def outputs(self) -> list[str]:
        """The values of the network that it reads."""

    @property
    def unreduced(self) -> bool: ...

    def price(self, outputs: Mapping[str, Spec], targets: Targets, options: LossOptions) -> Cost:
        """Check all that can be checked before the network has run."""

    def row_axes(self, outputs: Mapping[str, tuple[int, ...]], targets: Targets) -> dict[str, int]:
        """The targets that have an entry for each row, and along which axis."""

    def compute(self, outputs: Mapping[str, Tensor], targets: Targets, options: LossOptions) -> LossResult: ...


def make_term(structure: Structure, choice: LossChoice, at: Fields, limits: Limits) -> ObjectiveTerm:
    if choice.name is None:
        return _OutputAsLoss(loss_output(structure, choice, at), at)
    try:
        loss = find(choice.name)
    except NotFoundError as error:
        raise NotFoundError(str(error), f"{at.loss}.name") from None
    if loss.outputs[0] != "loss":
        raise InvalidError(f"{choice.name} is not a loss; use it as a layer", f"{at.loss}.name", "param")
    params = vars(parse(params_model(loss), choice.params, f"{at.loss}.params"))
    predictions = prediction_outputs(structure, loss, choice.output, at)
    classes = structure.classes.get(predictions.get(loss.prediction, ""), [])
    return _NamedLoss(loss, choice.params, params, predictions, classes, at, limits)


@dataclass(frozen=True)
class _NamedLoss:
    loss: Loss
    given_params: Mapping[str, Any]
    params: Mapping[str, Any]
    predictions: dict[str, str]  # the network's value for each of these inputs of the loss
    classes: Sequence[Any]  # the model's own labels for the prediction's columns, if it has any
    at: Fields
    limits: Limits

    @property
    def name(self) -> str:
        return self.loss.name

    @property
    def outputs(self) -> list[str]:
        return list(dict.fromkeys(self.predictions.values()))

    @property
    def unreduced(self) -> bool:
        return self.loss.option(Option.REDUCTION, self.params, "mean") in ("none", None)

    @property
    def _has_reduction(self) -> bool:
        return Option.REDUCTION in self.loss.option_names

    def price(self, outputs: Mapping[str, Spec], targets: Targets, options: LossOptions) -> Cost:
        specs = {name: outputs[name] for name in self.outputs}
        for name, spec in specs.items():
            _require_floats(name, spec, self.at)
        # NaN passes the checks of a prediction's values, except where a framework insists on a probability.
        try:
            with np.errstate(invalid="ignore"):
                cost = self._bind(_stand_ins(specs, math.nan), targets, options, CPU).cost
        except InvalidError as error:
            if (error.code, error.field) != ("out_of_range", f"{self.at.loss}.output"):
                raise
            cost = self._bind(_stand_ins(specs, 0.5), targets, options, CPU).cost
        sent_back = sum(specs[name].nbytes for name in self.predictions.values()) if options.grad else 0
        return Cost(cost.memory + sent_back, cost.work, max(cost.reply - sent_back, 0))

    def row_axes(self, outputs: Mapping[str, tuple[int, ...]], targets: Targets) -> dict[str, int]:
        shapes = {name: outputs[output] for name, output in self.predictions.items()}
        shapes |= {name: values(tensor).shape for name, tensor in targets.items()}
        self._check_names(targets)
        with self._request_fields_in_errors():
            ordered = {name: shapes[name] for name in self.loss.inputs if name in shapes}
            axes = self.loss.layout(self.params, ordered).row_axes
        if any(axes.get(name) != 0 for name in self.predictions):
            problem = f"{self.name} does not take the rows as its first axis, so it cannot train in batches"
            raise InvalidError(problem, "batch_size", "param")
        return {name: axis for name, axis in axes.items() if name in targets}

    def compute(self, outputs: Mapping[str, Tensor], targets: Targets, options: LossOptions) -> LossResult:
        first = outputs[self.outputs[0]]
        call = self._bind({name: to_numpy(outputs[name]) for name in self.outputs}, targets, options, first.device)
        with self._request_fields_in_errors():
            reply = answer(call)
        upstream = [(self.predictions[name], to_torch(grad, first.device)) for name, grad in reply.pop("grads").items()]
        result = LossResult(reply, upstream, [InputWarning(**warning) for warning in reply.pop("warnings")])
        result.warnings += labels_for_positions(call, self.classes)
        if not self._has_reduction:
            _take_mean(result, to_torch(reply["outputs"]["loss"]), options)
        set_loss(result, reply["outputs"]["loss"], NUMPY_DTYPES[first.dtype])
        if options.metrics:
            counts = count_correct(call)
            reply["metrics"] = {"accuracy": counts["correct"] / counts["counted"]} if counts.get("counted") else {}
            if counts:
                reply["totals"] = reply.get("totals", {}) | counts
        return result

    def _bind(self, outputs: Mapping[str, Any], targets: Targets, options: LossOptions, device: torch.device) -> Call:
        self._check_names(targets)
        predictions = {name: outputs[output] for name, output in self.predictions.items()}
        document = {"inputs": {**targets, **predictions}, "params": self.given_params, "row_totals": options.row_totals}
        if options.grad:
            document["grad"] = list(predictions)
        if options.grad_outputs and self._has_reduction:
            document["grad_outputs"] = options.grad_outputs
        if options.dtype:
            document["dtype"] = options.dtype
        with self._request_fields_in_errors():
            return bind(self.loss, document, self.limits, str(device))

    def _check_names(self, targets: Targets) -> None:
        wanted = {name: each for name, each in self.loss.inputs.items() if name not in self.predictions}
        for name in targets:
            if name not in wanted:
                problem = "is the network's output" if name in self.predictions else "is unknown"
                message = f"{self.at.targets}.{clip(name)} {problem} for {self.name}; {suggest(name, wanted)}"
                raise InvalidError(message, f"{self.at.targets}.{name}", "input")
        for name, declared in wanted.items():
            if declared.required and name not in targets:
                path = f"{self.at.targets}.{name}"
                raise InvalidError(f"{path} is required by {self.name}", path, "input")

    @contextmanager
    def _request_fields_in_errors(self) -> Iterator[None]:
        """The loss's errors name its own inputs and params; the caller sent targets and a loss."""
        try:
            yield
        except LossdError as error:
            section, _, name = (error.field or "").partition(".")
            if section == "params":
                error.field = f"{self.at.loss}.{error.field}"
            elif section == "inputs" and name in self.predictions:
                message = f"{name} of {self.name} is the network's {clip(self.predictions[name])}, and {error}"
                raise type(error)(message, f"{self.at.loss}.output", error.code, error.index) from None
            elif section == "inputs":
                error.field = f"{self.at.targets}.{name}"
                if self.classes and error.code == "out_of_range":
                    error.args = (f"{error}; {positions_are_due(self.classes)}",)
            raise


@dataclass(frozen=True)
class _OutputAsLoss:
    """An output that is a loss already, as in an ONNX model that ends in a loss operator."""

    output: str
    at: Fields
    name = None
    unreduced = False

    @property
    def outputs(self) -> list[str]:
        return [self.output]

    def price(self, outputs: Mapping[str, Spec], targets: Targets, options: LossOptions) -> Cost:
        _require_floats(self.output, outputs[self.output], self.at)
        if targets or options.row_totals:
            fault = self.at.targets if targets else "row_totals"
            fix = f"send its labels as inputs, or give {self.at.loss}.name"
            raise InvalidError(f"{clip(self.output)} is a loss already, and takes no {fault}; {fix}", fault, "input")
        return Cost()

    def row_axes(self, outputs: Mapping[str, tuple[int, ...]], targets: Targets) -> dict[str, int]:
        return {}

    def compute(self, outputs: Mapping[str, Tensor], targets: Targets, options: LossOptions) -> LossResult:
        losses = outputs[self.output].detach()
        upstream = [(self.output, torch.ones_like(losses))] if options.grad else []
        result = LossResult({"outputs": {}, "metrics": {}}, upstream)
        _take_mean(result, losses, options)
        set_loss(result, result.reply["outputs"]["loss"], NUMPY_DTYPES[losses.dtype])
        return result


def set_loss(result: LossResult, loss: Array, dtype: np.dtype[Any]) -> None:
    """Round the loss to the network's type, and warn if it is not finite and nothing says why."""
    with np.errstate(over="ignore"):
        result.reply["outputs"]["loss"] = rounded = loss.astype(dtype, copy=False)
    if not any(warning.code in ("not_finite", "empty_mean") for warning in result.warnings):
        result.warnings += not_finite({"loss": rounded})


def _take_mean(result: LossResult, losses: Tensor, options: LossOptions) -> None:
    """Turn the result for the sum of `losses` into that for their mean."""
    factor = options.scalar_upstream() / max(losses.numel(), 1)
    result.reply["outputs"]["loss"] = to_numpy(Terms(losses, "mean").reduced())
    result.upstream = [(name, grad if grad is None else grad * factor) for name, grad in result.upstream]
    if not losses.numel():
        result.warnings.append(InputWarning("empty_mean", "the mean is over no rows, so it is nan"))


def _stand_ins(specs: Mapping[str, Spec], value: float) -> dict[str, Array]:
    """Arrays that take no memory, for outputs that do not exist yet."""
    return {
        name: np.broadcast_to(np.array(value, NUMPY_DTYPES[spec.dtype]), spec.shape) for name, spec in specs.items()
    }


def _require_floats(name: str, spec: Spec, at: Fields) -> None:
    if not spec.dtype.is_floating_point:
        problem = f"the output {clip(name)} is {type_name(spec.dtype)}, but a loss needs floats"
        raise DTypeError(problem, f"{at.loss}.output")
