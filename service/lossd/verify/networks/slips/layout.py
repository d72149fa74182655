"""The right numbers in another order: in a weight, in an image, or among the heads."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import permutations
from typing import TypeAlias

import torch
from torch import Tensor

from lossd.networks.execution.plan import PlannedNode
from lossd.networks.operators.spec import Shape
from lossd.verify.networks.graph_runner import Application, first_output
from lossd.verify.networks.segment import Segment
from lossd.verify.networks.slips.slip import LayerSlip, of_value, on_operand, on_result

Orders: TypeAlias = dict[str, Callable[[Tensor], Tensor]]

_GATES = {"GRU": 3, "LSTM": 4}
_MOST_PARTS_PERMUTED = 4


def slips(segment: Segment) -> Iterator[LayerSlip]:
    for step in segment.layers:
        for position, name in segment.float_operands(step, data=False).items():
            for words, order in _of_weight(segment.shape(name)).items():
                change = on_operand(position, order)
                yield LayerSlip(
                    "layout", step, f"weight {words}", f"the weight is {words}", change, step.operation.sparse
                )
        yield from _of_reshaping(segment, step)
        yield from _of_parts(segment, step)
        for position, name in segment.float_operands(step, data=True).items():
            is_input = name in segment.runner.call.inputs
            if is_input or name in segment.runner.forced or step.node.op in ("Gemm", "Conv"):
                for words, order in _of_operand(segment, name).items():
                    what, rare = f"the input {name}" if is_input else "its input", not is_input and "flat" not in words
                    change = on_operand(position, order)
                    yield LayerSlip(
                        "layout", step, f"{what} {words}", f"{what} is {words}", change, rare, shared=is_input
                    )
    for step in segment.layers[-1:]:
        for words, order in _of_data(segment.shape(first_output(step))).items():
            yield LayerSlip("layout", step, f"result {words}", f"the result is {words}", on_result(order), rare=True)


def _stored_as(axes: Shape) -> Callable[[Tensor], Tensor]:
    """The numbers lie in this order of axes, and are read as if they did not."""
    return lambda x: x.permute(axes).reshape(x.shape)


def _read_as(axes: Shape) -> Callable[[Tensor], Tensor]:
    """The numbers are read as if they lay in this order of axes."""
    return lambda x: x.reshape(x.permute(axes).shape).permute([axes.index(axis) for axis in range(len(axes))])


def _of_weight(shape: Shape) -> Orders:
    rank = len(shape)
    if sum(size > 1 for size in shape) < 2:
        return {}
    swapped, window = (1, 0, *range(2, rank)), tuple(range(2, rank))
    orders: Orders = {"transposed": _stored_as(swapped)}
    if shape[0] != shape[1]:
        orders = {"stored transposed": _stored_as(swapped), "reshaped where it should be transposed": _read_as(swapped)}
    if math.prod(shape[2:]) > 1:
        orders["flipped, as in a true convolution"] = partial(torch.flip, dims=window)
        if rank > 3:
            orders["transposed in height and width"] = _stored_as((*range(rank - 2), rank - 1, rank - 2))
        for name, axes in (("HWIO", (*window, 1, 0)), ("OHWI", (0, *window, 1))):
            orders |= {f"stored as {name} and read as OIHW": _stored_as(axes), f"read as {name}": _read_as(axes)}
    return orders


def _of_data(shape: Shape) -> Orders:
    rank = len(shape)
    if rank < 2 or sum(size > 1 for size in shape) < 2:
        return {}
    if rank == 2:
        return {"stored transposed": _stored_as((1, 0)), "reshaped where it should be transposed": _read_as((1, 0))}
    last = (0, *range(2, rank), 1)
    orders: Orders = {"stored channels last": _stored_as(last), "read as channels last": _read_as(last)}
    if rank > 3:
        orders["transposed in its last two axes"] = _stored_as((*range(rank - 2), rank - 1, rank - 2))
    if shape[0] > 1:
        first_two = (1, 0, *range(2, rank))
        orders |= {"stored batch second": _stored_as(first_two), "read as batch second": _read_as(first_two)}
    return orders


def _of_operand(segment: Segment, name: str) -> Orders:
    shape = segment.shape(name)
    orders = _of_data(shape)
    if name in segment.runner.call.inputs and len(shape) == 4:
        for axis in (axis for axis in (1, 3) if shape[axis] == 3):
            orders["in BGR order where RGB is due, or the reverse"] = partial(torch.flip, dims=[axis])
    # A dense layer's weight has a column for each element of the image that was flattened for it.
    flattening = next((node for node in segment.runner.nodes if name in node.outputs), None)
    if name in segment.runner.forced and len(shape) == 2 and flattening and flattening.op in ("Flatten", "Reshape"):
        image = segment.shape(flattening.inputs[0])
        for words, order in list(_of_data(image).items())[: 2 * (len(image) > 2)]:
            orders[f"taken for a flattened image that is {words}"] = partial(_as_shaped, image, order)
    return orders


def _as_shaped(shape: Shape, order: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return order(x.reshape(shape)).reshape(x.shape)


def _of_reshaping(segment: Segment, step: PlannedNode) -> Iterator[LayerSlip]:
    source, after = step.inputs[0], segment.shape(first_output(step))
    if step.node.op == "Transpose":
        change = of_value(source, partial(torch.reshape, shape=after))
        yield LayerSlip("layout", step, "reshaped, not transposed", "a reshape stands where a transpose is due", change)
    if step.node.op not in ("Flatten", "Reshape"):
        return
    before = segment.shape(source)
    if len(after) == len(before) + 1 and after[:-2] == before[:-1]:
        words = "the features are dealt out to the heads in turn, where each head should take a run of them"
        yield LayerSlip("layout", step, "heads interleaved", words, on_result(_read_as(_last_two_swapped(after))))
        for heads in (heads for heads in range(1, 33) if heads != after[-2] and before[-1] % heads == 0):
            change = of_value(source, partial(torch.unflatten, dim=-1, sizes=(heads, -1)))
            yield LayerSlip("other-option", step, f"heads: {heads}", f"there are {heads} heads", change, rare=True)
    elif len(before) == len(after) + 1 > 3 and before[:-2] == after[:-1]:
        change = on_operand(0, _stored_as(_last_two_swapped(before)))
        yield LayerSlip("layout", step, "heads joined interleaved", "the heads' features are interleaved", change)
        change = on_operand(0, partial(torch.flip, dims=[-2]))
        yield LayerSlip("layout", step, "heads reversed", "the heads are joined in reverse order", change)
    elif len(before) > 2:
        for place, (words, order) in enumerate(_of_data(before).items()):
            words = "flattened with its channels last" if not place else words
            yield LayerSlip("layout", step, words, f"its input is {words}", on_operand(0, order), rare=place > 0)


def _last_two_swapped(shape: Shape) -> Shape:
    return (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)


def _of_parts(segment: Segment, step: PlannedNode) -> Iterator[LayerSlip]:
    """The parts that are joined or split, and the gates of a recurrent layer."""
    op = step.node.op
    count = {"Concat": len(step.inputs), "Split": len(step.outputs), **_GATES}.get(op, 0)
    orders = list(permutations(range(count)))[1:] if count <= _MOST_PARTS_PERMUTED else [tuple(range(count))[::-1]]
    for order in orders:
        what, reorder = {"Concat": ("inputs", _joined), "Split": ("parts", _split)}.get(op, ("gates", _gated))
        words = f"the {what} come in the order {', '.join(str(place + 1) for place in order)}"
        yield LayerSlip("layout", step, words, words, partial(reorder, order))


def _joined(order: Shape, applied: Application) -> list[Tensor]:
    return applied.results({place: applied.operand(source) for place, source in enumerate(order)})


def _split(order: Shape, applied: Application) -> list[Tensor]:
    parts = applied.results()
    return [parts[place] for place in order]


def _gated(order: Shape, applied: Application) -> list[Tensor]:
    """Both weights have a block of rows for each gate, and the bias has two sets of such blocks."""
    sets = {place: 1 + (place == 3) for place, name in enumerate(applied.step.node.inputs[:4]) if place and name}
    weights = {place: applied.operand(place).unflatten(1, (count, len(order), -1)) for place, count in sets.items()}
    return applied.results({place: each[:, :, list(order)].flatten(1, 3) for place, each in weights.items()})
