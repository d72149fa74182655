"""Every layer type against the torch module that it stands for."""

import numpy as np
import pytest
import torch
from torch import nn

from lossd.networks.layers.options import LAYER_TYPES
from lossd_client.errors import LossdError

IMAGE = [4, 7, 8]
ACTIVATIONS = {
    "relu": nn.ReLU,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "softplus": nn.Softplus,
    "mish": nn.Mish,
    "hardswish": nn.Hardswish,
}
# The type, its options, the input's shape, and the module.
CASES = [
    *(("activation", {"function": name}, [5], module) for name, module in ACTIVATIONS.items()),
    ("activation", {}, [5], nn.ReLU),
    ("activation", {"function": "leaky_relu", "negative_slope": 0.3}, [5], lambda: nn.LeakyReLU(0.3)),
    ("activation", {"function": "gelu", "approximate": "tanh"}, [5], lambda: nn.GELU("tanh")),
    ("dense", {"units": 3}, [5], lambda: nn.Linear(5, 3)),
    ("dense", {"in_features": 5, "out_features": 3, "bias": False}, [2, 5], lambda: nn.Linear(5, 3, False)),
    ("conv2d", {"filters": 2}, IMAGE, lambda: nn.Conv2d(4, 2, 3, padding="same")),
    ("conv2d", {"filters": 2, "kernel": [2, 4]}, IMAGE, lambda: nn.Conv2d(4, 2, (2, 4), padding="same")),
    ("conv2d", {"filters": 2, "padding": "valid", "dilation": 2}, IMAGE, lambda: nn.Conv2d(4, 2, 3, dilation=2)),
    ("conv2d", {"filters": 2, "stride": 2}, [4, 7, 7], lambda: nn.Conv2d(4, 2, 3, 2, 1)),
    (
        "conv2d",
        {"out_channels": 6, "kernel_size": 3, "stride": [2, 1], "padding": [2, 1], "groups": 2, "bias": False},
        IMAGE,
        lambda: nn.Conv2d(4, 6, 3, (2, 1), (2, 1), groups=2, bias=False),
    ),
    ("max_pool2d", {}, IMAGE, lambda: nn.MaxPool2d(2)),
    ("max_pool2d", {"kernel": 3, "stride": 2, "padding": 1}, IMAGE, lambda: nn.MaxPool2d(3, 2, 1)),
    ("max_pool2d", {"kernel": [2, 3], "ceil_mode": True}, IMAGE, lambda: nn.MaxPool2d((2, 3), ceil_mode=True)),
    ("max_pool2d", {"dilation": 2}, IMAGE, lambda: nn.MaxPool2d(2, dilation=2)),
    ("avg_pool2d", {"kernel": 3, "padding": 1}, IMAGE, lambda: nn.AvgPool2d(3, padding=1)),
    ("avg_pool2d", {"kernel": 3, "padding": 1, "ceil_mode": True}, IMAGE, lambda: nn.AvgPool2d(3, 3, 1, True)),
    ("avg_pool2d", {"kernel": 3, "stride": 1, "padding": "same"}, IMAGE, lambda: nn.AvgPool2d(3, 1, 1, False, False)),
    ("flatten", {}, IMAGE, nn.Flatten),
    ("flatten", {"start_dim": 2}, IMAGE, lambda: nn.Flatten(2)),
    ("identity", {}, [5], nn.Identity),
    ("split", {"copies": 2}, [5], nn.Identity),
    ("batch_norm", {}, [5], lambda: nn.BatchNorm1d(5)),
    ("batch_norm", {"eps": 0.1, "momentum": 0.3}, IMAGE, lambda: nn.BatchNorm2d(4, 0.1, 0.3)),
    ("batch_norm", {"affine": False}, IMAGE, lambda: nn.BatchNorm2d(4, affine=False)),
    ("layer_norm", {}, IMAGE, lambda: nn.LayerNorm(8)),
    ("layer_norm", {"normalized_shape": [7, 8], "bias": False}, IMAGE, lambda: nn.LayerNorm((7, 8), bias=False)),
    ("layer_norm", {"elementwise_affine": False}, [5], lambda: nn.LayerNorm(5, elementwise_affine=False)),
    ("dropout", {"p": 0}, [5], lambda: nn.Dropout(0)),
    ("embedding", {"num_embeddings": 4, "embedding_dim": 3}, [6], lambda: nn.Embedding(4, 3)),
    ("embedding", {"vocab_size": 4, "dim": 3, "padding_idx": -1}, [6], lambda: nn.Embedding(4, 3, -1)),
    ("softmax", {}, IMAGE, lambda: nn.Softmax(-1)),
    ("log_softmax", {"dim": 1}, IMAGE, lambda: nn.LogSoftmax(1)),
]


def chain(shape, *layers, **fields):
    named = [{"name": str(index), **layer} for index, layer in enumerate(layers)]
    return {"inputs": {"x": {"shape": shape}}, "layers": named, **fields}


def test_the_cases_cover_every_type_of_one_source():
    assert {kind for kind, *_ in CASES} == LAYER_TYPES.keys() - {"merge", "concat"}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("kind", "options", "shape", "module"), CASES, ids=[case[0] for case in CASES])
def test_a_layer_is_its_torch_module(networks, kind, options, shape, module):
    described = networks.put("net", chain(shape, {"type": kind, **options}, seed=5)).run()
    torch.manual_seed(5)
    model = nn.Sequential(module())
    first = networks.weights("net")["weights"]
    assert list(first) == list(model.state_dict())
    assert list(described["parameters"]) == [name for name, _ in model.named_parameters()]
    for name, expected in model.state_dict().items():
        np.testing.assert_array_equal(first[name], expected, strict=True)

    model.double()
    for tensor in model.state_dict().values():
        tensor.uniform_(0.5, 2) if tensor.is_floating_point() else tensor.fill_(3)
    networks.put_weights("net", {"weights": model.state_dict()}).run()
    x = torch.randint(4, (3, *shape)) if kind == "embedding" else torch.randn(3, *shape).double().requires_grad_()
    leaves = dict(model.named_parameters()) | ({} if kind == "embedding" else {"x": x})
    for training in (False, True):
        y = model.train(training)(x)
        upstream = torch.randn_like(y)
        request = {"inputs": {"x": x}, "grad": list(leaves), "grad_outputs": {"0": upstream}, "training": training}
        reply = networks.forward("net", request | {"dtype": "float64"}).run()
        assert described["outputs"]["0"]["shape"] == list(y.shape[1:])
        np.testing.assert_allclose(reply["outputs"]["0"], y.detach(), atol=1e-12, strict=True)
        for name, expected in zip(leaves, torch.autograd.grad(y, list(leaves.values()), upstream), strict=True):
            np.testing.assert_allclose(reply["grads"][name], expected, atol=1e-12, strict=True)


def test_branches_join_by_merge_and_concat(networks):
    layers = [
        {"name": "twice", "type": "merge", "from": ["a", "a"]},
        {"name": "joined", "type": "concat", "from": ["twice", "b", "a"]},
    ]
    networks.put("net", {"inputs": {"a": {"shape": [2]}, "b": {"shape": [1]}}, "layers": layers}).run()
    reply = networks.forward("net", {"inputs": {"a": [[1, 2]], "b": [[7]]}, "grad": ["a", "b"]}).run()
    assert reply["outputs"]["joined"].tolist() == [[2, 4, 7, 1, 2]]
    assert {name: grad.tolist() for name, grad in reply["grads"].items()} == {"a": [[3, 3]], "b": [[1]]}


def test_an_open_axis_takes_any_length(networks):
    layers = {"type": "embedding", "num_embeddings": 9, "embedding_dim": 4}, {"type": "dense", "units": 2}
    described = networks.put("net", chain([None], *layers)).run()
    assert described["inputs"] == {"x": {"dtype": "int64", "shape": [None]}}
    assert [layer["shape"] for layer in described["layers"]] == [[None, 4], [None, 2]]
    for length in (1, 5):
        assert networks.forward("net", {"inputs": {"x": [[8.0] * length]}}).run()["outputs"]["1"].shape == (
            1,
            length,
            2,
        )
    for wrong in (9, -1, 1.5):
        with pytest.raises(LossdError) as refusal:
            networks.forward("net", {"inputs": {"x": [[wrong]]}}).run()
        assert refusal.value.code == "out_of_range"


def test_dropout_follows_training_and_the_seed(networks):
    networks.put("net", chain([4000], {"type": "dropout", "rate": 0.2})).run()

    def run(**options):
        return networks.forward("net", {"inputs": {"x": np.ones((1, 4000))}, **options}).run()["outputs"]["0"]

    dropped = run(training=True, seed=1)
    assert (run() == 1).all()
    assert set(dropped.flat) == {0, 1.25}
    assert (dropped == 0).mean() == pytest.approx(0.2, abs=0.03)
    assert (dropped == run(training=True, seed=1)).all()
    assert (dropped != run(training=True, seed=2)).any()
    assert (run(training=True) != run(training=True)).any()


def test_a_long_chain_runs(networks):
    networks.put("net", chain([1], *[{"type": "activation"}] * 1500)).run()
    assert networks.forward("net", {"inputs": {"x": [[2]]}, "grad": ["x"]}).run()["grads"]["x"].tolist() == [[1]]


def test_a_described_definition_makes_the_same_network(networks):
    networks.put("a", chain(IMAGE, {"type": "conv2d", "out_channels": 2}, loss="mse_loss", seed=3)).run()
    networks.put("b", networks.describe("a")["definition"]).run()
    np.testing.assert_equal(networks.weights("a"), networks.weights("b"))
    assert networks.describe("b")["loss"]["name"] == "mse_loss"


DENSE, RELU = {"type": "dense", "units": 2}, {"type": "activation"}
TWO_INPUTS = {"inputs": {"a": {"shape": [2]}, "b": {"shape": [1]}}}


@pytest.mark.parametrize(
    ("definition", "code", "cause"),
    [
        (chain([2], {"type": "dence"}), "param", "did you mean dense"),
        (chain([2], {"type": "Linear"}), "param", "did you mean dense"),
        (chain([2], {"type": "relu"}), "param", '"function": "relu"'),
        (chain([2], {"type": "dense", "unit": 2}), "param", "did you mean units"),
        (chain([2], DENSE | {"activation": "relu"}), "param", "add an activation layer"),
        (chain([2], DENSE | {"out_features": 3}), "param", "units a second time"),
        (chain([2], {"type": "dense"}), "invalid", "layers.0.units is required"),
        (chain([2], {"type": "dense", "units": 0}), "invalid", "layers.0.units"),
        (chain([2], {"type": "dense", "units": True}), "invalid", "layers.0.units"),
        (chain([2], DENSE | {"in_features": 3}), "shape", "declares 3 features"),
        (chain([None], DENSE), "shape", "fixed number of features"),
        (chain([], DENSE), "shape", "fixed number of features"),
        (chain([2], RELU | {"alpha": 0.1}), "param", "relu has no option alpha"),
        (chain([2], RELU | {"function": "rleu"}), "invalid", "'relu'"),
        (chain([2], {"type": "conv2d", "filters": 2}), "shape", r"takes \[channels, height, width\]"),
        (chain(IMAGE, {"type": "conv2d", "filters": 3, "groups": 2}), "shape", "2 groups"),
        (chain(IMAGE, {"type": "max_pool2d", "kernel": 9}), "shape", "layer 0: its window"),
        (chain([2], {"type": "softmax", "axis": 0}), "param", "batch axis"),
        (chain([2], {"type": "softmax", "axis": 2}), "param", "no axis 2"),
        (chain([2], {"type": "layer_norm", "normalized_shape": [3]}), "shape", "normalized_shape"),
        (chain([2], {"type": "batch_norm", "momentum": None}), "param", "momentum"),
        (chain([2], DENSE, {"type": "embedding", "vocab": 3, "dim": 2}), "dtype", "whole numbers"),
        (chain([2], {"type": "merge"}), "graph", "two or more"),
        (chain([2], DENSE | {"from": ["x", "x"]}), "graph", "one source"),
        (chain([2], DENSE | {"from": "y"}), "graph", "y, which is unknown"),
        (chain([2], DENSE | {"from": ["1"]}, RELU), "graph", "no cycle"),
        (chain([2], DENSE | {"from": ["0"]}), "graph", "no cycle"),
        (chain([2], DENSE | {"name": "x"}), "graph", "used twice"),
        (chain([2], DENSE, RELU | {"name": "0.bias"}), "graph", "two values"),
        (chain([2], DENSE | {"name": "n" * 300}), "invalid", "128"),
        (chain([2], {"type": "split", "copies": 1}, {"type": "merge", "from": ["0", "0"]}), "graph", "read 2 times"),
        (chain([2], DENSE, outputs=["9"]), "graph", "not a layer"),
        (chain([2]), "invalid", "layers"),
        (chain([2], DENSE) | TWO_INPUTS, "graph", 'needs "from"'),
        (chain([2], {"type": "merge", "from": ["a", "b"]}) | TWO_INPUTS, "shape", "do not match"),
        (chain([2], DENSE) | {"inputs": {"x": [2]}}, "input", '"shape"'),
        (chain([2], DENSE, loss="cross_entrop"), "not_found", "cross_entropy"),
        (chain([2], DENSE, loss="log_softmax"), "param", "not a loss"),
        (chain([2], DENSE, loss={"name": "huber_loss", "params": {"delt": 1}}), "param", "delta"),
        (chain([2], DENSE, loss={"name": "huber_loss", "output": "y"}), "param", "no output y"),
        (chain([1, 4, 4], {"type": "max_pool2d", "kernel": 10**9}), "invalid", "kernel"),
        (chain([1, 4, 4], {"type": "conv2d", "filters": 1, "stride": 10**9}), "invalid", "stride"),
        (chain([1, 4, 4], {"type": "conv2d", "filters": 1, "padding": 10**5}), "invalid", "padding"),
        (chain([1, 4, 4], {"type": "conv2d", "filters": 1, "padding": 60_000}), "limit", "LOSSD_MAX_MEMORY"),
        (chain([10], {"type": "dense", "units": 10**9}), "limit", "LOSSD_MAX"),
        (chain([1] * 40, RELU), "limit", "LOSSD_MAX_RANK"),
        (chain([2], *[RELU] * 20_001), "limit", "LOSSD_MAX_NODES"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_definition_is_refused_before_anything_is_made(networks, definition, code, cause):
    with pytest.raises(LossdError, match=cause) as refusal:
        networks.put("net", definition)
    assert refusal.value.code == code
    assert len(str(refusal.value)) < 250
