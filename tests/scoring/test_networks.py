import json
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from safetensors.torch import load_file
from torch.nn import functional

IMAGES = {
    "inputs": {"x": {"shape": [1, 2, 2]}},
    "layers": [{"name": "flat", "type": "flatten"}, {"name": "out", "type": "dense", "units": 3}],
    "loss": {"name": "cross_entropy", "params": {"label_smoothing": 0.1}},
}
LINE = {"inputs": {"x": {"shape": [1]}}, "layers": [{"name": "out", "type": "dense", "units": 1}]}


@pytest.fixture
def put(cli):
    """Stores a network, and gives its last layer as a function."""

    def store(name, definition, *where):
        Path("n.json").write_text(json.dumps(definition))
        assert cli("network", "put", name, "n.json", *where).status == 0
        assert cli("network", "save", name, "w.safetensors", *where).status == 0
        weights = {key: tensor.double() for key, tensor in load_file("w.safetensors").items()}
        return lambda x: functional.linear(torch.tensor(x), weights["out.weight"], weights["out.bias"])

    return store


@pytest.fixture
def images(save):
    random = np.random.default_rng(0)
    pixels, label = random.normal(size=(300, 4)), random.integers(0, 3, 300)
    save("d.csv", label=np.array(list("abc"))[label], **{f"p{place}": each for place, each in enumerate(pixels.T)})
    return pixels, torch.tensor(label)


@pytest.mark.parametrize("remote", [False, True])
def test_a_network_with_its_own_loss(score, put, images, request, remote):
    where = ("--url", request.getfixturevalue("server").url) if remote else ("--store", "elsewhere")
    first = put("scored", IMAGES, *where)
    second = put("scored", IMAGES | {"seed": 1}, *where)
    pixels, label = images
    words = "--network scored d.csv x=p* target=label --classes a,b,c"
    for more, layer, smoothing in (("", second, 0.1), ("--version 1 --batch-size 7 -p label_smoothing=0", first, 0)):
        losses = functional.cross_entropy(layer(pixels), label, label_smoothing=smoothing, reduction="none")
        result = score(f"{words} {more} --worst 1", *where)
        assert result["loss"] == pytest.approx(float(losses.mean()), rel=1e-6)
        assert result["worst"][0]["row"] == losses.argmax() + 1
    assert result["network"] == {"name": "scored", "version": 1}


def test_a_column_is_the_target_of_one_output(score, refusal, put, save):
    line = put("line", LINE)
    save("d.csv", x=[1, 2, 3], y=[0.5, 0, 2])
    expected = (line(np.array([[1.0], [2], [3]]))[:, 0] - torch.tensor([0.5, 0, 2])).abs().mean()
    assert score("l1_loss d.csv target=y --network line")["loss"] == pytest.approx(float(expected), rel=1e-6)
    assert "has no loss of its own" in refusal("d.csv target=y --network line")
    assert "input comes from the network" in refusal("l1_loss d.csv input=x target=y --network line")


def put_softmax(cli, axis, rows):
    ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [rows, 2]) for name in "xy"]
    graph = helper.make_graph([helper.make_node("Softmax", ["x"], ["y"], axis=axis)], "g", ports[:1], ports[1:])
    Path("m.onnx").write_bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    )
    assert cli("network", "put", "soft", "m.onnx").status == 0


def test_a_model_exported_for_one_row(cli, score, save):
    put_softmax(cli, axis=1, rows=1)
    save("d.npz", x=np.zeros((3, 2)), target=np.zeros((3, 2)))
    assert score("mse_loss d.npz --network soft")["loss"] == 0.25


def test_a_model_that_mixes_its_rows_is_refused(cli, refusal, save):
    put_softmax(cli, axis=0, rows="N")
    save("d.npz", x=np.zeros((3, 2)), target=np.zeros((3, 2)))
    assert "rows that interact" in refusal("mse_loss d.npz --network soft")


@pytest.mark.extended
def test_a_classifier_from_scikit_learn_names_its_own_classes(cli, score, save, pets):
    from skl2onnx import to_onnx
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss

    features = pets["logits"].astype(np.float32)
    model = LogisticRegression(C=0.01).fit(features, pets["animal"])
    Path("m.onnx").write_bytes(to_onnx(model, features[:1]).SerializeToString())
    assert cli("network", "put", "pets", "m.onnx").status == 0
    save("d.csv", X=features, y_true=pets["animal"])
    expected = log_loss(pets["animal"], model.predict_proba(features))
    assert score("log_loss d.csv --network pets")["loss"] == pytest.approx(expected, rel=1e-5)
