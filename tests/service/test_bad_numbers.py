"""Requests that are well formed, and on which torch would crash or give a wrong number."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

from tests.service.calls import BINARY, MSE, answer, loss, post, refused, saved, typed, warnings

LOGITS = [[0, 50, 0], [0, -150, 0]]
CTC = {"log_probs": [[[math.log(0.5)] * 2]] * 2, "targets": [[1]], "input_lengths": [2], "target_lengths": [1]}


@pytest.mark.parametrize("name", ["ctc_loss", "torch.ctc_loss"])
@pytest.mark.parametrize(
    "change",
    [
        {"targets": [[2]]},
        {"targets": [[10**7]]},
        {"targets": [[-1]]},
        {"input_lengths": [3]},
        {"input_lengths": [-1]},
        {"target_lengths": [2]},
    ],
    ids=str,
)
def test_ctc_checks_every_index(http, name, change):
    refused(post(http, name, CTC | change, grad=True), 422, *change)
    assert loss(post(http, name, CTC)) == pytest.approx(-math.log(0.75))


def test_an_impossible_alignment_is_infinite_with_a_warning(http):
    response = post(http, "ctc_loss", CTC | {"targets": [[1, 1]], "target_lengths": [2]})
    assert loss(response) == "Infinity"
    assert warnings(response)


def test_a_column_against_a_row_is_refused_by_a_plain_name(http):
    response = post(http, "mse_loss", {"input": [[1], [2], [3]], "target": [1, 2, 3]})
    refused(response, 422, "[3, 1]", "[3]", code="shape")


def test_a_prefixed_name_broadcasts_them_with_a_warning(http):
    response = post(http, "paddle.mse_loss", {"input": [[1], [2], [3]], "label": [1, 2, 3]})
    assert loss(response) == pytest.approx(4 / 3)
    assert warnings(response) == ["broadcast"]


@pytest.mark.parametrize(
    ("target", "code", "cause"),
    [
        ([0, 1.5], "out_of_range", "target[1] is 1.5"),
        ([0, -0.5], "out_of_range", "target[1] is -0.5"),
        ([0, -1], "out_of_range", "target[1] is -1"),
        ([0, 3], "out_of_range", "target[1] is 3, but input has 3 classes (0 to 2)"),
        ([0, math.nan], "out_of_range", "target[1] is nan"),
        ([0, 2**70], "out_of_range", "target[1]"),
        ([0, True], "dtype", "target[1] is true"),
        ([False, True], "dtype", "target is bool"),
    ],
)
def test_labels_that_are_not_classes_are_refused(http, target, code, cause):
    response = post(http, "cross_entropy", {"input": LOGITS, "target": target})
    refused(response, 422, cause, code=code, field="inputs.target")


@pytest.mark.parametrize(("target", "wanted"), [([0.0, 1.0], (200 + math.log(2)) / 2), ([0, -100], 50)])
def test_whole_floats_and_the_ignored_label_are_accepted(http, target, wanted):
    assert loss(post(http, "cross_entropy", {"input": LOGITS, "target": target})) == pytest.approx(wanted)


OUTSIDE_THE_DOMAIN = [
    ("binary_cross_entropy_with_logits", {"input": [2], "target": [7]}, math.log1p(math.exp(2)) - 14),
    ("cosine_embedding_loss", {"input1": [[1, 0]], "input2": [[1, 1]], "target": [0]}, 0),
]


@pytest.mark.parametrize(("name", "inputs", "torch_says"), OUTSIDE_THE_DOMAIN)
def test_a_target_outside_its_domain_is_refused_or_answered_as_the_framework_does(http, name, inputs, torch_says):
    refused(post(http, name, inputs), 422, "target[0]", code="out_of_range")
    response = post(http, f"torch.{name}", inputs)
    assert loss(response) == pytest.approx(torch_says)
    assert warnings(response) == ["out_of_range"]


@pytest.mark.parametrize("name", ["kl_div", "torch.kl_div"])
def test_probabilities_where_logarithms_are_due_do_not_pass_in_silence(http, name):
    response = post(http, name, {"input": [[0.3, 0.7]], "target": [[0.3, 0.7]]}, params={"reduction": "sum"})
    assert "log" in " ".join(warning["message"] for warning in answer(response)["warnings"])


@pytest.mark.parametrize(
    ("value", "wanted"),
    [(math.nan, "NaN"), ("NaN", "NaN"), (math.inf, "Infinity"), ("-Infinity", "Infinity"), (1e200, "Infinity")],
)
def test_a_result_that_is_not_finite_is_a_string_with_a_warning(http, value, wanted):
    response = post(http, "mse_loss", {"input": [value], "target": [0]}, grad=True)
    assert (loss(response), answer(response)["totals"]["sum"]) == (wanted, wanted)
    assert warnings(response)
    assert b"null" not in response.content


@pytest.mark.parametrize(
    ("inputs", "dtype"), [({"input": [1e39]}, "float32"), ({"input": typed("float16", [7e4])}, None)]
)
def test_a_finite_literal_that_overflows_its_type_is_refused(http, inputs, dtype):
    response = post(http, "mse_loss", inputs | {"target": [0]}, dtype=dtype)
    refused(response, 422, "input[0]", "overflows", code="out_of_range")


@pytest.mark.parametrize("literal", ["[1e400]", "1e400", "[1" + "0" * 400 + "]"])
def test_a_literal_beyond_float64_does_not_become_infinity(http, literal):
    response = http.post(MSE, content='{"inputs": {"input": %s, "target": [0]}}' % literal)  # noqa: UP031
    refused(response, 422, "input", code="out_of_range")


def test_a_root_at_zero_has_a_finite_gradient(http):
    same = {"anchor": [[1, 2]], "positive": [[1, 2]], "negative": [[1, 2.5]]}
    reply = answer(post(http, "triplet_margin_loss", same, params={"eps": 0}, grad=["anchor"]))
    assert reply["grads"]["anchor"]["data"] == [0, 1]


@pytest.mark.parametrize(("dtype", "wanted", "reported"), [(None, 49**2, "float64"), ("float32", 0, "float32")])
def test_timestamps_keep_their_digits_unless_float32_is_asked_for(http, dtype, wanted, reported):
    reply = answer(post(http, "mse_loss", {"input": [1700000001], "target": [1700000050]}, dtype=dtype))
    assert reply["outputs"]["loss"] == {"dtype": reported, "shape": [], "data": [wanted]}


def test_concurrent_calls_with_and_without_gradients_do_not_mix(http):
    def call(number):
        values = np.full(30_000, float(number))
        body = saved({"grad": number % 2 == 1, "params": {"reduction": "sum"}}, input=values, target=values * 0)
        reply = safetensors.numpy.load(http.post(MSE, content=body, headers=BINARY).content)
        return reply["outputs.loss"].item(), set(reply.get("grads.input", np.empty(0)).tolist())

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(call, range(40)))
    assert results == [(30_000 * number**2, {2 * number} if number % 2 else set()) for number in range(40)]
