"""Squared error, and binary cross-entropy of logits."""

import math
from collections.abc import Callable

import numpy as np

from lossd.engine.backends.fused import passes
from lossd.engine.backends.fused.registry import Fused, kernel
from lossd.losses.binary import binary_cross_entropy_with_logits
from lossd.losses.regression import mse_loss
from lossd.spec import Reduction
from lossd_client.wire.dtypes import Array

# Under this, terms that underflowed in float32 could be a visible part of their sum.
_LEAST_TOTAL = 1e-25


@kernel(mse_loss)
def fused_mse_loss(input: Array, target: Array, weight: Array | None = None, *, reduction: Reduction) -> Fused | None:
    if weight is not None:
        return None
    error = passes.subtract(input, target)
    squares = passes.multiply(error, error)
    return _if_in_range(squares, lambda upstream, out: passes.multiply(error, 2 * upstream, out=out))


@kernel(binary_cross_entropy_with_logits)
def fused_binary_cross_entropy_with_logits(
    input: Array, target: Array, weight: Array | None = None, pos_weight: Array | None = None, *, reduction: Reduction
) -> Fused | None:
    """For targets of 0 and 1 only: against a soft one, the gradient cancels where the prediction is good."""
    if weight is not None or pos_weight is not None or (np.rint(target) != target).any():
        return None
    sign = passes.multiply(target, -2.0)
    against = passes.multiply(input, passes.add(sign, 1.0, out=sign))
    values = passes.log1p(passes.exp(against, out=against))

    def backward(upstream: float, out: Array) -> None:
        passes.divide(against, passes.add(against, 1.0), out=against)
        passes.multiply(against, passes.multiply(sign, upstream, out=sign), out=out)

    return _if_in_range(values, backward)


def _if_in_range(values: Array, backward: Callable[[float, Array], object]) -> Fused | None:
    total = float(passes.sums(values.ravel()))
    return Fused(values, None, total, backward) if _LEAST_TOTAL < total < math.inf else None
