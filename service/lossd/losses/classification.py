"""Losses over a class axis."""

import torch

from lossd.losses.registry import loss
from lossd.losses.roles import ClassTarget, ClassWeight, Logits
from lossd.losses.terms import Reduction, Terms


@loss(
    formula=r"-\sum_c w_c \, y_c \log \operatorname{softmax}(x)_c",
    shapes=[
        "input: N C *D, target: N *D, weight: C",
        "input: N C *D, target: N C *D, weight: C",
        "input: C, target: , weight: C",
        "input: C, target: C, weight: C",
    ],
    example={"input": [[2.0, 0.5, -1.0], [0.1, 0.2, 3.0]], "target": [0, 2]},
    source="torch.nn.functional",
)
def cross_entropy(
    input: Logits,
    target: ClassTarget,
    weight: ClassWeight | None = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> Terms:
    """Softmax cross-entropy of logits against class ids or probabilities."""
    values = torch.nn.functional.cross_entropy(input, target, weight, None, ignore_index, None, "none", label_smoothing)
    if target.is_floating_point():
        return Terms(values, reduction)
    kept = target != ignore_index
    return Terms(values, reduction, kept if weight is None else weight[target * kept] * kept)
