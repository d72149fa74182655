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
