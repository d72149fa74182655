"""Cross-entropy of class ids."""

import numpy as np

from lossd.engine.backends.fused import passes
from lossd.engine.backends.fused.registry import Fused, kernel
from lossd.losses.classification import cross_entropy
from lossd.spec import Reduction
from lossd_client.wire.dtypes import Array

# By the bytes of a float. While the label's odds are above the first and the row's sum lies between the other two,
# nothing that matters underflows or overflows.
_SAFE = {4: (1e-17, 1e-3, 1e19), 8: (1e-200, 1e-3, 1e100)}
_USUAL_LOGIT = 39


@kernel(cross_entropy)
def fused_cross_entropy(
    input: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int,
    label_smoothing: float,
    reduction: Reduction,
) -> Fused | None:
    if input.ndim != 2 or target.ndim != 1 or label_smoothing or weight is not None:
        return None
    kept = target != ignore_index if np.count_nonzero(target == ignore_index) else None
    at_labels = np.arange(0, input.size, input.shape[1]) + (target if kept is None else target * kept)
    if abs(input.flat[at_labels[0]]) < _USUAL_LOGIT and (fused := _from_odds(passes.exp(input), at_labels, kept)):
        return fused
    # Subtracting the row's maximum rounds, and exp magnifies that, so it is done only where needed, and in float64.
    shifted = np.subtract(input, input.max(1, keepdims=True), dtype=np.float64)
    return _from_odds(passes.exp(shifted, out=shifted), at_labels, kept)


def _from_odds(odds: Array, at_labels: Array, kept: Array | None) -> Fused | None:
    """With the label's odds set apart from the rest, a tiny loss and its gradient keep all their digits."""
    flat = odds.ravel()
    right = flat[at_labels]
    flat[at_labels] = 0
    wrong = passes.sums(odds)
    both = right + wrong
    least_right, least, most = _SAFE[odds.itemsize]
    # argmin is several times quicker than min on a short array, and stops at NaN too.
    if not (right[right.argmin()] > least_right and least < both[both.argmin()] and both[both.argmax()] < most):
        return None
    values = np.log1p(wrong / right)

    def backward(upstream: float, out: Array) -> None:
        scale = upstream / both if kept is None else upstream * kept / both
        flat[at_labels] = -wrong
        passes.multiply(odds, scale.astype(odds.dtype)[:, None], out=out)

    values = values if kept is None else values * kept
    return Fused(values, kept, float(np.add.reduce(values)), backward)
