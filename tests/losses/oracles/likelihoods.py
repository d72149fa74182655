import numpy as np
from mpmath import mp

from tests.losses.oracles import exp, log, oracle, reduce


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
