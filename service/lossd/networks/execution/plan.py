"""A graph made ready for one set of input shapes: its kernels in order, and what they cost."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lossd.limits import STEP_WORK, Cost, checkpoint
from lossd.networks.graph import Node
from lossd.networks.operators import Operation, RunContext, Spec
from lossd.networks.operators.spec import check_deadline_in_backward
from lossd_client.errors import InvalidError

_WORK_PER_ELEMENT = 15  # reading or writing one element, on the scale of `Cost.work`
_TENSORS_PER_STEP = 8  # a node with more inputs and outputs counts as several
_BACKWARD_FACTOR = 3  # a backward pass takes about twice the forward one


@dataclass(frozen=True, slots=True)
class PlannedNode:
    position: int
    node: Node
    operation: Operation
    inputs: tuple[str, ...]
    outputs: dict[str, Spec]
    work: float
    gradient_work: float  # of the backward pass, where that is out of proportion to `work`
    frees: tuple[str, ...] = ()  # values that no later step reads

    @classmethod
    def of(
        cls, position: int, node: Node, operation: Operation, inputs: tuple[str, ...], specs: Mapping[str, Spec]
    ) -> "PlannedNode":
        touched = [
            *operation.specs,
            *(operation.specs if operation.sparse else (specs[name] for name in inputs if name)),
        ]
        work = STEP_WORK * max(1, (len(inputs) + len(operation.specs)) / _TENSORS_PER_STEP) + operation.work
        work += 0 if operation.view else _WORK_PER_ELEMENT * sum(spec.extent for spec in touched)
        outputs = {name: spec for name, spec in zip(node.outputs, operation.specs, strict=False) if name}
        # The gradient of a part is written into zeros of the whole input's size, and then added to the others.
        picks = (operation.sparse or operation.view) and specs[inputs[0]].extent > operation.specs[0].extent
        gradient_work = _BACKWARD_FACTOR * _WORK_PER_ELEMENT * specs[inputs[0]].extent if picks else 0
        return cls(position, node, operation, inputs, outputs, work, gradient_work)

    def run(self, values: dict[str, Tensor], context: RunContext) -> dict[str, Tensor]:
        """Add this step's outputs to `values`, and give the new values of the buffers that it updates."""
        operation = self.operation
        arguments = [values[name] if name else None for name in self.inputs]
        results = operation.kernel(context, *arguments) if operation.takes_context else operation.kernel(*arguments)
        if isinstance(results, Tensor):
            values[self.node.outputs[0]] = results
            return {}
        values.update((name, result) for name, result in zip(self.node.outputs, results, strict=False) if name)
        updated = (self.node.inputs[index] for index in operation.updates)
        return dict(zip(updated, results[len(operation.specs) :], strict=True))


@dataclass(frozen=True, slots=True)
class RunResult:
    outputs: dict[str, Tensor]
    buffers: dict[str, Tensor]  # the new values of those that training changed, unrounded


@dataclass(frozen=True, slots=True)
class ExecutionPlan:
    steps: Sequence[PlannedNode]
    sources: dict[str, Spec]  # the inputs and weights that the steps read
    constants: dict[str, tuple[Tensor, Spec]]
    outputs: dict[str, Spec]
    cost: Cost
    buffers: frozenset[str] = frozenset()

    @property
    def random(self) -> bool:
        return any(step.operation.random for step in self.steps)

    @property
    def in_training_mode(self) -> bool:
        """Whether it drops out, or normalises by the batch."""
        return any(step.operation.random or step.operation.updates for step in self.steps)

    def run(
        self, tensors: Mapping[str, Tensor], device: torch.device, generator: torch.Generator | None = None
    ) -> RunResult:
        """Run on the inputs and weights in `tensors`, under the caller's grad mode. No tensor is ever written to."""
        values = {name: tensor.to(device, spec.dtype) for name, (tensor, spec) in self.constants.items()}
        values |= {name: tensors[name].to(device, spec.dtype) for name, spec in self.sources.items()}
        context = RunContext(device, generator)
        buffers: dict[str, Tensor] = {}
        for step in self.steps:
            checkpoint()
            try:
                updates = step.run(values, context)
            except InvalidError as error:
                with step.node.named_in_errors():
                    raise error from None
            for name in step.outputs:
                check_deadline_in_backward(values[name])
            for name in self.buffers.intersection(updates):
                values[name] = updates[name]
                buffers[name] = updates[name].to(torch.promote_types(tensors[name].dtype, updates[name].dtype))
            for name in step.frees:
                del values[name]
        return RunResult({name: values[name] for name in self.outputs}, buffers)


def schedule(producers: Mapping[str, PlannedNode], outputs: Sequence[str]) -> tuple[list[PlannedNode], list[str]]:
    """The steps that the outputs need, in order, each told what to free; and the values that no step gives."""
    needed: dict[int, PlannedNode] = {}
    leaves: dict[str, None] = {}
    pending = list(outputs)
    while pending:
        name = pending.pop()
        if (step := producers.get(name)) is None:
            leaves[name] = None
        elif step.position not in needed:
            needed[step.position] = step
            pending.extend(filter(None, step.inputs))
    steps = []
    read_later = {"", *outputs}
    for _, step in sorted(needed.items(), reverse=True):
        dead = {*step.inputs, *step.outputs} - read_later
        read_later |= dead
        steps.append(replace(step, frees=tuple(dead)))
    return steps[::-1], list(leaves)


def price(steps: Sequence[PlannedNode], leaves: Iterable[Spec], gradients: bool, converted: bool) -> Cost:
    """The peak of memory and the sum of work. With gradients, autograd may keep every value until the end."""
    held: dict[str, float] = {}
    live = peak = allocated = work = 0.0
    for step in steps:
        operation = step.operation
        fresh = 0 if operation.view else sum(spec.nbytes for spec in operation.specs)
        peak = max(peak, live + fresh + operation.scratch)
        allocated += fresh + operation.scratch * operation.keeps_scratch
        work += step.work
        # A view keeps the whole of what it looks at alive, however small it is.
        viewed = held.get(step.inputs[0], 0) if operation.view else 0
        for name, spec in step.outputs.items():
            held[name] = max(spec.nbytes, viewed)
            live += held[name]
        live -= sum(held.pop(name, 0) for name in step.frees)
    leaf_bytes = sum(spec.nbytes for spec in leaves if spec.dtype.is_floating_point)
    copies = leaf_bytes if converted else 0
    if gradients:
        return Cost(
            copies + allocated + 2 * peak + leaf_bytes,
            _BACKWARD_FACTOR * work + sum(step.gradient_work for step in steps),
        )
    return Cost(copies + peak, work)
