"""`train`: optimizer steps on a private copy of a version's weights, stored as the next version if all went well."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossd.devices import to_numpy
from lossd.limits import STEP_WORK, Cost, checkpoint
from lossd.networks.objective import Score, Targets, Wishes, choose_objective
from lossd.networks.optimizers import State, read_optimizer
from lossd.networks.passes import Pass, Trace, closing
from lossd.networks.requests import TrainRequest
from lossd.networks.stored import StoredNetwork, elements_of
from lossd.spec import InputWarning
from lossd.validation import parse, read_tensors
from lossd_client.errors import InvalidError, LossdError, clip
from lossd_client.wire.dtypes import Array
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import UntypedTensor, values

_WISHES = Wishes(grad=True)
_UPDATE_WORK = 100  # for each element of a parameter
_UPDATE_OPERATIONS = 3  # on the scale of STEP_WORK, for each parameter
_DROPOUT, _SHUFFLING = 0, 1  # two streams of random numbers from one seed


def read_train_request(document: Mapping[str, Any]) -> TrainRequest:
    return parse(TrainRequest, read_tensors(document) | {"optimizer": read_optimizer(document.get("optimizer"))})


class Training:
    """Making one checks and prices the call; `run` trains.

    All that is random follows from the seed and the version's count of steps, so two calls equal one long one.
    """

    def __init__(self, network: StoredNetwork, request: TrainRequest, default_device: str) -> None:
        self._network, self._request = network, request
        self._objective = choose_objective(network.graph, network.structure.loss, request.loss, network.limits)
        self._pass = Pass.of(network, request)
        self._check_choices()
        self._targets = {name: tensor for name, tensor in request.targets.items() if tensor is not None}
        self._rows, self._row_inputs = self._find_rows()
        self._batch_size = min(request.batch_size or self._rows, self._rows)
        self._whole = self._batch_size == self._rows
        self._row_axes = {} if self._whole else self._find_row_axes()
        self._starts = range(0, self._rows, self._batch_size)
        self.cost = self._price()
        network.limits.admit(self.cost)
        self._device = self._pass.place(self.cost, default_device)
        self._seed = network.structure.seed if request.seed is None else request.seed

    def run(self) -> Document:
        network, request, device = self._network, self._request, self._device
        before, optimizer = network.manifest, request.optimizer
        for start in self._starts[1:-1]:  # a wrong label should not wait its turn
            checkpoint()
            self._price_batch(start)
        stored = network.weights(device)
        weights = {**stored, **{name: stored[name].clone() for name in self._pass.grad}}
        state: State = network.optimizer_state(device) if before.optimizer == optimizer.name else {}
        warnings: dict[str, InputWarning] = {}
        if before.optimizer not in (None, optimizer.name):
            message = f"{optimizer.name} starts afresh, as this version was trained with {before.optimizer}"
            warnings["optimizer_changed"] = InputWarning("optimizer_changed", message)

        losses: list[float] = []
        for rows in self._schedule():
            checkpoint()
            score = self._step(weights, state, rows, len(losses))
            losses.append(float(score.reply["outputs"]["loss"]))
            warnings = {notice.code: notice for notice in score.warnings} | warnings
        changed = {name: tensor for name, tensor in weights.items() if tensor is not stored[name]}
        for name, tensor in (changed | state).items():
            if not tensor.isfinite().all():
                raise _diverged(f"{clip(name)} is no longer finite; lower lr")

        counts: dict[str, Any] = {"steps": before.steps + len(losses), "epochs": before.epochs + request.epochs}
        manifest = replace(before, made_by="train", optimizer=optimizer.name, **counts)
        version = network.write_next(manifest, {"weights": _arrays(weights), "optimizer": _arrays(state)})
        return {"losses": losses, **closing(version.number, device, list(warnings.values()))}

    def _step(self, weights: dict[str, Tensor], state: State, rows: Array, done: int) -> Score:
        inputs, targets = self._batch(rows)
        plan = self._pass.plan(self._objective.outputs, inputs)
        seed = int(self._random(_DROPOUT, self._network.manifest.steps + done).integers(2**63))
        trace = Trace.of(plan, weights | inputs, self._pass.grad, self._device, seed)
        score = self._objective.score(trace.result.outputs, targets, _WISHES)
        if not math.isfinite(loss := float(score.reply["outputs"]["loss"])):
            causes = [notice.message for notice in score.warnings if notice.code == "empty_mean"]
            causes.append("lower lr" if done else "look for NaN or infinity in the inputs, targets and weights")
            raise _diverged(f"the loss of step {done + 1} is {loss}; {causes[0]}")
        grads = trace.backward(score.upstream)
        try:
            self._request.optimizer.step(weights, grads, state)
        except RuntimeError as error:
            if "without overflow" not in str(error):
                raise
            raise _diverged("a step is too large for the weights' type; lower lr") from None
        weights |= trace.result.buffers
        return score

    def _schedule(self) -> Iterator[Array]:
        """The rows of each step."""
        first = self._network.manifest.epochs
        order = np.arange(self._rows)
        for epoch in range(first, first + self._request.epochs):
            if self._request.shuffle:
                order = self._random(_SHUFFLING, epoch).permutation(self._rows)
            for start in self._starts:
                yield order[start : start + self._batch_size]

    def _random(self, stream: int, position: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(stream, position)))

    def _batch_inputs(self, rows: Array) -> dict[str, Tensor]:
        inputs, index = self._pass.inputs, torch.from_numpy(rows)
        return inputs if self._whole else inputs | {name: inputs[name][index] for name in self._row_inputs}

    def _batch(self, rows: Array) -> tuple[dict[str, Tensor], Targets]:
        targets = dict(self._targets)
        for name, axis in self._row_axes.items():
            part = values(targets[name]).take(rows, axis)
            targets[name] = UntypedTensor(part) if isinstance(targets[name], UntypedTensor) else part
        return self._batch_inputs(rows), targets

    def _check_choices(self) -> None:
        parameters = self._network.graph.parameters
        if not self._pass.grad:
            cause = "grad names no parameter" if parameters else "the network has no parameters"
            raise InvalidError(f"there is nothing to train: {cause}", "grad", "grad")
        for name in self._pass.grad:
            if name not in parameters:
                raise InvalidError(f"{clip(name)} is an input, but only parameters are trained", "grad", "grad")
        if self._objective.per_row:
            raise InvalidError("training needs one loss a step; use mean or sum", "loss.params.reduction", "param")

    def _find_rows(self) -> tuple[int, list[str]]:
        """How many rows there are, and the inputs that have them: those whose first axis is of open length."""
        inputs, ports = self._pass.inputs, self._network.graph.inputs
        names = [name for name, tensor in inputs.items() if tensor.dim() and name in ports]
        names = [name for name in names if not isinstance((ports[name].shape or [None])[0], int)] or names
        rows = len(inputs[names[0]]) if names else 1
        if not rows:
            raise InvalidError(f"{clip(names[0])} has no rows to train on", f"inputs.{names[0]}", "shape")
        for name in names if self._request.batch_size else ():
            if len(inputs[name]) != rows:
                problem = f"{clip(name)} has {len(inputs[name])} rows, but {clip(names[0])} has {rows}"
                raise InvalidError(problem, f"inputs.{name}", "shape")
        return rows, names

    def _find_row_axes(self) -> dict[str, int]:
        with self._in_batch(0):
            plan = self._pass.plan(self._objective.outputs, self._batch_inputs(np.arange(self._batch_size)))
        shapes = {name: (self._rows, *spec.shape[1:]) for name, spec in plan.outputs.items()}
        return self._objective.row_axes(shapes, self._targets)

    def _price(self) -> Cost:
        """Memory as for one step, and work as for all. The last batch is checked too, as it may be smaller."""
        step = self._price_batch(0)
        if not self._whole:
            self._price_batch(self._starts[-1])
        trained = [self._network.graph.parameters[name] for name in self._pass.grad]
        update = sum(_UPDATE_OPERATIONS * STEP_WORK + _UPDATE_WORK * elements_of(port) for port in trained)
        # The trained copy and its update, and the optimizer's state both as it is read and as it changes.
        copies = (2 + 2 * self._request.optimizer.copies) * self._pass.gradient_bytes()
        batch = sum(tensor.nbytes for tensor in self._pass.inputs.values()) * self._batch_size / self._rows
        steps = self._request.epochs * len(self._starts)
        return Cost(step.memory + copies + batch + 16 * self._rows, steps * (step.work + update), 8 * steps)

    def _price_batch(self, start: int) -> Cost:
        inputs, targets = self._batch(np.arange(start, min(start + self._batch_size, self._rows)))
        with self._in_batch(start):
            plan = self._pass.plan(self._objective.outputs, inputs)
            return plan.cost + self._objective.price(plan.outputs, targets, _WISHES)

    @contextmanager
    def _in_batch(self, start: int) -> Iterator[None]:
        try:
            yield
        except LossdError as error:
            if self._whole:
                raise
            raise type(error)(f"in the batch that starts at row {start}, {error}", error.field, error.code) from None


def _arrays(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    return {name: to_numpy(tensor) for name, tensor in tensors.items()}


def _diverged(cause: str) -> InvalidError:
    return InvalidError(f"training diverged, and nothing was stored: {cause}", code="diverged")
