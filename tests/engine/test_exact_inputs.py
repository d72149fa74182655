"""A plain loss sees the values that were sent, whatever type it answers in."""

import math

import ml_dtypes
import numpy as np
import pytest

from lossd import LossdError
from lossd.engine.catalogue import losses
from tests.losses.calls import PLAIN, assert_same_reply, compute, example, main_output, tensors

BFLOAT16 = ml_dtypes.bfloat16


def test_whole_targets_are_not_rounded_to_the_predictions_type():
    reply = compute("mse_loss", {"input": np.array([256, 1000], BFLOAT16), "target": np.array([257, 1002])}, grad=True)
    assert main_output(reply) == 2.5 and main_output(reply).dtype == BFLOAT16
    assert reply["grads"]["input"].tolist() == [-1, -2]


def test_a_list_is_not_rounded_to_the_weights_type():
    inputs = {"input": [[1000.1, 1000.24]], "target": [0], "weight": np.ones(2, np.float16)}
    assert main_output(compute("cross_entropy", inputs)) == np.float16(math.log1p(math.exp(0.14)))


def test_a_list_may_be_beyond_the_range_of_the_calls_type():
    inputs = {"input": [1e6 + 3], "target": [1e6], "weight": np.ones(1, np.float16)}
    assert main_output(compute("l1_loss", inputs)) == 3


def test_dtype_asks_for_rounding():
    assert main_output(compute("mse_loss", {"input": [256, 1000], "target": [257, 1002]}, dtype="bfloat16")) == 0


def test_a_large_call_keeps_its_targets_digits():
    inputs = {"input": np.full((600, 1000), 2.0**24, np.float32), "target": np.full((600, 1000), 2**24 + 1)}
    reply = compute("mse_loss", inputs, {"reduction": "sum"}, grad=["input"])
    assert main_output(reply) == 600_000 and (reply["grads"]["input"] == -2).all()


def test_an_upstream_gradient_is_not_rounded():
    inputs = {"input": np.array([1000], np.float16), "target": [0]}
    reply = compute("mse_loss", inputs, {"reduction": "none"}, grad=["input"], grad_outputs={"loss": [1e-8]})
    assert reply["grads"]["input"] == np.float16(2e-5)


@pytest.mark.parametrize(
    ("name", "inputs", "field"),
    [
        ("l1_loss", {"input": [2.0**53], "target": np.array([2**53 + 1])}, "inputs.target"),
        ("supervised_contrastive_loss", {"embeddings": np.eye(2), "labels": [2**53, 2**53 + 1]}, "inputs.labels"),
    ],
)
def test_a_whole_number_that_float64_would_change_is_refused(name, inputs, field):
    with pytest.raises(LossdError) as refusal:
        compute(name, inputs)
    assert (refusal.value.field, refusal.value.index) == (field, (0,))


@pytest.mark.parametrize("name", PLAIN)
def test_lists_beside_a_narrow_tensor_give_the_float64_answer_rounded_once(name):
    inputs, params = example(name)
    narrow = losses()[name].prediction
    inputs[narrow] = inputs[narrow].astype(BFLOAT16)
    inputs = {key: array if key == narrow else array.tolist() for key, array in inputs.items()}
    got, want = (compute(name, inputs, params, grad=True, dtype=dtype) for dtype in (None, "float64"))
    assert {tensor.dtype for tensor in tensors(got).values()} == {np.dtype(BFLOAT16)}
    assert_same_reply(got, want, 2.0**-8, 1e-38)
