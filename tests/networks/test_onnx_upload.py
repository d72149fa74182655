"""An ONNX model as a stored network."""

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
import torch.nn.functional as F

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(6, 40)).astype(np.float32), np.array([0, 1, 2, 2, 1, 0])
WEIGHTS = {"fc::w": RANDOM.normal(size=(40, 3)).astype(np.float32), "fc/b": np.ones(3, np.float32)}


def model(*, ends_in_loss=False):
    signature = (
        "(float[N, 40] x, int64[N] y) => (float loss)" if ends_in_loss else "(float[N, 40] x) => (float[N, 3] z)"
    )
    loss = "loss = SoftmaxCrossEntropyLoss(z, y)" if ends_in_loss else ""
    text = f'<ir_version: 9, opset_import: ["" : 17]> net {signature} {{ z = Gemm(x, "fc::w", "fc/b") {loss} }}'
    parsed = onnx.parser.parse_model(text)
    parsed.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in WEIGHTS.items())
    return parsed


@pytest.mark.parametrize("ends_in_loss", [False, True])
def test_a_model_evaluates_and_trains_as_in_torch(client, name, ends_in_loss):
    described = client.put_network(name, model(ends_in_loss=ends_in_loss).SerializeToString())
    assert (described["source"], described["inputs"]["x"]["shape"]) == ("onnx", ["N", 40])
    np.testing.assert_equal(client.weights(name), WEIGHTS)
    batch = {"inputs": {"x": X}, "targets": {"target": Y}, "loss": "cross_entropy"}
    if ends_in_loss:
        batch = {"inputs": {"x": X, "y": Y.tolist()}}
    weight, bias = (torch.tensor(array, requires_grad=True) for array in WEIGHTS.values())

    def loss(rows):
        return F.cross_entropy(torch.tensor(X[rows]) @ weight + bias, torch.tensor(Y[rows]))

    result = client.evaluate(name, **batch, grad=True)
    assert result.loss == pytest.approx(loss(slice(None)).item())
    np.testing.assert_allclose(result.grads["fc::w"], torch.autograd.grad(loss(slice(None)), weight)[0], atol=1e-6)

    optimizer = torch.optim.SGD([weight, bias], lr=0.1, momentum=0.9)
    for rows in (slice(4), slice(4, 6)):
        optimizer.zero_grad()
        loss(rows).backward()
        optimizer.step()
    client.train(name, **batch, optimizer={"name": "sgd", "lr": 0.1, "momentum": 0.9}, batch_size=4)
    np.testing.assert_allclose(client.weights(name)["fc::w"], weight.detach(), atol=1e-6)


def test_a_model_without_its_content_type_is_told_which_to_send(http, name):
    response = http.put(f"/v1/networks/{name}", content=model().SerializeToString())
    assert response.status_code == 400
    assert "application/x-onnx" in response.json()["error"]


def test_external_data_is_refused_by_the_server_and_inlined_by_the_command(cli, http, server, client, name, tmp_path):
    onnx.save(model(), tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    content = (tmp_path / "model.onnx").read_bytes()
    response = http.put(f"/v1/networks/{name}", content=content, headers={"content-type": "application/x-onnx"})
    assert response.status_code == 422
    assert "lossd network put" in response.json()["error"]
    assert cli("network", "put", name, tmp_path / "model.onnx", "--url", server.url).status == 0
    np.testing.assert_equal(client.weights(name), WEIGHTS)
    assert "[N, 40]" in cli("network", "show", name, "--url", server.url).out


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> net {text}').SerializeToString()


def test_layers_have_shapes_with_the_names_of_open_axes(restart):
    text = """(float[batch, 3, height, 8] x) => (float[A, B] flat, float[C, D] y) {
        turned = Transpose<perm = [0, 2, 1, 3]>(x)
        flat = Flatten<axis = 2>(turned)
        pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
        found = NonZero(pooled)
        y = Cast<to = 1>(found) }"""
    networks = restart()
    networks.put_onnx("open", parsed(text)).run()
    assert {each["name"]: each["shape"] for each in restart().describe("open")["layers"]} == {
        "turned": ["batch", "height", 3, 8],
        "flat": [None, 24],
        "pooled": ["batch", 3, None, 4],
        "found": None,
        "y": None,
    }


def test_later_axes_of_one_name_may_differ_but_rows_may_not(restart):
    networks = restart()
    text = "(float[rows, length] a, float[rows, length] b) => (float[rows, both] y) { y = Concat<axis = 1>(a, b) }"
    networks.put_onnx("pair", parsed(text)).run()
    reply = networks.forward("pair", {"inputs": {"a": [[1]], "b": [[2, 3]]}}).run()
    assert (reply["runtime"], reply["outputs"]["y"].tolist()) == ("graph", [[1, 2, 3]])
    with pytest.raises(ValueError, match="its axis rows is 1 elsewhere"):
        networks.forward("pair", {"inputs": {"a": [[1]], "b": [[2], [3]]}})
