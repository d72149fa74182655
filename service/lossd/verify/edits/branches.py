"""Edits to some elements only. People write out two branches where the formula has one expression for both."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lossd.verify.edits.steps import Change, PendingStep, Shape, Slip


def on_one_branch(slips: Iterable[Slip], inputs: Mapping[str, Tensor]) -> Iterator[Slip]:
    """Each slip for one of two labels, or for one of two coordinates."""
    labels = {
        f"where {name} is {value:g}": tensor == value
        for name, tensor in inputs.items()
        if tensor.numel() and (tensor.eq(high := tensor.max()) ^ tensor.eq(low := tensor.min())).all()
        for value in (float(high), float(low))
    }
    for edit, *_ in slips:
        step = edit.steps[0]
        if step.result.floating and step.result.shape and len(step.results) == 1:
            for where, mask in _branches(step.result.shape, labels):
                words = f"only {where}, {edit.words}"
                yield Slip(replace(edit, change=partial(_only, mask, edit.change), words=words), rare=True)


def _branches(shape: Shape, labels: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    yield from ((where, mask) for where, mask in labels.items() if mask.shape == shape)
    if shape[-1] == 2:
        for position, word in enumerate(("first", "second")):
            yield f"for the {word} of the two columns", torch.arange(2) == position


def _only(mask: Tensor, change: Change, operation: PendingStep) -> Any:
    return torch.where(mask, change(operation), operation.run())
