"""The contract of /v1/networks, in raw HTTP against a real server."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.nn.functional as F

from tests.servers import serving

BINARY = {"content-type": "application/x-safetensors"}
SINGA = {"name": "singa.SoftmaxCrossEntropy"}
CONV_NET = {
    "inputs": {"x": {"shape": [3, 12, 12]}},
    "layers": [
        {"name": "conv", "type": "conv2d", "filters": 4, "kernel": 3},
        {"name": "flat", "type": "flatten"},
        {"name": "dense", "type": "dense", "units": 4},
    ],
    "loss": {"name": "cross_entropy"},
    "seed": 0,
}
SHAPES = {"conv.weight": [4, 3, 3, 3], "conv.bias": [4], "dense.weight": [4, 576], "dense.bias": [4]}
RANDOM = np.random.default_rng(0)
WEIGHTS = {name: RANDOM.normal(0, 0.1, shape).astype(np.float32) for name, shape in SHAPES.items()}
IMAGES, LABELS = RANDOM.normal(size=(4, 3, 12, 12)).astype(np.float32), [0, 1, 2, 0]
BATCH = {"inputs": {"x": IMAGES.tolist()}, "targets": {"target": LABELS}}
STEP = BATCH | {"optimizer": {"name": "adam"}}


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def refusal(response):
    return response.status_code, response.json()["code"]


def array(tensor):
    return np.array(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])


@pytest.fixture
def path(name):
    return f"/v1/networks/{name}"


@pytest.fixture
def conv_net(http, path):
    """At version 2, with WEIGHTS."""
    ok(http.put(path, json=CONV_NET))
    ok(http.put(f"{path}/weights", content=safetensors.numpy.save(WEIGHTS), headers=BINARY))
    return path


def torch_gradients(loss):
    weights = {name: torch.tensor(each, requires_grad=True) for name, each in WEIGHTS.items()}
    features = F.conv2d(torch.tensor(IMAGES), weights["conv.weight"], weights["conv.bias"], padding=1).flatten(1)
    value = loss(F.linear(features, weights["dense.weight"], weights["dense.bias"]))
    return value.item(), dict(zip(weights, torch.autograd.grad(value, list(weights.values())), strict=True))


def assert_gradients(reply, expected):
    assert list(reply["grads"]) == list(SHAPES)
    for name, grad in reply["grads"].items():
        np.testing.assert_allclose(array(grad), expected[name], atol=1e-5, strict=True)


def test_two_relus_evaluate_to_the_known_mean(http, path):
    layers = [{"name": "relu1", "type": "activation"}, {"name": "relu2", "type": "activation"}]
    ok(http.put(path, json={"inputs": {"x": {"shape": [2]}}, "layers": layers, "loss": SINGA}))
    request = {"inputs": {"x": [[-1, 1], [1, 1], [-1, -2]]}, "targets": {"y": [0.0, 0.0, 0.0]}}
    reply = ok(http.post(f"{path}/evaluate", json=request))
    expected = (math.log(1 + math.e) + 2 * math.log(2)) / 3
    assert reply["outputs"]["loss"] == {"dtype": "float32", "shape": [], "data": [pytest.approx(expected)]}
    assert reply["totals"] == {"sum": pytest.approx(3 * expected), "weight": 3, "correct": 2, "counted": 3}
    assert reply["version"] == 1


def test_named_inputs_merge_and_split_into_named_outputs(http, path):
    layers = [
        {"name": "relu1", "type": "activation", "from": ["a"]},
        {"name": "relu2", "type": "activation", "from": ["b"]},
        {"name": "merge", "type": "merge", "from": ["relu1", "relu2"]},
        {"name": "split", "type": "split", "copies": 2},
        {"name": "left", "type": "identity", "from": ["split"]},
        {"name": "right", "type": "identity", "from": ["split"]},
    ]
    request = {"inputs": {"a": [[1.1] * 2] * 2, "b": [[0.9] * 2] * 2}, "grad": ["a"]}
    for count, outputs in ((3, ["merge"]), (6, ["left", "right"])):
        definition = {"inputs": {"a": {"shape": [2]}, "b": {"shape": [2]}}, "layers": layers[:count]}
        assert list(ok(http.put(path, json=definition))["outputs"]) == outputs
        reply = ok(http.post(f"{path}/forward", json=request))
        assert {name: each["data"] for name, each in reply["outputs"].items()} == {name: [2] * 4 for name in outputs}
        assert reply["grads"]["a"]["data"] == [len(outputs)] * 4


def test_put_lists_the_parameters(http, path, name):
    reply = ok(http.put(path, json=CONV_NET))
    assert (reply["name"], reply["version"]) == (name, 1)
    assert reply["parameters"] == {name: {"dtype": "float32", "shape": shape} for name, shape in SHAPES.items()}
    assert reply["outputs"] == {"dense": {"dtype": "float32", "shape": [4]}}


@pytest.mark.parametrize(("loss", "target"), [({"name": "cross_entropy"}, "target"), (SINGA, "y")])
@pytest.mark.parametrize(
    "labels",
    [LABELS, np.eye(4)[LABELS].tolist(), {"dtype": "int32", "shape": [4, 4], "data": np.eye(4)[LABELS].tolist()}],
    ids=["ids", "one-hot", "integer one-hot"],
)
def test_labels_give_every_gradient(http, conv_net, loss, target, labels):
    request = BATCH | {"targets": {target: labels}, "loss": loss, "grad": True}
    reply = ok(http.post(f"{conv_net}/evaluate", json=request))
    value, grads = torch_gradients(lambda logits: F.cross_entropy(logits, torch.tensor(LABELS)))
    assert reply["outputs"]["loss"]["data"] == [pytest.approx(value, rel=1e-5)]
    assert_gradients(reply, grads)
    too_narrow = request | {"targets": {target: np.eye(3)[LABELS].tolist()}}
    assert refusal(http.post(f"{conv_net}/evaluate", json=too_narrow)) == (422, "shape")


def test_an_upstream_gradient_gives_every_gradient(http, conv_net):
    upstream = RANDOM.normal(size=(4, 4)).astype(np.float32)
    request = {"inputs": BATCH["inputs"], "grad": True, "grad_outputs": {"dense": upstream.tolist()}}
    _, grads = torch_gradients(lambda logits: (logits * torch.tensor(upstream)).sum())
    assert_gradients(ok(http.post(f"{conv_net}/forward", json=request)), grads)
    request["grad_outputs"] = {"dense": upstream[0].tolist()}
    assert refusal(http.post(f"{conv_net}/forward", json=request)) == (422, "shape")


def test_a_binary_request_gets_the_same_answer_in_binary(http, conv_net):
    content = safetensors.numpy.save({"x": IMAGES, "targets.target": np.array(LABELS)})
    headers = BINARY | {"lossd-options": json.dumps({"grad": ["conv.bias"]})}
    tensors = safetensors.numpy.load(http.post(f"{conv_net}/evaluate", content=content, headers=headers).content)
    reply = ok(http.post(f"{conv_net}/evaluate", json=BATCH | {"grad": ["conv.bias"]}))
    expected = {"outputs.loss": array(reply["outputs"]["loss"]), "grads.conv.bias": array(reply["grads"]["conv.bias"])}
    np.testing.assert_equal(tensors, expected)


def test_weights_travel_as_safetensors_or_json(http, conv_net):
    np.testing.assert_equal(safetensors.numpy.load(http.get(f"{conv_net}/weights").content), WEIGHTS)
    first = ok(http.get(f"{conv_net}/weights?version=1", headers={"accept": "application/json"}))["weights"]
    assert ok(http.put(f"{conv_net}/weights", json={"weights": first}))["version"] == 3
    again, original = (http.get(f"{conv_net}/weights?version={version}").content for version in (3, 1))
    np.testing.assert_equal(safetensors.numpy.load(again), safetensors.numpy.load(original))


def test_older_versions_stay_until_pruned_and_numbers_are_never_reused(http, conv_net, name):
    before = ok(http.post(f"{conv_net}/evaluate", json=BATCH))
    assert ok(http.post(f"{conv_net}/train", json=STEP))["version"] == 3
    assert ok(http.post(f"{conv_net}/evaluate?version=2", json=BATCH)) == before
    described = ok(http.get(conv_net))
    assert (described["definition"], described["versions"]) == (CONV_NET, [1, 2, 3])
    assert [each["made_by"] for each in described["history"]] == ["train", "weights", "put"]
    assert [layer["shape"] for layer in described["layers"]] == [[4, 12, 12], [576], [4]]
    assert {each["name"]: each["version"] for each in ok(http.get("/v1/networks/"))["networks"]}[name] == 3

    assert ok(http.post(f"{conv_net}/prune", json={"keep": 1})) == {"removed": [1, 2]}
    assert refusal(http.get(f"{conv_net}?version=2")) == (404, "not_found")
    ok(http.delete(conv_net))
    assert refusal(http.post(f"{conv_net}/evaluate", json=BATCH)) == (404, "not_found")
    assert name not in [each["name"] for each in ok(http.get("/v1/networks"))["networks"]]
    assert ok(http.put(conv_net, json=CONV_NET))["version"] > 3


def test_a_write_on_a_stale_base_is_a_conflict(http, conv_net):
    for response in (
        http.put(f"{conv_net}?base_version=1", json=CONV_NET),
        http.put(f"{conv_net}/weights?base_version=1", content=safetensors.numpy.save(WEIGHTS), headers=BINARY),
        http.post(f"{conv_net}/train", json=STEP | {"base_version": 1}),
    ):
        assert refusal(response) == (409, "conflict")
    assert ok(http.put(f"{conv_net}?base_version=2", json=CONV_NET))["version"] == 3


def test_of_racing_calls_on_one_base_exactly_one_wins(http, conv_net):
    def train(request):
        return http.post(f"{conv_net}/train", json=request)

    with ThreadPoolExecutor(4) as pool:
        based = pool.map(train, [STEP | {"base_version": 2, "epochs": 5}] * 4)
        assert sorted(response.status_code for response in based) == [200, 409, 409, 409]
        assert sorted(ok(response)["version"] for response in pool.map(train, [STEP] * 8)) == list(range(4, 12))
    assert ok(http.get(conv_net))["steps"] == 5 + 8


@pytest.mark.parametrize(
    ("method", "rest", "content", "expected"),
    [
        ("PUT", "", b"{", (400, "unreadable")),
        ("PUT", "", b"[]", (400, "unreadable")),
        ("PUT", "", b"{}", (422, "input")),
        ("PUT", "x" * 300, json.dumps(CONV_NET), (422, "invalid")),
        ("PUT", "/weights", b'{"weights": {}}', (422, "input")),
        ("PUT", "/weights", b'{"weights": [1]}', (422, "invalid")),
        ("GET", "?version=9", b"", (404, "not_found")),
        ("GET", "?version=new", b"", (422, "param")),
        ("GET", "/weights?verison=1", b"", (422, "param")),
        ("GET", "-typo", b"", (404, "not_found")),
        ("DELETE", "?version=1", b"", (422, "param")),
        ("POST", "/train?base_version=1", json.dumps(STEP), (422, "param")),
        ("POST", "/prune", b'{"keep": 0}', (422, "invalid")),
        ("POST", "/prune", b"{}", (422, "invalid")),
        ("POST", "/forward", b'{"inputs": {"x": [[1], []]}}', (422, "shape")),
        ("POST", "/forward", b'{"inputs": [1]}', (422, "input")),
    ],
    ids=range(16),
)
def test_a_bad_request_is_refused_and_changes_nothing(http, conv_net, method, rest, content, expected):
    assert refusal(http.request(method, conv_net + rest, content=content)) == expected
    assert ok(http.get(conv_net))["versions"] == [1, 2]


def test_openapi_types_every_layer_and_optimizer(http):
    spec = ok(http.get("/openapi.json"))
    models = spec["components"]["schemas"]
    assert {"conv2d", "log_softmax"} < models["Definition"]["properties"]["layers"]["items"]["discriminator"][
        "mapping"
    ].keys()
    assert list(models["TrainRequest"]["properties"]["optimizer"]["discriminator"]["mapping"]) == [
        "adam",
        "adamw",
        "sgd",
    ]
    assert "from" in models["Dense"]["properties"]


def test_the_openapi_examples_work(http, name):
    paths = ok(http.get("/openapi.json"))["paths"]
    for method, rest in [("put", ""), *(("post", f"/{verb}") for verb in ("forward", "evaluate", "train", "prune"))]:
        example = paths["/v1/networks/{name}" + rest][method]["requestBody"]["content"]["application/json"]["example"]
        ok(http.request(method, f"/v1/networks/{name}{rest}", json=example))


@pytest.mark.extended
def test_training_goes_on_after_a_restart_and_pruning_frees_space(tmp_path):
    def stored_bytes():
        return sum(file.stat().st_size for file in (tmp_path / "store").rglob("*") if file.is_file())

    with serving(tmp_path) as server, httpx.Client(base_url=f"{server.url}/v1/networks") as http:
        for name in ("long", "short"):
            ok(http.put(name, json=CONV_NET))
        whole = ok(http.post("long/train", json=STEP | {"epochs": 4}))["losses"]
        first = ok(http.post("short/train", json=STEP | {"epochs": 2}))["losses"]
        server.process.kill()
    with serving(tmp_path) as server, httpx.Client(base_url=f"{server.url}/v1/networks") as http:
        assert first + ok(http.post("short/train", json=STEP | {"epochs": 2}))["losses"] == whole
        before = stored_bytes()
        ok(http.post("short/prune", json={"keep": 1}))
        assert stored_bytes() <= before - 4 * sum(each.nbytes for each in WEIGHTS.values())
