"""The `hessian` field of a request. `tests/losses` holds each loss's second derivatives to mpmath."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from lossd import LossdError
from lossd.engine import plan
from lossd.numerics.calculus import NoSecondDerivativeError
from lossd.numerics.hessian import hessian_diagonal
from lossd.spec import log_softmax, logsumexp, pick, softmax
from tests.losses.calls import assert_close, codes, compute, example

RANDOM = np.random.default_rng(0)
LOGITS, LABELS = RANDOM.normal(size=(9, 4)), np.array([0, 3, -100, 1, 2, -100, -100, 0, 1])
IDS = torch.tensor(LABELS).clamp(min=0)


def whole_hessians_diagonal(function, array):
    hessian = torch.autograd.functional.hessian(function, torch.tensor(array))
    return hessian.reshape(array.size, -1).diagonal().reshape(array.shape)


@pytest.mark.parametrize("block", [8, 1 << 19])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_reductions_upstreams_and_blocks_act_as_on_the_gradient(reduction, block, monkeypatch):
    monkeypatch.setattr(plan, "remembered_plan", plan.remembered_plan.__wrapped__)
    monkeypatch.setitem(plan.BLOCK_ELEMENTS, "cpu", block)
    weight, upstream = RANDOM.random(4), np.asarray(RANDOM.random(9 if reduction == "none" else ()))
    inputs, params = {"input": LOGITS, "target": LABELS, "weight": weight}, {"reduction": reduction}
    reply = compute("cross_entropy", inputs, params, hessian=["input"], grad_outputs={"loss": upstream}, device="cpu")

    def total(logits):
        values = functional.cross_entropy(logits, torch.tensor(LABELS), torch.tensor(weight), reduction=reduction)
        return (values * torch.tensor(upstream)).sum()

    assert_close(reply["hessians"]["input"], whole_hessians_diagonal(total, LOGITS))


def test_an_ignored_row_and_a_mean_over_nothing_have_none():
    inputs = {"input": [[0.0, 0.0], [np.nan, np.inf]], "target": [0, -100]}
    assert compute("cross_entropy", inputs, hessian=["input"])["hessians"]["input"].tolist() == [[0.25] * 2, [0, 0]]
    assert not compute("cross_entropy", inputs | {"target": [-100] * 2}, hessian=["input"])["hessians"]["input"].any()


def test_one_that_overflows_has_a_warning():
    reply = compute("binary_cross_entropy", {"input": np.float32([1e-30]), "target": [1]}, hessian=["input"])
    assert reply["hessians"]["input"] == np.inf and codes(reply) == ["not_finite"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("triplet_margin_loss", "interact"),
        ("dice_loss", "interact"),
        ("npair_loss", "every positive"),
        ("ctc_loss", "recursion"),
        ("torch.mse_loss", "ask mse_loss"),
    ],
)
def test_a_loss_that_has_none_says_why(name, reason):
    with pytest.raises(LossdError, match=reason) as refusal:
        compute(name, *example(name), hessian=True)
    assert refusal.value.field == "hessian"


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: logsumexp(x)[:, 0] ** 2 - pick(log_softmax(3 * (x / 3).tanh()), IDS),
        lambda x: (softmax(x) ** 3).sum(-1) + (x**4).sum(-1),
        lambda x: (softmax(x) * x).sum(-1),
        lambda x: pick(log_softmax(softmax(x)), IDS),
        lambda x: log_softmax(torch.stack([x, -x], -1))[..., 0],
        lambda x: functional.cross_entropy(x, IDS, reduction="none") ** 2,
    ],
    ids=["two-cuts", "beside-the-softmax", "across-the-softmax", "chained", "repeated", "torch"],
)
def test_any_formula_on_a_row_of_logits_has_one(formula):
    got = hessian_diagonal(lambda x: [(formula(x), None)], torch.tensor(LOGITS), 1)
    assert_close(got, whole_hessians_diagonal(lambda x: formula(x).sum(), LOGITS), 1e-10)


def test_rows_that_interact_are_found_out():
    with pytest.raises(NoSecondDerivativeError):
        hessian_diagonal(lambda x: [(log_softmax(x).sum() ** 2, None)], torch.tensor(LOGITS), 1)
