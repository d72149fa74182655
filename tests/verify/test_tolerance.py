"""What each element is allowed, and what must hold in sum."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.verify.helpers import verify

GENERATOR = torch.Generator().manual_seed(0)


@pytest.mark.parametrize(
    "logits", [torch.zeros(1, 32000), (0.1 * torch.randn(1, 32000, generator=GENERATOR)).bfloat16()], ids=["0", "bf16"]
)
def test_a_gradient_without_its_softmax_term_fails(logits, no_search):
    gradient = torch.zeros_like(logits).index_fill(1, torch.tensor([0]), -1)
    reply = verify("cross_entropy", {"inputs": {"input": logits, "target": [0]}}, {"grads": {"input": gradient}})
    assert reply["verdict"] == "fail" and reply["checks"]["grads.input"]["wrong"] > 31000


def test_a_small_element_is_not_excused_by_a_large_one_in_its_row(no_search):
    logits = torch.tensor([[0.0, -20.0, 0.0]], requires_grad=True)
    functional.cross_entropy(logits, torch.tensor([0])).backward()
    request = {"inputs": {"input": logits.detach(), "target": [0]}}
    assert verify("cross_entropy", request, {"grads": {"input": logits.grad}})["verdict"] == "pass"
    wrong = logits.grad * torch.tensor([1, 1.001, 1])
    assert verify("cross_entropy", request, {"grads": {"input": wrong}})["checks"]["grads.input"]["index"] == [0, 1]


def test_small_misses_that_add_up_fail(no_search):
    logits = 4 * torch.randn(1, 2000, generator=GENERATOR).clamp(-0.5, 0.5).bfloat16()
    right = logits.double().softmax(1) - functional.one_hot(torch.tensor([0]), 2000)
    request = {"inputs": {"input": logits, "target": [0]}}
    assert verify("cross_entropy", request, {"grads": {"input": right.bfloat16()}})["verdict"] == "pass"
    short = right.where(right < 0, 0.85 * right).bfloat16()
    assert verify("cross_entropy", request, {"grads": {"input": short}})["verdict"] == "fail"


@pytest.mark.parametrize("order", ["loop", "reversed", "pairwise"])
def test_a_float32_sum_passes_in_any_order(order):
    x = np.random.default_rng(0).uniform(0, 1, 20_001).astype(np.float32)
    total = {"loop": x.cumsum()[-1], "reversed": x[::-1].cumsum()[-1], "pairwise": x.sum()}[order]
    request = {"inputs": {"input": x, "target": 0 * x}, "params": {"reduction": "sum"}}
    assert verify("l1_loss", request, {"outputs": {"loss": total}})["verdict"] == "pass"


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("binary_cross_entropy_with_logits", np.float64),
        pytest.param("cross_entropy", np.float32, marks=pytest.mark.extended),
    ],
)
def test_second_derivatives_are_judged(name, dtype, no_search):
    """As a boosting objective has them, `p * (1 - p)`, which is 0 where `p` rounds to 1."""
    x = np.array([[0.3, -2.0, 1.5], [40.0, -9.0, 12.0]], dtype)
    softmax = name == "cross_entropy"
    p = np.exp(x) / (np.exp(x).sum(1, keepdims=True) if softmax else 1 + np.exp(x))
    inputs = {"input": x, "target": [2, 0] if softmax else [[1, 0, 0], [1, 0, 1]]}

    def check(hessian):
        return verify(name, {"inputs": inputs, "params": {"reduction": "sum"}}, {"hessians": {"input": hessian}})

    assert check(p * (1 - p))["verdict"] == "pass"
    for wrong in (2 * p * (1 - p), p * (1 - p) + dtype(1e-4)):
        assert not check(wrong)["checks"]["hessians.input"]["ok"]
