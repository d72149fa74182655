"""What is known of a tensor before it exists, and the checks that shape rules share."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor

from lossd.limits import checkpoint
from lossd_client.errors import DTypeError, InvalidError, clip

Shape = tuple[int, ...]

LANE_WORK = 400  # for each run of elements that a kernel takes together; it dominates where the runs are short


@dataclass(frozen=True, slots=True)
class Spec:
    shape: Shape
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Spec":
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """The size for pricing: an empty axis counts as one, since kernels still walk the others."""
        return math.prod(size or 1 for size in self.shape)

    @property
    def nbytes(self) -> int:
        return self.extent * self.dtype.itemsize

    def shaped(self, shape: Iterable[int]) -> "Spec":
        return Spec(tuple(shape), self.dtype)

    def resized(self, axis: int, size: int) -> "Spec":
        return self.shaped((*self.shape[:axis], size, *self.shape[axis + 1 :]))

    def typed(self, dtype: torch.dtype) -> "Spec":
        return Spec(self.shape, dtype)

    def with_floats(self, dtype: torch.dtype | None) -> "Spec":
        return self.typed(dtype) if dtype and self.dtype.is_floating_point else self

    def axis(self, axis: int) -> int:
        return positive_axes([axis], self.rank)[0]

    def __str__(self) -> str:
        return shown(self.shape)


def shown(numbers: Sequence[object]) -> str:
    return clip(list(numbers[:20]), 100)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def require(condition: object, problem: str, code: str = "shape") -> None:
    if not condition:
        raise InvalidError(problem, code=code)


def positive_axes(axes: Sequence[int], rank: int) -> list[int]:
    require(all(-rank <= axis < rank for axis in axes), f"a tensor of rank {rank} has no axis {shown(axes)}")
    positive = [axis % rank for axis in axes]
    require(len(set(positive)) == len(positive), f"the axes {shown(axes)} repeat")
    return positive


def broadcast(*shapes: Sequence[int]) -> Shape:
    sizes = [set(column) - {1} for column in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(column) > 1 for column in sizes):
        raise InvalidError(f"the shapes {' and '.join(map(shown, shapes[:4]))} do not broadcast", code="shape")
    return tuple(max(column, default=1) for column in reversed(sizes))


def require_broadcast_to(part: Spec | None, shape: Shape, name: str) -> None:
    if part:
        require(broadcast(part.shape, shape) == shape, f"its {name} {part} does not broadcast to {shown(shape)}")


def require_shape(part: Spec | None, shape: Shape, name: str) -> None:
    if part:
        require(part.shape == shape, f"its {name} has shape {part}, not {shown(shape)}")


def same_type(*specs: Spec | None) -> torch.dtype:
    dtypes = {spec.dtype for spec in specs if spec}
    if len(dtypes) > 1:
        raise DTypeError(f"its inputs mix the types {' and '.join(sorted(map(type_name, dtypes)))}")
    return dtypes.pop()


def checked_indices(indices: Tensor, size: int, *, wrap: bool = True) -> Tensor:
    """Indices as int64, from 0 and below `size`. A kernel given any other may crash, or spoil the GPU for everyone."""
    indices = indices.long()
    if not indices.numel():
        return indices
    least, most = torch.stack(torch.aminmax(indices)).tolist()
    if most >= size or least < (-size if wrap else 0):
        index = most if most >= size else least
        raise InvalidError(f"the index {index} is outside the {size} entries (0 to {size - 1})", code="out_of_range")
    return torch.where(indices < 0, indices + size, indices) if least < 0 else indices


def check_deadline_in_backward(tensor: Tensor) -> None:
    """Make a backward pass stop at this tensor if the call is out of time or abandoned."""
    if tensor.grad_fn is not None:
        tensor.register_hook(lambda _: checkpoint())
