"""The protocol by hand, as a client in any language would speak it."""

import json

import numpy as np
import pytest

from tests.service.calls import answer, refused

INFER = "/v2/models/mse_loss/infer"
INPUT = {"name": "input", "shape": [2], "datatype": "FP32", "data": [1, 2]}
TARGET = {"name": "target", "shape": [2], "datatype": "FP32", "data": [0, 0]}


def binary(http, document, tail, length=None):
    text = json.dumps(document).encode()
    headers = {"inference-header-content-length": str(len(text) if length is None else length)}
    return http.post(INFER, content=text + tail, headers=headers)


def binary_input(size=8, **changes):
    given = {"name": "input", "shape": [2], "datatype": "FP32", "parameters": {"binary_data_size": size}}
    return {"inputs": [given | changes, TARGET]}


def outputs(response):
    return {output["name"]: output["data"] for output in answer(response)["outputs"]}


def test_a_loss_is_a_model(http):
    request = {"id": "7", "inputs": [INPUT, TARGET], "parameters": {"reduction": "sum", "device": "cpu"}}
    assert answer(http.post(INFER, json=request)) == {
        "model_name": "mse_loss",
        "model_version": "1",
        "id": "7",
        "parameters": {"device": "cpu", "warnings": "[]"},
        "outputs": [{"name": "loss", "datatype": "FP32", "shape": [], "data": [5]}],
    }


def test_outputs_name_gradients_and_totals_and_inputs_name_upstream_gradients(http):
    upstream = {"name": "grad_outputs.loss", "shape": [], "datatype": "FP32", "data": [10]}
    asked = [{"name": name} for name in ("totals.sum", "grads.target")]
    response = http.post(INFER, json={"inputs": [INPUT, TARGET, upstream], "outputs": asked})
    assert list(outputs(response).items()) == [("totals.sum", [5]), ("grads.target", [-10, -20])]


def test_an_output_may_name_a_hessian(http):
    request = {"model_name": "mse_loss", "inputs": [INPUT, TARGET], "outputs": [{"name": "hessians.input"}]}
    assert outputs(http.post(INFER, json=request)) == {"hessians.input": [1, 1]}


def test_warnings_reach_the_caller_of_a_loss_and_of_a_network(http):
    definition = {"inputs": {"input": {"shape": [1]}}, "layers": [{"name": "same", "type": "identity"}]}
    answer(http.put("/v1/networks/warns-on-v2", json=definition))
    first, second = INPUT | {"shape": [2, 1], "data": ["NaN", 1]}, TARGET | {"shape": [2, 1]}
    for model, inputs in [("mse_loss", [first, second]), ("network.warns-on-v2", [first])]:
        reply = answer(http.post(f"/v2/models/{model}/infer", json={"inputs": inputs, "parameters": {"timeout": 5}}))
        assert [each["code"] for each in json.loads(reply["parameters"]["warnings"])] == ["not_finite", "ignored"]


def test_binary_and_json_tensors_mix_both_ways(http):
    asked = [{"name": "loss", "parameters": {"binary_data": False}}, {"name": "grads.input"}]
    request = binary_input() | {"outputs": asked, "parameters": {"binary_data_output": True}}
    response = binary(http, request, np.float32([1, 2]).tobytes())
    length = int(response.headers["inference-header-content-length"])
    first, second = json.loads(response.content[:length])["outputs"]
    assert (first["data"], second["parameters"]) == ([2.5], {"binary_data_size": 8})
    assert np.frombuffer(response.content[length:], "<f4").tolist() == [1, 2]


def test_nested_data_nulls_and_content_types_are_taken_as_mlserver_sends_them(http):
    inputs = [
        INPUT | {"shape": [2, 1], "data": [[1], [2]], "parameters": {"content_type": "np"}},
        TARGET | {"shape": [2, 1], "parameters": None},
    ]
    request = {"id": None, "parameters": None, "inputs": inputs, "outputs": None}
    assert outputs(http.post(INFER, json=request)) == {"loss": [2.5]}


def test_a_large_tensor_may_hold_what_is_not_finite(http):
    inputs = [each | {"shape": [300_000], "data": [0] * 300_000} for each in (INPUT, TARGET)]
    inputs[0]["data"][-1] = float("nan")
    response = http.post(INFER, content=json.dumps({"inputs": inputs}))
    assert outputs(response) == {"loss": ["NaN"]}
    assert json.loads(response.json()["parameters"]["warnings"])


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"inputs": [INPUT]}, 422, "inputs.target is required"),
        ({"inputs": [INPUT, TARGET, INPUT]}, 422, "twice"),
        ({"inputs": [INPUT | {"datatype": "BYTES"}, TARGET]}, 422, "BYTES"),
        ({"inputs": [INPUT | {"shape": [3]}, TARGET]}, 422, "[3]"),
        ({"inputs": [INPUT | {"shape": [-1]}, TARGET]}, 422, "shape"),
        ({"inputs": [INPUT | {"data": None}, TARGET]}, 422, "binary_data_size"),
        ({"inputs": [INPUT | {"data": [1, None]}, TARGET]}, 422, "input[1] is null"),
        ({"inputs": [INPUT, TARGET | {"datatype": "UINT16", "data": [0, -1]}]}, 422, "target[1] is -1"),
        ({"inputs": [INPUT | {"parameters": {"shared_memory_region": "a"}}, TARGET]}, 422, "shared_memory_region"),
        ({"model_name": "l1_loss"}, 422, "the path names mse_loss"),
        ({"parameters": {"binary_data_output": "true"}}, 422, "true or false"),
        ({"outputs": [{"name": "los"}]}, 422, "did you mean loss?"),
        ({"outputs": [{"name": "loss"}] * 2}, 422, "twice"),
        ({"outputs": [{"name": "loss", "parameters": {"classification": 1}}]}, 422, "classification"),
        ({"parameters": {"reducton": "sum"}}, 422, "did you mean reduction?"),
    ],
)
def test_a_bad_request_is_refused(http, change, status, cause):
    refused(http.post(INFER, json={"inputs": [INPUT, TARGET]} | change), status, cause)


@pytest.mark.parametrize(
    ("document", "tail", "length"),
    [
        (binary_input(), bytes(7), None),
        (binary_input(), bytes(9), None),
        (binary_input(2**64), bytes(8), None),
        (binary_input(shape=[2**61, 4]), bytes(8), None),
        (binary_input(), bytes(8), 10**6),
        (binary_input(), bytes(8), -8),
        (binary_input(), bytes(8), 0),
        (binary_input(2, datatype="BOOL"), b"\0\2", None),
    ],
)
def test_binary_sizes_must_add_up(http, document, tail, length):
    refused(binary(http, document, tail, length), 400)


def test_an_unknown_model_or_version_is_not_found(http):
    for path in ("hubber_loss", "mse_loss/versions/2", "mse_loss/versions/x/ready", "network.none/ready"):
        refused(http.get(f"/v2/models/{path}"), 404)


def test_a_reply_is_priced_in_the_format_asked_for(start):
    http = start(max_reply=20)
    request = {"inputs": [INPUT, TARGET], "outputs": [{"name": "grads.input"}]}
    refused(http.post(INFER, json=request), 413, "LOSSD_MAX_REPLY")
    assert http.post(INFER, json=request | {"parameters": {"binary_data_output": True}}).status_code == 200
