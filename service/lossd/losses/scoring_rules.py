"""scikit-learn's scores of predicted class probabilities."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from lossd.numerics import binary
from lossd.numerics.calculus import weigh
from lossd.numerics.elementary import log, square
from lossd.numerics.indexing import is_class
from lossd.spec import (
    Array,
    Content,
    InputWarning,
    InvalidError,
    Kind,
    Option,
    Params,
    Reduction,
    Role,
    SampleWeight,
    Terms,
    When,
    loss,
    refuse_where,
)
from lossd.spec.input_warnings import unnormalised_probabilities
from lossd.spec.roles import CLASS_IDS, GIVEN, PROBABILITIES, TARGET_DISTRIBUTION


def _unnormalised_rows(name: str, values: Array, class_axis: int | None) -> InputWarning | None:
    return None if class_axis is None else unnormalised_probabilities(name, values, class_axis)


_LISTED = Role(Kind.INTEGER, "Labels.", content=Content.GROUPS, dense=TARGET_DISTRIBUTION)
TrueClasses = Annotated[
    Tensor,
    replace(
        CLASS_IDS,
        description="Class ids from 0, or the values that labels lists, or one-hot rows.",
        dense=TARGET_DISTRIBUTION,
        when=(When("labels", GIVEN, _LISTED), When("pos_label", GIVEN, _LISTED)),
    ),
]
ClassProbabilities = Annotated[
    Tensor,
    replace(
        PROBABILITIES,
        description="A probability for each class, or in one column that of the second of two.",
        content=Content.DISTRIBUTION,
        warning_check=_unnormalised_rows,
    ),
]
Labels = Annotated[
    list[Annotated[int, Field(ge=-(2**63), lt=2**63)]] | None,
    Field(description="The label of each class, in rising order, where they are not 0, 1, 2 and so on."),
]


def _shapes(prediction: str) -> list[str]:
    pairs = [("N 1", "N"), ("N 1", "N 1"), ("N C", "N"), ("N C", "N C"), ("N", "N")]
    return [f"{prediction}: {predicted}, y_true: {true}, sample_weight: N" for predicted, true in pairs]


def _check_labels(inputs: Mapping[str, Array], params: Params) -> None:
    truth, predicted, *_ = inputs.values()
    labels, positive = params["labels"], params.get("pos_label")
    if labels is not None:
        classes = max(predicted.shape[1], 2) if predicted.ndim == 2 else 2
        if len(labels) != classes or labels != sorted(set(labels)):
            raise InvalidError(f"labels must list the {classes} classes, in rising order", "params.labels", "param")
        if truth.dtype.kind == "i":
            refuse_where(~np.isin(truth, labels), truth, "y_true", "one of labels")
    if positive is None:
        return
    if predicted.ndim == 2 and predicted.shape[1] != 1:
        raise InvalidError("pos_label goes with a single column of probabilities", "params.pos_label", "param")
    others = truth[truth != positive]
    if others.size:
        refuse_where((truth != positive) & (truth != others[0]), truth, "y_true", f"{positive} or {others[0]}")


_TRUTH, _PREDICTED = [0, 2], [[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]]


@loss(
    formula=r"-w \sum_c y_c \log p_c",
    shapes=_shapes("y_pred"),
    example={"y_true": _TRUTH, "y_pred": _PREDICTED},
    classes="C",
    check=_check_labels,
    aliases=["logloss", "mlogloss", "logistic loss", "cross-entropy of probabilities"],
    source="sklearn.metrics.log_loss",
)
def log_loss(
    y_true: TrueClasses,
    y_pred: ClassProbabilities,
    sample_weight: SampleWeight | None = None,
    *,
    normalize: Annotated[bool, Field(description="False gives the sum in place of the mean."), Option.AVERAGE] = True,
    labels: Labels = None,
    reduction: Reduction = "mean",
) -> Terms:
    """Cross-entropy of predicted probabilities, for two classes or more.

    Nothing is clipped, so a certain and wrong prediction has an infinite loss. The mean divides by the weights' sum.
    """
    truth, p = _aligned(y_true, y_pred, labels)
    values = binary.log_loss(p, truth) if p.ndim == 1 else 0 - weigh(log(p), truth).sum(-1)
    return Terms(
        weigh(values, sample_weight), "sum" if reduction == "mean" and not normalize else reduction, sample_weight
    )


@loss(
    formula=r"w \sum_c (p_c - y_c)^2",
    shapes=_shapes("y_proba"),
    example={"y_true": _TRUTH, "y_proba": _PREDICTED},
    classes="C",
    check=_check_labels,
    aliases=["Brier score"],
    source="sklearn.metrics.brier_score_loss",
)
def brier_score_loss(
    y_true: TrueClasses,
    y_proba: ClassProbabilities,
    sample_weight: SampleWeight | None = None,
    *,
    pos_label: Annotated[int | None, Field(description="The label whose probability a single column holds.")] = None,
    labels: Labels = None,
    scale_by_half: Annotated[
        bool | Literal["auto"], Field(description="Halve the score; auto does so for two classes.")
    ] = "auto",
    reduction: Reduction = "mean",
) -> Terms:
    """Squared error of predicted probabilities.

    The mean divides by the weights' sum.
    """
    truth, p = _aligned(y_true, y_proba, labels, pos_label)
    values = 2 * square(p - truth) if p.ndim == 1 else square(p - truth).sum(-1)
    halved = (p.ndim == 1 or p.shape[1] == 2) if scale_by_half == "auto" else scale_by_half
    return Terms(weigh(values / 2 if halved else values, sample_weight), reduction, sample_weight)


def _aligned(y_true: Tensor, p: Tensor, labels: list[int] | None, positive: int | None = None) -> tuple[Tensor, Tensor]:
    """Indicators of the true classes, and their probabilities. A single column of those becomes a vector."""
    if p.ndim == 1 or p.shape[1] == 1:
        positive = positive if positive is not None else labels[1] if labels else 1
        return (y_true.flatten() == positive).to(p.dtype), p.flatten()
    if y_true.is_floating_point():
        return y_true, p
    ids = y_true[:, None]
    indicators = is_class(ids, p.shape[1], 1) if labels is None else ids == torch.tensor(labels, device=ids.device)
    return indicators.to(p.dtype), p
