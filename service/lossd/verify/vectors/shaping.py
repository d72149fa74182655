"""The shapes of a plan's inputs: those of the loss's example, resized."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from lossd.engine.requests import params_model
from lossd.spec import Kind
from lossd.spec.declaration import Loss
from lossd.spec.shapes import Shape
from lossd.verify.vectors.plans import Plan

_FRAMES, _TRANSCRIPT, _NEGATIVES = 9, 3, 6


def proposals(loss: Loss, plan: Plan) -> Iterator[dict[str, Shape]]:
    """The likeliest first. The engine decides which of them the loss takes."""
    given = {name: np.shape(loss.example[name]) for name in loss.inputs if name in loss.example}
    params = vars(params_model(loss)(**{name: loss.example[name] for name in loss.params if name in loss.example}))
    layout = loss.layout(params, given)
    row_axes = layout.row_axes or {
        name: 0 for name, shape in given.items() if shape and "C" not in layout.axes[name][:1]
    }
    sizes = {"C": plan.classes, "T": _FRAMES, "S": _TRANSCRIPT}

    def size(name: str, axis: int, label: str | None) -> int:
        if row_axes.get(name) == axis:
            return plan.rows
        if label is None:
            return plan.classes if callable(loss.shapes) else given[name][axis]
        return sizes.get(label, plan.classes + ("C" in layout.sizes))

    resized = {name: tuple(size(name, *each) for each in enumerate(layout.axes[name])) for name in given}
    for shapes in _deepened(resized, row_axes, plan.depth):
        lead = next(shapes[name] for name in given if loss.inputs[name].role.kind is Kind.PREDICTION)
        choices = {name: [shape] for name, shape in shapes.items() if loss.inputs[name].required}
        for name, declared in loss.inputs.items():
            if declared.role.dense:
                sparse = [shapes[name], (plan.rows, 1, *lead[2:])]
                choices[name] = [lead, (plan.rows, plan.classes)] if plan.soft else [*sparse, lead]
            elif name in plan.optional or (name in given and declared.role.kind is Kind.TARGET):
                choices[name] = [lead, (plan.classes,), lead[:-1], (plan.rows, _NEGATIVES, *lead[1:]), ()]
        for chosen in product(*choices.values()):
            yield dict(zip(choices, chosen, strict=True))


def _deepened(shapes: dict[str, Shape], row_axes: dict[str, int], depth: int | None) -> Iterator[dict[str, Shape]]:
    """One more axis for the inputs that have rows: last, as torch has it, or else after the rows."""
    if depth is None:
        yield shapes
        return
    yield shapes | {name: (*shapes[name], depth) for name in row_axes}
    yield shapes | {name: (shapes[name][0], depth, *shapes[name][1:]) for name in row_axes}
