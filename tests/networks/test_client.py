"""Networks through both clients."""

import pickle

import httpx
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from lossd_client import Client, ConflictError, LossdError, NetworkBuilder, NotFoundError, UnavailableError

RANDOM = np.random.default_rng(0)
IMAGES, LABELS = RANDOM.normal(size=(5, 2, 6, 6)).astype(np.float32), [0, 1, 2, 0, 1]


def conv_net():
    net = NetworkBuilder({"x": (2, 6, 6)}, loss="cross_entropy")
    net.add("0", "conv2d", filters=3, kernel=(3, 3), padding=0)
    net.add("1", "batch_norm")
    return net.add("2", "flatten").add("3", "dense", units=3)


def bits(weights):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in weights.items()}


def test_a_state_dict_gives_torchs_results(either_client, name, tmp_path):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(48, 3))
    model(torch.randn(8, 2, 6, 6))  # moves the running statistics
    logits = model.eval()(torch.tensor(IMAGES))
    loss = nn.functional.cross_entropy(logits, torch.tensor(LABELS))
    loss.backward()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")

    assert either_client.put_network(name, conv_net())["version"] == 1
    assert either_client.set_weights(name, model.state_dict()) == 2
    assert either_client.load_weights(name, tmp_path / "model.safetensors") == 3
    assert either_client.set_weights(name, {key: each.tolist() for key, each in model.state_dict().items()}) == 4
    for version in (2, 3, 4):
        result = either_client.evaluate(name, {"x": IMAGES}, {"target": LABELS}, grad=True, version=version)
        assert (result.version, result.loss) == (version, pytest.approx(loss.item()))
        assert result.metrics == {"accuracy": np.mean(logits.argmax(1).numpy() == LABELS)}
        for key, parameter in model.named_parameters():
            np.testing.assert_allclose(result.grads[key], parameter.grad, atol=1e-6, strict=True)
    outputs = either_client.forward(name, {"x": IMAGES[:1]}, outputs=["2", "3"], dtype=np.float64).outputs
    assert (outputs["2"].shape, outputs["2"].dtype) == ((1, 48), np.float64)
    np.testing.assert_allclose(outputs["3"], logits[:1].detach(), atol=1e-6)


def test_the_builder_wires_branches(either_client, name):
    net = NetworkBuilder({"a": [1], "b": [1]}, outputs=["sum"])
    net.add("relu", "activation", "a").add("sum", "merge", ["relu", "b"]).add("unused", "identity")
    either_client.put_network(name, net)
    outputs = either_client.forward(name, {"a": [[-1], [2]], "b": [[10], [20]]}).outputs
    assert {key: each.tolist() for key, each in outputs.items()} == {"sum": [[10], [22]]}


@pytest.mark.parametrize("file", ["weights.safetensors", "weights.pickle"])
def test_weights_save_and_load_bit_for_bit(either_client, name, tmp_path, file):
    either_client.put_network(name, conv_net())
    trained = either_client.train(name, {"x": IMAGES}, {"target": LABELS}, optimizer={"name": "adam"}, batch_size=3)
    assert (trained.version, trained.losses.shape) == (2, (2,))
    assert either_client.save_weights(name, tmp_path / file) == 2
    either_client.put_network(name, conv_net())
    assert bits(either_client.weights(name)) != bits(either_client.weights(name, version=2))
    assert either_client.load_weights(name, tmp_path / file, base_version=3) == 4
    assert bits(either_client.weights(name)) == bits(either_client.weights(name, version=2))


def test_singas_names_and_layouts_are_converted(either_client, name, tmp_path):
    """One dense layer is square, so its shape cannot tell that it needs transposing."""
    net = NetworkBuilder({"x": [2, 3, 3]}).add("conv", "conv2d", filters=4, padding="valid").add("bn", "batch_norm")
    net.add("flat", "flatten").add("square", "dense", units=4).add("dense", "dense", units=2)
    shapes = {"conv/weight": (4, 18), "square/weight": (4, 4), "dense/weight": (4, 2), "dense/bias": (2,)}
    shapes |= dict.fromkeys(["conv/bias", "square/bias", "bn/gamma", "bn/beta", "bn/mean", "bn/var"], (4,))
    singa = {key: RANDOM.uniform(0.5, 1, shape).astype(np.float32) for key, shape in shapes.items()}
    (tmp_path / "net.pickle").write_bytes(pickle.dumps(singa | {"SINGA_VERSION": 2000}, 2))
    either_client.put_network(name, net)
    either_client.load_weights(name, tmp_path / "net.pickle")

    x = IMAGES[:, :, :3, :3]
    hidden = x.reshape(5, 18) @ singa["conv/weight"].T + singa["conv/bias"]
    hidden = (hidden - singa["bn/mean"]) / np.sqrt(singa["bn/var"] + 1e-5) * singa["bn/gamma"] + singa["bn/beta"]
    expected = (hidden @ singa["square/weight"] + singa["square/bias"]) @ singa["dense/weight"] + singa["dense/bias"]
    np.testing.assert_allclose(either_client.forward(name, {"x": x}).outputs["dense"], expected, atol=1e-4)

    (tmp_path / "net.pickle").write_bytes(pickle.dumps(singa | {"conv/weight": np.zeros((18, 4)), "SINGA_VERSION": 1}))
    with pytest.raises(ValueError, match=r"conv/weight has shape \[18, 4\], not \[4, 18\]"):
        either_client.load_weights(name, tmp_path / "net.pickle")


def test_listing_pruning_and_deleting(either_client, name):
    for _ in range(3):
        either_client.put_network(name, conv_net().definition())
    with pytest.raises(ConflictError):
        either_client.put_network(name, conv_net(), base_version=2)
    assert name in [each["name"] for each in either_client.networks()]
    assert either_client.prune(name, keep=2) == [1]
    assert either_client.describe_network(name)["versions"] == [2, 3]
    either_client.delete_network(name)
    with pytest.raises(NotFoundError):
        either_client.weights(name)


@pytest.mark.parametrize(("base_version", "error"), [(None, UnavailableError), (1, ConflictError)])
def test_a_lost_reply_never_trains_twice(client, server, name, base_version, error):
    class LosesFirstReply(httpx.HTTPTransport):
        lost = False

        def handle_request(self, request):
            response = super().handle_request(request)
            if self.lost:
                return response
            self.lost = True
            response.close()
            raise httpx.ReadError("connection reset", request=request)

    client.put_network(name, conv_net())
    with Client(server.url, transport=LosesFirstReply()) as unlucky, pytest.raises(LossdError) as failure:
        unlucky.train(name, {"x": IMAGES}, {"target": LABELS}, optimizer={"name": "sgd"}, base_version=base_version)
    assert type(failure.value) is error
    assert client.describe_network(name)["versions"] == [1, 2]
