"""Recurrent layers. Each operator gives the arithmetic of one time step, and `_unrolled` runs it over a sequence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lossd.limits import STEP_WORK, checkpoint
from lossd.networks.operators.linear import product_work
from lossd.networks.operators.registry import Flag, Floats, Indices, Operation, Positive, operator
from lossd.networks.operators.spec import (
    Spec,
    check_deadline_in_backward,
    checked_indices,
    require,
    require_shape,
    same_type,
)

Direction = Literal["forward", "reverse", "bidirectional"]
Activations = Sequence[Literal["Relu", "Sigmoid", "Tanh"]] | None
Activation = Callable[[Tensor], Tensor]

_FUNCTIONS: dict[str, Activation] = {"Relu": torch.relu, "Sigmoid": torch.sigmoid, "Tanh": torch.tanh}
_OPERATIONS_PER_STEP = 12  # of torch's, at most
_AUTOGRAD_BYTES = 1024  # for each operation, however small its tensors


@dataclass(frozen=True)
class _Weights:
    """The hidden state's weights in one direction."""

    matrix: Tensor
    bias: Tensor | None
    peepholes: Tensor | None
    activations: Sequence[Activation]


# From the input's share of the gates and the states, the hidden one first, to the next states.
Cell = Callable[[Tensor, Sequence[Tensor], _Weights], Sequence[Tensor]]


def _activations(given: Activations, default: list[str], direction: Direction) -> list[list[Activation]]:
    """The functions of each direction."""
    directions, count = 1 + (direction == "bidirectional"), len(default)
    names = given or default * directions
    require(len(names) == count * directions, f"it needs {count * directions} activations", "param")
    return [[_FUNCTIONS[name] for name in names[at : at + count]] for at in range(0, len(names), count)]


def _unrolled(
    cell: Cell,
    inputs: Sequence[Spec | None],
    gates: int,
    state_count: int,
    activations: list[list[Activation]],
    direction: Direction,
    hidden_size: int | None,
    layout: int,
) -> Operation:
    """`inputs` are in ONNX's order: x, the two matrices, the biases, the lengths, the first states, the peepholes."""
    x, input_weight, hidden_weight, bias, lengths, *rest = inputs
    assert x and input_weight and hidden_weight
    same_type(x, input_weight, hidden_weight, bias, *rest)
    require(x.rank == 3, f"its input {x} must have steps, rows and features")
    require(x.shape[layout], f"its input {x} has no steps", "unsupported")
    require(hidden_weight.rank == 3 and hidden_weight.size, f"its hidden weight {hidden_weight} must have three axes")
    steps, batch, features = x.shape[layout], x.shape[1 - layout], x.shape[2]
    directions, size = len(activations), hidden_size or hidden_weight.shape[2]
    state = x.shaped((batch, directions, size) if layout else (directions, batch, size))
    require_shape(input_weight, (directions, gates * size, features), "input weight")
    require_shape(hidden_weight, (directions, gates * size, size), "hidden weight")
    require_shape(bias, (directions, 2 * gates * size), "bias")
    require_shape(lengths, (batch,), "lengths")
    for first_state in rest[:state_count]:
        require_shape(first_state, state.shape, "initial state")
    for peepholes in rest[state_count:]:
        require_shape(peepholes, (directions, 3 * size), "peepholes")

    def kernel(
        x: Tensor, w: Tensor, r: Tensor, b: Tensor | None, lengths: Tensor | None, *rest: Tensor | None
    ) -> list[Tensor]:
        ends = None if lengths is None else checked_indices(lengths, steps + 1, wrap=False)[:, None]
        peepholes = next(iter(rest[state_count:]), None)
        sequences, last_states = [], []
        for side in range(directions):
            input_bias, hidden_bias = (None, None) if b is None else b[side].chunk(2)
            weights = _Weights(r[side], hidden_bias, None if peepholes is None else peepholes[side], activations[side])
            states = [
                x.new_zeros(batch, size) if each is None else each.select(layout, side) for each in rest[:state_count]
            ]
            shares = F.linear(x, w[side], input_bias).unbind(layout)
            hidden, last = _scan(cell, shares, states, weights, ends, reverse=side == 1 or direction == "reverse")
            sequences.append(torch.stack(hidden, layout))
            last_states.append(last)
        return [
            torch.stack(sequences, 1 + layout),
            *(torch.stack(each, layout) for each in zip(*last_states, strict=True)),
        ]

    sequence = x.shaped((batch, steps, directions, size) if layout else (steps, directions, batch, size))
    operations = _OPERATIONS_PER_STEP * steps * directions
    # With few rows, a step takes as long as reading its matrix does.
    products = directions * steps * gates * size * (batch * features + (batch + 15) * size)
    work = product_work(products, x.dtype) + 200 * gates * sequence.extent + operations * STEP_WORK
    scratch = (4 * gates + 6) * sequence.nbytes + _AUTOGRAD_BYTES * operations
    return Operation(kernel, [sequence, *[state] * state_count], work, scratch)


def _scan(
    cell: Cell,
    shares: Sequence[Tensor],
    states: Sequence[Tensor],
    weights: _Weights,
    ends: Tensor | None,
    reverse: bool,
) -> tuple[list[Tensor], Sequence[Tensor]]:
    """The hidden state at each step, which is 0 past a row's end, and the last states."""
    hidden = list(shares)
    for step in reversed(range(len(shares))) if reverse else range(len(shares)):
        checkpoint()
        following = cell(shares[step], states, weights)
        hidden[step] = following[0]
        check_deadline_in_backward(following[0])
        if ends is not None:
            within = step < ends
            hidden[step] = following[0].where(within, 0)
            following = [new.where(within, old) for new, old in zip(following, states, strict=True)]
        states = following
    return hidden, states if ends is None else [each.where(ends > 0, 0) for each in states]


@operator("RNN", outputs=2)
def rnn(
    x: Floats,
    input_weight: Floats,
    hidden_weight: Floats,
    bias: Floats | None = None,
    lengths: Indices | None = None,
    initial_hidden: Floats | None = None,
    *,
    activations: Activations = None,
    direction: Direction = "forward",
    hidden_size: Positive | None = None,
    layout: Flag = 0,
) -> Operation:
    def cell(share: Tensor, states: Sequence[Tensor], weights: _Weights) -> list[Tensor]:
        return [weights.activations[0](share + F.linear(states[0], weights.matrix, weights.bias))]

    inputs = (x, input_weight, hidden_weight, bias, lengths, initial_hidden)
    return _unrolled(cell, inputs, 1, 1, _activations(activations, ["Tanh"], direction), direction, hidden_size, layout)


@operator("GRU", outputs=2)
def gru(
    x: Floats,
    input_weight: Floats,
    hidden_weight: Floats,
    bias: Floats | None = None,
    lengths: Indices | None = None,
    initial_hidden: Floats | None = None,
    *,
    activations: Activations = None,
    direction: Direction = "forward",
    hidden_size: Positive | None = None,
    layout: Flag = 0,
    linear_before_reset: Flag = 0,
) -> Operation:
    def cell(share: Tensor, states: Sequence[Tensor], weights: _Weights) -> list[Tensor]:
        (hidden,), (gate, squash) = states, weights.activations
        gated = 2 * hidden.shape[1]
        carried = F.linear(hidden, weights.matrix, weights.bias)
        update, reset = gate(share[:, :gated] + carried[:, :gated]).chunk(2, 1)
        if linear_before_reset:
            recalled = reset * carried[:, gated:]
        else:
            recalled = F.linear(reset * hidden, weights.matrix, weights.bias)[:, gated:]
        return [torch.lerp(squash(share[:, gated:] + recalled), hidden, update)]

    inputs = (x, input_weight, hidden_weight, bias, lengths, initial_hidden)
    functions = _activations(activations, ["Sigmoid", "Tanh"], direction)
    return _unrolled(cell, inputs, 3, 1, functions, direction, hidden_size, layout)


@operator("LSTM", outputs=3)
def lstm(
    x: Floats,
    input_weight: Floats,
    hidden_weight: Floats,
    bias: Floats | None = None,
    lengths: Indices | None = None,
    initial_hidden: Floats | None = None,
    initial_cell: Floats | None = None,
    peepholes: Floats | None = None,
    *,
    activations: Activations = None,
    direction: Direction = "forward",
    hidden_size: Positive | None = None,
    input_forget: Literal[0] = 0,
    layout: Flag = 0,
) -> Operation:
    def cell(share: Tensor, states: Sequence[Tensor], weights: _Weights) -> list[Tensor]:
        (hidden, memory), (gate, squash, squash_output) = states, weights.activations
        input_gate, output_gate, forget_gate, candidate = (
            share + F.linear(hidden, weights.matrix, weights.bias)
        ).chunk(4, 1)
        peep = None if weights.peepholes is None else weights.peepholes.chunk(3)
        if peep:
            input_gate, forget_gate = input_gate + peep[0] * memory, forget_gate + peep[2] * memory
        memory = torch.addcmul(gate(forget_gate) * memory, gate(input_gate), squash(candidate))
        return [gate(output_gate + peep[1] * memory if peep else output_gate) * squash_output(memory), memory]

    inputs = (x, input_weight, hidden_weight, bias, lengths, initial_hidden, initial_cell, peepholes)
    functions = _activations(activations, ["Sigmoid", "Tanh", "Tanh"], direction)
    return _unrolled(cell, inputs, 4, 2, functions, direction, hidden_size, layout)
