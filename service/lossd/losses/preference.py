"""Losses on pairs of a preferred and a rejected answer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from lossd.numerics.binary import logistic_loss
from lossd.numerics.elementary import hinge, square
from lossd.numerics.exact import second_difference
from lossd.spec import Array, Content, Kind, Params, Reduction, Role, Terms, input_warnings, loss
from lossd_client.errors import InvalidError

_LOG_LIKELIHOODS = Role(
    Kind.PREDICTION,
    "The log-probability of each answer.",
    content=Content.LOG_LIKELIHOODS,
    warning_check=input_warnings.positive_log_probabilities,
)
SequenceLogProbabilities = Annotated[Tensor, _LOG_LIKELIHOODS]
ReferenceLogProbabilities = Annotated[Tensor, replace(_LOG_LIKELIHOODS, frozen=True)]


def _check_beta(inputs: Mapping[str, Array], params: Params) -> None:
    if params["loss_type"] == "ipo" and not params["beta"]:
        raise InvalidError("beta is 0, but ipo divides by it", "params.beta", "param")


@loss(
    formula=r"-(1 - \epsilon) \log \sigma(\beta z) - \epsilon \log \sigma(-\beta z), \quad"
    r" z = (\text{chosen} - \text{rejected}) - (\text{ref\_chosen} - \text{ref\_rejected})",
    shapes="chosen_logps: *S, rejected_logps: *S, ref_chosen_logps: *S, ref_rejected_logps: *S",
    example={
        "chosen_logps": [-12.5, -30.0],
        "rejected_logps": [-18.0, -27.5],
        "ref_chosen_logps": [-14.0, -29.0],
        "ref_rejected_logps": [-16.5, -28.0],
    },
    check=_check_beta,
    source="TRL's DPOTrainer.dpo_loss (0.24)",
)
def dpo_loss(
    chosen_logps: SequenceLogProbabilities,
    rejected_logps: SequenceLogProbabilities,
    ref_chosen_logps: ReferenceLogProbabilities,
    ref_rejected_logps: ReferenceLogProbabilities,
    *,
    beta: Annotated[float, Field(description="How strongly the policy is held to the reference.")] = 0.1,
    label_smoothing: Annotated[float, Field(ge=0, le=1, description="The chance that a preference is wrong.")] = 0.0,
    loss_type: Annotated[Literal["sigmoid", "hinge", "ipo"], Field(description="The loss on the margin.")] = "sigmoid",
    reduction: Reduction = "mean",
) -> Terms:
    """Direct preference optimisation: the policy should favour the chosen answer more than the reference does.

    `hinge` is max(0, 1 - beta z) and `ipo` is (z - 1 / (2 beta))^2; neither uses `label_smoothing`.
    """
    lead = second_difference(chosen_logps, ref_chosen_logps, rejected_logps, ref_rejected_logps)
    if loss_type == "sigmoid":
        return Terms(logistic_loss(-beta * lead, torch.full_like(lead, label_smoothing)), reduction)
    if loss_type == "hinge":
        return Terms(hinge(1 - beta * lead, active_at_zero=False), reduction)
    return Terms(square(lead - 0.5 / beta), reduction)
