"""Losses that contrast each embedding with the others in its batch."""

from collections.abc import Mapping
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from lossd.limits import Cost
from lossd.numerics.calculus import nan_or_zero, weigh
from lossd.numerics.softmax import log_softmax
from lossd.numerics.vectors import dot, unit
from lossd.spec import (
    Embeddings,
    Groups,
    Layout,
    Params,
    Reduction,
    Temperature,
    Terms,
    elementwise_cost,
    loss,
    pairwise_cost,
)
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array

_ANCHORS = [[1.0, 0.5], [-0.5, 1.0], [0.8, 0.2]]
_POSITIVES = [[0.9, 0.4], [-0.3, 1.2], [1.1, -0.1]]


@loss(
    formula=r"\frac1N \sum_i \left( \frac{\lambda}{4} (\|a_i\|^2 + \|p_i\|^2) - \operatorname*{mean}_{j : y_j = y_i}"
    r" \log \operatorname{softmax}(a_i P^\top)_j \right)",
    shapes=["anchor: N D, positive: N D, labels: N", "anchor: N D, positive: N D, labels: N 1"],
    example={"anchor": _ANCHORS, "positive": _POSITIVES, "labels": [0, 1, 0]},
    cost=lambda layout: pairwise_cost(layout["N"], layout["N"], layout["D"]),
    coupled="each anchor is compared with every positive in the batch",
    source="paddle.nn.functional.npair_loss",
    symbols={
        "a": "anchor",
        "p": "positive",
        "P": "all the rows of `positive`",
        "y": "labels",
        r"\lambda": "l2_reg",
        "N": "the number of rows",
    },
)
def npair_loss(
    anchor: Embeddings,
    positive: Embeddings,
    labels: Groups,
    *,
    l2_reg: Annotated[float, Field(description="The weight of the penalty on the embeddings' lengths.")] = 0.002,
) -> Terms:
    """N-pair loss: each anchor must pick the positives of its label out of the batch, by dot product."""
    same = _same(labels, anchor.dtype)
    values = (0 - weigh(log_softmax(anchor @ positive.T), same).sum(1)) / same.sum(1)
    if l2_reg:
        values = values + l2_reg / 4 * (anchor.square() + positive.square()).sum(1)
    return Terms(values, "mean")


def _check_negatives(inputs: Mapping[str, Array], params: Params) -> None:
    keys, mode = inputs.get("negative_keys"), params["negative_mode"]
    if (mode == "paired") != (keys is not None and keys.ndim == 3):
        wanted = "[N, M, D]" if mode == "paired" else "[M, D], or none; for [N, M, D] set it to paired"
        message = f"negative_mode {mode} takes negative_keys of shape {wanted}"
        raise InvalidError(message, "inputs.negative_keys", "shape")


def _info_nce_cost(layout: Layout) -> Cost:
    paired = len(layout.axes.get("negative_keys", ())) == 3
    keys = layout["M"] + 1 if "M" in layout.sizes else layout["N"]
    return pairwise_cost(layout["N"], keys, layout["D"]) + elementwise_cost(layout.elements if paired else 0)


@loss(
    formula=r"-\log \frac{e^{\cos(q, k_+) / T}}{e^{\cos(q, k_+) / T} + \sum_j e^{\cos(q, k_j) / T}}",
    shapes=[
        "query: N D, positive_key: N D, negative_keys: M D",
        "query: N D, positive_key: N D, negative_keys: N M D",
    ],
    example={"query": _ANCHORS, "positive_key": _POSITIVES},
    check=_check_negatives,
    cost=_info_nce_cost,
    coupled=lambda params: (
        None if params["negative_mode"] == "paired" else "unpaired negatives are shared by the batch"
    ),
    source="info_nce.info_nce, of info-nce-pytorch",
    symbols={"q": "query", "k_+": "positive_key", "k_j": "a negative key", "T": "temperature"},
    aliases=["NT-Xent", "CLIP", "MultipleNegativesRankingLoss"],
)
def info_nce_loss(
    query: Embeddings,
    positive_key: Embeddings,
    negative_keys: Embeddings | None = None,
    *,
    temperature: Temperature = 0.1,
    reduction: Reduction = "mean",
    negative_mode: Annotated[
        Literal["unpaired", "paired"], Field(description="Whether each query has negative keys of its own.")
    ] = "unpaired",
) -> Terms:
    """InfoNCE: each query must pick its positive key from among the negative ones, by cosine.

    Without `negative_keys`, the other rows' positive keys are the negatives.
    """
    query, positive_key = unit(query), unit(positive_key)
    if negative_keys is None:
        return Terms(0 - log_softmax(query @ positive_key.T / temperature).diagonal(), reduction)
    negatives = (query[:, None] @ unit(negative_keys).mT).squeeze(1)
    scores = torch.cat([dot(query, positive_key), negatives], 1)
    return Terms(0 - log_softmax(scores / temperature)[:, 0], reduction)


@loss(
    formula=r"-\operatorname*{mean}_{p \ne i : \, y_p = y_i} \log"
    r" \frac{e^{\cos(z_i, z_p) / T}}{\sum_{j \ne i} e^{\cos(z_i, z_j) / T}}",
    shapes="embeddings: N D, labels: N",
    example={"embeddings": [[1.0, 0.5], [-0.5, 1.0], [0.8, -0.2], [0.3, 1.2]], "labels": [0, 1, 0, 1]},
    cost=lambda layout: pairwise_cost(layout["N"], layout["N"], layout["D"]),
    coupled="each embedding is compared with every other in the batch",
    source="pytorch_metric_learning.losses.SupConLoss",
    symbols={"z": "embeddings", "p": "a row with the label of row i", "T": "temperature"},
    aliases=["SupCon"],
)
def supervised_contrastive_loss(
    embeddings: Embeddings, labels: Groups, *, temperature: Temperature = 0.1, reduction: Reduction = "mean"
) -> Terms:
    """Supervised contrastive loss (Khosla et al., 2020): each embedding must pick out those of its label, by cosine.

    A row that is alone in its label has a loss of 0, and the mean leaves it out.
    """
    directions = unit(embeddings)
    itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    scores = (directions @ directions.T / temperature).masked_fill(itself, -torch.inf)
    positives = _same(labels, scores.dtype).masked_fill_(itself, 0)
    counts = positives.sum(1)
    log_probs = log_softmax(scores).masked_fill(itself, 0)
    return Terms((0 - weigh(log_probs, positives).sum(1)) / counts.clamp(min=1), reduction, counts > 0)


def _same(labels: Tensor, dtype: torch.dtype) -> Tensor:
    """1 where two rows have the same label, and NaN beside a label that is NaN."""
    labels = labels.flatten()
    return (labels[:, None] == labels) + nan_or_zero(labels.to(dtype))
