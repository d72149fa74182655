"""`train`: optimizer steps on a private copy of a version's weights, stored as the next version if all went well."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossd.devices import CPU, to_numpy
from lossd.limits import STEP_WORK, Cost, checkpoint
from lossd.networks.graph import elements_of, holds_floats, type_of
from lossd.networks.layers import widest
from lossd.networks.objective import Objective
from lossd.networks.optimizers import State, read_optimizer
from lossd.networks.passes import ForwardPass, Pass
from lossd.networks.requests import TrainRequest, read_loss_request
from lossd.networks.stored import StoredNetwork
from lossd.networks.terms import LossOptions, LossResult, Targets
from lossd.spec import InputWarning
from lossd_client.errors import InvalidError, LossdError, clip
from lossd_client.wire.dtypes import DTYPES, Array
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import UntypedTensor, WireTensor, values

_UPDATE_WORK = 100  # for each element of a parameter
_UPDATE_OPERATIONS = 3  # on the scale of STEP_WORK, for each parameter
_DROPOUT, _SHUFFLING = 0, 1  # two streams of random numbers from one seed


def read_train_request(document: Mapping[str, Any]) -> TrainRequest:
    return read_loss_request(TrainRequest, {**document, "optimizer": read_optimizer(document.get("optimizer"))})


class Training:
    """Making one checks and prices the call; `run` trains.

    Updates go to master weights of float32 at least, since 16 bits would round most of them away. A version keeps
    those, and all that is random follows from the seed and its count of steps, so two calls equal one long one.
    """

    def __init__(self, network: StoredNetwork, request: TrainRequest, default_device: str) -> None:
        self._network, self._request = network, request
        self._objective = Objective.of(network.structure, request.loss, network.limits)
        self._targets = self._objective.targets_by_term(request.targets)
        self._options = LossOptions(grad=True, dtype=request.dtype)
        own = {type_of(port, network.manifest.dtype) for port in network.ports.values() if holds_floats(port)}
        halves = any(DTYPES[name].itemsize == 2 for name in own)
        self._pass = Pass.of(network, request, widest({*own, "float32"}) if halves else None)
        self._check_choices()
        self._rows, self._row_inputs = self._find_rows()
        self._batch_size = min(request.batch_size or self._rows, self._rows)
        self._whole = self._batch_size == self._rows
        with self._in_batch(0):
            plan = self._pass.plan(self._objective.outputs, self._batch_inputs(np.arange(self._batch_size)))
        shapes = {name: (self._rows, *spec.shape[1:]) for name, spec in plan.outputs.items()}
        pairs = zip(self._objective.terms, self._targets, strict=True)
        self._row_axes = [{} if self._whole else term.row_axes(shapes, targets) for term, targets in pairs]
        self._starts = range(0, self._rows, self._batch_size)
        self._trained = [name for name in self._pass.grad if name in plan.sources]
        self._warnings = (
            self._pass.warnings + self._pass.check_mode(plan, shuffled=request.shuffle) + self._check_reached()
        )
        self.cost = self._price()
        network.limits.admit(self.cost)
        self._device = self._pass.place(self.cost, default_device)
        self._seed = network.structure.seed if request.seed is None else request.seed

    def run(self) -> Document:
        network, request = self._network, self._request
        before, optimizer = network.manifest, request.optimizer
        for start in self._starts[1:-1]:  # a wrong label in a late batch fails before any step is taken
            checkpoint()
            self._price_batch(start)
        stored = network.weights(self._device)
        weights = self._master_weights(stored)
        state = self._optimizer_state(weights) if before.optimizer == optimizer.name else {}
        warnings = list(self._warnings)
        if before.optimizer not in (None, optimizer.name):
            message = f"{optimizer.name} starts afresh, as this version was trained with {before.optimizer}"
            warnings.append(InputWarning("optimizer_changed", message))

        losses: list[float] = []
        first_warnings: dict[str, InputWarning] = {}
        for rows in self._schedule():
            checkpoint()
            result = self._step(weights, state, rows, len(losses))
            losses.append(float(result.reply["outputs"]["loss"]))
            first_warnings = {warning.code: warning for warning in result.warnings} | first_warnings

        counts: dict[str, Any] = {"steps": before.steps + len(losses), "epochs": before.epochs + request.epochs}
        manifest = replace(before, made_by="train", optimizer=optimizer.name, **counts)
        version = network.write_next(manifest, _blobs(stored, weights, state))
        shown = [warning._asdict() for warning in (*warnings, *first_warnings.values())]
        return {"losses": losses, "version": version.number, "device": str(self._device), "warnings": shown}

    def _master_weights(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The trained ones are copies, which the optimizer may write to."""
        weights = {**stored, **self._network.read_tensors("master", self._device)}
        least = torch.float64 if self._pass.dtype == "float64" else torch.float32
        for name in self._trained:
            weights[name] = weights[name].to(torch.promote_types(weights[name].dtype, least), copy=True)
        return weights

    def _optimizer_state(self, weights: Mapping[str, Tensor]) -> State:
        """A copy, in the master weights' type. Step counts stay on the CPU, where torch wants them."""
        state = {}
        for key, tensor in self._network.read_tensors("optimizer", CPU).items():
            slot, _, name = key.partition("/")
            state[key] = tensor.to(weights[name] if slot != "step" and name in self._trained else tensor, copy=True)
        return state

    def _step(self, weights: dict[str, Tensor], state: State, rows: Array, done: int) -> LossResult:
        inputs, targets = self._batch(rows)
        plan = self._pass.plan(self._objective.outputs, inputs)
        seed = int(self._random(_DROPOUT, self._network.manifest.steps + done).integers(2**63))
        trace = ForwardPass.of(plan, weights | inputs, self._trained, self._device, seed)
        result = self._objective.compute(trace.result.outputs, targets, self._options)
        if result.reply["outputs"]["loss"].ndim:
            raise InvalidError("training needs one loss a step, but these options give several", "loss.params", "param")
        if not math.isfinite(loss := float(result.reply["outputs"]["loss"])):
            causes = [warning.message for warning in result.warnings if warning.code == "empty_mean"]
            causes.append("lower lr" if done else "look for NaN or infinity in the inputs, targets and weights")
            raise _diverged(f"the loss of step {done + 1} is {loss}; {causes[0]}")
        grads = trace.gradients(result.upstream)
        try:
            self._request.optimizer.step(weights, grads, state)
        except RuntimeError as error:
            if "without overflow" not in str(error):
                raise
            raise _diverged("a step is too large for the weights' type; lower lr") from None
        weights |= trace.result.buffers
        return result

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

    def _batch(self, rows: Array) -> tuple[dict[str, Tensor], list[Targets]]:
        return self._batch_inputs(rows), [
            {**targets, **{name: _take(targets[name], rows, axis) for name, axis in axes.items()}}
            for targets, axes in zip(self._targets, self._row_axes, strict=True)
        ]

    def _check_choices(self) -> None:
        parameters = self._network.graph.parameters
        if not self._pass.grad:
            cause = "grad names no parameter" if parameters else "the network has no parameters"
            raise InvalidError(f"there is nothing to train: {cause}", "grad", "grad")
        for name in self._pass.grad:
            if name not in parameters:
                raise InvalidError(f"{clip(name)} is an input, but only parameters are trained", "grad", "grad")
        if self._objective.terms[0].unreduced:
            raise InvalidError("training needs one loss a step; use mean or sum", "loss.params.reduction", "param")
        if self._request.shuffle and self._request.batch_size is None:
            raise InvalidError(
                "shuffle has no effect without a batch_size, as each step takes every row", "shuffle", "param"
            )

    def _check_reached(self) -> list[InputWarning]:
        """As in torch, a parameter that the loss does not depend on is not stepped, and does not decay."""
        trained = set(self._trained)
        unused = [name for name in self._pass.grad if name not in trained]
        if not unused:
            return []
        message = f"the loss does not depend on {clip(unused[0])}" + f" or {len(unused) - 1} more" * (len(unused) > 1)
        if not trained:
            raise InvalidError(f"there is nothing to train: {message}", "grad", "grad")
        return [InputWarning("no_effect", f"{message}; such parameters stay as they are")]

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

    def _price(self) -> Cost:
        """Memory as for one step, and work as for all. The last batch is checked too, as it may be smaller."""
        step = self._price_batch(0)
        if not self._whole:
            self._price_batch(self._starts[-1])
        trained = [self._network.graph.parameters[name] for name in self._trained]
        update = sum(_UPDATE_OPERATIONS * STEP_WORK + _UPDATE_WORK * elements_of(port) for port in trained)
        # The trained copy and its update, and the optimizer's state both as it is read and as it changes.
        master_bytes = max(self._pass.gradient_bytes(), 4 * sum(map(elements_of, trained)))
        copies = (2 + 2 * self._request.optimizer.copies) * master_bytes
        batch = sum(tensor.nbytes for tensor in self._pass.inputs.values()) * self._batch_size / self._rows
        steps = self._request.epochs * len(self._starts)
        return Cost(step.memory + copies + batch + 16 * self._rows, steps * (step.work + update), 8 * steps)

    def _price_batch(self, start: int) -> Cost:
        inputs, targets = self._batch(np.arange(start, min(start + self._batch_size, self._rows)))
        with self._in_batch(start):
            plan = self._pass.plan(self._objective.outputs, inputs)
            return plan.cost + self._objective.price(plan.outputs, targets, self._options)

    @contextmanager
    def _in_batch(self, start: int) -> Iterator[None]:
        try:
            yield
        except LossdError as error:
            if self._whole:
                raise
            raise type(error)(f"in the batch that starts at row {start}, {error}", error.field, error.code) from None


def _take(tensor: WireTensor, rows: Array, axis: int) -> WireTensor:
    part = values(tensor).take(rows, axis)
    return UntypedTensor(part) if isinstance(tensor, UntypedTensor) else part


def _blobs(stored: Mapping[str, Tensor], master: Mapping[str, Tensor], state: State) -> dict[str, dict[str, Array]]:
    """The weights in the network's own types, the optimizer's state, and the master weights that are wider."""
    weights = {name: tensor.to(stored[name].dtype) for name, tensor in master.items()}
    for name, tensor in (weights | state).items():
        if tensor is not stored.get(name) and not tensor.isfinite().all():
            raise _diverged(f"{clip(name)} is no longer finite; lower lr")
    blobs = {"weights": weights, "optimizer": state}
    if wider := {name: tensor for name, tensor in master.items() if tensor is not weights[name]}:
        blobs["master"] = wider
    return {role: {name: to_numpy(tensor) for name, tensor in tensors.items()} for role, tensors in blobs.items()}


def _diverged(cause: str) -> InvalidError:
    return InvalidError(f"training diverged, and nothing was stored: {cause}", code="diverged")
