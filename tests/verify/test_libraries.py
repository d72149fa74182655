"""Real libraries pass the default vectors, but for faults that 50-digit arithmetic confirms."""

import mpmath
import numpy as np
import pytest
import torch
from torch.nn import functional

import lossd
from benchmarks.verdicts.libraries import FAULTS, LIBRARIES
from lossd.testing import assert_loss
from tests.losses.truth import truth

MANY = 70_000
# The smallest call that shows each fault. A mean of MANY equal rows, or over MANY classes, is that of one.
CALLS = {
    "ctc_loss": {
        "log_probs": [[[-1, -0.5]], [[-0.25, -1.5]]],
        "targets": [[1]],
        "input_lengths": [2],
        "target_lengths": [1],
    },
    "soft_margin_loss": {"input": [800.0], "target": [-1.0]},
    "cross_entropy": {"input": [[0.0, 1.0]], "target": [0]},
    "nll_loss": {"input": [[-1.5, -0.25]], "target": [0]},
    "linear_cross_entropy": {"input": [[1.0]], "linear_weight": [[0.0], [1.0]], "target": [0]},
    "multilabel_soft_margin_loss": {"input": [[2.0]], "target": [[0.0]]},
    "binary_cross_entropy": {"input": [1.0], "target": [1.0]},
    "cosine_embedding_loss": {"input1": [[16.0, 12.0]], "input2": [[12.0, 16.0]], "target": [1.0]},
    "gaussian_nll_loss": {"input": [0.5] * 16, "target": [0.0] * 16, "var": [2.0**-9] * 16},
}


@pytest.mark.parametrize(("name", "dtype"), FAULTS)
def test_each_listed_fault_of_torchs_is_real(name, dtype):
    inputs = {key: np.array(value) for key, value in CALLS[name].items()}
    by = "var" if "var" in inputs else next(iter(inputs))
    with mpmath.workdps(50):
        value, slopes = truth(name, inputs, {}, 1, [] if name == "binary_cross_entropy" else [by])
    assert lossd.compute(name, inputs).loss == pytest.approx(value, rel=1e-12)

    summed = "sum" in FAULTS[name, dtype].split()
    axis = 1 if name == "multilabel_soft_margin_loss" else 0
    rows = {key: it.repeat(MANY, axis) if summed and key != "linear_weight" else it for key, it in inputs.items()}
    tensors = {
        key: torch.tensor(it, dtype=getattr(torch, dtype) if it.dtype == float else None) for key, it in rows.items()
    }
    tensors[by].requires_grad_()
    loss = getattr(functional, name)(**tensors)
    loss.backward()
    gradient = tensors[by].grad.double().numpy()
    if summed or not slopes:
        assert not (loss.isfinite() and np.isfinite(gradient).all())
    else:
        assert np.abs(slopes[by][0]).max() < 65504
        assert not (loss.item() == pytest.approx(value, rel=0.1) and np.allclose(gradient, slopes[by][0], 0.1))


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize(
    ("library", "name", "dtype"),
    [
        ("torch", "binary_cross_entropy", "float32"),
        ("torch", "binary_cross_entropy_with_logits", "bfloat16"),
        ("torch", "cosine_embedding_loss", "float64"),
        ("torch", "gaussian_nll_loss", "float32"),
        ("torch", "kl_div", "float16"),
        ("torch", "log_softmax", "float32"),
        ("torch", "multilabel_margin_loss", "float64"),
        ("keras", "keras.KLDivergence", "float32"),
        ("optax", "optax.l2_loss", "float64"),
    ],
)
def test_a_real_loss_passes(library, name, dtype):
    """`python -m benchmarks.verdicts` runs them all."""
    real = next(each for each in LIBRARIES[library]() if each.name == name)
    assert not assert_loss(real.function, name, arrays=real.arrays, dtype=dtype).skipped


@pytest.mark.extended
def test_the_listed_faults_of_keras_are_real():
    of_keras = {each.name.removeprefix("keras."): each.function for each in LIBRARIES["keras"]()}
    third = torch.tensor([[1 / 3]], dtype=torch.float64)
    assert 1e-10 < abs(of_keras["Huber"](0 * third, third).item() - mpmath.mpf(1) / 18) < 1e-7
    ones = torch.ones(MANY, 1, dtype=torch.float16)
    assert of_keras["Poisson"](ones, ones).item() != pytest.approx(1, rel=0.1)
    sure = 100 * functional.one_hot(torch.tensor([257]), 300).bfloat16()
    assert of_keras["SparseCategoricalCrossentropy"](torch.tensor([257]), sure, from_logits=True) > 99  # 0 is right
