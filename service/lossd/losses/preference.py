"""Losses on pairs of a preferred and a rejected answer."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from lossd.numerics.binary import logistic_loss, noisy_logistic_loss
from lossd.numerics.calculus import weigh
from lossd.numerics.elementary import exp, hinge, opposed_sigmoids, sigmoid, softplus, square
from lossd.numerics.exact import second_difference
from lossd.spec import Array, Content, Kind, Params, Reduction, Role, Terms, elementwise_cost, input_warnings, loss
from lossd_client.errors import InvalidError

LOG_LIKELIHOODS = Role(
    Kind.PREDICTION,
    "The log-probability of each answer.",
    content=Content.LOG_LIKELIHOODS,
    warning_check=input_warnings.positive_log_probabilities,
)
SequenceLogProbabilities = Annotated[Tensor, LOG_LIKELIHOODS]
ReferenceLogProbabilities = Annotated[Tensor, replace(LOG_LIKELIHOODS, frozen=True)]


PreferenceLossType = Annotated[
    Literal[
        "sigmoid",
        "hinge",
        "ipo",
        "exo_pair",
        "nca_pair",
        "robust",
        "bco_pair",
        "sppo_hard",
        "aot",
        "aot_unpaired",
        "apo_zero",
        "apo_down",
        "discopop",
        "udpo",
    ],
    Field(description="The loss on the log-ratios, by TRL's name for it."),
]

_USED_BY = {
    "label_smoothing": ("sigmoid", "exo_pair", "robust", "aot", "aot_unpaired", "udpo"),
    "discopop_tau": ("discopop",),
}


def _check_options(inputs: Mapping[str, Array], params: Params) -> None:
    loss_type, smoothing = params["loss_type"], params["label_smoothing"]
    if loss_type in ("ipo", "sppo_hard") and not params["beta"]:
        raise InvalidError(f"beta is 0, but {loss_type} divides by it", "params.beta", "param")
    undefined = {"exo_pair": smoothing in (0, 1), "robust": smoothing == 0.5, "udpo": smoothing >= 0.5}
    if undefined.get(loss_type):
        message = f"{loss_type} is undefined at a label_smoothing of {smoothing}; set it between 0 and 0.5"
        raise InvalidError(message, "params.label_smoothing", "param")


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
    check=_check_options,
    ignores=lambda inputs, params: [name for name, types in _USED_BY.items() if params["loss_type"] not in types],
    coupled=lambda params: "aot sorts the batch" if params["loss_type"] in ("aot", "aot_unpaired") else None,
    signed=True,  # robust can be
    source="TRL's DPOTrainer (1.20); sigmoid takes label_smoothing, and ipo sums, as in 0.24",
    symbols={r"\epsilon": "label_smoothing"},
    aliases=["IPO", "direct preference optimization"],
    cost=lambda layout: elementwise_cost(3 * layout.elements),
)
def dpo_loss(
    chosen_logps: SequenceLogProbabilities,
    rejected_logps: SequenceLogProbabilities,
    ref_chosen_logps: ReferenceLogProbabilities,
    ref_rejected_logps: ReferenceLogProbabilities,
    *,
    beta: Annotated[float, Field(description="How strongly the policy is held to the reference.")] = 0.1,
    label_smoothing: Annotated[float, Field(ge=0, le=1, description="The chance that a preference is wrong.")] = 0.0,
    loss_type: PreferenceLossType = "sigmoid",
    discopop_tau: Annotated[float, Field(gt=0, description="The width of discopop's blend of two losses.")] = 0.05,
    reduction: Reduction = "mean",
) -> Terms:
    """Direct preference optimisation: the policy should favour the chosen answer more than the reference does.

    The formula is that of `sigmoid`. `hinge` is max(0, 1 - beta z) and `ipo` is (z - 1 / (2 beta))^2. TRL divides ipo's
    log-probabilities by the answers' lengths; for its number, pass them so divided.
    """
    if loss_type == "aot":
        chosen_logps, rejected_logps = _sorted_by_difference(chosen_logps, rejected_logps)
        ref_chosen_logps, ref_rejected_logps = _sorted_by_difference(ref_chosen_logps, ref_rejected_logps)
    elif loss_type == "aot_unpaired":
        chosen_logps, ref_chosen_logps = _sorted_by_difference(chosen_logps, ref_chosen_logps)
        rejected_logps, ref_rejected_logps = _sorted_by_difference(rejected_logps, ref_rejected_logps)
    chosen_ratio, rejected_ratio = chosen_logps - ref_chosen_logps, rejected_logps - ref_rejected_logps
    margin = second_difference(chosen_logps, ref_chosen_logps, rejected_logps, ref_rejected_logps)
    logits = beta * margin

    match loss_type:
        case "sigmoid" | "aot" | "aot_unpaired":
            values = logistic_loss(-logits, torch.full_like(logits, label_smoothing))
        case "hinge":
            values = hinge(1 - logits, active_at_zero=False)
        case "ipo":
            values = square(margin - 0.5 / beta)
        case "exo_pair":
            chosen_term = weigh(-softplus(-logits) - math.log1p(-label_smoothing), sigmoid(logits))
            values = chosen_term + weigh(-softplus(logits) - math.log(label_smoothing), sigmoid(-logits))
        case "nca_pair":
            values = (
                softplus(-beta * chosen_ratio)
                + 0.5 * softplus(beta * chosen_ratio)
                + 0.5 * softplus(beta * rejected_ratio)
            )
        case "robust":
            flipped = label_smoothing * softplus(logits) if label_smoothing else 0
            values = ((1 - label_smoothing) * softplus(-logits) - flipped) / (1 - 2 * label_smoothing)
        case "bco_pair":
            values = softplus(-beta * chosen_ratio) + softplus(beta * rejected_ratio)
        case "sppo_hard":
            values = square(chosen_ratio - 0.5 / beta) + square(rejected_ratio + 0.5 / beta)
        case "apo_zero":
            values = sigmoid(-beta * chosen_ratio) + sigmoid(beta * rejected_ratio)
        case "apo_down":
            values = opposed_sigmoids(beta * chosen_ratio, beta * rejected_ratio)
        case "discopop":
            # exp(-logits) * sigmoid(logits / tau), in one exponential: the first overflows where the second is 0.
            exponential = exp(-logits - softplus(-logits / discopop_tau))
            values = weigh(softplus(-logits), sigmoid(-logits / discopop_tau)) + exponential
        case "udpo":
            odds = label_smoothing / (1 - label_smoothing)
            values = (1 + math.sqrt(odds)) / (1 - math.sqrt(odds)) * noisy_logistic_loss(logits, odds)
    return Terms(values, reduction)


def _sorted_by_difference(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    order = (first - second).argsort(dim=0, stable=True)
    return first.gather(0, order), second.gather(0, order)
