"""Losses that choose one class among several."""

from torch import Tensor

from lossd.losses.softmax import log_softmax
from lossd.numerics.calculus import weigh
from lossd.spec import (
    ClassIds,
    ClassTarget,
    ClassWeight,
    IgnoreIndex,
    Logits,
    LogProbabilities,
    Reduction,
    Smoothing,
    Terms,
    loss,
)


@loss(
    formula=r"-\sum_c w_c \left( (1 - \epsilon) \, y_c + \frac{\epsilon}{C} \right) \log \operatorname{softmax}(x)_c",
    shapes=[
        "input: N C *D, target: N *D, weight: C",
        "input: N C *D, target: N C *D, weight: C",
        "input: C, target: , weight: C",
        "input: C, target: C, weight: C",
        "input: C, target: 1, weight: C",
    ],
    example={"input": [[2.0, 0.5, -1.0], [0.1, 0.2, 3.0]], "target": [0, 2]},
    source="torch.nn.functional.cross_entropy",
)
def cross_entropy(
    input: Logits,
    target: ClassTarget,
    weight: ClassWeight | None = None,
    *,
    ignore_index: IgnoreIndex = -100,
    label_smoothing: Smoothing = 0.0,
    reduction: Reduction = "mean",
) -> Terms:
    """Softmax cross-entropy of logits against class ids or probabilities.

    With class ids the mean divides by the class weights of the rows kept; with probabilities, by the rows.
    """
    axis = class_axis(input)
    surprisals = 0 - log_softmax(input, dim=axis)  # a plain minus would give -0.0
    weights = None if weight is None else along(weight, axis, input.ndim)
    if target.is_floating_point():
        smoothed = smooth(target, label_smoothing, axis)
        return Terms(weigh(weigh(surprisals, weights), smoothed).sum(axis), reduction)
    terms = _at_labels(surprisals, target, weight, ignore_index, reduction)
    if label_smoothing:
        spread = weigh(surprisals * (label_smoothing / max(input.shape[axis], 1)), weights).sum(axis)
        spread = spread.masked_fill(target.reshape(spread.shape) == ignore_index, 0)
        terms.values = spread.add(terms.values, alpha=1 - label_smoothing) if label_smoothing < 1 else spread
    return terms


@loss(
    formula=r"-w_y \, x_y",
    shapes=[
        "input: N C *D, target: N *D, weight: C",
        "input: C, target: , weight: C",
        "input: C, target: 1, weight: C",
    ],
    example={"input": [[-0.2231, -2.3026, -2.3026], [-1.6094, -1.2040, -0.6931]], "target": [0, 2]},
    source="torch.nn.functional.nll_loss",
)
def nll_loss(
    input: LogProbabilities,
    target: ClassIds,
    weight: ClassWeight | None = None,
    *,
    ignore_index: IgnoreIndex = -100,
    reduction: Reduction = "mean",
) -> Terms:
    """Negative log-likelihood of class ids under log-probabilities.

    The mean divides by the class weights of the rows kept.
    """
    return _at_labels(0 - input, target, weight, ignore_index, reduction)


def class_axis(scores: Tensor) -> int:
    """Torch's convention: after the rows, if there are any."""
    return min(scores.ndim - 1, 1)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector laid along one axis, to broadcast over the others."""
    return vector.reshape(vector.shape + (1,) * (rank - 1 - axis % rank))


def smooth(probabilities: Tensor, smoothing: float, axis: int) -> Tensor:
    if not smoothing:
        return probabilities
    return probabilities * (1 - smoothing) + smoothing / max(probabilities.shape[axis], 1)


def pick(scores: Tensor, ids: Tensor, axis: int) -> Tensor:
    """The score of each id's class. With no classes, every id is an ignored one."""
    return scores.gather(axis, ids.unsqueeze(axis)).squeeze(axis) if scores.shape[axis] else scores.sum(axis)


def label_weights(ids: Tensor, weight: Tensor | None, ignore_index: int | None) -> tuple[Tensor, Tensor]:
    """The ids, safe to index with, and the weight of each. An ignored one becomes class 0 with weight 0."""
    kept = ids != (-1 if ignore_index is None else ignore_index)
    ids = ids * kept
    return ids, kept if weight is None or not len(weight) else weight.take(ids).where(kept, 0)


def _at_labels(losses: Tensor, ids: Tensor, weight: Tensor | None, ignore_index: int, reduction: Reduction) -> Terms:
    ids, weights = label_weights(ids.reshape(()) if losses.ndim == 1 else ids, weight, ignore_index)
    return Terms(weigh(pick(losses, ids, class_axis(losses)), weights), reduction, weights)
