"""Focal losses (Lin et al., 2017): cross-entropy that fades as a prediction comes right."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from lossd.numerics.binary import focal_logistic_loss, focal_nll, logistic_loss
from lossd.numerics.calculus import weigh
from lossd.numerics.indexing import is_class, label_weights, pick
from lossd.numerics.softmax import log_softmax
from lossd.spec import (
    BinaryLogits,
    ClassIds,
    ClassWeight,
    Gamma,
    Logits,
    Option,
    Params,
    Reduction,
    TargetProbabilities,
    Terms,
    elementwise_cost,
    loss,
)
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array


def _check_alpha(inputs: Mapping[str, Array], params: Params) -> None:
    if (alpha := params["alpha"]) != -1 and not 0 <= alpha <= 1:
        raise InvalidError(f"alpha is {alpha}, but must be between 0 and 1, or -1 for none", "params.alpha", "param")


@loss(
    formula=r"-\alpha_t (1 - p_t)^\gamma \left( y \log p + (1 - y) \log (1 - p) \right), \quad p = \sigma(x),"
    r" \quad p_t = y p + (1 - y)(1 - p), \quad \alpha_t = y \alpha + (1 - y)(1 - \alpha)",
    shapes="inputs: *S, targets: *S",
    example={"inputs": [2.0, -1.5, 0.3], "targets": [1.0, 0.0, 0.25]},
    check=_check_alpha,
    cost=lambda layout: elementwise_cost(2 * layout.elements),
    source="torchvision.ops.sigmoid_focal_loss",
)
def sigmoid_focal_loss(
    inputs: BinaryLogits,
    targets: TargetProbabilities,
    *,
    alpha: Annotated[float, Field(description="The weight of positives, from 0 to 1; -1 for no weighting.")] = 0.25,
    gamma: Gamma = 2.0,
    reduction: Reduction = "none",
) -> Terms:
    """Binary focal loss of logits."""
    values = focal_logistic_loss(inputs, targets, gamma) if gamma else logistic_loss(inputs, targets)
    return Terms(values if alpha < 0 else weigh(values, alpha * targets + (1 - alpha) * (1 - targets)), reduction)


@loss(
    formula=r"-\alpha_c \, w_c \, [c = y] \, (1 - p_c)^\gamma \log p_c, \quad p = \operatorname{softmax}(x),"
    r" \quad \alpha_0 = 1 - \alpha, \quad \alpha_{c > 0} = \alpha",
    shapes="pred: N C *D, target: N *D, weight: C",
    example={"pred": [[2.0, 0.5, -1.0], [0.1, 0.2, 3.0]], "target": [0, 1], "alpha": 0.25, "reduction": "sum"},
    source="kornia.losses.focal_loss",
    cost=lambda layout: elementwise_cost(2 * layout.elements, unreduced=layout.elements),
)
def focal_loss(
    pred: Logits,
    target: ClassIds,
    weight: ClassWeight | None = None,
    *,
    alpha: Annotated[float | None, Field(description="The weight of every class but 0, which gets 1 - alpha.")] = None,
    gamma: Gamma = 2.0,
    reduction: Reduction = "none",
    ignore_index: Annotated[
        int | None, Field(description="Targets with this id have a loss of 0."), Option.IGNORE_INDEX
    ] = -100,
) -> Terms:
    """Multiclass focal loss of logits against class ids.

    As in kornia, the unreduced loss has the shape of `pred`, with 0 at the other classes, and the mean divides by all
    of its elements: it is 1/C of the mean over rows.
    """
    ids, weights = label_weights(target, weight, ignore_index)
    values = weigh(focal_nll(pick(log_softmax(pred, 1), ids, 1), gamma), weights)
    if alpha is not None:
        values = weigh(values, values.new_tensor(alpha).where(ids > 0, 1 - alpha))
    return Terms(values[:, None].where(is_class(ids[:, None], pred.shape[1], 1), 0), reduction)
