"""Layers that are skipped, and those that read the wrong value or the wrong weight."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations

import torch
from torch import Tensor

from lossd.verify.networks.graph_runner import Application, first_output
from lossd.verify.networks.segment import Segment
from lossd.verify.networks.slips.slip import LayerSlip, of_value, on_operand
from lossd_client.errors import clip

_MOST_STEPS_SKIPPED, _NEAREST = 10, 4
_OF_FLOAT_INPUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "multiplied by 255": lambda x: x * 255,
    "divided by 255": lambda x: x / 255,
    "mapped from 0..1 to -1..1": lambda x: 2 * x - 1,
    "mapped from -1..1 to 0..1": lambda x: (x + 1) / 2,
}
_OF_ANY_INPUT: dict[str, Callable[[Tensor], Tensor]] = {
    "ignored, as if it were all 1": torch.ones_like,
    "ignored, as if it were all 0": torch.zeros_like,
    "inverted": lambda x: ~x if x.dtype == torch.bool else 1 - x,
}


def skips(segment: Segment) -> Iterator[LayerSlip]:
    """A value is replaced by one that it is computed from."""
    outline = segment.outline
    passed: dict[str, list[str]] = {}  # the nearest values through which every path to this one leads
    ends: dict[str, list[str]] = {}
    for path, module in outline.modules.items():
        for name in module.outputs:
            ends.setdefault(name, []).append(path)
    for step in segment.layers:
        result, operands = first_output(step), list(segment.float_operands(step, data=True).values())
        chains = [[name, *passed.get(name, ())] for name in operands]
        passed[result] = [name for name in next(iter(chains), []) if all(name in c for c in chains)][
            :_MOST_STEPS_SKIPPED
        ]
        skipped = {name: path for path in ends.get(result, ()) for name in outline.modules[path].inputs}
        skipped = {name: path for name, path in skipped.items() if name in segment.data}
        for place, name in enumerate(dict.fromkeys([*operands, *skipped, *passed[result]])):
            if name not in segment.runner.specs or segment.shape(name) != segment.shape(result) or step.operation.view:
                continue
            if len(set(operands)) > 1 and name in operands and step.node.op in ("Add", "Sum"):
                others = " and ".join(_named(segment, other) for other in operands if other != name)
                detail, words = f"only term {place + 1} of the sum", f"{others} is not added"
                yield LayerSlip("layer-skipped", step, detail, words, of_value(name))
            elif name in skipped or not outline.exported or not outline.scoped:
                what = (
                    "the layer"
                    if skipped.get(name, outline.layer_of(result)) == outline.layer_of(result)
                    else skipped[name]
                )
                words = f"{what} is skipped: its result is that of {_named(segment, name)}"
                yield LayerSlip(
                    "layer-skipped",
                    step,
                    "skipped" + f" from {place} back" * (name not in skipped),
                    words,
                    of_value(name),
                    rare=name not in skipped and place > 0,
                )
            else:
                words = f"its {step.node.op} is left out" + f", with the {place} steps before" * (place > 0)
                yield LayerSlip("one-edit", step, words, words, of_value(name), rare=True)


def other_weights(segment: Segment) -> Iterator[LayerSlip]:
    runner = segment.runner
    by_shape: dict[tuple[int, ...], list[str]] = {}
    for name in dict.fromkeys(name for node in runner.nodes for name in node.inputs if name in runner.weights):
        by_shape.setdefault(segment.shape(name), []).append(name)
    sources = {first_output(step): step.inputs[0] for step in segment.steps if step.node.op == "Transpose"}
    for step in segment.layers:
        operands = segment.float_operands(step, data=False)
        weights = {place: name for place, name in operands.items() if sources.get(name, name) in runner.weights}
        for position, name in weights.items():
            own, shape = sources.get(name, name), segment.shape(name)
            role = own.rpartition(".")[2] if "." in own else "weight"
            if len(shape) == 1 or math.prod(shape) == max(shape, default=1):
                for value, fill in ((0, torch.zeros_like), (1, torch.ones_like)):
                    words = f"{clip(own, 200)} is left out or not loaded: it counts as {value}"
                    yield LayerSlip("one-edit", step, f"{role} taken as {value}", words, on_operand(position, fill))
            alike = by_shape[segment.shape(own)]
            place = alike.index(own)
            for other in alike[max(place - _NEAREST, 0) : place + _NEAREST + 1]:
                if other != own:
                    words = f"{clip(other, 200)} is used in place of {clip(own, 200)}"
                    change = partial(_reading, position, other, own != name)
                    yield LayerSlip("other-input", step, words, words, change, rare=True)
        for (one, name), (two, other) in combinations(weights.items(), 2):
            if segment.shape(name) == segment.shape(other):
                words = f"{clip(name, 200)} and {clip(other, 200)} change places"
                yield LayerSlip(
                    "other-input", step, f"weights {one} and {two} swapped", words, partial(swapping, one, two), True
                )
        if step.node.op == "BatchNormalization":
            words = "the running statistics are not loaded: the mean counts as 0, and the variance as 1"
            yield LayerSlip("other-input", step, "statistics not loaded", words, _without_statistics)


def other_layers(segment: Segment) -> Iterator[LayerSlip]:
    """All of a layer's weights are those of another, as when an index is off by one."""
    runner, layers = segment.runner, defaultdict[str, dict[str, tuple[int, ...]]](dict)
    for name in (name for node in runner.nodes for name in node.inputs if name in runner.weights and "." in name):
        layer, _, role = name.rpartition(".")
        layers[layer][role] = segment.shape(name)
    for step in segment.steps:
        weights = {place: name for place, name in enumerate(step.node.inputs) if name in runner.weights and "." in name}
        for own in {name.rpartition(".")[0] for name in weights.values()}:
            alike = [layer for layer, roles in layers.items() if roles == layers[own]]
            for other in alike[max(alike.index(own) - _NEAREST, 0) : alike.index(own) + _NEAREST + 1]:
                names = {
                    place: other + name.removeprefix(own)
                    for place, name in weights.items()
                    if name.startswith(f"{own}.")
                }
                words = f"the weights of {clip(other, 200)} are used in place of those of {clip(own, 200)}"
                if other != own:
                    yield LayerSlip(
                        "other-input", step, words, words, partial(_reading_all, names), rare=True, shared=True
                    )


def _reading_all(names: dict[int, str], applied: Application) -> list[Tensor]:
    return applied.results({position: applied.values[name] for position, name in names.items()})


def other_values(segment: Segment) -> Iterator[LayerSlip]:
    runner = segment.runner
    at_hand = {*runner.call.inputs, *runner.forced, *(first_output(step) for step in segment.layers)}
    order = [*runner.call.inputs, *(name for node in runner.nodes for name in node.outputs if name in at_hand)]
    places = {name: place for place, name in enumerate(order)}
    for step in segment.layers:
        earlier = order[max(places[first_output(step)] - 64, 0) : places[first_output(step)]][::-1]
        for position, name in segment.float_operands(step, data=True).items():
            others = [each for each in earlier if each != name and runner.specs.get(each) == runner.specs[name]]
            # The inner values of a layer that an exporter has spelt out do not exist in a port.
            others = [each for each in others if segment.outline.is_result(each)]
            for other in others[: 2 * _NEAREST]:
                words = f"{_named(segment, other)} is read in place of {_named(segment, name)}"
                detail = f"operand {position} from {places[first_output(step)] - places[other]} steps back"
                yield LayerSlip(
                    "other-input", step, detail, words, partial(_reading, position, other, False), rare=True
                )
        if step.operation.sparse and len(step.inputs) == 2:
            for shift in (1, -1, 2):
                words = f"the indices are off by {shift}"
                change = on_operand(1, partial(_shifted, shift, segment.shape(step.inputs[0])[0]))
                yield LayerSlip("other-input", step, words, words, change, rare=True)


def other_inputs(segment: Segment) -> Iterator[LayerSlip]:
    inputs = segment.runner.call.inputs
    for step in segment.steps:
        for position, name in enumerate(step.node.inputs):
            if name in inputs and name in step.inputs:
                changes = _OF_ANY_INPUT | (_OF_FLOAT_INPUTS if inputs[name].is_floating_point() else {})
                for words, function in changes.items():
                    detail, change = f"{clip(name)} {words}", on_operand(position, function)
                    yield LayerSlip(
                        "other-input", step, detail, f"the input {clip(name)} is {words}", change, shared=True
                    )


def swapping(one: int, other: int, applied: Application) -> list[Tensor]:
    return applied.results({one: applied.operand(other), other: applied.operand(one)})


def _reading(position: int, name: str, transposed: bool, applied: Application) -> list[Tensor]:
    return applied.results({position: applied.values[name].mT if transposed else applied.values[name]})


def _without_statistics(applied: Application) -> list[Tensor]:
    return applied.results({3: torch.zeros_like(applied.operand(3)), 4: torch.ones_like(applied.operand(4))})


def _shifted(shift: int, count: int, indices: Tensor) -> Tensor:
    return (indices + shift) % count


def _named(segment: Segment, value: str) -> str:
    claim = segment.runner.forced.get(value)
    return clip(claim.name if claim else segment.outline.layer_of(value), 200)
