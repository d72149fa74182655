"""The large-call path of `linear_cross_entropy`, against `cross_entropy` of float64 logits."""

import subprocess
import sys

import numpy as np
import pytest

from lossd.numerics import linear_head
from tests.losses.calls import assert_close, compute, main_output

ROWS, FEATURES, CLASSES = 21, 6, 50
random = np.random.default_rng(0)
HIDDEN, MATRIX, BIAS, WEIGHT = (
    random.normal(size=shape).astype(np.float32) for shape in ((ROWS, FEATURES), (CLASSES, FEATURES), CLASSES, CLASSES)
)
IDS = random.integers(1, CLASSES, size=ROWS)
SOME_IGNORED = np.where(np.arange(ROWS) % 4, IDS, -100)
MASKING = np.where(np.arange(CLASSES), BIAS, -np.inf)


@pytest.fixture(autouse=True)
def every_call_is_large(monkeypatch):
    monkeypatch.setattr(linear_head, "FLOAT64_WORK", 0)
    monkeypatch.setattr(linear_head, "SCRATCH_LOGITS", 8 * CLASSES)
    monkeypatch.setattr(linear_head, "FLOAT64_LOGITS", 2 * CLASSES)


def check(changes, params, rtol=3e-6):
    inputs = {"input": HIDDEN, "linear_weight": MATRIX, "linear_bias": BIAS, "target": IDS} | changes
    hidden, matrix, bias = (inputs[key].astype(float) for key in ("input", "linear_weight", "linear_bias"))
    rest = {key: inputs[key] for key in ("target", "weight") if key in inputs}
    upstream = {"loss": np.linspace(0.5, 2, ROWS, dtype=np.float32) if params["reduction"] == "none" else 3.0}
    options = {"params": params, "grad_outputs": upstream}
    want = compute("cross_entropy", {"input": hidden @ matrix.T + bias, **rest}, grad=["input"], **options)
    got = compute("linear_cross_entropy", inputs, grad=["input", "linear_weight", "linear_bias"], **options)
    assert main_output(got).dtype == np.float32
    assert_close(main_output(got), main_output(want), rtol)
    assert_close(main_output(compute("linear_cross_entropy", inputs, params)), main_output(want), rtol)
    by_logits = want["grads"]["input"]
    for key, grad in zip(got["grads"], (by_logits @ matrix, by_logits.T @ hidden, by_logits.sum(0)), strict=True):
        assert_close(got["grads"][key], grad, 0, rtol * abs(grad).max(), key)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"target": SOME_IGNORED, "weight": abs(WEIGHT)},
        {"target": random.dirichlet(np.ones(CLASSES), ROWS).astype(np.float32)},
    ],
    ids=["ids", "weighted", "probabilities"],
)
def test_is_cross_entropy_of_the_logits(changes, smoothing, reduction):
    check(changes, {"label_smoothing": smoothing, "reduction": reduction})


@pytest.mark.parametrize("target", [IDS, SOME_IGNORED])
def test_a_masked_class_costs_nothing(target):
    check({"linear_bias": MASKING, "target": target}, {"reduction": "mean"})


def test_a_masked_class_of_weight_0_is_not_smoothed_over():
    weight = np.arange(CLASSES, dtype=np.float32)
    check({"linear_bias": MASKING, "weight": weight}, {"label_smoothing": 0.1, "reduction": "sum"})


def test_tiny_losses_keep_their_digits():
    bias = np.where(np.arange(CLASSES) == 7, 40, BIAS)
    check({"linear_bias": bias, "target": np.full(ROWS, 7)}, {"reduction": "none"}, rtol=2e-5)


def test_logits_beyond_float32_are_taken_in_float64():
    hidden, matrix = HIDDEN * 1e20, MATRIX * 1e20
    likeliest = (hidden.astype(float) @ matrix.T).argmax(1)
    check({"input": hidden, "linear_weight": matrix, "target": likeliest}, {"reduction": "none"})


PEAK = """
import resource, numpy as np, lossd
def peak(rows):
    layer = {"input": np.ones((rows, 8), "f"), "linear_weight": np.ones((50_000, 8), "f"), "target": np.zeros(rows)}
    lossd.compute("linear_cross_entropy", layer, grad=["input", "linear_weight"], device="cpu")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(-peak(1) + peak(4096))
"""


@pytest.mark.extended
@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in kilobytes on Linux")
def test_never_holds_all_the_logits():
    kilobytes = int(subprocess.check_output([sys.executable, "-c", PEAK]))
    assert kilobytes * 1024 < 4096 * 50_000 * 4 / 8
