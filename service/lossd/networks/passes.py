"""One pass through a network, forward and perhaps back; and `forward`, which is no more than that."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossd import devices
from lossd.devices import NUMPY_DTYPES, to_numpy, to_torch
from lossd.engine.task import Task
from lossd.limits import Cost
from lossd.networks.execution import ExecutionPlan, RunResult
from lossd.networks.requests import ForwardRequest, RunRequest
from lossd.networks.stored import StoredNetwork, bytes_of, holds_floats, type_of
from lossd.spec import InputWarning
from lossd.validation import parse, read_tensors
from lossd_client.errors import InvalidError, clip, suggest
from lossd_client.wire.dtypes import DTYPES, Array
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import WireTensor, convert, values


@dataclass(frozen=True)
class Pass:
    """A request's inputs and options, checked against a network."""

    network: StoredNetwork
    request: RunRequest
    inputs: dict[str, Tensor]  # on the CPU
    grad: tuple[str, ...]
    dtype: torch.dtype | None  # of every float, if not what the graph declares

    @classmethod
    def of(cls, network: StoredNetwork, request: RunRequest) -> "Pass":
        dtype = request.dtype or network.manifest.dtype
        inputs = {}
        for name, tensor in request.inputs.items():
            if tensor is not None:
                array = values(tensor)
                if port := network.graph.inputs.get(name):  # planning refuses the others
                    array = convert(array, DTYPES[type_of(port, dtype)], f"inputs.{name}")
                inputs[name] = to_torch(array)
        return cls(
            network, request, inputs, _differentiated(network, request.grad), getattr(torch, dtype) if dtype else None
        )

    def plan(self, outputs: Sequence[str] | None, inputs: Mapping[str, Tensor] | None = None) -> ExecutionPlan:
        """For all the inputs, or for a batch of them. A plan that is over the limits is refused."""
        plan = self.network.executor.plan(
            self.inputs if inputs is None else inputs,
            training=self.request.training,
            gradients=bool(self.grad),
            outputs=outputs,
            dtype=self.dtype,
        )
        self.network.limits.admit(plan.cost)
        return plan

    def place(self, cost: Cost, default: str) -> torch.device:
        copied = sum(tensor.nbytes for tensor in self.inputs.values()) + cost.reply
        return devices.choose(self.request.device or default, cost.work, copied)

    def gradient_bytes(self) -> int:
        parameters, float_type = self.network.graph.parameters, self.request.dtype or self.network.manifest.dtype
        return sum(
            bytes_of(parameters[name], float_type) if name in parameters else self.inputs[name].nbytes
            for name in self.grad
        )

    def run(self, plan: ExecutionPlan, weights: Mapping[str, Tensor], device: torch.device) -> "Trace":
        """Run on all the inputs, so that gradients come in the type that the call computes in."""
        tensors = {**weights, **self.inputs}
        tensors |= {name: tensors[name].to(device, self.dtype) for name in self.grad}
        seed = secrets.randbits(63) if self.request.seed is None else self.request.seed
        return Trace.of(plan, tensors, self.grad, device, seed)


@dataclass(frozen=True)
class Trace:
    """A forward pass that has run. Its leaves are its own, so no two threads ever share a gradient."""

    result: RunResult
    leaves: dict[str, Tensor]

    @classmethod
    def of(
        cls, plan: ExecutionPlan, tensors: Mapping[str, Tensor], grad: Sequence[str], device: torch.device, seed: int
    ) -> "Trace":
        leaves = {name: tensors[name].detach().requires_grad_() for name in grad}
        generator = (
            torch.Generator(device).manual_seed(seed) if any(step.operation.random for step in plan.steps) else None
        )
        with torch.set_grad_enabled(bool(grad)):
            return cls(plan.run({**tensors, **leaves}, device, generator), leaves)

    def backward(self, upstream: Sequence[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """The gradients of the leaves that these outputs depend on."""
        outputs = self.result.outputs
        reached = [(outputs[name], grad) for name, grad in upstream if outputs[name].requires_grad]
        if not reached:
            return {}
        # Given upstream gradients instead of scalars, autograd would import sympy, which takes seconds.
        with torch.enable_grad():
            roots = [(output * grad.to(output.device, output.dtype)).sum() for output, grad in reached]
        grads = torch.autograd.grad(roots, list(self.leaves.values()), allow_unused=True)
        return {name: grad for name, grad in zip(self.leaves, grads, strict=True) if grad is not None}

    def gradients(self, upstream: Sequence[tuple[str, Tensor]]) -> dict[str, Array]:
        """The gradient of every leaf, which is zero where the outputs do not depend on it."""
        grads = self.backward(upstream)
        return {
            name: to_numpy(grads[name].contiguous() if name in grads else torch.zeros_like(leaf))
            for name, leaf in self.leaves.items()
        }


def forward(network: StoredNetwork, document: Mapping[str, Any], default_device: str) -> Task:
    request = parse(ForwardRequest, read_tensors(document))
    call = Pass.of(network, request)
    plan = call.plan(request.outputs)
    upstream = _upstream(plan, request)
    cost = plan.cost + Cost(reply=sum(spec.nbytes for spec in plan.outputs.values()) + call.gradient_bytes())
    network.limits.admit(cost)
    device = call.place(cost, default_device)
    weights = network.weights(device)

    def run() -> Document:
        trace = call.run(plan, weights, device)
        outputs = {name: to_numpy(tensor) for name, tensor in trace.result.outputs.items()}
        grads = trace.gradients(upstream)
        warnings = not_finite(outputs) or not_finite(grads, "the gradient of ")
        return {"outputs": outputs, "grads": grads, **closing(network.version.number, device, warnings)}

    return Task(cost, run)


def closing(version: int, device: torch.device, warnings: Sequence[InputWarning]) -> Document:
    """The fields that end every reply of a run."""
    return {"version": version, "device": str(device), "warnings": [notice._asdict() for notice in warnings]}


def not_finite(arrays: Mapping[str, Array], title: str = "") -> list[InputWarning]:
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            cause = "look for NaN, infinity or very large numbers in the inputs and weights"
            return [InputWarning("not_finite", f"{title}{clip(name)} is not finite; {cause}")]
    return []


def read_upstream(name: str, tensor: WireTensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    array, field = values(tensor), f"grad_outputs.{name}"
    if array.shape != shape:
        problem = f"{clip(field)} has shape {list(array.shape)}, but {clip(name)} has shape {list(shape)}"
        raise InvalidError(problem, field, "shape")
    return to_torch(convert(array, NUMPY_DTYPES[dtype], field))


def given_upstream(given: Mapping[str, WireTensor | None] | None, grad: object, known: Sequence[str]) -> dict[str, Any]:
    upstream = {name: tensor for name, tensor in (given or {}).items() if tensor is not None}
    if upstream and not grad:
        raise InvalidError("grad_outputs has no effect without grad; name what to differentiate by", "grad", "grad")
    for name in upstream:
        if name not in known:
            problem = f"{clip(name)} is not a differentiable output; {suggest(name, known)}"
            raise InvalidError(problem, f"grad_outputs.{name}", "grad")
    return upstream


def _upstream(plan: ExecutionPlan, request: ForwardRequest) -> list[tuple[str, Tensor]]:
    specs = {name: spec for name, spec in plan.outputs.items() if spec.dtype.is_floating_point}
    if given := given_upstream(request.grad_outputs, request.grad, list(specs)):
        return [(name, read_upstream(name, each, specs[name].shape, specs[name].dtype)) for name, each in given.items()]
    wanted = specs if request.grad else {}
    return [(name, torch.ones((), dtype=spec.dtype).expand(spec.shape)) for name, spec in wanted.items()]


def _differentiated(network: StoredNetwork, asked: bool | list[str]) -> tuple[str, ...]:
    graph = network.graph
    if isinstance(asked, bool):
        return tuple(graph.parameters) if asked else ()
    able = {name: port for name, port in (graph.parameters | graph.inputs).items() if holds_floats(port)}
    for name in asked:
        if name in graph.buffers or (name in graph.inputs and name not in able):
            kind = "is a buffer" if name in graph.buffers else "does not hold floats"
            raise InvalidError(f"{clip(name)} {kind}, and has no gradient", "grad", "grad")
        if name not in able:
            raise InvalidError(f"{clip(name)} is not a parameter or an input; {suggest(name, able)}", "grad", "grad")
    return tuple(dict.fromkeys(asked))
