"""Passes over a contiguous array. numpy starts one sooner; torch runs a long one faster, and on several threads."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lossd.devices import to_torch
from lossd_client.wire.dtypes import Array

_TORCH_FROM = 1 << 12


def _pass(short: np.ufunc, long: Callable[..., Tensor]) -> Callable[..., Array]:
    def run(array: Array, *others: Array | float, out: Array | None = None) -> Array:
        out = np.empty_like(array) if out is None else out
        if array.size < _TORCH_FROM:
            short(array, *others, out=out, casting="unsafe")
        else:
            operands = (other if isinstance(other, float) else to_torch(other) for other in others)
            long(to_torch(array), *operands, out=to_torch(out))
        return out

    return run


add = _pass(np.add, torch.add)
subtract = _pass(np.subtract, torch.sub)
multiply = _pass(np.multiply, torch.mul)
divide = _pass(np.divide, torch.div)
exp = _pass(np.exp, torch.exp)
log1p = _pass(np.log1p, torch.log1p)


def sums(array: Array) -> Array:
    """Over the last axis, as float64. Both libraries add in a tree, so the error hardly grows with the length."""
    found = np.add.reduce(array, -1) if array.size < _TORCH_FROM else to_torch(array).sum(-1).numpy()
    return np.asarray(found, np.float64)
