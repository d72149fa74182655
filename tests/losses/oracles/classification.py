import numpy as np

from tests.losses.oracles import exp, log, one_hot, oracle, reduce
from tests.losses.oracles.softmax import log_softmax


def _targets(d):
    target = d.choice({"target": d.ids()}, d.ids_with_one_ignored(), {"target": d.uniform()})
    return target | d.maybe(weight=d.uniform(3), label_smoothing=[0.0, 0.1, 0.1])


def _draw_cross_entropy(d):
    targets = _targets(d)
    return targets | {"input": d.real((len(targets["target"]), 3))}


@oracle(_draw_cross_entropy)
def cross_entropy(input, target, weight=1, ignore_index=-100, label_smoothing=0, reduction="mean"):
    classes = input.shape[1]
    if target.ndim == 2:
        truth, kept, row_weights = target, 1, 1
    else:
        truth, kept = one_hot(target, classes), (target != ignore_index).astype(int)
        row_weights = (truth * weight).sum(1) * kept
    smoothed = truth * (1 - label_smoothing) + label_smoothing / classes
    return reduce(-(smoothed * weight * log_softmax(input)).sum(1) * kept, reduction, row_weights)


def capped(logits, cap):
    return logits if cap is None else (1 - 2 / (exp(logits * 2 / cap) + 1)) * cap


def z_loss(logits, scale):
    return log(exp(logits).sum(-1)) ** 2 * scale


def _draw_linear(d):
    targets = _targets(d)
    layer = {"input": d.real((len(targets["target"]), 2)), "linear_weight": d.uniform((3, 2))}
    return targets | layer | d.maybe(linear_bias=d.real(3), softcap=[2.0, 30.0], lse_square_scale=0.1)


@oracle(_draw_linear, cancels=True, interacts=True)
def linear_cross_entropy(
    input,
    linear_weight,
    target,
    linear_bias=0,
    weight=1,
    ignore_index=-100,
    label_smoothing=0,
    softcap=None,
    lse_square_scale=0,
    reduction="mean",
):
    logits = capped(input @ linear_weight.T + linear_bias, softcap)
    losses = cross_entropy(logits, target, weight, ignore_index, label_smoothing, "none")
    kept = 1 if target.ndim == 2 else (target != ignore_index).astype(int)
    weights = 1 if target.ndim == 2 else (one_hot(target, logits.shape[1]) * weight).sum(1) * kept
    return reduce(losses + z_loss(logits, lse_square_scale) * kept, reduction, weights)


@oracle(lambda d: {"input": -d.positive((3, 3))} | d.ids_with_one_ignored() | d.maybe(weight=d.uniform(3)))
def nll_loss(input, target, weight=1, ignore_index=-100, reduction="mean"):
    weights = one_hot(np.where(target == ignore_index, -1, target), input.shape[1]) * weight
    return reduce(-(weights * input).sum(1), reduction, weights.sum(1))
