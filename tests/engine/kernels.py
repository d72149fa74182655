"""Running a call on its kernel, or on autograd, whatever its size."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import ml_dtypes
import numpy as np

from lossd.engine import evaluation, plan
from lossd.engine.backends.compiled import library, running
from lossd.engine.call import bind
from lossd.engine.compute import answer
from lossd.spec.declaration import LOSSES, Loss
from tests.losses.calls import LIMITS, tensors

_EAGER = library.Library()


@dataclass
class Blocks:
    computed: int = 0
    declined: int = 0


@contextmanager
def counting_blocks():
    blocks, run = Blocks(), running.run

    def counted(*arguments):
        if result := run(*arguments):
            blocks.declined += result.sums.count(None)
            blocks.computed += len(result.sums) - result.sums.count(None)
        return result

    with patch.object(running, "run", counted):
        yield blocks


@contextmanager
def on_kernels(kernels=_EAGER):
    with patch.object(library, "LARGE", 0), patch.object(evaluation, "LIBRARY", kernels), counting_blocks() as blocks:
        yield blocks


@contextmanager
def plugged_in(function, shapes, **traits):
    """Gives a function that computes the loss."""
    loss = Loss("plugged_in", function, "", shapes, {}, **traits)

    def compute(inputs, params=None, **fields):
        return answer(bind(loss, {"inputs": inputs, "params": params or {}, **fields}, LIMITS, "cpu"))

    with patch.dict(LOSSES, {loss.name: loss}):
        yield compute


@contextmanager
def in_blocks(elements):
    with (
        patch.dict(plan.BLOCK_ELEMENTS, cpu=elements),
        patch.object(plan, "remembered_plan", plan.remembered_plan.__wrapped__),
    ):
        yield


def on_autograd():
    return patch.object(evaluation.LIBRARY, "kernel_for", lambda call: None)


def assert_both_agree(compute, *, declined=0, compiled=True):
    """To two roundings of a narrow type, or 1e-12 in float64, beside a far smaller share of the largest element."""
    with on_kernels() as blocks:
        got = compute()
    with on_autograd():
        want = compute()
    assert compiled is None or bool(blocks.computed + blocks.declined) == compiled
    assert declined is None or blocks.declined == declined
    assert tensors(got).keys() == tensors(want).keys()
    for name, wanted in tensors(want).items():
        found, limits = tensors(got)[name], ml_dtypes.finfo(wanted.dtype)
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        found, wanted = found.astype(float), wanted.astype(float)
        floor = 1e-14 * abs(wanted[np.isfinite(wanted)]).max(initial=0) + float(limits.smallest_subnormal)
        np.testing.assert_allclose(found, wanted, max(2 * float(limits.eps), 1e-12), floor, err_msg=name)
    np.testing.assert_allclose([*got.get("totals", {}).values()], [*want.get("totals", {}).values()], 1e-11)
    assert got["warnings"] == want["warnings"]
    return got
