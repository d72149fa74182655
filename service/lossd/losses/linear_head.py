"""Cross-entropy through a linear layer."""

from typing import Annotated

from torch import Tensor

from lossd.limits import ELEMENT_WORK, Cost
from lossd.losses.classification import cross_entropy, ignore_index_beside_probabilities
from lossd.losses.language_models import Softcap, ZLoss
from lossd.numerics.calculus import weigh
from lossd.numerics.elementary import soft_cap, square
from lossd.numerics.indexing import label_weights
from lossd.numerics.linear_head import FLOAT64_LOGITS, SCRATCH_LOGITS, LinearHead, linear_losses
from lossd.numerics.softmax import logsumexp
from lossd.spec import (
    ClassTarget,
    ClassWeight,
    Content,
    Embeddings,
    IgnoreIndex,
    Kind,
    Layout,
    Reduction,
    Role,
    Smoothing,
    Terms,
    elementwise_cost,
    loss,
)

LinearWeight = Annotated[
    Tensor, Role(Kind.PREDICTION, "The layer's weight, one row a class.", content=Content.EMBEDDINGS)
]
LinearBias = Annotated[
    Tensor, Role(Kind.PREDICTION, "The layer's bias; -Infinity masks a class.", content=Content.LOGITS)
]


def _cost(layout: Layout) -> Cost:
    rows, width, features = layout["N"], layout["C"] * layout["D"], layout["F"]
    held = 2 * (rows + width) * features + min(rows * width, max(SCRATCH_LOGITS, width)) + 2 * layout.elements
    careful = elementwise_cost(min(rows * width, max(FLOAT64_LOGITS, width)) + rows * layout["D"], rows * layout["D"])
    return careful + Cost(memory=8 * held, work=rows * width * (3 * features + ELEMENT_WORK) + 50 * held)


@loss(
    formula=r"\operatorname{cross\_entropy}(x W^\top + b, \, y)",
    shapes=[
        "input: N F, linear_weight: C *D F, target: N *D, linear_bias: C *D, weight: C",
        "input: N F, linear_weight: C *D F, target: N C *D, linear_bias: C *D, weight: C",
        "linear_weight: C F, input: F, target: , linear_bias: C, weight: C",
        "linear_weight: C F, input: F, target: C, linear_bias: C, weight: C",
    ],
    example={
        "input": [[1.0, 0.5], [-0.5, 1.0]],
        "linear_weight": [[0.9, 0.4], [-0.3, 1.2], [1.1, -0.1]],
        "target": [0, 2],
        "linear_bias": [0.1, 0.0, -0.2],
    },
    classes="C",
    ignores=ignore_index_beside_probabilities,
    cost=_cost,
    log_likelihood=True,
    widens_itself=True,
    source="torch.nn.functional.linear_cross_entropy, with softcap and lse_square_scale as in Liger Kernel",
    symbols={"W": "linear_weight", "b": "linear_bias", "y": "target"},
    aliases=["LigerFusedLinearCrossEntropyLoss", "cut cross-entropy"],
)
def linear_cross_entropy(
    input: Embeddings,
    linear_weight: LinearWeight,
    target: ClassTarget,
    linear_bias: LinearBias | None = None,
    weight: ClassWeight | None = None,
    *,
    reduction: Reduction = "mean",
    ignore_index: IgnoreIndex = -100,
    label_smoothing: Smoothing = 0.0,
    softcap: Softcap = None,
    lse_square_scale: ZLoss = 0.0,
) -> Terms:
    """Cross-entropy of a linear layer's output, as at the head of a language model, without holding all the logits.

    Small calls compute in float64. Large ones multiply in float32, unless the call is in float64 or float32 overflows.
    The z-loss has no class weight, and the mean divides it by the same total weight as the cross-entropy.
    """
    batched = input.ndim == 2
    hidden, target = (input, target) if batched else (input[None], target[None])
    weight = None if weight is None else weight.double()

    def of_logits(logits: Tensor, truth: Tensor) -> Tensor:
        logits = soft_cap(logits, softcap)
        values = cross_entropy(logits, truth, weight, ignore_index=ignore_index, label_smoothing=label_smoothing).values
        if not lse_square_scale:
            return values
        kept = None if truth.is_floating_point() else truth != ignore_index
        return values + lse_square_scale * weigh(square(logsumexp(logits, 1)).squeeze(1), kept)

    head = LinearHead(
        linear_weight.shape[:-1],
        of_logits,
        weight,
        ignore_index,
        label_smoothing,
        bare=softcap is None and not lse_square_scale,
        eager=reduction != "none",
    )
    bias = None if linear_bias is None else linear_bias.flatten()
    values = linear_losses(hidden, linear_weight.flatten(0, -2), bias, target, head)
    weights = None if target.is_floating_point() else label_weights(target, weight, ignore_index)[1]
    return Terms(values if batched else values[0], reduction, weights)
