"""A lossd plug-in with two losses."""

from typing import Annotated

from pydantic import Field

from lossd.spec import ClassIds, Logits, Prediction, Reduction, Target, Terms, log_softmax, loss, pick


@loss(
    "acme.cauchy",
    formula=r"\log\left(1 + ((x - y) / c)^2\right)",
    shapes="input: *S, target: *S",
    example={"input": [0.5, 3.0], "target": [0.0, 1.0]},
    symbols={"c": "scale"},
    aliases=["Lorentzian"],
)
def cauchy(
    input: Prediction,
    target: Target,
    *,
    scale: Annotated[float, Field(gt=0, description="The error at which the loss flattens.")] = 1.0,
    reduction: Reduction = "mean",
) -> Terms:
    """A robust loss that grows with the logarithm of the error."""
    return Terms(((input - target) / scale).square().log1p(), reduction)


@loss(
    "acme.poly1",
    formula=r"-\log p_y + \epsilon (1 - p_y), \quad p = \operatorname{softmax}(x)",
    shapes="logits: B K, labels: B",
    example={"logits": [[2.0, 0.5, -1.0], [0.1, 0.2, 3.0]], "labels": [0, 1]},
)
def poly1(
    logits: Logits,
    labels: ClassIds,
    *,
    epsilon: Annotated[float, Field(description="The weight of the added term.")] = 1.0,
    reduction: Reduction = "mean",
) -> Terms:
    """Cross-entropy plus the first term of its Taylor series (Leng et al., 2022)."""
    log_p = pick(log_softmax(logits), labels)
    return Terms(-log_p - epsilon * log_p.expm1(), reduction)
