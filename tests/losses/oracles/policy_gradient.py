import numpy as np
from mpmath import mp

from tests.losses.oracles import exp, oracle, reduce, sigmoid, stop_gradient


def _draw(d):
    logps = -d.uniform() * min(d.scale, 30)  # a token's log-probability, whose exponential must stay in range
    loss_type = d.choice("dapo", "grpo", "bnpo", "dr_grpo", "luspo", "cispo", "sapo", "vespo")
    inputs = {
        "per_token_logps": logps,
        "advantages": d.real(d.choice(2, (2, 3))),
        "completion_mask": np.array([[1, 1, 1], [1, 1, 0]]),
    }
    if d.choice(True, True, False):
        inputs["old_per_token_logps"] = -abs(d.near(logps))
    if d.choice(True, False):
        inputs |= {"ref_per_token_logps": -abs(d.near(logps)), "beta": 0.04} | d.maybe(use_bias_correction_kl=False)
    return (
        inputs
        | {"loss_type": loss_type}
        | d.maybe(
            epsilon=0.05,
            epsilon_high=0.1,
            delta=1.01,
            importance_sampling_level="sequence",
            max_completion_length=8,
            num_items_in_batch=7,
            sapo_temperature_pos=2.0,
            sapo_temperature_neg=3.0,
            vespo_k_pos=1.0,
            vespo_lambda_pos=2.0,
            vespo_k_neg=1.5,
            vespo_lambda_neg=1.0,
        )
    )


def _clip(x, low, high):
    return np.minimum(np.maximum(x, low), high)


@oracle(_draw, cancels=True, interacts=True)
def grpo_loss(
    per_token_logps,
    advantages,
    completion_mask,
    old_per_token_logps=None,
    ref_per_token_logps=None,
    loss_type="dapo",
    beta=0,
    epsilon=0.2,
    epsilon_high=None,
    delta=None,
    importance_sampling_level="token",
    use_bias_correction_kl=True,
    max_completion_length=512,
    num_items_in_batch=None,
    sapo_temperature_pos=1.0,
    sapo_temperature_neg=1.05,
    vespo_k_pos=2.0,
    vespo_lambda_pos=3.0,
    vespo_k_neg=3.0,
    vespo_lambda_neg=2.0,
    reduction="mean",
):
    logps, mask, gains = per_token_logps, completion_mask, advantages.reshape(len(advantages), -1)
    step = logps - (stop_gradient(logps) if old_per_token_logps is None else old_per_token_logps)
    lengths, high = mask.sum(1, keepdims=True), epsilon if epsilon_high is None else epsilon_high
    ratio = exp(step if importance_sampling_level == "token" else (step * mask).sum(1, keepdims=True) / lengths)
    if loss_type == "cispo":
        losses = -stop_gradient(np.minimum(ratio, high)) * gains * logps
    elif loss_type == "sapo":
        steepness = np.where(gains > 0, sapo_temperature_pos, sapo_temperature_neg)
        losses = -sigmoid(steepness * (ratio - 1)) * 4 / steepness * gains
    elif loss_type == "vespo":
        w = exp(_clip((_clip(step, -20, 20) * mask).sum(1, keepdims=True), mp.log(1e-8), 20))
        k, decay = (
            np.where(gains >= 0, vespo_k_pos, vespo_k_neg),
            np.where(gains >= 0, vespo_lambda_pos, vespo_lambda_neg),
        )
        losses = -stop_gradient(w**k * exp(decay * (1 - w))) * gains * logps
    else:
        capped = ratio if delta is None else np.minimum(ratio, delta)
        losses = -np.minimum(capped * gains, _clip(ratio, 1 - epsilon, 1 + high) * gains)
    if beta:
        gap = ref_per_token_logps - logps
        losses = losses + (exp(gap) - gap - 1) * (exp(step) if use_bias_correction_kl else 1) * beta
    losses = losses * mask
    if num_items_in_batch and loss_type in ("dapo", "cispo", "vespo"):
        return reduce(losses / num_items_in_batch, "none" if reduction == "none" else "sum")
    by_row = {"grpo": lengths, "sapo": lengths, "dr_grpo": max_completion_length, "luspo": 1}
    if reduction == "mean" and loss_type in by_row:
        return reduce((losses / by_row[loss_type]).sum(1), reduction)
    return reduce(losses, reduction, mask)
