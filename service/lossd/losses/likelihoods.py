"""Negative log-likelihoods of counts and measurements."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

from pydantic import Field
from torch import Tensor

from lossd.numerics.likelihoods import LOG_TWO_PI, gaussian_nll, poisson_nll
from lossd.spec import (
    NON_NEGATIVE,
    Content,
    Epsilon,
    Kind,
    Params,
    Prediction,
    Reduction,
    Role,
    Target,
    Terms,
    When,
    loss,
)
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array

_RATES = Role(
    Kind.PREDICTION,
    "Predicted rates.",
    replace(NON_NEGATIVE, description="0 or more when log_input is false"),
    content=Content.POSITIVE,
)
Rates = Annotated[
    Tensor,
    Role(
        Kind.PREDICTION,
        "The logarithms of the predicted rates, or the rates.",
        when=(When("log_input", False, _RATES),),
    ),
]
Counts = Annotated[Tensor, Role(Kind.TARGET, "Observed counts.", NON_NEGATIVE, content=Content.POSITIVE)]
Variances = Annotated[Tensor, Role(Kind.PREDICTION, "Predicted variances.", NON_NEGATIVE, content=Content.POSITIVE)]
Full = Annotated[bool, Field(description="Add the term that does not depend on the prediction.")]


@loss(
    formula=r"e^x - y x \quad \text{or} \quad x - y \log (x + \epsilon); \quad \text{full adds }"
    r" y \log y - y + \tfrac12 \log 2 \pi y \text{ where } y > 1",
    shapes="input: *S, target: *S",
    example={"input": [0.5, 1.2, -0.3], "target": [2.0, 3.0, 0.5]},
    source="torch.nn.functional.poisson_nll_loss",
)
def poisson_nll_loss(
    input: Rates,
    target: Counts,
    *,
    log_input: Annotated[bool, Field(description="Whether input holds the logarithms of the rates.")] = True,
    full: Full = False,
    eps: Epsilon = 1e-8,
    reduction: Reduction = "mean",
) -> Terms:
    """Negative log-likelihood of counts under a Poisson distribution."""
    return Terms(poisson_nll(input, target, None if log_input else eps, full), reduction)


def _check_variance_shape(inputs: Mapping[str, Array], params: Params) -> None:
    shape, given = inputs["input"].shape, inputs["var"].shape
    if 0 < len(given) < len(shape) and given != shape[:-1]:
        message = f"var has shape {list(given)}, but with fewer axes than input it must be [] or {list(shape[:-1])}"
        raise InvalidError(message, "inputs.var", "shape")


@loss(
    formula=r"\tfrac12 \left( \log v + \frac{(x - y)^2}{v} \right), \quad v = \max(\text{var}, \epsilon);"
    r" \quad \text{full adds } \tfrac12 \log 2 \pi",
    shapes=["input: *S D, target: *S D, var: *S", "input: *S, target: *S, var: ~*S"],
    example={"input": [0.5, 3.0, -1.0], "target": [0.0, 2.0, 1.5], "var": [0.5, 2.0, 4.0]},
    check=_check_variance_shape,
    source="torch.nn.functional.gaussian_nll_loss",
)
def gaussian_nll_loss(
    input: Prediction,
    target: Target,
    var: Variances,
    *,
    full: Full = False,
    eps: Epsilon = 1e-6,
    reduction: Reduction = "mean",
) -> Terms:
    """Negative log-likelihood of targets under Gaussians with predicted means and variances.

    A variance below `eps` has no effect on the value, so its gradient is 0.
    """
    values = gaussian_nll(input - target, var[..., None] if var.ndim < input.ndim else var, eps)
    return Terms(values + LOG_TWO_PI / 2 if full else values, reduction)
