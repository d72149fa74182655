"""What a call's kernel must compute, found by tracing the loss and its backward pass."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from lossd.engine.backends import autograd
from lossd.engine.backends.compiled.formulas import Formula, Shape, Space
from lossd.engine.backends.compiled.graph import Axis, Buffer, Index, Scalar, Type, UnsupportedError, axes_of, reachable
from lossd.engine.backends.compiled.tracing import Symbol, SymbolicTracer
from lossd.numerics.backward import gradients
from lossd.spec import Domain, Params, Terms
from lossd.spec.declaration import Loss

# A section and a name. "inputs", "grad_outputs" and "divisor" are read; "outputs", "grads" and "totals" are written.
Key: TypeAlias = tuple[str, str]
DIVISOR, TOTALS = ("divisor", ""), ("totals", "")

_DTYPES = {"bool": torch.bool, "int64": torch.int64} | dict.fromkeys(
    ("float16", "bfloat16", "float32", "float64"), torch.float64
)


class ArrayType(NamedTuple):
    element: str
    shape: Shape  # less the rows, if it has them
    has_rows: bool


@dataclass(frozen=True)
class Signature:
    """A call without its values and, where its rows are independent, without their number."""

    loss: Loss
    params: Params
    arrays: Mapping[Key, ArrayType]
    axes: Mapping[str, tuple[str | None, ...]]  # as in `Layout`
    domains: Mapping[str, Domain]
    grad: tuple[str, ...]
    row_totals: bool
    grad_element: str
    output_element: str


@dataclass(eq=False)
class Statement:
    """Something to do with a value, at every place along some axes."""

    value: Scalar
    axes: frozenset[Axis]


@dataclass(eq=False)
class Assignment(Statement):
    buffer: Buffer
    index: Index
    temporary: bool = False  # for the kernel's own use; any other must be finite


@dataclass(eq=False)
class Total(Statement):
    """Add it to one of the totals."""

    slot: int


class Guard(Statement):
    """Decline the block if it is true."""


@dataclass
class Program:
    """`tasks` total the mean's summands, then the addends if those differ. `weighing` totals the weights, if any."""

    space: Space
    buffers: dict[Key, Buffer] = field(default_factory=dict)
    by_rows: set[Buffer] = field(default_factory=set)  # those whose first axis is the block's rows
    tasks: list[Statement] = field(default_factory=list)
    weighing: list[Statement] = field(default_factory=list)
    terms: Terms = field(init=False)

    def add_buffer(self, key: Key, buffer: Buffer, has_rows: bool) -> Buffer:
        self.buffers[key] = buffer
        if has_rows:
            self.by_rows.add(buffer)
        return buffer


def trace(signature: Signature, rows: int) -> Program:
    """`rows` stands for the number of rows in the arrays that have them."""
    program = Program(Space())
    split = any(array.has_rows for array in signature.arrays.values())
    if split:
        program.space.add_axis(rows).per_row = 1
    symbols = {key: _symbol(program, key, array, rows) for key, array in signature.arrays.items()}
    places = _name_axes(program, signature)
    tracer = SymbolicTracer(program.space)
    with torch.inference_mode(False), torch.enable_grad(), tracer:
        inputs = {name: symbol for (section, name), symbol in symbols.items() if section == "inputs"}
        upstreams = {name: symbol for (section, name), symbol in symbols.items() if section == "grad_outputs"}
        illegal = {name: domain.outside(inputs[name]) for name, domain in signature.domains.items()}
        leaves = {name: inputs[name].requires_grad_() for name in signature.grad}
        terms = program.terms = signature.loss.terms(inputs, signature.params)
        outputs = autograd.unreduced(signature.loss, terms)
        if signature.row_totals:
            outputs |= autograd.row_totals(signature.loss, terms, rows if split else 1)
        divisor = _symbol(program, DIVISOR, ArrayType("float64", (), False), rows)
        grads = gradients(autograd.seeds(signature.loss, terms, divisor, upstreams), leaves) if leaves else {}
    if tracer.refusal:
        raise tracer.refusal

    def store(key: Key, element: str, tensor: Tensor, indices: list[Index] | None = None) -> None:
        formula = tracer.formula(tensor)
        buffer = program.add_buffer(key, Buffer(element, formula.shape), split)
        for index in indices or program.space.indices(formula.shape):
            program.tasks.append(Assignment(formula.at(index).to(Type.FLOAT), axes_of(index), buffer, index))

    summed = [terms.mean_summands] + ([] if terms.addends is terms.mean_summands else [terms.addends])
    totals = [task for slot, tensor in enumerate(summed) for task in _totals(tracer.formula(tensor), slot)]
    for name, grad in grads.items():
        store(("grads", name), signature.grad_element, grad, places[name])
    for name, output in outputs.items():
        store(("outputs", name), "float64" if name in autograd.ROW_TOTALS else signature.output_element, output)
    program.tasks += totals
    for marks in tracer.exceptions:
        program.tasks += [Guard(mark, mark.axes) for mark in map(marks.at, program.space.indices(marks.shape))]
    for name, outside in illegal.items():
        program.tasks += [Guard(mark, mark.axes) for mark in map(tracer.formula(outside).at, places[name])]
    if terms.weights is not None:
        program.weighing = list(_totals(tracer.formula(terms.weights), 0))
    program.add_buffer(TOTALS, Buffer("float64", (2,)), False)
    if split:
        _check_rows_are_independent(program)
    return program


def accesses(tasks: list[Statement]) -> Iterator[tuple[Buffer, Index]]:
    yield from ((task.buffer, task.index) for task in tasks if isinstance(task, Assignment))
    yield from (node.detail for node in reachable(task.value for task in tasks) if node.op == "load")


def _symbol(program: Program, key: Key, array: ArrayType, rows: int) -> Symbol:
    if array.element not in _DTYPES:
        raise UnsupportedError(f"an input of type {array.element}")
    shape = (rows, *array.shape) if array.has_rows else array.shape
    buffer = program.add_buffer(key, Buffer(array.element, shape), array.has_rows)
    return Symbol.of(Formula(program.space, shape, _DTYPES[array.element], partial(program.space.load, buffer)))


def _name_axes(program: Program, signature: Signature) -> dict[str, list[Index]]:
    """Make a loop of each named axis, and return the indices that cover each input. The 4 of a box is unrolled."""
    space, named, indices = program.space, dict[str, Axis](), {}
    buffers = {name: program.buffers["inputs", name] for name in signature.axes}
    for name, buffer in sorted(buffers.items(), key=lambda item: -math.prod(item[1].shape)):
        axes: list[Axis] = []
        places: list[Index] = []
        for at, (label, size) in enumerate(zip(signature.axes[name], buffer.shape, strict=True)):
            if label is None or size == 1:
                places.append(tuple(range(size)))
                continue
            if label not in named:
                named[label] = space.axes[0] if at == 0 and buffer in program.by_rows else space.add_axis(size)
            axes.append(named[label])
            places.append((space.index(named[label]),))
        space.runs += [
            tuple(axes[start:stop]) for start in range(len(axes)) for stop in range(start + 1, len(axes) + 1)
        ]
        indices[name] = list(product(*places))
    return indices


def _totals(formula: Formula, slot: int) -> Iterator[Statement]:
    for index in formula.space.indices(formula.shape):
        yield Total(formula.at(index).to(Type.FLOAT), axes_of(index), slot)


def _check_rows_are_independent(program: Program) -> None:
    """This is also what keeps a kernel inside its arrays when it is run on another number of rows."""
    tasks, axis = program.tasks + program.weighing, program.space.axes[0]
    row = program.space.index(axis)
    indexed_rightly = all(
        (buffer in program.by_rows) == bool(index and index[0] is row) and row not in index[1:]
        for buffer, index in accesses(tasks)
    )
    across = any(
        node is row or (node.op == "reduce" and axis in node.detail[1])
        for node in reachable(task.value for task in tasks)
    )
    if across or not indexed_rightly or any(axis not in task.axes for task in tasks if isinstance(task, Total)):
        raise UnsupportedError("a formula that looks across the rows")
