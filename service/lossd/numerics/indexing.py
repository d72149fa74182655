"""Class ids, and vectors laid along the class axis."""

import torch
from torch import Tensor

from lossd.numerics.primitives import primitive


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector laid along one axis, to broadcast over the others."""
    return vector.reshape(vector.shape + (1,) * (rank - 1 - axis % rank))


def pick(scores: Tensor, ids: Tensor, axis: int = -1) -> Tensor:
    """The score of each id's class. With no classes, every id is an ignored one."""
    return scores.gather(axis, ids.unsqueeze(axis)).squeeze(axis) if scores.shape[axis] else scores.sum(axis)


@primitive
def is_class(ids: Tensor, classes: int, axis: int) -> Tensor:
    """One-hot booleans, from ids that have a class axis of size 1."""
    return ids == along(torch.arange(classes, device=ids.device), axis, ids.ndim)


def label_weights(ids: Tensor, weight: Tensor | None, ignore_index: int | None) -> tuple[Tensor, Tensor]:
    """The ids, safe to index with, and the weight of each. An ignored one becomes class 0 with weight 0."""
    kept = ids != (-1 if ignore_index is None else ignore_index)
    ids = ids * kept
    return ids, kept if weight is None or not len(weight) else weight.take(ids).where(kept, 0)
