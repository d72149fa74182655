"""Negative log-likelihoods of counts and measurements."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

from pydantic import Field
from torch import Tensor

from lossd.numerics.calculus import weigh
from lossd.numerics.indexing import along
from lossd.numerics.likelihoods import LOG_TWO_PI, gaussian_nll, poisson_nll
from lossd.numerics.tweedie import tweedie
from lossd.spec import (
    NON_NEGATIVE,
    Content,
    Epsilon,
    Kind,
    Params,
    Prediction,
    Reduction,
    Role,
    SampleWeight,
    Target,
    Terms,
    When,
    elementwise_cost,
    loss,
    refuse_where,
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
Amounts = Annotated[Tensor, Role(Kind.TARGET, "Observed amounts.", content=Content.POSITIVE)]
Means = Annotated[
    Tensor,
    Role(
        Kind.PREDICTION,
        "Predicted means, or their logarithms.",
        content=Content.POSITIVE,
        when=(When("log_input", True, Role(Kind.PREDICTION, "Logarithms of the means.")),),
    ),
]
Full = Annotated[bool, Field(description="Add the term that does not depend on the prediction.")]


@loss(
    formula=r"e^x - y x \quad \text{or} \quad x - y \log (x + \epsilon); \quad \text{full adds }"
    r" y \log y - y + \tfrac12 \log 2 \pi y \text{ where } y > 1",
    shapes="input: *S, target: *S",
    example={"input": [0.5, 1.2, -0.3], "target": [2.0, 3.0, 0.5]},
    ignores=lambda inputs, params: ["eps"] if params["log_input"] else [],
    signed=True,
    source="torch.nn.functional.poisson_nll_loss",
    symbols={r"\epsilon": "eps"},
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
    signed=True,
    source="torch.nn.functional.gaussian_nll_loss",
    symbols={r"\epsilon": "eps"},
    aliases=["Gaussian negative log-likelihood"],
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


def _check_tweedie_domain(inputs: Mapping[str, Array], params: Params) -> None:
    truth, predicted, power = inputs["y_true"], inputs["y_pred"], params["power"]
    if power and not params["log_input"]:
        refuse_where(predicted <= 0, predicted, "y_pred", f"above 0 at power {power}; for logarithms set log_input")
    if power >= 2:
        refuse_where(truth <= 0, truth, "y_true", f"above 0 at power {power}")
    elif power > 0:
        refuse_where(truth < 0, truth, "y_true", f"0 or more at power {power}")


@loss(
    formula=r"2 w \left( \frac{\max(y, 0)^{2 - p}}{(1 - p)(2 - p)} - \frac{y \mu^{1 - p}}{1 - p}"
    r" + \frac{\mu^{2 - p}}{2 - p} \right)",
    shapes=["y_pred: N *D, y_true: N *D, sample_weight: N", "y_pred: , y_true: "],
    example={"y_true": [2.0, 0.5, 4.0], "y_pred": [1.5, 0.8, 6.0], "power": 1.5},
    check=_check_tweedie_domain,
    cost=lambda layout: elementwise_cost(3 * layout.elements),
    aliases=["mean_tweedie_deviance", "mean_poisson_deviance", "mean_gamma_deviance", "reg:tweedie"],
    source="sklearn.metrics.mean_tweedie_deviance, with log_input as in torch.nn.functional.poisson_nll_loss",
    symbols={r"\mu": "y_pred", "p": "power"},
)
def tweedie_deviance(
    y_true: Amounts,
    y_pred: Means,
    sample_weight: SampleWeight | None = None,
    *,
    power: Annotated[float, Field(description="0 is the normal distribution, 1 Poisson's and 2 the gamma.")] = 0.0,
    log_input: Annotated[bool, Field(description="Whether y_pred holds logarithms, as a booster's scores do.")] = False,
    reduction: Reduction = "mean",
) -> Terms:
    """Deviance of amounts from their predicted means, under a Tweedie distribution.

    It is twice the loss that boosting libraries minimise, up to a constant. The mean divides by the weights' sum.
    """
    weight = None if sample_weight is None else along(sample_weight, 0, y_pred.ndim).expand_as(y_pred)
    return Terms(weigh(tweedie(y_pred, y_true, power, log_input), weight), reduction, weight)
