"""What the JSON writers of JavaScript, Go, R and pandas really send."""

import json
import subprocess

import pytest

from tests.programs import program
from tests.service.calls import MSE, SMALL, answer, loss, post, refused

INPUTS = SMALL["inputs"]


def test_whole_literals_are_good_logits(http):
    reply = answer(post(http, "cross_entropy", {"input": [[0, 50], [0, -150]], "target": [0.0, 1.0]}))
    assert reply["outputs"]["loss"] == {"dtype": "float64", "shape": [], "data": [100]}


@pytest.mark.parametrize(
    ("tensor", "hint"),
    [
        pytest.param([1, None], '"NaN"', id="NaN from JavaScript or pandas"),
        pytest.param({"0": 1, "1": 2}, "Array.from", id="a typed array"),
        pytest.param([{"0": 1}, {"0": 2}], "Array.from", id="rows of typed arrays"),
        pytest.param({"dtype": "float32", "shape": [2], "data": {"0": 1, "1": 2}}, "Array.from", id="typed data"),
        pytest.param("AQI=", "[]int", id="Go's []uint8"),
        pytest.param("AQID", "[]int", id="Go's []uint8, unpadded"),
        pytest.param(["AQ==", "Ag=="], "[]int", id="Go's [][]uint8"),
        pytest.param({"dtype": "uint8", "shape": [2], "data": "AQI="}, "[]int", id="Go's []uint8 as data"),
        pytest.param(None, "is null", id="Go's nil slice"),
        pytest.param([1, "NA"], "input[1] is the text 'NA'", id="R's NA"),
        pytest.param([1, "Inf"], '"Infinity"', id="R's Inf"),
        pytest.param({"price": {"0": 1, "1": 2}}, ".to_numpy().tolist()", id="a DataFrame"),
        pytest.param([{"price": 1}, {"price": 2}], ".to_numpy().tolist()", id="a DataFrame's records"),
    ],
)
def test_a_tensor_that_the_language_spoilt_gets_the_fix(http, tensor, hint):
    refused(post(http, "mse_loss", INPUTS | {"input": tensor}), 422, hint, code="dtype", field="inputs.input")


@pytest.mark.parametrize("unset", [None, "", {}, []], ids=repr)
def test_unset_options_are_absent(http, unset):
    fields = dict.fromkeys(["grad", "grad_outputs", "dtype", "device"], unset)
    assert loss(post(http, "mse_loss", INPUTS, params={"reduction": unset}, **fields)) == 2.5
    assert loss(post(http, "mse_loss", INPUTS, params=unset)) == 2.5


@pytest.mark.parametrize("unset", [None, {}], ids=repr)
def test_an_unset_optional_tensor_is_absent(http, unset):
    assert loss(post(http, "mse_loss", INPUTS | {"weight": unset})) == 2.5


def test_a_zero_that_go_left_unset_is_refused_where_it_is_undefined(http):
    inputs = {"embeddings": [[1, 0], [0, 1], [1, 1]], "labels": [0, 1, 0]}
    response = post(http, "supervised_contrastive_loss", inputs, params={"temperature": 0})
    refused(response, 422, field="params.temperature")


def test_null_keeps_the_meaning_that_a_framework_gives_it(http):
    inputs = {"y_true": [[0], [0]], "y_pred": [[1], [2]]}
    reply = answer(post(http, "keras.MeanSquaredError", inputs, params={"reduction": None}, grad=None))
    assert reply["outputs"]["loss"]["data"] == [1, 4]


def test_boxed_options_from_r_are_unboxed(http):
    inputs = INPUTS | {"input": {"dtype": ["float32"], "shape": [2], "data": [1, 2]}}
    response = post(
        http, "huber_loss", inputs, params={"reduction": ["sum"], "delta": [1]}, grad=[True], device=["cpu"]
    )
    assert loss(response) == 2
    assert answer(response)["grads"]["input"] == {"dtype": "float32", "shape": [2], "data": [1, 1]}


def test_a_list_of_one_that_r_unboxed_is_a_list(http):
    assert list(answer(post(http, "mse_loss", INPUTS, grad="input"))["grads"]) == ["input"]


def test_labels_counted_from_one_get_a_hint(http):
    refused(post(http, "cross_entropy", {"input": [[0, 1], [1, 0]], "target": [1, 2]}), 422, "start at 0")


def test_one_column_of_a_data_frame_gets_the_fix(http):
    refused(post(http, "mse_loss", INPUTS | {"target": [[0], [0]]}), 422, "[2, 1]", "flatten", code="shape")


@pytest.mark.extended
def test_node_sends_what_these_tests_assume(http):
    script = "console.log(JSON.stringify([[1.0, NaN], new Float32Array([1, 2]), Array.from(new Float32Array([1, 2]))]))"
    sent = subprocess.check_output([program("node"), "-e", script], text=True)
    assert sent.strip() == '[[1,null],{"0":1,"1":2},[1,2]]'
    assert loss(post(http, "mse_loss", INPUTS | {"input": json.loads(sent)[2]})) == 2.5


@pytest.mark.extended
def test_pandas_sends_what_these_tests_assume(http):
    import pandas as pd

    frame = pd.DataFrame({"price": [1e-12, float("inf")]})
    assert frame.to_json() == '{"price":{"0":0.0,"1":null}}'
    inputs = {"input": frame["price"].to_numpy().tolist(), "target": [0, 0]}
    response = http.post(MSE, content=json.dumps({"inputs": inputs, "params": {"reduction": "none"}}))
    assert answer(response)["outputs"]["loss"]["data"] == [pytest.approx(1e-24, abs=0), "Infinity"]
