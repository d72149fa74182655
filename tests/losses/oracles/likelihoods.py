import numpy as np
from mpmath import mp

from tests.losses.oracles import exp, log, oracle, reduce, xlogy


def _draw_poisson(d):
    rates, log_input = d.positive(3), d.choice(True, False)
    inputs = {"input": np.log(rates) if log_input else rates, "target": rates * d.uniform(3) * 5}
    return inputs | {"log_input": log_input} | d.maybe(full=True, eps=1e-3)


@oracle(_draw_poisson)
def poisson_nll_loss(input, target, log_input=True, full=False, eps=1e-8, reduction="mean"):
    values = exp(input) - target * input if log_input else input - target * log(input + eps)
    stirling = [y * mp.log(y) - y + mp.log(2 * mp.pi * y) / 2 if full and y > 1 else 0 for y in target]
    return reduce(values + np.array(stirling), reduction)


@oracle(lambda d: d.pair("input", "target", 3) | {"var": d.positive(3)} | d.maybe(eps=[0.0, 0.0, 0.5], full=True))
def gaussian_nll_loss(input, target, var, full=False, eps=1e-6, reduction="mean"):
    var = np.maximum(var, eps)
    return reduce((log(var * (2 * mp.pi) if full else var) + (input - target) ** 2 / var) / 2, reduction)


def _draw_tweedie(d):
    power, log_input = d.choice(-1.0, 0.0, 0.5, 1.0, 1.5, 2.0, 3.0), d.choice(True, False)
    truth = d.positive(3) + d.scale / 10
    means = truth * d.uniform(3) * 5 if log_input else abs(d.near(truth))
    truth = truth * d.choice(1, 1, np.array([1, -1 if power <= 0 else 1, 1]))
    zeros = power < 2 and d.choice(True, False)
    inputs = {"y_true": np.array([0, 1, 3]) if zeros else truth, "y_pred": np.log(means) if log_input else means}
    return inputs | {"power": power, "log_input": log_input} | d.maybe(sample_weight=d.uniform(3))


@oracle(_draw_tweedie)
def tweedie_deviance(y_true, y_pred, sample_weight=1, power=0, log_input=False, reduction="mean"):
    y, mean, p = y_true * mp.one, exp(y_pred) if log_input else y_pred, power
    if p == 0:
        half = (y - mean) ** 2 / 2
    elif p == 1:
        half = xlogy(y, y / mean) - y + mean
    elif p == 2:
        half = log(mean / y) + y / mean - 1
    else:
        half = (
            np.maximum(y, 0) ** (2 - p) / ((1 - p) * (2 - p))
            - y * mean ** (1 - p) / (1 - p)
            + mean ** (2 - p) / (2 - p)
        )
    return reduce(2 * half * sample_weight, reduction, sample_weight)
