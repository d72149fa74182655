"""Losses that choose one class among several."""

from collections.abc import Mapping

from torch import Tensor

from lossd.numerics.calculus import weigh
from lossd.numerics.indexing import along, label_weights, pick
from lossd.numerics.softmax import log_softmax
from lossd.spec import (
    Array,
    ClassIds,
    ClassTarget,
    ClassWeight,
    IgnoreIndex,
    Logits,
    LogProbabilities,
    Params,
    Reduction,
    Smoothing,
    Terms,
    loss,
)


def ignore_index_beside_probabilities(inputs: Mapping[str, Array], params: Params) -> list[str]:
    return [] if inputs["target"].dtype.kind == "i" else ["ignore_index"]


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
    ignores=ignore_index_beside_probabilities,
    log_likelihood=True,
    source="torch.nn.functional.cross_entropy",
    symbols={r"\epsilon": "label_smoothing"},
    aliases=[
        "CE",
        "xent",
        "softmax_cross_entropy_with_logits",
        "sparse_softmax_cross_entropy_with_logits",
        "label smoothing",
        "LigerCrossEntropyLoss",
        "multi:softprob",
    ],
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
    axis = _class_axis(input)
    log_probs = log_softmax(input, axis)
    weights = None if weight is None else along(weight, axis, input.ndim)
    even_share = label_smoothing / max(input.shape[axis], 1)
    if target.is_floating_point():
        smoothed = target * (1 - label_smoothing) + even_share if label_smoothing else target
        return Terms(0 - weigh(weigh(log_probs, weights), smoothed).sum(axis), reduction)  # a plain minus gives -0.0
    terms = nll_loss(log_probs, target, weight, ignore_index=ignore_index, reduction=reduction)
    if label_smoothing:
        spread = 0 - weigh(log_probs * even_share, weights).sum(axis)
        spread = spread.masked_fill(target.reshape(spread.shape) == ignore_index, 0)
        terms.values = spread + terms.values * (1 - label_smoothing) if label_smoothing < 1 else spread
    return terms


@loss(
    formula=r"-w_y \, x_y",
    shapes=[
        "input: N C *D, target: N *D, weight: C",
        "input: C, target: , weight: C",
        "input: C, target: 1, weight: C",
    ],
    example={"input": [[-0.2231, -2.3026, -2.3026], [-1.6094, -1.2040, -0.6931]], "target": [0, 2]},
    log_likelihood=True,
    source="torch.nn.functional.nll_loss",
    aliases=["negative log-likelihood"],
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
    ids, weights = label_weights(target.reshape(()) if input.ndim == 1 else target, weight, ignore_index)
    return Terms(weigh(0 - pick(input, ids, _class_axis(input)), weights), reduction, weights)


def _class_axis(scores: Tensor) -> int:
    """Torch's convention: after the rows, if there are any."""
    return min(scores.ndim - 1, 1)
