"""ONNX's two loss operators. Classes lie along axis 1."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from lossd.limits import ELEMENT_WORK
from lossd.networks.operators.activations import log_softmax
from lossd.networks.operators.registry import Floats, Indices, Operation, operator
from lossd.networks.operators.spec import checked_indices, require, require_shape, same_type

Reduction = Literal["none", "sum", "mean"]
Label = Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)]


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Floats,
    labels: Indices,
    weights: Floats | None = None,
    *,
    ignore_index: Label | None = None,
    reduction: Reduction = "mean",
) -> Operation:
    same_type(x, weights)
    require(x.rank >= 2 and x.shape[1], f"its input {x} has no classes along axis 1")
    classes = x.shape[1]
    require_shape(labels, x.shape[:1] + x.shape[2:], "labels")
    require_shape(weights, (classes,), "weights")
    wide = torch.promote_types(x.dtype, torch.float32)

    def kernel(x: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        counted = torch.ones_like(labels, dtype=torch.bool) if ignore_index is None else labels.long() != ignore_index
        labels = checked_indices(labels * counted, classes, wrap=False)
        shares = torch.where(counted, x.new_ones((), dtype=wide) if weights is None else weights.to(wide)[labels], 0)
        losses = torch.where(counted, -x.gather(1, labels.unsqueeze(1)).squeeze(1), 0) * shares
        if reduction != "none":
            losses = losses.sum() / (shares.sum() if reduction == "mean" else 1)
        return losses.to(x.dtype)

    result = x.shaped(labels.shape if reduction == "none" else ())
    return Operation(kernel, result, ELEMENT_WORK * labels.extent, scratch=80 * labels.extent)


@operator("SoftmaxCrossEntropyLoss", outputs=2)
def softmax_cross_entropy(
    x: Floats,
    labels: Indices,
    weights: Floats | None = None,
    *,
    ignore_index: Label | None = None,
    reduction: Reduction = "mean",
) -> Operation:
    likelihood = negative_log_likelihood(x, labels, weights, ignore_index=ignore_index, reduction=reduction)
    logarithms = log_softmax(x, axis=1)

    def kernel(x: Tensor, labels: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        log_probabilities = logarithms.kernel(x)
        return likelihood.kernel(log_probabilities, labels, weights), log_probabilities

    return Operation(
        kernel, [*likelihood.specs, x], likelihood.work + logarithms.work, likelihood.scratch + logarithms.scratch
    )
