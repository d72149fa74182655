"""Running parts of the graph on the candidate's own values, with noise or with some nodes changed."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor

from lossd.devices import CPU
from lossd.limits import checkpoint
from lossd.networks.execution import ExecutionPlan
from lossd.networks.execution.plan import PlannedNode
from lossd.networks.execution.planner import Planner
from lossd.networks.graph import Node
from lossd.networks.operators import OPERATORS, RunContext, Spec
from lossd.networks.passes import Pass, Upstream
from lossd.numerics.backward import gradients
from lossd.verify.networks.noise import Noise
from lossd.verify.networks.request import Key
from lossd.verify.networks.runner import Runner
from lossd_client.errors import InvalidError, LimitError

Results: TypeAlias = Tensor | Sequence[Tensor]
Change: TypeAlias = Callable[["Application"], Results]

_JUMPS = {"Ceil", "Floor", "Mod", "Round", "Sign", "ThresholdedRelu"}
_PRODUCTS = {"Attention", "Conv", "ConvTranspose", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}
_EXACT_TESTS = {"IsInf", "IsNaN"}
_MOST_GROWTH = 8  # of a changed node's work
_MOST_DEVIATIONS = 6  # of the number of elements that a dropout drops


class Values(dict[str, Tensor]):
    """The values of one run. Inputs, weights, constants and forced values are fetched when they are first read."""

    def __init__(self, runner: "GraphRunner", dtype: torch.dtype, noise: Noise | None = None) -> None:
        self.runner, self.dtype, self.noise = runner, dtype, noise
        self.plan = runner.plan(dtype)
        self.work = 0.0

    def __missing__(self, name: str) -> Tensor:
        if name in self.plan.constants:
            return self.plan.constants[name][0]
        claim = self.runner.forced.get(name)
        self[name] = self.fetched(name, claim.got if claim else self.runner.tensors[name])
        return self[name]

    def noisy(self) -> AbstractContextManager[object]:
        return self.noise if self.noise and not self.noise.depth else nullcontext()

    def fetched(self, name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        if self.runner.vector_type and tensor.ndim == 1 and name in self.runner.weights:
            rounded = tensor.to(self.runner.vector_type)
            tensor = tensor.where(rounded.isinf(), rounded)
        return self.noise.moved(name, tensor.to(self.dtype)) if self.noise else tensor.to(self.dtype)


@dataclass(frozen=True)
class Application:
    """A node that is about to run, with the values that it could read."""

    step: PlannedNode
    values: Values

    @property
    def shape(self) -> tuple[int, ...]:
        return self.step.outputs[first_output(self.step)].shape

    def operand(self, position: int) -> Tensor:
        return self.values[self.step.node.inputs[position]]

    def result(self, operands: Mapping[int, Tensor] = {}, node: Node | None = None) -> Tensor:
        return self.results(operands, node)[0]

    def results(self, operands: Mapping[int, Tensor] = {}, node: Node | None = None) -> list[Tensor]:
        """With other operands, by position, or as another node."""
        step, values = self.step, self.values
        checkpoint()
        if node or (operands and len(set(step.node.inputs)) < len(step.node.inputs)):
            return self._replanned(operands, node or step.node)
        replaced = {step.node.inputs[position]: tensor for position, tensor in operands.items()}
        table = step.inputs[0] if step.operation.sparse else ""
        # Of an embedding table only the rows that are read are converted.
        rows_only = table in values.runner.weights and table not in values and not replaced
        scope = {table: values.runner.weights[table]} if rows_only else replaced
        scope |= {name: values[name] for name in step.inputs if name and name not in scope}
        specs = values.runner.specs
        if any(name not in step.inputs or each.shape != specs[name].shape for name, each in scope.items()):
            return self._replanned(operands, step.node)
        values.work += step.work
        with values.noisy():
            if step.operation.random:
                mask = values.runner.masks[step.position]
                return [scope[step.inputs[0]] * mask.to(values.dtype), mask != 0]
            try:
                step.run(scope, RunContext(CPU))
            except InvalidError as error:
                with step.node.named_in_errors():
                    raise error from None
        return [values.fetched(name, scope[name]) if rows_only else scope[name] for name in step.outputs]

    def _replanned(self, operands: Mapping[int, Tensor], node: Node) -> list[Tensor]:
        """Through the planner, so that torch never sees a shape or an option that has not been checked."""
        values = self.values
        names = tuple(name and f"input {position}" for position, name in enumerate(node.inputs))
        tensors = {
            names[position]: operands[position] if position in operands else values[name]
            for position, name in enumerate(node.inputs)
            if name
        }
        specs, call = {name: Spec.of(tensor) for name, tensor in tensors.items()}, values.runner.call
        training = call.request.training and "training_mode" not in node.attributes
        OPERATORS[node.op].check(node.inputs, node.outputs, node.attributes)
        planner = Planner(specs, tensors, {}, call.network.limits, training, values.dtype)
        try:
            plan = planner.plan([replace(node, inputs=names)], list(filter(None, node.outputs)))
        except LimitError as error:  # which would end the whole call
            raise ValueError("the change makes the node too large") from error
        if plan.random or plan.cost.work > _MOST_GROWTH * self.step.work + 1e7:
            raise ValueError("the change makes the node random, or far larger")
        values.work += plan.cost.work + 4e6
        with values.noisy():
            return list(plan.run(tensors, CPU).outputs.values())

    def apply(self, change: Change | None = None) -> dict[str, Tensor]:
        with self.values.noisy() if change else nullcontext():
            results = change(self) if change else self.results()
        return dict(zip(self.step.outputs, [results] if isinstance(results, Tensor) else results, strict=False))


class GraphRunner(Runner):
    runtime = "graph"

    def __init__(self, call: Pass) -> None:
        self.call, self.nodes = call, call.network.graph.nodes
        self.plan = cache(self._plan)
        plan = self.plan(torch.float32)
        self.steps = plan.steps
        self.weights = call.network.weights()
        self.tensors = {**self.weights, **call.inputs}
        self.specs = {name: Spec.of(tensor).with_floats(torch.float32) for name, tensor in self.tensors.items()}
        self.specs = self.specs | plan.outputs
        self.data = set(call.inputs)  # the values that depend on the inputs, as weights and constants do not
        for step in plan.steps:
            if step.operation.sparse or not self.data.isdisjoint(step.inputs):
                self.data.update(step.outputs)
        self.upstream: Upstream = ()
        self.terms = {
            name: step.operation.work / spec.extent * (step.node.op in _PRODUCTS)
            for step in plan.steps
            for name, spec in step.outputs.items()
        }
        self.smooth = not any(map(self._jumps, plan.steps))

    def _plan(self, dtype: torch.dtype) -> ExecutionPlan:
        graph, call = self.call.network.graph, self.call
        every = [*graph.constants, *(name for node in graph.nodes for name in node.outputs if name)]
        return call.network.executor.plan(call.inputs, training=call.request.training, outputs=every, dtype=dtype)

    def _jumps(self, step: PlannedNode) -> bool:
        reads_floats = any(self.specs[name].dtype.is_floating_point for name in step.inputs if name)
        gives_floats = all(spec.dtype.is_floating_point for spec in step.outputs.values())
        return step.node.op in _JUMPS or (reads_floats and not gives_floats and step.node.op not in _EXACT_TESTS)

    def steps_to(self, wanted: Collection[str], dtype: torch.dtype, *, from_forced: bool = True) -> list[PlannedNode]:
        """The steps that give these values from the forced ones before them, or else from the inputs."""
        needed, read_later, steps = set(wanted), {""}, []
        for step in reversed(self.plan(dtype).steps):
            if not needed.isdisjoint(step.outputs):
                needed.update(name for name in step.inputs if not (from_forced and name in self.forced))
                steps.append(replace(step, frees=tuple({*step.inputs, *step.outputs} - read_later)))
                read_later.update(step.inputs)
        return steps[::-1]

    def run(
        self, keys: Collection[Key], dtype: torch.dtype, noise: Noise | None = None, changes: Mapping[str, Any] = {}
    ) -> Iterator[tuple[Key, Tensor]]:
        if wanted := {name for section, name in keys if section == "outputs"}:
            yield from self._forward(wanted, Values(self, dtype, noise), changes)
        if leaves := [name for section, name in keys if section == "grads"]:
            grads = self._backward(leaves, Values(self, dtype, noise), changes)
            yield from ((("grads", name), grad) for name, grad in grads.items())

    def _forward(self, wanted: set[str], values: Values, changes: Mapping[str, Change]) -> Iterator[tuple[Key, Tensor]]:
        yield from ((("outputs", name), values[name]) for name in wanted if name not in self.terms)
        for step in self.steps_to(wanted, values.dtype):
            with torch.no_grad():
                results = Application(step, values).apply(changes.get(first_output(step)))
            yield from ((("outputs", name), tensor) for name, tensor in results.items() if name in wanted)
            values.update((name, tensor) for name, tensor in results.items() if name not in self.forced)
            for name in () if changes else step.frees:  # a change may read any earlier value
                values.pop(name, None)

    def _backward(self, names: Sequence[str], values: Values, changes: Mapping[str, Change]) -> dict[str, Tensor]:
        """The derivatives are taken at the candidate's values, so that each ReLU is on the port's side of 0."""
        leaves = {name: values[name].detach().requires_grad_() for name in names}
        values.update(leaves)
        with torch.enable_grad():
            for step in self.steps_to([name for name, _ in self.upstream], values.dtype, from_forced=False):
                for name, tensor in Application(step, values).apply(changes.get(first_output(step))).items():
                    if name in self.forced:
                        tensor = tensor + (values[name] - tensor.detach()).nan_to_num(0, 0, 0)
                    values[name] = tensor
        pairs = [(values[name], up if up is None else values.fetched("", up)) for name, up in self.upstream]
        with values.noisy():
            return gradients(pairs, leaves)

    @cached_property
    def masks(self) -> dict[int, Tensor]:
        """The factors of each dropout: as the candidate's zeros show them, or else as `forward` draws them."""
        generator, masks = torch.Generator().manual_seed(self.call.request.seed or 0), {}
        for step in (step for step in self.steps if step.operation.random):
            scope = {step.inputs[0]: torch.ones(self.specs[step.inputs[0]].shape, dtype=torch.float64)}
            step.run(scope, RunContext(CPU, generator))
            masks[step.position] = scope[first_output(step)]
            if (shown := self._shown_mask(step)) is not None:
                masks[step.position] = shown
        return masks

    def _shown_mask(self, step: PlannedNode) -> Tensor | None:
        if not (claim := self.forced.get(first_output(step))):
            return None
        given = [self.plan(torch.float64).constants.get(name) for name in step.node.inputs[1:2]]
        rate = float(given[0][0]) if given and given[0] else 0.5
        # An element that was 0 already does not show whether it was dropped.
        before = self.forced.get(step.inputs[0])
        shown = claim.got[before.got != 0] if before else claim.got.flatten()
        surplus = int((shown == 0).sum()) - rate * len(shown)
        spread = _MOST_DEVIATIONS * math.sqrt(rate * (1 - rate) * len(shown))
        if rate == 1 or surplus < -spread or (before and surplus > spread):
            return None
        return (claim.got != 0).double() / (1 - rate)

    def unknowable(self) -> set[str]:
        if self.call.request.seed is not None:
            return set()
        hidden = {name for step in self.steps if step.operation.random for name in step.outputs} - self.forced.keys()
        return hidden | self.after(hidden)


def first_output(step: PlannedNode) -> str:
    return next(iter(step.outputs))
