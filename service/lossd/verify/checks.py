"""Holding one tensor to its tolerance, and describing where it is furthest off."""

from typing import Any

import numpy as np
from torch import Tensor

from lossd.verify.tolerance import Expected, errors
from lossd_client.wire.dtypes import NAMES
from lossd_client.wire.json_form import Document


def check(expected: Expected, path: str, got: Tensor, dtype: np.dtype[Any]) -> Document:
    """`expected` has been tightened for this candidate."""
    want, allowed = expected.want[path], expected.allowed[path]
    excess = errors(got, want, dtype) / allowed if got.shape == want.shape else None
    wrong = want.numel() if excess is None else int((excess > 1).sum())
    result: Document = {
        "ok": excess is not None and not wrong,
        "dtype": NAMES[dtype],
        "shape": list(got.shape),
        "want_shape": list(want.shape),
        "wrong": wrong,
        "count": want.numel(),
    }
    if excess is None or not excess.numel():
        return result
    index = tuple(map(int, np.unravel_index(int(excess.argmax()), excess.shape)))
    result |= {"index": list(index)} | _numbers(index, got=got, want=want, allowed=allowed)
    if wrong and path in expected.sums:
        axis, bound = expected.sums[path]
        line = (*index[:axis], 0, *index[axis + 1 :])
        if expected.sum_excess(path, got)[line] > 1:
            sums = {"got": got.sum(axis, keepdim=True), "want": want.sum(axis, keepdim=True)}
            result["sum"] = {"axis": axis} | _numbers(line, **sums, allowed=bound)
    return result


def _numbers(index: tuple[int, ...], **tensors: Tensor) -> dict[str, float]:
    return {name: float(tensor[index]) for name, tensor in tensors.items()}
