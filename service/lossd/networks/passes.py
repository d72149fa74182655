"""One pass through a network, forward and perhaps back."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from lossd import devices
from lossd.devices import CPU, NUMPY_DTYPES, to_numpy, to_torch
from lossd.engine.task import Task
from lossd.limits import Cost
from lossd.networks import onnx_runtime
from lossd.networks.classifiers import clipped_probabilities
from lossd.networks.execution import ExecutionPlan, RunResult, check_inputs
from lossd.networks.graph import bytes_of, holds_floats, type_of
from lossd.networks.operators import Spec
from lossd.networks.requests import RunRequest
from lossd.networks.stored import StoredNetwork
from lossd.numerics.backward import gradients
from lossd.spec import InputWarning
from lossd_client.errors import DTypeError, InvalidError, clip, suggest
from lossd_client.wire.dtypes import DTYPES, FLOATS, Array
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import WireTensor, convert, first, values

# Outputs, each with its upstream gradient or None for ones.
Upstream: TypeAlias = Sequence[tuple[str, Tensor | None]]
# Checks the rest of a request against the shapes of the outputs, and prices what is then done with them.
Pricing: TypeAlias = Callable[[Mapping[str, Spec]], Cost]
# Makes the reply, with at least its `warnings`.
Finish: TypeAlias = Callable[["ForwardPass"], Document]


@dataclass(frozen=True)
class Pass:
    """A request's inputs and options, checked against a network."""

    network: StoredNetwork
    request: RunRequest
    inputs: dict[str, Tensor]  # on the CPU
    grad: tuple[str, ...]
    dtype: str | None  # of every float, if not what the graph declares
    warnings: list[InputWarning]

    @classmethod
    def of(cls, network: StoredNetwork, request: RunRequest, default_dtype: str | None = None) -> "Pass":
        dtype = request.dtype or default_dtype or network.manifest.dtype
        inputs, warnings = {}, []
        for name, tensor in request.inputs.items():
            if tensor is not None:
                array = values(tensor)
                if port := network.graph.inputs.get(name):  # planning refuses the others
                    array = convert(array, DTYPES[type_of(port, dtype)], f"inputs.{name}")
                    warnings += [] if request.dtype else rounded(values(tensor), array, name, "ask for a wider dtype")
                inputs[name] = to_torch(array)
        grad = () if network.structure.obstacle else _differentiated(network, request.grad)
        return cls(network, request, inputs, grad, dtype, warnings)

    def task(self, outputs: Sequence[str] | None, price: Pricing, finish: Finish, default_device: str) -> Task:
        """On the graph if it can compute this call, and otherwise on onnxruntime."""
        obstacle = self.network.structure.obstacle
        if obstacle is None:
            try:
                plan = self.plan(outputs)
            except (InvalidError, DTypeError) as error:
                # Where axes are open, an operator can turn out to be unsupported only now.
                if not (onnx_runtime.may_help(error) and self.network.has_onnx_model):
                    raise
                obstacle = str(error)
            else:
                return self._on_graph(plan, price, finish, default_device)
        return self._on_onnxruntime(obstacle, list(outputs or self.network.graph.outputs), price, finish)

    def plan(self, outputs: Sequence[str] | None, inputs: Mapping[str, Tensor] | None = None) -> ExecutionPlan:
        """For all the inputs, or for a batch of them. A plan that is over the limits is refused."""
        if obstacle := self.network.structure.obstacle:
            raise onnx_runtime.refusal("this", obstacle)
        plan = self.network.executor.plan(
            self.inputs if inputs is None else inputs,
            training=self.request.training,
            gradients=bool(self.grad),
            outputs=outputs,
            dtype=self._torch_dtype,
        )
        self.network.limits.admit(plan.cost)
        return plan

    def place(self, cost: Cost, default: str) -> torch.device:
        copied = sum(tensor.nbytes for tensor in self.inputs.values()) + cost.reply
        return devices.choose(self.request.device or default, cost.work, copied)

    def gradient_bytes(self) -> int:
        parameters = self.network.graph.parameters
        return sum(
            bytes_of(parameters[name], self.dtype) if name in parameters else self.inputs[name].nbytes
            for name in self.grad
        )

    def run(self, plan: ExecutionPlan, weights: Mapping[str, Tensor], device: torch.device) -> "ForwardPass":
        """Run on all the inputs. Gradients come in the type that the call computes in."""
        tensors = {**weights, **self.inputs}
        tensors |= {name: tensors[name].to(device, self._torch_dtype) for name in self.grad}
        seed = secrets.randbits(63) if self.request.seed is None else self.request.seed
        return ForwardPass.of(plan, tensors, self.grad, device, seed)

    def check_mode(self, plan: ExecutionPlan, *, shuffled: bool = False) -> list[InputWarning]:
        """Refuse a seed that the request itself leaves unused, and warn where the network ignores an option."""
        request, warnings = self.request, []
        if request.seed is not None and not (plan.random or shuffled):
            if not request.training:
                raise InvalidError("seed has no effect without training, as nothing is then random", "seed", "param")
            warnings.append(InputWarning("no_effect", "seed has no effect, as the network has no dropout"))
        if plan.in_training_mode and not request.training:
            message = "the model was exported in train mode, so it drops out or normalises by the batch in every call"
            warnings.append(InputWarning("training_mode", f"{message}; export it after model.eval()"))
        return warnings

    @property
    def _torch_dtype(self) -> torch.dtype | None:
        return getattr(torch, self.dtype) if self.dtype else None

    def _on_graph(self, plan: ExecutionPlan, price: Pricing, finish: Finish, default_device: str) -> Task:
        warnings = self.check_mode(plan)
        if self.request.training and not plan.in_training_mode:
            warnings.append(
                InputWarning("no_effect", "training has no effect, as the network has no dropout or batch norm")
            )
        cost = plan.cost + price(plan.outputs) + Cost(reply=self.gradient_bytes())
        self.network.limits.admit(cost)
        device = self.place(cost, default_device)
        weights = self.network.weights(device)
        return Task(cost, lambda: self._reply(finish(self.run(plan, weights, device)), device, "graph", warnings))

    def _on_onnxruntime(self, obstacle: str, outputs: list[str], price: Pricing, finish: Finish) -> Task:
        """The outputs' shapes are known only after the run, so the rest of the request is checked then."""
        request, network = self.request, self.network
        declared = {
            port.dtype for port in (network.graph.inputs | network.graph.outputs).values() if holds_floats(port)
        }
        unavailable = {
            "grad": request.grad,
            "training": request.training,
            "seed": request.seed is not None,
            "dtype": self.dtype and declared != {self.dtype},
            "device": request.device not in (None, "auto", "cpu"),
        }
        if option := next((option for option, asked in unavailable.items() if asked), None):
            raise onnx_runtime.refusal(option, obstacle, option)
        check_inputs(network.graph.inputs, self.inputs, network.limits)
        model, inputs = network.onnx_model(outputs), {name: to_numpy(tensor) for name, tensor in self.inputs.items()}

        def run() -> Document:
            arrays = model.run(inputs, outputs, network.limits)
            arrays |= {name: clipped_probabilities(arrays[name]) for name in arrays.keys() & model.classes}
            tensors = {name: to_torch(array) for name, array in arrays.items()}
            network.limits.admit(price({name: Spec.of(tensor) for name, tensor in tensors.items()}))
            return self._reply(finish(ForwardPass(RunResult(tensors, {}), {})), CPU, "onnxruntime", [])

        return Task(onnx_runtime.nominal_cost(inputs), run)

    def _reply(self, reply: Document, device: torch.device, runtime: str, warnings: list[InputWarning]) -> Document:
        reply["warnings"] = [warning._asdict() for warning in self.warnings + warnings] + reply["warnings"]
        return reply | {"version": self.network.version.number, "device": str(device), "runtime": runtime}


@dataclass(frozen=True)
class ForwardPass:
    """A forward pass that has run. Its leaves are its own, so no two threads ever share a gradient."""

    result: RunResult
    leaves: dict[str, Tensor]

    @classmethod
    def of(
        cls, plan: ExecutionPlan, tensors: Mapping[str, Tensor], grad: Sequence[str], device: torch.device, seed: int
    ) -> "ForwardPass":
        leaves = {name: tensors[name].detach().requires_grad_() for name in grad}
        generator = torch.Generator(device).manual_seed(seed) if plan.random else None
        with torch.set_grad_enabled(bool(grad)):
            return cls(plan.run({**tensors, **leaves}, device, generator), leaves)

    def gradients(self, upstream: Upstream) -> dict[str, Tensor]:
        """The gradient of every leaf, which is zero where the outputs do not depend on it."""
        outputs = self.result.outputs
        pairs = ((outputs[name], grad if grad is None else grad.to(outputs[name])) for name, grad in upstream)
        return gradients(pairs, self.leaves) if self.leaves else {}


def not_finite(arrays: Mapping[str, Array], title: str = "") -> list[InputWarning]:
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            cause = "look for NaN, infinity or very large numbers in the inputs and weights"
            return [InputWarning("not_finite", f"{title}{clip(name)} is not finite; {cause}")]
    return []


def rounded(given: Array, converted: Array, name: str, fix: str) -> list[InputWarning]:
    """Warn where a tensor lost more than its last digits: it became a 16-bit float, or moved by half a unit."""
    if given is converted or converted.dtype not in FLOATS:
        return []
    with np.errstate(invalid="ignore"):
        error = np.abs(np.subtract(given, converted, dtype=np.float64))
        changed = error > 0 if converted.itemsize == 2 else error >= 0.5
    if not changed.any():
        return []
    place, value, index = first(changed, given, name)
    message = f"{place} is {value}, which the network's {converted.dtype} rounds to {float(converted[index])}; {fix}"
    return [InputWarning("rounded", message)]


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
