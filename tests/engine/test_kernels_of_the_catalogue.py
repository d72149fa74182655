"""Every plain loss on its kernel: against mpmath, on the hard cases, and against autograd in many shapes."""

import json
import zlib
from pathlib import Path
from unittest.mock import patch

import ml_dtypes
import numpy as np
import pytest

from lossd.engine import catalogue
from lossd.engine.backends.compiled import schedule
from lossd.engine.backends.compiled.library import Library
from lossd.engine.call import bind
from lossd_client.wire.tensors import read_tensor
from tests.engine.kernels import assert_both_agree, in_blocks, on_autograd, on_kernels
from tests.losses import test_magnitudes
from tests.losses.calls import LIMITS, PLAIN, compute
from tests.losses.precisions import PRECISIONS, draw_call

pytestmark = pytest.mark.extended

# These multiply matrices or sort.
ON_AUTOGRAD = {
    "ctc_loss",
    "info_nce_loss",
    "linear_cross_entropy",
    "multilabel_margin_loss",
    "npair_loss",
    "supervised_contrastive_loss",
}
COMPILED = [name for name in PLAIN if name not in ON_AUTOGRAD]
HARD = [json.loads(line) for line in (Path(__file__).parents[1] / "cases/hard.jsonl").read_text().splitlines()]


class _ForGradients(Library):
    """A sweep makes each call without the gradient first, only to learn the output's shape."""

    def kernel_for(self, call):
        return super().kernel_for(call) if call.grad else None


@pytest.mark.parametrize("name", COMPILED)
def test_a_kernel_is_right_at_every_magnitude(name):
    with on_kernels(_ForGradients()) as blocks:
        test_magnitudes.sweep(name, "float64", seed=1, stride=3)
    # The draws have three classes, so here vectors run along those and not across the rows.
    with on_kernels(_ForGradients()) as more, patch.object(schedule, "_SHORTEST_PASS", 2):
        test_magnitudes.sweep(name, "float32", seed=0, stride=5)
    assert blocks.computed + more.computed > blocks.declined + more.declined


def _grown(call, random):
    """Rows, and elements along each named axis, drawn again from the call's own until each is 37 or more."""
    inputs, layout = dict(call.inputs), call.layout
    pooled = "batch" in call.params  # an overlap loss, whose weights must keep the number of classes
    for label in dict.fromkeys(label for labels in layout.axes.values() for label in labels if label):
        size = next(inputs[name].shape[labels.index(label)] for name, labels in layout.axes.items() if label in labels)
        if size > 1 and not (pooled and label in (call.loss.class_axis, "W")):
            picks = random.integers(size, size=random.choice([37, 48]))
            inputs |= {
                name: inputs[name].take(picks, labels.index(label))
                for name, labels in layout.axes.items()
                if label in labels
            }
    return inputs


@pytest.mark.parametrize("name", COMPILED)
def test_a_kernel_agrees_with_autograd_on_whole_vectors(name):
    random = np.random.default_rng(zlib.crc32(name.encode()))
    for dtype, reduction in (("float64", "mean"), ("float32", "none"), ("bfloat16", "sum")):
        inputs, params = draw_call(name, PRECISIONS[dtype]._replace(gaps=[1]), 0, random)
        params |= {"reduction": reduction} if "reduction" in catalogue.find(name).params else {}
        call = bind(catalogue.find(name), {"inputs": inputs, "params": params}, LIMITS)
        inputs = call.inputs if params.get("labels") else _grown(call, random)
        if params.get("loss_type") not in ("aot", "aot_unpaired"):
            assert_both_agree(lambda: compute(name, inputs, params, grad=True), declined=None)  # noqa: B023


@pytest.mark.parametrize("case", [case for case in HARD if case["loss"] in COMPILED], ids=lambda case: case["id"])
@pytest.mark.parametrize("path", [on_kernels, on_autograd])
def test_hard_cases_pass_among_many_rows(case, path):
    request, expect, copies = case["request"], case["expect"], 1000
    call = bind(catalogue.find(case["loss"]), request, LIMITS)
    if not call.layout.row_axes or call.coupling:
        pytest.skip("its rows cannot be repeated")

    def tiled(array):
        return np.tile(array, (copies, *[1] * (array.ndim - 1)))

    inputs = {name: tiled(array) if name in call.layout.row_axes else array for name, array in call.inputs.items()}
    with path(), in_blocks(500):
        reply = compute(case["loss"], inputs, request["params"], grad=request.get("grad", False))
    reduction = call.params.get("reduction", "none")
    for part in ("outputs", "grads"):
        for name, tensor in expect.get(part, {}).items():
            want, found = read_tensor(tensor, name), reply[part][name]
            if part == "outputs" and reduction != "none":
                want = want * (copies if reduction == "sum" else 1)
            else:
                want = tiled(want) / (1 if reduction in ("sum", "none") else copies)
            limits = ml_dtypes.finfo(found.dtype)
            want = np.where(np.abs(want) > float(limits.max), np.copysign(np.inf, want), want)
            atol = case["atol"] + float(limits.smallest_subnormal)
            np.testing.assert_allclose(found.astype(np.float64), want, case["rtol"], atol)
