"""torch's losses on pairs and triplets of vectors."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from lossd.frameworks.declaration import Quirk
from lossd.frameworks.quirks import BROADCASTS
from lossd.frameworks.shapes import check_equal_ranks, check_norm_order
from lossd.frameworks.torch import torch_loss
from lossd.losses import embeddings
from lossd.spec import Embeddings, Epsilon, Margin, Reduction, Signs, Swap, Terms

_TRIPLETS = "anchor: & *S C, positive: & *S C, negative: & *S C"
_PositiveMargin = Annotated[Margin, Field(gt=0)]


def _is_short(vectors: Tensor) -> bool:
    return bool((vectors.square().sum(-1) < 1e-12 / torch.finfo(vectors.dtype).eps).any())


@torch_loss(
    embeddings.cosine_embedding_loss,
    BROADCASTS,
    Quirk(
        "1e-12 is added to each squared norm, which shrinks the cosine of short vectors.",
        lambda call: _is_short(call.input1) or _is_short(call.input2),
    ),
    "A target other than 1 and -1 costs nothing.",
    shapes=[
        "input1: & N C, input2: & N C, target: N",
        "input1: & N C, input2: & N C, target: 1",
        "input1: & C, input2: & C, target: ",
    ],
    check=lambda inputs, params: check_equal_ranks({name: inputs[name] for name in ("input1", "input2")}, params),
)
def cosine_embedding_loss(
    input1: Embeddings, input2: Embeddings, target: Signs, *, margin: Margin = 0.0, reduction: Reduction = "mean"
) -> Terms:
    """Pairs should point the same way where the target is 1, and apart where it is -1."""
    return Terms(functional.cosine_embedding_loss(input1, input2, target, margin, reduction="none"), reduction)


@torch_loss(embeddings.triplet_margin_loss, BROADCASTS, shapes=_TRIPLETS, check=check_norm_order)
def triplet_margin_loss(
    anchor: Embeddings,
    positive: Embeddings,
    negative: Embeddings,
    *,
    margin: _PositiveMargin = 1.0,
    p: embeddings.NormOrder = 2,
    eps: Epsilon = 1e-6,
    swap: Swap = False,
    reduction: Reduction = "mean",
) -> Terms:
    """The anchor should be nearer to the positive than to the negative, by the margin."""
    values = functional.triplet_margin_loss(anchor, positive, negative, margin, p, eps, swap, reduction="none")
    return Terms(values, reduction)


@torch_loss(embeddings.triplet_margin_with_distance_loss, BROADCASTS, shapes=_TRIPLETS, check=check_equal_ranks)
def triplet_margin_with_distance_loss(
    anchor: Embeddings,
    positive: Embeddings,
    negative: Embeddings,
    *,
    margin: _PositiveMargin = 1.0,
    swap: Swap = False,
    reduction: Reduction = "mean",
) -> Terms:
    """The triplet loss with torch's default distance; a request cannot carry a `distance_function`."""
    return triplet_margin_loss(anchor, positive, negative, margin=margin, swap=swap, reduction=reduction)
