"""Running a call on its kernel, or on autograd, whatever its size."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import ml_dtypes
import numpy as np

from lossd.engine import evaluation
from lossd.engine.backends.compiled import library, running
from tests.losses.calls import tensors

_EAGER = library.Library()


@dataclass
class Blocks:
    computed: int = 0
    declined: int = 0


@contextmanager
def counting_blocks():
    blocks, run = Blocks(), running.run

    def counted(*arguments):
        totals = run(*arguments)
        blocks.declined += totals.count(None)
        blocks.computed += len(totals) - totals.count(None)
        return totals

    with patch.object(running, "run", counted):
        yield blocks


@contextmanager
def on_kernels(kernels=_EAGER):
    with patch.object(library, "LARGE", 0), patch.object(evaluation, "LIBRARY", kernels), counting_blocks() as blocks:
        yield blocks


def on_autograd():
    return patch.object(evaluation.LIBRARY, "kernel_for", lambda call: None)


def assert_both_agree(compute, *, declined=0):
    """To two roundings of a narrow type, or 1e-12 in float64, beside a far smaller share of the largest element."""
    with on_kernels() as blocks:
        got = compute()
    with on_autograd():
        want = compute()
    assert blocks.computed + blocks.declined, "there was no kernel"
    assert declined is None or blocks.declined == declined
    assert tensors(got).keys() == tensors(want).keys()
    for name, wanted in tensors(want).items():
        found, limits = tensors(got)[name], ml_dtypes.finfo(wanted.dtype)
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        found, wanted = found.astype(float), wanted.astype(float)
        floor = 1e-14 * abs(wanted[np.isfinite(wanted)]).max(initial=0) + float(limits.smallest_subnormal)
        np.testing.assert_allclose(found, wanted, max(2 * float(limits.eps), 1e-12), floor, err_msg=name)
    np.testing.assert_allclose([*got.get("totals", {}).values()], [*want.get("totals", {}).values()], 1e-12)
    assert got["warnings"] == want["warnings"]
    return got
