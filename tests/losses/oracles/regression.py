import numpy as np

from tests.losses.oracles import cosh, log, oracle, reduce


def _draw_weighted(d):
    return d.pair("input", "target") | d.maybe(weight=[d.uniform(), d.uniform(3)])


@oracle(_draw_weighted)
def mse_loss(input, target, weight=1, reduction="mean"):
    return reduce(weight * (input - target) ** 2, reduction, weight)


@oracle(_draw_weighted)
def l1_loss(input, target, weight=1, reduction="mean"):
    return reduce(weight * abs(input - target), reduction, weight)


@oracle(lambda d: _draw_weighted(d) | d.maybe(delta=d.scale * d.gap / 2))
def huber_loss(input, target, weight=1, delta=1.0, reduction="mean"):
    size = abs(input - target)
    return reduce(weight * np.where(size <= delta, size**2 / 2, (size - delta / 2) * delta), reduction)


@oracle(lambda d: d.pair("input", "target") | d.maybe(beta=d.scale * d.gap / 2))
def smooth_l1_loss(input, target, beta=1.0, reduction="mean"):
    size = abs(input - target)
    return reduce(np.where(size < beta, size**2 / (2 * beta), size - beta / 2), reduction)


@oracle(lambda d: d.pair("input", "target", 3))
def log_cosh_loss(input, target, reduction="mean"):
    return reduce(log(cosh(input - target)), reduction)


@oracle(lambda d: d.pair("y_true", "y_pred") | d.maybe(alpha=0.9, sample_weight=d.uniform(2)))
def quantile_loss(y_true, y_pred, sample_weight=1, alpha=0.5, reduction="mean"):
    weight = np.reshape(sample_weight, (-1, 1))
    return reduce(weight * np.maximum((y_true - y_pred) * alpha, (y_true - y_pred) * (alpha - 1)), reduction, weight)


@oracle(lambda d: d.pair("input", "target") | d.maybe(delta=[0.5, d.scale * d.gap]))
def reverse_huber_loss(input, target, delta=1, reduction="mean"):
    size = abs(input - target)
    return reduce(np.where(size <= delta, size, (size**2 + delta**2) / (2 * delta)), reduction)
