"""A large call runs a block of rows at a time, which must not show in its answer."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import lossd
from lossd.engine import plan

RNG = np.random.default_rng(0)
LOGITS, OTHER = RNG.standard_normal((2, 53, 6))
LABELS = np.where(np.arange(53) % 5 == 0, -100, RNG.integers(0, 6, 53))
LABELS[8:24] = -100  # whole blocks of nothing
CALLS = {
    "cross_entropy": {"input": LOGITS, "target": LABELS},
    "nll_loss": {"input": LOGITS, "target": LABELS, "weight": RNG.random(6)},
    "huber_loss": {"input": LOGITS, "target": OTHER},
    "mse_loss": {"input": LOGITS, "target": OTHER},
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(plan, "BLOCK_ELEMENTS", {"cpu": 48, "cuda": 48})
    monkeypatch.setattr(plan, "remembered_plan", plan.remembered_plan.__wrapped__)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", CALLS)
def test_blocks_give_what_torch_gives_for_the_whole(name, reduction, device):
    tensors = {key: torch.tensor(array) for key, array in CALLS[name].items()}
    leaf = tensors["input"].requires_grad_()
    want = getattr(functional, name)(**tensors, reduction=reduction)
    upstream = np.random.default_rng(1).random(want.shape) + np.zeros(())
    [want_grad] = torch.autograd.grad(want, leaf, torch.tensor(upstream))
    options = {"grad": ["input"], "grad_outputs": {"loss": upstream}, "device": device}
    got = lossd.compute(name, CALLS[name], {"reduction": reduction}, **options)
    np.testing.assert_allclose(got.outputs["loss"], want.detach(), 1e-13)
    np.testing.assert_allclose(got.grads["input"], want_grad, 1e-12)


@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss"])
def test_padding_costs_a_float16_gradient_no_digits(name):
    logits = (np.random.default_rng(2).standard_normal((800, 6)) * 4).astype(np.float16)
    labels = np.where(np.arange(800) < 7, np.arange(800) % 6, -100)
    leaf, upstream = torch.tensor(logits, dtype=torch.float64, requires_grad=True), 2.0**-12
    [want] = torch.autograd.grad(getattr(functional, name)(leaf, torch.tensor(labels)) * upstream, leaf)
    got = lossd.compute(name, {"input": logits, "target": labels}, grad=True, grad_outputs={"loss": upstream})
    np.testing.assert_allclose(got.grads["input"].astype(np.float64), want, 2.0**-10, 2.0**-24)


def test_a_light_block_does_not_overflow_a_float16_gradient():
    weight = np.ones((16, 6), np.float16)
    weight[:8], weight[0, 0] = 0, 1
    inputs = {"input": np.full((16, 6), 100, np.float16), "target": np.zeros((16, 6), np.float16), "weight": weight}
    got = lossd.compute("mse_loss", inputs, grad=["input"], grad_outputs={"loss": 1024.0})
    np.testing.assert_allclose(got.grads["input"], weight.astype(np.float64) * 200 * 1024 / 49, 2.0**-10)
    assert not got.warnings


@pytest.mark.parametrize("rows", [4, 500])
@pytest.mark.parametrize(
    ("name", "error", "mean"), [("mse_loss", 1e154, 1e308), ("mse_loss", 1e153, 1e306), ("l1_loss", 1e308, 1e308)]
)
def test_a_mean_is_finite_where_only_its_sum_overflows(name, error, mean, rows):
    result = lossd.compute(name, {"input": np.full(rows, error), "target": np.zeros(rows)})
    assert result.loss == pytest.approx(mean, rel=1e-14)
    assert not result.warnings


def test_a_float64_overflow_is_not_told_to_widen():
    result = lossd.compute("l1_loss", {"input": [1e308, 1e308], "target": [0, 0]}, {"reduction": "sum"})
    assert result.loss == np.inf
    assert "scale the inputs down" in str(result.warnings)


def test_a_warning_points_into_the_whole_input():
    logits = LOGITS.copy()
    logits[41, 2] = np.nan
    [warning] = lossd.compute("cross_entropy", {"input": logits, "target": LABELS}, grad=True).warnings
    assert "input[41][2] is NaN" in str(warning)


def test_a_mean_over_nothing_has_a_zero_gradient():
    result = lossd.compute("cross_entropy", {"input": LOGITS, "target": np.full(53, -100)}, grad=True)
    assert np.isnan(result.loss)
    assert not result.grads["input"].any()


def test_an_upstream_gradient_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match=r"has shape \[54\], but loss has shape \[53\]"):
        lossd.compute(
            "cross_entropy",
            CALLS["cross_entropy"],
            {"reduction": "none"},
            grad=True,
            grad_outputs={"loss": np.ones(54)},
        )
