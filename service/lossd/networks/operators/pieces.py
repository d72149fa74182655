"""A kernel cannot be interrupted, so a long one runs in pieces, with the deadline checked between them."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor

from lossd.limits import checkpoint
from lossd.networks.operators.spec import check_deadline_in_backward

PIECE_WORK = 2e10  # about a second


class FreeAxis(NamedTuple):
    """An axis of the output whose `parts` can be computed apart, each from a part of some inputs."""

    parts: int
    output: int
    inputs: Sequence[int | None]  # the matching axis of each input; None, or no entry, for one that is read whole
    overlap: int = 0  # how far each part of an input reaches into the next, as sliding windows do
    stride: int | None = None  # from one part of an input to the next, unless they divide it evenly

    def split(self, tensor: Tensor, along: int, step: int) -> Sequence[Tensor]:
        """Into pieces of `step` parts."""
        if self.stride is None:
            return torch.split(tensor, step * tensor.shape[along] // self.parts, along)
        counts = {first: min(step, self.parts - first) for first in range(0, self.parts, step)}
        return [tensor.narrow(along, at * self.stride, n * self.stride + self.overlap) for at, n in counts.items()]


def in_pieces(kernel: Callable[..., Tensor], axes: Sequence[FreeAxis], work: float) -> Callable[..., Tensor]:
    """A later axis is cut only where one part of the axes before it is still too much work."""
    return partial(_run, kernel, [axis for axis in axes if axis.parts > 1], work)


def _run(kernel: Callable[..., Tensor], axes: Sequence[FreeAxis], work: float, *tensors: Tensor | None) -> Tensor:
    if work <= PIECE_WORK or not axes:
        checkpoint()
        result = kernel(*tensors)
        check_deadline_in_backward(result)
        return result
    axis, *later = axes
    step = max(int(axis.parts * PIECE_WORK / work), 1)
    split = [
        # An input that is broadcast along the axis is read whole too.
        axis.split(tensor, along, step)
        if tensor is not None and along is not None and tensor.dim() >= -along and tensor.shape[along] > 1
        else repeat(tensor)
        for tensor, along in zip(tensors, [*axis.inputs, *[None] * len(tensors)], strict=False)
    ]
    piece_work = work * step / axis.parts
    pieces = zip(*split, strict=False)
    return torch.cat([_run(kernel, later if step == 1 else [], piece_work, *each) for each in pieces], axis.output)
