"""Kernels against autograd, which the sweeps hold to mpmath, on the calls that could trip a compiled loop."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import ml_dtypes
import numpy as np
import pytest
import torch

from lossd.engine.backends.compiled import kernel
from lossd.engine.compute import prepare
from lossd.numerics.primitives import textbook
from lossd_client.errors import InvalidError
from tests.engine.kernels import assert_both_agree, in_blocks, on_autograd, on_kernels
from tests.losses.calls import LIMITS, assert_same_reply, codes, compute

RANDOM = np.random.default_rng(0)


def classified(*shape, dtype=np.float32):
    labels = RANDOM.integers(shape[1], size=(shape[0], *shape[2:]))
    labels.flat[1::5] = -100
    return {"input": (3 * RANDOM.standard_normal(shape)).astype(dtype), "target": labels}


@pytest.fixture(autouse=True)
def small_blocks():
    with in_blocks(1000):
        yield


@pytest.fixture
def fenced_buffers():
    """Every buffer stands between fences: of NaN, which a stray load would spread, and a stray store break."""
    call = kernel.NativeFunction.__call__

    def fenced(function, arrays, rows):
        rooms = {key: np.full(each.nbytes + 512, 255, np.uint8) for key, each in arrays.items()}
        copies = {key: rooms[key][256:-256].view(each.dtype).reshape(each.shape) for key, each in arrays.items()}
        for key, each in arrays.items():
            copies[key][...] = each
        totals = call(function, copies, rows)
        for key, room in rooms.items():
            assert (room[:256] == 255).all() and (room[-256:] == 255).all()
            if key[0] in ("grads", "outputs"):
                arrays[key][...] = copies[key]
        return totals

    with patch.object(kernel.NativeFunction, "__call__", fenced):
        yield


@pytest.mark.usefixtures("fenced_buffers")
@pytest.mark.parametrize(
    "shape", [(1, 40), (2, 1), (3, 2), (16, 23), (33, 32), (40, 129), (11, 11), (3, 7, 5, 9), (2, 30, 3)], ids=str
)
def test_any_shape_stays_inside_its_arrays(shape):
    inputs = classified(*shape) | {"weight": RANDOM.random(shape[1], np.float32)}
    assert_both_agree(lambda: compute("cross_entropy", inputs, grad=True), declined=None if shape[1] == 1 else 0)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0,), ()], ids=str)
def test_empty_and_scalar_inputs(shape):
    inputs = {"input": np.ones(shape), "target": np.zeros(shape)}
    with on_kernels():
        got = compute("huber_loss", inputs, {"reduction": "sum"}, grad=["input"])
    assert got["outputs"]["loss"] == 0.5 * inputs["input"].size
    np.testing.assert_array_equal(got["grads"]["input"], np.ones(shape), strict=True)


def test_a_label_and_the_largest_logit_may_stand_anywhere_in_a_row():
    label, top = np.divmod(np.arange(35 * 35), 35)
    logits = RANDOM.standard_normal((len(label), 35))
    logits[np.arange(len(top)), top] = 40
    inputs = {"input": logits, "target": label}
    assert_both_agree(lambda: compute("cross_entropy", inputs, {"reduction": "none"}, grad=True))


@pytest.mark.usefixtures("fenced_buffers")
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_every_float_type_takes_the_kernel(dtype):
    inputs = classified(45, 37, dtype=dtype)
    assert_both_agree(lambda: compute("cross_entropy", inputs, {"label_smoothing": 0.1}, grad=True, row_totals=True))


@pytest.mark.usefixtures("fenced_buffers")
@pytest.mark.parametrize("weight", [(), (21,), (30, 1), (13, 1, 21), (13, 30, 21)], ids=str)
def test_weights_broadcast(weight):
    x, y = RANDOM.standard_normal((2, 13, 30, 21))
    inputs = {"input": x, "target": y, "weight": RANDOM.random(weight)}
    assert_both_agree(lambda: compute("mse_loss", inputs, grad=True))


def test_strided_unaligned_and_read_only_inputs():
    x = RANDOM.standard_normal((50, 140))
    unaligned = np.frombuffer(b"." + x[:, :70].tobytes(), offset=1).reshape(50, 70)
    for each in (np.asfortranarray(x[:, :70]), x[::-1, ::2], np.broadcast_to(x[0, :70], (50, 70)), unaligned):
        with on_kernels() as blocks:
            got = compute("mse_loss", {"input": each, "target": x[:, 70:]}, {"reduction": "sum"}, grad=["input"])
        np.testing.assert_array_equal(got["grads"]["input"], 2 * (each - x[:, 70:]))
        assert blocks.computed > blocks.declined == 0


@pytest.mark.parametrize("upstream", [-3.5, 0.0, RANDOM.standard_normal(45)], ids=["scalar", "zero", "rows"])
def test_upstream_gradients(upstream):
    inputs, params = classified(45, 37), {"reduction": "none" if np.ndim(upstream) else "mean"}
    assert_both_agree(lambda: compute("cross_entropy", inputs, params, grad=True, grad_outputs={"loss": upstream}))


def test_masked_classes_stay_on_the_kernel():
    inputs = classified(45, 37)
    inputs["input"][:, 20:], inputs["target"] = -np.inf, inputs["target"].clip(max=19)
    assert_both_agree(lambda: compute("cross_entropy", inputs, grad=True))


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(("row", "odd"), [(60, np.nan), (61, np.nan), (62, np.inf), (62, -np.inf)])
def test_a_block_with_an_odd_number_gets_autograds_answer(row, odd, overwrite):
    inputs = classified(100, 37)  # row 61 is ignored
    inputs["input"][row, 3:] = odd

    def run():
        document = {"inputs": {name: each.copy() for name, each in inputs.items()}, "grad": True}
        return prepare("cross_entropy", document, LIMITS, overwrite=overwrite).run()

    inputs["target"][62] = 5
    assert_both_agree(run, declined=1)


def test_a_gradient_that_overflows_its_type_is_warned_of():
    inputs = {"input": np.full((40, 40), 100, np.float16), "target": np.zeros((40, 40), np.float16)}
    options = {"grad": ["input"], "grad_outputs": {"loss": np.full((40, 40), 1000, np.float16)}}
    got = assert_both_agree(lambda: compute("mse_loss", inputs, {"reduction": "none"}, **options), declined=2)
    assert codes(got) == ["not_finite"]


@pytest.mark.parametrize("path", [on_kernels, on_autograd])
@pytest.mark.parametrize(
    ("name", "key", "illegal"),
    [
        ("binary_cross_entropy_with_logits", "target", 1.5),
        ("soft_margin_loss", "target", 0.5),
        ("soft_margin_loss", "target", np.nan),
        ("box_iou_loss", "boxes2", -1),
    ],
)
def test_a_value_outside_its_domain_is_refused_by_its_place(name, key, illegal, path):
    inputs = {each: np.ones((700, 4), np.float32) for each in ("boxes1" if "box" in name else "input", key)}
    inputs[key][699, 3] = illegal
    with path(), pytest.raises(InvalidError, match=rf"{key}\[699\]\[3\] is {illegal}"):
        prepare(name, {"inputs": inputs, "grad": True}, LIMITS, overwrite=True).run()


def test_threads_change_no_bit():
    inputs = classified(400, 37, dtype=np.float64)

    def run(threads):
        with patch.object(torch, "get_num_threads", lambda: threads), ThreadPoolExecutor(4) as callers:
            return list(callers.map(lambda _: compute("cross_entropy", inputs, grad=True), range(8)))

    with on_kernels():
        want = compute("cross_entropy", inputs, grad=True)
        for got in run(1) + run(3):
            assert_same_reply(got, want, rtol=0)


def test_a_substituted_formula_takes_no_kernel():
    with on_kernels(), textbook():
        assert compute("cross_entropy", {"input": [[45.0, 0], [45, 0]], "target": [0, 0]})["outputs"]["loss"] == 0
