"""The shapes of a case's inputs: those of the loss's example, resized."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from lossd.engine.requests import params_model
from lossd.spec import Content, Kind
from lossd.spec.declaration import Loss
from lossd.spec.shapes import Shape
from lossd.verify.vectors.cases import Case

_FRAMES, _NEGATIVES, _LONGEST_OTHER_AXIS = 9, 6, 14


def proposals(loss: Loss, case: Case) -> Iterator[dict[str, Shape]]:
    """The likeliest first. The engine decides which of them the loss takes."""
    given = {name: np.shape(example) for name, example in loss.example_inputs.items()}
    layout = loss.layout(vars(params_model(loss)(**loss.example_params)), given)
    class_axes, prediction = layout.class_axes, loss.prediction
    row_axes = layout.row_axes or {name: 0 for name, shape in given.items() if shape and class_axes.get(name) != 0}
    transcripts = [name for name in given if loss.inputs[name].role.content is Content.TRANSCRIPTS]

    def size(name: str, axis: int, label: str | None) -> int:
        if row_axes.get(name) == axis:
            return case.rows
        if label is None:
            return case.classes if callable(loss.shapes) else given[name][axis]
        if not class_axes or class_axes.get(name) == axis:
            return case.classes
        if transcripts:  # a label and a blank take a frame each
            frames = case.length or (_FRAMES if case.longest < 2**12 else 3)
            return frames // 3 if label in layout.axes[transcripts[0]] else frames
        return case.length or min(case.classes + 1, _LONGEST_OTHER_AXIS if case.classes < 256 else 2)

    resized = {name: tuple(size(name, *each) for each in enumerate(layout.axes[name])) for name in given}
    for shapes in _deepened(resized, row_axes, case.depth):
        lead = shapes[prediction]
        choices = {name: [shape] for name, shape in shapes.items() if loss.inputs[name].required}
        for name, declared in loss.inputs.items():
            if declared.role.dense:
                sparse = [shapes[name], (case.rows, 1, *lead[2:])]
                choices[name] = [lead, (case.rows, case.classes)] if case.soft else [*sparse, lead]
            elif name in case.optional or (name in given and declared.role.kind is Kind.TARGET):
                others = [lead, (case.classes,), lead[:-1], (case.rows, _NEGATIVES, *lead[1:]), ()]
                choices[name] = [shapes[name], *others] if name in shapes else others
        for chosen in product(*choices.values()):
            yield dict(zip(choices, chosen, strict=True))


def _deepened(shapes: dict[str, Shape], row_axes: dict[str, int], depth: int | None) -> Iterator[dict[str, Shape]]:
    """One more axis for the inputs that have rows: last, as torch has it, or else after the rows."""
    if depth is None:
        yield shapes
        return
    yield shapes | {name: (*shapes[name], depth) for name in row_axes}
    yield shapes | {name: (shapes[name][0], depth, *shapes[name][1:]) for name in row_axes}
