"""Dropout and batch norm in the other mode."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from lossd.networks.execution.plan import PlannedNode
from lossd.verify.networks.graph_runner import first_output
from lossd.verify.networks.segment import Segment
from lossd.verify.networks.slips.slip import LayerSlip, as_node, of_value, on_operand, on_result

_SAMPLE = 4096
_USUAL_RATE = 0.5


def slips(segment: Segment) -> Iterator[LayerSlip]:
    shown = {name: each for name, each in {**segment.spare, "": segment.target.got}.items() if not _head(each).all()}
    for step in segment.layers:
        if step.node.op == "BatchNormalization":
            yield _other_statistics(step)
        elif step.node.op == "Dropout":
            yield from _other_dropout(segment, step, shown)
        elif shown:
            yield from _stray_dropout(segment, step, shown)


def _other_statistics(step: PlannedNode) -> LayerSlip:
    if step.operation.updates:
        words = "the running statistics are used, as in evaluation"
        return LayerSlip("training-mode", step, "running statistics", words, as_node(step, training_mode=0))
    words = "the batch's own statistics are used, as in training"
    return LayerSlip("training-mode", step, "batch statistics", words, as_node(step, training_mode=1))


def _other_dropout(segment: Segment, step: PlannedNode, shown: dict[str, Tensor]) -> Iterator[LayerSlip]:
    source = step.inputs[0]
    if step.operation.random:
        yield LayerSlip("training-mode", step, "no dropout", "nothing is dropped, as in evaluation", of_value(source))
    rate = float(segment.right[step.node.inputs[1]]) if any(step.node.inputs[1:2]) else _USUAL_RATE
    for factor, words in ((1 - rate, "1 - p"), (1 / (1 - rate) if rate < 1 else 0, "1 / (1 - p)")):
        change = of_value(source, partial(torch.mul, other=factor))
        yield LayerSlip("training-mode", step, f"scaled by {words}", f"the values are scaled by {words}", change)
    for tensor in shown.values():
        if scale := _scale_of_kept(tensor, segment.right[source]):
            slug = "other-option" if step.operation.random else "training-mode"
            yield LayerSlip(slug, step, "dropout", _dropping(scale), of_value(source, partial(_dropped, tensor, scale)))


def _stray_dropout(segment: Segment, step: PlannedNode, shown: dict[str, Tensor]) -> Iterator[LayerSlip]:
    """A model that is exported for evaluation has no node for its dropout."""
    given = {place: name for place, name in enumerate(step.node.inputs) if name in segment.runner.forced}
    for position, name in (*given.items(), (None, first_output(step))):
        for layer, tensor in shown.items():
            # With no scaling, the zeros would as well be those of a ReLU or a mask.
            if (scale := _scale_of_kept(tensor, segment.right[name])) > 1:
                drop = partial(_dropped, tensor, scale)
                change = on_result(drop) if position is None else on_operand(position, drop)
                yield LayerSlip("training-mode", step, "dropout", _dropping(scale), change, layer=layer)


def _dropping(scale: float) -> str:
    return f"dropout is on, with p = {1 - 1 / scale:.2g}" if scale > 1 else "dropout is on, and does not scale the rest"


def _dropped(shown: Tensor, scale: float, x: Tensor) -> Tensor:
    return x * (shown != 0) * scale


def _scale_of_kept(shown: Tensor, right: Tensor) -> float:
    """1 / (1 - p) if `shown` looks like `right` after dropout, and otherwise 0."""
    if shown.shape != right.shape:
        return 0
    got, want = _head(shown).double(), _head(right).double()
    ratios = (got / want)[(got != 0) & (want != 0)]
    if not len(ratios) or not ((got == 0) & (want != 0)).any():
        return 0
    scale = float(ratios.median())
    alike = 0.99 < scale < 100 and float((ratios / scale - 1).abs().median()) < 0.01
    return 1 / (1 - max(round(1 - 1 / scale, 2), 0)) if alike else 0


def _head(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1)[:: tensor.numel() // _SAMPLE + 1 | 1]
