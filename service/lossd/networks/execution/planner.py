"""Turning a graph and the shapes of its inputs into a plan: every shape checked and priced before anything runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lossd.devices import CPU
from lossd.limits import MIB, STEP_WORK, Cost, Limits, checkpoint
from lossd.networks.execution.plan import ExecutionPlan, PlannedNode, price, schedule
from lossd.networks.graph import Node
from lossd.networks.operators import OPERATORS, Operation, PlanningContext, RunContext, Spec
from lossd.networks.operators.shapes import SHAPE_READERS
from lossd.networks.operators.spec import require
from lossd_client.errors import InvalidError, LimitError, clip

# Nodes this small are computed while planning, once their inputs are known: shape arithmetic, mostly.
_FOLDED_BYTES = 2048
_FOLDED_WORK = 2 * STEP_WORK
# Planning comes before admission, so all that it computes in order to learn shapes has to be brief.
_LOOKAHEAD = Cost(memory=256 * MIB, work=5e9)


class InputsNeededError(InvalidError):
    """A shape depends on the values of an input, and the planner has only its shape."""


def infer(node: Node, inputs: Sequence[Spec | None]) -> tuple[Spec, ...]:
    """The outputs of one node, whose shapes must not depend on the values of its inputs."""
    specs = {name: spec for name, spec in zip(node.inputs, inputs, strict=True) if spec}
    with node.named_in_errors():
        OPERATORS[node.op].check(node.inputs, node.outputs, node.attributes)
        return _bind(node, specs, lambda _: None, PlanningContext(len(node.outputs)))[0].specs


def _bind(
    node: Node, specs: Mapping[str, Spec], value: Callable[[str], Tensor | None], context: PlanningContext
) -> tuple[Operation, tuple[str, ...]]:
    """Apply a node's operator to its inputs' shapes. Also gives the names of the tensors that its kernel takes."""
    operator = OPERATORS[node.op]
    slots = operator.slots(len(node.inputs))
    arguments: list[Any] = []
    tensors = []
    for (argument, rule), name in zip(slots, node.inputs + ("",) * (len(slots) - len(node.inputs)), strict=True):
        if name:
            rule.check(specs[name], argument.name)
        if rule.read is None:
            arguments.append(specs[name] if name else None)
            tensors.append(name)
        else:
            known = value(name) if name else None
            arguments.append(None if known is None else rule.read(known))
    operation = operator.apply(arguments, node.attributes, context)
    require(
        len(operation.specs) >= len(node.outputs), f"it gives {len(operation.specs)} outputs, not {len(node.outputs)}"
    )
    return operation, tuple(tensors[: operation.reads])


class Planner:
    """Makes one plan. `given` are the tensors that a run brings, and `inputs` the values of those already at hand."""

    def __init__(
        self,
        given: Mapping[str, Spec],
        inputs: Mapping[str, Tensor],
        constants: Mapping[str, Tensor],
        limits: Limits,
        training: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.reusable = True  # until a shape turns out to depend on an input's values
        self._given, self._inputs, self._limits, self._training, self._dtype = given, inputs, limits, training, dtype
        self._known = dict(constants)
        self._specs = {name: Spec.of(tensor) for name, tensor in constants.items()} | _retyped(given, dtype)
        self._carrying_data = {name for name, spec in given.items() if spec.dtype.is_floating_point}
        self._producers: dict[str, PlannedNode] = {}
        self._lookahead = Cost()

    def plan(self, nodes: Sequence[Node], outputs: Sequence[str], gradients: bool = False) -> ExecutionPlan:
        self._carrying_data.update(outputs)
        for position, node in enumerate(_needed(nodes, outputs)):
            checkpoint()
            with node.named_in_errors():
                self._add(position, node)
        return self._plan_for(outputs, gradients)

    @property
    def specs(self) -> Mapping[str, Spec]:
        """Of every value that has been planned, also if planning then failed."""
        return self._specs

    def _add(self, position: int, node: Node) -> None:
        dtype = self._float_type(node)
        specs = _retyped({name: self._specs[name] for name in node.inputs if name}, dtype)
        operation, inputs = _bind(node, specs, self._value, PlanningContext(len(node.outputs), self._training, dtype))
        if dtype:
            operation = _computed_in(operation, [self._specs[name] for name in inputs if name], dtype)
        for spec in operation.specs:
            self._limits.check("max_rank", spec.rank, "the rank of its output")
            self._limits.check("max_memory", spec.nbytes + operation.scratch, "its memory")
        step = PlannedNode.of(position, node, operation, inputs, self._specs)
        self._limits.check("max_work", step.work, "its work")
        self._specs.update(step.outputs)
        small = step.work <= _FOLDED_WORK and sum(spec.nbytes for spec in operation.specs) <= _FOLDED_BYTES
        if (
            small
            and not (operation.random or operation.updates)
            and all(name in self._known for name in filter(None, inputs))
        ):
            values = {name: self._known[name] for name in filter(None, inputs)}
            step.run(values, RunContext(CPU))
            self._known.update((name, values[name]) for name in step.outputs)
        else:
            self._producers.update(dict.fromkeys(step.outputs, step))

    def _float_type(self, node: Node) -> torch.dtype | None:
        """The requested type, but float32 at least for sizes, positions and masks, which 16 bits would round."""
        if self._dtype is None:
            return None
        reads_data = node.op not in SHAPE_READERS and not self._carrying_data.isdisjoint(node.inputs)
        if reads_data:
            self._carrying_data.update(filter(None, node.outputs))
        if self._carrying_data.isdisjoint(node.outputs):
            return torch.promote_types(self._dtype, torch.float32)
        return self._dtype

    def _value(self, name: str) -> Tensor:
        """The values of a tensor that decides a shape, computed now if need be."""
        if name in self._known:
            return self._known[name]
        plan = self._plan_for([name], gradients=False)
        require(not plan.random, "its shape depends on random values", "unsupported")
        for source in plan.sources:
            if source not in self._inputs:
                problem = f"its shape depends on the values of {clip(source)}, which are not known before a run"
                raise InputsNeededError(problem, code="unsupported")
            self.reusable = False
        self._lookahead += plan.cost
        self._limits.admit(self._lookahead)
        if self._lookahead.memory > _LOOKAHEAD.memory or self._lookahead.work > _LOOKAHEAD.work:
            problem = f"its shape depends on the values of {clip(name)}, which cost too much to compute ahead"
            raise LimitError(problem, code="unsupported")
        return plan.run(self._inputs, CPU).outputs[name]

    def _plan_for(self, outputs: Sequence[str], gradients: bool) -> ExecutionPlan:
        steps, leaves = schedule(self._producers, outputs)
        return ExecutionPlan(
            steps=steps,
            sources={name: self._specs[name] for name in leaves if name in self._given},
            constants={name: (self._known[name], self._specs[name]) for name in leaves if name in self._known},
            outputs={name: self._specs[name] for name in outputs},
            cost=price(steps, [self._specs[name] for name in leaves], gradients, converted=self._dtype is not None),
        )


def _needed(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    wanted, needed = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(filter(None, node.inputs))
            needed.append(node)
    return needed[::-1]


def _retyped(specs: Mapping[str, Spec], dtype: torch.dtype | None) -> dict[str, Spec]:
    return {name: spec.with_floats(dtype) for name, spec in specs.items()}


def _computed_in(operation: Operation, inputs: Sequence[Spec], dtype: torch.dtype) -> Operation:
    """The operation, made to take and give floats of this type."""
    others = [spec for spec in (*inputs, *operation.specs) if spec.with_floats(dtype) != spec]
    if not others:
        return operation

    def converted(values: Iterable[Any]) -> list[Any]:
        return [each.to(dtype) if isinstance(each, Tensor) and each.is_floating_point() else each for each in values]

    def kernel(*arguments: Any) -> list[Tensor]:
        results = operation.kernel(*converted(arguments))
        return converted([results] if isinstance(results, Tensor) else results)

    outputs, copies = [spec.with_floats(dtype) for spec in operation.specs], sum(8 * spec.extent for spec in others)
    return replace(
        operation, kernel=kernel, outputs=outputs, scratch=operation.scratch + copies, view=False, sparse=False
    )
