"""Segmentation losses on the overlap of predicted and true regions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from lossd.numerics.calculus import weigh
from lossd.numerics.indexing import is_class
from lossd.numerics.overlap import Regions, dice, generalized_dice, probability_and_complement, tversky
from lossd.spec import (
    UNIT_INTERVAL,
    Content,
    Kind,
    Params,
    Reduction,
    Role,
    Terms,
    When,
    elementwise_cost,
    loss,
    refuse_where,
)
from lossd.spec.declaration import LossFunction
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array

PredictedRegions = Annotated[
    Tensor,
    Role(
        Kind.PREDICTION,
        "Probabilities, or logits with sigmoid or softmax.",
        content=Content.PROBABILITIES,
        when=(
            When("sigmoid", True, Role(Kind.PREDICTION, "Logits.", content=Content.BINARY_LOGITS)),
            When("softmax", True, Role(Kind.PREDICTION, "Logits.", content=Content.LOGITS)),
        ),
    ),
]
TrueRegions = Annotated[
    Tensor,
    Role(
        Kind.INTEGER,
        "Masks in the prediction's shape, or with to_onehot_y one channel of class ids.",
        content=Content.CLASS_IDS,
        dense=Role(Kind.TARGET, "Masks.", UNIT_INTERVAL, content=Content.PROBABILITIES),
    ),
]
ChannelWeight = Annotated[
    Tensor, Role(Kind.CONSTANT, "A weight for each class that is included, or one for all.", content=Content.WEIGHTS)
]
IncludeBackground = Annotated[bool, Field(description="Whether channel 0 counts, when there are several.")]
ToOnehot = Annotated[bool, Field(description="Whether target holds class ids.")]
Sigmoid = Annotated[bool, Field(description="Apply a sigmoid to input.")]
Softmax = Annotated[bool, Field(description="Apply a softmax over input's channels, when there are several.")]
SmoothNumerator = Annotated[float, Field(description="Added to the score's numerator.")]
SmoothDenominator = Annotated[float, Field(description="Added to the score's denominator.")]
Batch = Annotated[bool, Field(description="Pool the whole batch into one score for each class.")]
SoftLabel = Annotated[bool, Field(description="Measure the overlap as min(p, y), which is best at p = y for soft y.")]


def _check(inputs: Mapping[str, Array], params: Params) -> None:
    input, target, weight = inputs["input"], inputs["target"], inputs.get("weight")
    channels = input.shape[1]
    if params["sigmoid"] and params["softmax"]:
        raise InvalidError("sigmoid and softmax are both set; choose one", "params.softmax", "param")
    if not params["sigmoid"] and not (params["softmax"] and channels > 1):
        fix = "set sigmoid or softmax" if channels > 1 else "in one channel set sigmoid"
        refuse_where(UNIT_INTERVAL.outside(input), input, "input", f"between 0 and 1; for logits {fix}")
    if channels != 1 and params["to_onehot_y"] != (target.shape[1] == 1):
        message = (
            f"target has {target.shape[1]} of input's {channels} channels; to_onehot_y goes with one, of class ids"
        )
        raise InvalidError(message, "inputs.target", "shape")
    included = channels - (channels > 1 and not params["include_background"])
    if weight is not None and weight.ndim and len(weight) != included:
        raise InvalidError(f"weight has {len(weight)} classes, but {included} are included", "inputs.weight", "shape")


def _ignored(inputs: Mapping[str, Array], params: Params) -> list[str]:
    channels = inputs["input"].shape[1]
    for_several = ["softmax", "to_onehot_y", "include_background"] if channels == 1 else []
    return for_several + (["weight"] if channels - (not params["include_background"]) <= 1 else [])


_EXAMPLE = {"input": [[[0.9, 0.7, 0.2, 0.1]], [[0.4, 0.3, 0.8, 0.6]]], "target": [[[1, 1, 0, 0]], [[0, 1, 1, 1]]]}
_SHAPES = ["input: N C *D, target: N C *D", "input: N C *D, target: N 1 *D"]


def _overlap_loss(
    formula: str, shapes: list[str], module: str, aliases: Sequence[str] = (), **options: float
) -> Callable[[LossFunction], LossFunction]:
    return loss(
        formula=formula,
        shapes=shapes,
        example={**_EXAMPLE, **options},
        classes="C",
        check=_check,
        ignores=_ignored,
        cost=lambda layout: elementwise_cost(2 * layout.elements, unreduced=layout.rows * layout.classes),
        coupled=lambda params: "batch pools all the rows into one score" if params["batch"] else None,
        symbols={"s_{nr}": "smooth_nr", "s_{dr}": "smooth_dr"},
        aliases=aliases,
        source=f"monai.losses.{module}, without other_act and ignore_index",
    )


@_overlap_loss(
    formula=r"1 - \frac{2 \sum p y + s_{nr}}{\sum p + \sum y + s_{dr}}",
    shapes=[f"{shapes}, weight: {weight}" for weight in ("W", "") for shapes in _SHAPES],
    module="DiceLoss",
    aliases=["soft Dice", "Jaccard", "F1"],
)
def dice_loss(
    input: PredictedRegions,
    target: TrueRegions,
    weight: ChannelWeight | None = None,
    *,
    include_background: IncludeBackground = True,
    to_onehot_y: ToOnehot = False,
    sigmoid: Sigmoid = False,
    softmax: Softmax = False,
    squared_pred: Annotated[bool, Field(description="Square p and y in the denominator.")] = False,
    jaccard: Annotated[bool, Field(description="Use the Jaccard index, a soft IoU, instead.")] = False,
    reduction: Reduction = "mean",
    smooth_nr: SmoothNumerator = 1e-5,
    smooth_dr: SmoothDenominator = 1e-5,
    batch: Batch = False,
    soft_label: SoftLabel = False,
) -> Terms:
    """Dice loss of each row and class, over the axes that follow them."""
    regions = _regions(input, target, include_background, sigmoid, softmax, soft_label and not squared_pred, batch)
    values = dice(regions, squared_pred, jaccard, smooth_nr, smooth_dr)
    values = weigh(values, weight if values.shape[-1] != 1 else None)
    return Terms(values.reshape(values.shape + (1,) * (input.ndim - 2)), reduction)


@_overlap_loss(
    formula=r"1 - \frac{\sum p y + s_{nr}}{\sum p y + \alpha \sum p (1 - y) + \beta \sum (1 - p) y + s_{dr}}",
    shapes=_SHAPES,
    module="TverskyLoss",
    alpha=0.3,
    beta=0.7,
)
def tversky_loss(
    input: PredictedRegions,
    target: TrueRegions,
    *,
    include_background: IncludeBackground = True,
    to_onehot_y: ToOnehot = False,
    sigmoid: Sigmoid = False,
    softmax: Softmax = False,
    alpha: Annotated[float, Field(description="The weight of false positives.")] = 0.5,
    beta: Annotated[float, Field(description="The weight of false negatives.")] = 0.5,
    reduction: Reduction = "mean",
    smooth_nr: SmoothNumerator = 1e-5,
    smooth_dr: SmoothDenominator = 1e-5,
    batch: Batch = False,
    soft_label: SoftLabel = False,
) -> Terms:
    """Dice loss with separate weights for false positives and false negatives."""
    regions = _regions(input, target, include_background, sigmoid, softmax, soft_label, batch)
    return Terms(tversky(regions, alpha, beta, smooth_nr, smooth_dr), reduction)


@_overlap_loss(
    formula=r"1 - \frac{2 \sum_c w_c \sum p y + s_{nr}}{\sum_c w_c \sum (p + y) + s_{dr}}, \quad w_c = 1 / (\sum y)^2",
    shapes=_SHAPES,
    module="GeneralizedDiceLoss",
    aliases=["GDL"],
)
def generalized_dice_loss(
    input: PredictedRegions,
    target: TrueRegions,
    *,
    include_background: IncludeBackground = True,
    to_onehot_y: ToOnehot = False,
    sigmoid: Sigmoid = False,
    softmax: Softmax = False,
    w_type: Annotated[
        Literal["square", "simple", "uniform"], Field(description="A class weighs 1 / volume^2, 1 / volume or 1.")
    ] = "square",
    reduction: Reduction = "mean",
    smooth_nr: SmoothNumerator = 1e-5,
    smooth_dr: SmoothDenominator = 1e-5,
    batch: Batch = False,
    soft_label: SoftLabel = False,
) -> Terms:
    """Generalised Dice loss (Sudre et al., 2017): one score for each row, in which small classes weigh more.

    A class that is absent gets the largest weight among the others.
    """
    regions = _regions(input, target, include_background, sigmoid, softmax, soft_label, batch)
    volumes = regions.pooled(regions.target)
    weights = torch.ones_like(volumes)
    if w_type != "uniform" and volumes.numel():
        absent = volumes == 0
        weights = (1 / volumes.masked_fill(absent, 1) ** (2 if w_type == "square" else 1)).masked_fill(absent, 0)
        weights = torch.where(absent, weights.amax(-1, keepdim=True), weights)
    values = generalized_dice(regions, weights, smooth_nr, smooth_dr)
    return Terms(values.reshape(values.shape + (1,) * (input.ndim - 2)), reduction)


def _regions(
    input: Tensor, target: Tensor, background: bool, sigmoid: bool, softmax: bool, soft: bool, batch: bool
) -> Regions:
    channels = input.shape[1]
    from_logits = sigmoid or (softmax and channels > 1)
    p, not_p = probability_and_complement(input, not sigmoid) if from_logits else (input, 1 - input)
    if not target.is_floating_point():
        target = is_class(target, channels, 1).to(input.dtype)
    if not background and channels > 1:
        p, not_p, target = p[:, 1:], not_p[:, 1:], target[:, 1:]
    return Regions(p, not_p, target, soft, batch)
