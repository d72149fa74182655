"""Each fused kernel is held to the declared loss, which the sweeps hold to mpmath."""

import itertools
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import lossd
from lossd.engine import catalogue
from lossd.engine.backends import autograd
from lossd.engine.backends.fused.registry import KERNELS
from lossd.engine.evaluation import FLOAT32_KERNEL_FROM
from lossd_client.wire.dtypes import DTYPES
from lossd_client.wire.tensors import read_tensor, values

FUSED = [loss for loss in catalogue.losses().values() if loss.function in KERNELS]
HARD = [json.loads(line) for line in (Path(__file__).parents[1] / "cases/hard.jsonl").read_text().splitlines()]
ROUNDINGS = 6
# One that numpy takes, one that torch takes, and one in float32 over several blocks.
SHAPES = [(7, 5), (70, 90), (601, 1001)]


def draw(loss, shape, dtype, scale, shift, rng):
    logits = (rng.standard_normal(shape) * scale + shift).astype(dtype)
    if loss.name != "cross_entropy":
        return {"input": logits, "target": rng.integers(0, 2, shape).astype(dtype)}
    # Half the rows are predicted well, so that their losses are tiny.
    labels = np.where(rng.random(shape[0]) < 0.5, logits.argmax(1), rng.integers(0, shape[1], shape[0]))
    return {"input": logits, "target": np.where(rng.random(shape[0]) < 0.2, -100, labels)}


def assert_within_roundings(got, want, roundings=ROUNDINGS):
    info = ml_dtypes.finfo(got.dtype)
    assert got.dtype == want.dtype
    np.testing.assert_allclose(
        got.astype(np.float64),
        want.astype(np.float64),
        roundings * float(info.eps),
        1e3 * float(info.smallest_subnormal),
    )


@pytest.fixture
def without_kernel(monkeypatch):
    def compute(loss, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.delitem(KERNELS, loss.function)
            return lossd.compute(loss.name, *arguments, **options)

    return compute


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("loss", FUSED, ids=lambda loss: loss.name)
def test_a_kernel_agrees_with_its_loss(loss, shape, dtype, without_kernel):
    rng = np.random.default_rng(0)
    spreads = [(1, 0), (8, 0), (3, -110), (3, 60), (60, 0), (1e-20, 0)]
    for (scale, shift), reduction in zip(spreads, itertools.cycle(["mean", "none", "sum"]), strict=False):
        inputs = draw(loss, shape, DTYPES[dtype], scale, shift, rng)
        before = {name: array.copy() for name, array in inputs.items()}
        options = {"grad": ["input"], "device": "cpu"}
        got = lossd.compute(loss.name, inputs, {"reduction": reduction}, **options)
        want = without_kernel(loss, inputs, {"reduction": reduction}, **options)
        # Both round a difference of logits to float64, which exp magnifies by its size.
        roundings = ROUNDINGS + (10 * scale if dtype == "float64" else 0)
        assert_within_roundings(got.outputs["loss"], want.outputs["loss"], roundings)
        assert_within_roundings(got.grads["input"], want.grads["input"], roundings)
        assert got.totals == pytest.approx(want.totals, rel=1e-6)
        assert all(np.array_equal(inputs[name], before[name]) for name in inputs)


@pytest.mark.parametrize("loss", FUSED, ids=lambda loss: loss.name)
def test_ordinary_inputs_take_the_kernel(loss, monkeypatch):
    monkeypatch.delattr(autograd, "forward")
    for shape in SHAPES:
        inputs = draw(loss, shape, np.float32, 3, 0, np.random.default_rng(1))
        assert np.isfinite(lossd.compute(loss.name, inputs, grad=["input"], device="cpu").loss)


@pytest.mark.parametrize("loss", FUSED, ids=lambda loss: loss.name)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_memory_order_and_upstream_gradients_make_no_difference(loss, shape, without_kernel):
    inputs = draw(loss, shape, np.float32, 2, 0, np.random.default_rng(2))
    options = {"grad": ["input"], "grad_outputs": {"loss": -3.5}, "row_totals": True}
    got = lossd.compute(loss.name, {name: np.asfortranarray(each)[::-1] for name, each in inputs.items()}, **options)
    want = without_kernel(loss, inputs, **options)
    assert_within_roundings(got.grads["input"][::-1], want.grads["input"])
    for name in ("row_sum", "row_weight"):
        np.testing.assert_allclose(got.outputs[name][::-1], want.outputs[name], 1e-13)


@pytest.mark.parametrize(
    "case", [case for case in HARD if case["loss"] in [loss.name for loss in FUSED]], ids=lambda case: case["id"]
)
def test_hard_cases_pass_in_tensors_large_enough_for_float32(case, client):
    request, expect = case["request"], case["expect"]
    inputs = {name: values(read_tensor(tensor, name)) for name, tensor in request["inputs"].items()}
    copies = -(-3 * FLOAT32_KERNEL_FROM // inputs["input"].size)

    def tiled(array):
        return np.tile(array, (copies, *[1] * (array.ndim - 1)))

    by_class = {"weight"} if case["loss"] == "cross_entropy" else set()
    large = {name: array if name in by_class else tiled(array) for name, array in inputs.items()}
    result = client.compute(case["loss"], large, request["params"], grad=request.get("grad", False))
    reduction = request["params"].get("reduction", "mean")
    for part, found in (("outputs", result.outputs), ("grads", result.grads)):
        for name, tensor in expect.get(part, {}).items():
            want = read_tensor(tensor, name)
            if part == "outputs" and reduction != "none":
                want = want * (copies if reduction == "sum" else 1)
            else:
                want = tiled(want) / (copies if reduction == "mean" else 1)
            limits = ml_dtypes.finfo(found[name].dtype)
            want = np.where(np.abs(want) > float(limits.max), np.copysign(np.inf, want), want)
            atol = case["atol"] + float(limits.smallest_subnormal)
            np.testing.assert_allclose(found[name].astype(np.float64), want, case["rtol"], atol)
