"""The policy losses of reinforcement learning on language models."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from lossd.losses.language_models import ItemsInBatch, over_items
from lossd.losses.preference import LOG_LIKELIHOODS
from lossd.numerics.calculus import weigh
from lossd.numerics.divergences import importance_weighted_kl
from lossd.numerics.elementary import exp, exp_excess, expm1, sigmoid
from lossd.spec import Array, InvalidError, Kind, Mask, Params, Reduction, Role, Terms, elementwise_cost, loss

TokenLogProbabilities = Annotated[Tensor, replace(LOG_LIKELIHOODS, description="The policy's, for each token.")]
OldLogProbabilities = Annotated[
    Tensor, replace(LOG_LIKELIHOODS, description="The sampling policy's; default: the policy's, detached.", frozen=True)
]
ReferenceLogProbabilities = Annotated[
    Tensor, replace(LOG_LIKELIHOODS, description="The reference model's, for the KL term.", frozen=True)
]
Advantages = Annotated[Tensor, Role(Kind.TARGET, "One for each completion, or for each token.", frozen=True)]
PolicyLossType = Annotated[
    Literal["dapo", "grpo", "bnpo", "dr_grpo", "luspo", "cispo", "sapo", "vespo"],
    Field(description="The surrogate objective, and what its mean divides by."),
]
SapoTemperature = Annotated[
    float, Field(gt=0, description="The steepness of sapo's gate, for advantages of this sign.")
]
VespoPower = Annotated[
    float, Field(description="The power of the ratio in vespo's weight, for advantages of this sign.")
]
VespoDecay = Annotated[float, Field(description="The decay in vespo's weight, for advantages of this sign.")]

_CLIPPED = ("dapo", "grpo", "bnpo", "dr_grpo", "luspo")
_OVER_ITEMS = ("dapo", "cispo", "vespo")
_USED_BY = {
    "epsilon": (*_CLIPPED, "cispo"),
    "epsilon_high": (*_CLIPPED, "cispo"),
    "delta": _CLIPPED,
    "importance_sampling_level": (*_CLIPPED, "cispo", "sapo"),
    "max_completion_length": ("dr_grpo",),
    "num_items_in_batch": _OVER_ITEMS,
    **dict.fromkeys(["sapo_temperature_pos", "sapo_temperature_neg"], ("sapo",)),
    **dict.fromkeys(["vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"], ("vespo",)),
}


def _check_reference(inputs: Mapping[str, Array], params: Params) -> None:
    if params["beta"] and "ref_per_token_logps" not in inputs:
        raise InvalidError(
            "beta weighs a KL term, which needs ref_per_token_logps", "inputs.ref_per_token_logps", "input"
        )


def _ignored(inputs: Mapping[str, Array], params: Params) -> Iterator[str]:
    yield from (name for name, types in _USED_BY.items() if params["loss_type"] not in types)
    if not params["beta"]:
        yield from ("ref_per_token_logps", "use_bias_correction_kl")


@loss(
    formula=r"-\min(r A, \operatorname{clip}(r, 1 - \epsilon, 1 + \epsilon_{high}) A) + \beta \, r \, (e^d - d - 1),"
    r" \quad r = e^{\text{logps} - \text{old}}, \quad d = \text{ref} - \text{logps}",
    shapes=[
        f"per_token_logps: N T, advantages: {advantages}, completion_mask: N T, old_per_token_logps: N T,"
        " ref_per_token_logps: N T"
        for advantages in ("N", "N T", "N 1")
    ],
    example={
        "per_token_logps": [[-0.9, -2.1, -0.3], [-1.4, -0.2, -3.0]],
        "advantages": [0.8, -1.2],
        "completion_mask": [[1, 1, 1], [1, 1, 0]],
        "old_per_token_logps": [[-1.0, -2.6, -0.25], [-1.1, -0.3, -2.0]],
        "ref_per_token_logps": [[-1.2, -1.9, -0.5], [-1.0, -0.6, -2.5]],
        "beta": 0.04,
    },
    check=_check_reference,
    ignores=_ignored,
    signed=True,
    cost=lambda layout: elementwise_cost(3 * layout.elements, unreduced=layout.elements),
    aliases=["group relative policy optimisation", "PPO", "GSPO", "LigerFusedLinearGRPOLoss"],
    source="TRL's GRPOTrainer (1.20), with the names and defaults of its GRPOConfig",
    symbols={"A": "advantages", r"\epsilon": "epsilon", r"\epsilon_{high}": "epsilon_high"},
)
def grpo_loss(
    per_token_logps: TokenLogProbabilities,
    advantages: Advantages,
    completion_mask: Mask,
    old_per_token_logps: OldLogProbabilities | None = None,
    ref_per_token_logps: ReferenceLogProbabilities | None = None,
    *,
    loss_type: PolicyLossType = "dapo",
    beta: Annotated[float, Field(description="The weight of the KL term.")] = 0.0,
    epsilon: Annotated[float, Field(description="The ratio is clipped at 1 less this.")] = 0.2,
    epsilon_high: Annotated[
        float | None, Field(description="The ratio is clipped at 1 plus this, in cispo at this; default: epsilon.")
    ] = None,
    delta: Annotated[float | None, Field(description="A cap on the unclipped ratio.")] = None,
    importance_sampling_level: Annotated[
        Literal["token", "sequence"], Field(description="A ratio for each token, or their geometric mean in each row.")
    ] = "token",
    use_bias_correction_kl: Annotated[bool, Field(description="Multiply the KL term by each token's ratio.")] = True,
    max_completion_length: Annotated[int, Field(gt=0, description="What dr_grpo divides each row by.")] = 512,
    num_items_in_batch: ItemsInBatch = None,
    sapo_temperature_pos: SapoTemperature = 1.0,
    sapo_temperature_neg: SapoTemperature = 1.05,
    vespo_k_pos: VespoPower = 2.0,
    vespo_lambda_pos: VespoDecay = 3.0,
    vespo_k_neg: VespoPower = 3.0,
    vespo_lambda_neg: VespoDecay = 2.0,
    reduction: Reduction = "mean",
) -> Terms:
    """Group relative policy optimisation and its variants: a clipped policy gradient, with a KL penalty.

    The mean of `dapo`, `bnpo`, `cispo` and `vespo` is over the batch's tokens. `grpo` and `sapo` average each row
    first, `dr_grpo` divides each row's sum by `max_completion_length`, and `luspo` averages the rows' sums.
    `cispo` and `vespo` weigh the log-probabilities by a ratio that the gradient holds constant.
    """
    logps = per_token_logps.where(completion_mask, 0)
    old_logps = logps.detach() if old_per_token_logps is None else old_per_token_logps.where(completion_mask, 0)
    advantages = advantages[:, None] if advantages.ndim == 1 else advantages
    lengths = completion_mask.sum(-1, keepdim=True).clamp(min=1)
    high = epsilon if epsilon_high is None else epsilon_high

    log_ratio = logps - old_logps
    log_weights = log_ratio if importance_sampling_level == "token" else log_ratio.sum(-1, keepdim=True) / lengths
    ratio = exp(log_weights)
    if loss_type == "cispo":
        values = 0 - weigh(logps, ratio.clamp(max=high).detach() * advantages)
    elif loss_type == "sapo":
        temperature = ratio.new_tensor(sapo_temperature_pos).where(advantages > 0, sapo_temperature_neg)
        values = 0 - sigmoid(temperature * expm1(log_weights)) * 4 / temperature * advantages
    elif loss_type == "vespo":
        power = ratio.new_tensor(vespo_k_pos).where(advantages >= 0, vespo_k_neg)
        decay = ratio.new_tensor(vespo_lambda_pos).where(advantages >= 0, vespo_lambda_neg)
        values = 0 - weigh(logps, _vespo_weight(log_ratio.detach(), power, decay) * advantages)
    else:
        clipped = ratio.clamp(1 - epsilon, 1 + high)
        unclipped = ratio if delta is None else ratio.clamp(max=delta)
        values = 0 - torch.minimum(weigh(unclipped, advantages), weigh(clipped, advantages))
    if beta and ref_per_token_logps is not None:
        ref_logps = ref_per_token_logps.where(completion_mask, 0)
        kl = (
            importance_weighted_kl(logps, ref_logps, old_logps)
            if use_bias_correction_kl
            else exp_excess(ref_logps - logps)
        )
        values = values + beta * kl

    values = weigh(values, completion_mask)
    if loss_type == "bnpo" or loss_type in _OVER_ITEMS:
        return over_items(
            Terms(values, reduction, completion_mask), num_items_in_batch if loss_type != "bnpo" else None
        )
    row_divisor = max_completion_length if loss_type == "dr_grpo" else 1 if loss_type == "luspo" else lengths
    return Terms(values, reduction, values.new_ones(len(values)), values / row_divisor)


def _vespo_weight(log_ratio: Tensor, power: Tensor, decay: Tensor) -> Tensor:
    """`w^power * exp(decay * (1 - w))` of each row's ratio w, within the bounds that TRL sets."""
    log_w = log_ratio.clamp(-20, 20).sum(-1, keepdim=True).clamp(math.log(1e-8), 20)
    return (power * log_w - decay.clamp(min=1e-4) * log_w.expm1()).exp()
