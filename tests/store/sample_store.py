"""A small store with one of everything, and the same networks in torch.

A release that changes the format adds a sample with `python -m tests.store.sample_store tests/store/format-N`.
The samples of earlier formats are never made again: format-1 is the work of commit 26197fb. `replies.json` holds what
the release that wrote a sample answered for each of its versions.
"""

import json
import shutil
import sys
import tempfile
from collections import OrderedDict
from pathlib import Path

import httpx
import torch
from torch import nn

from tests.servers import serving

DEFINITION = {
    "inputs": {"x": {"shape": [1, 4, 4]}},
    "layers": [
        {"name": "conv", "type": "conv2d", "filters": 2, "kernel": 3},
        {"name": "tanh", "type": "activation", "function": "tanh"},
        {"name": "norm", "type": "batch_norm"},
        {"name": "flat", "type": "flatten"},
        {"name": "dense", "type": "dense", "units": 3},
    ],
    "loss": {"name": "cross_entropy", "params": {"label_smoothing": 0.1}},
}


def pattern(*shape):
    """Varied numbers that, unlike seeded ones, are the same in every release of torch."""
    return torch.arange(1, torch.Size(shape).numel() + 1, dtype=torch.float64).pow(2).sin().reshape(shape).float()


IMAGES, LABELS = pattern(5, 1, 4, 4), torch.tensor([0, 1, 2, 1, 0])
ONE_STEP = {
    "inputs": {"x": IMAGES.tolist()},
    "targets": {"target": LABELS.tolist()},
    "optimizer": {"name": "adam", "lr": 0.05},
}


def classifier(steps):
    layers = OrderedDict(
        conv=nn.Conv2d(1, 2, 3, padding=1),
        tanh=nn.Tanh(),
        norm=nn.BatchNorm2d(2),
        flat=nn.Flatten(),
        dense=nn.Linear(32, 3),
    )
    model = nn.Sequential(layers)
    for parameter in model.parameters():
        parameter.data = pattern(*parameter.shape)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(IMAGES), LABELS, label_smoothing=0.1).backward()
        optimizer.step()
    return model.eval()


def projection(images):
    return (images.reshape(-1, 16) @ pattern(16, 2)).relu()


def projection_in_onnx():
    from onnx import numpy_helper, parser

    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        projection (float[batch, 1, 4, 4] x) => (float[batch, 2] y) <int64[2] rows = {-1, 16}> {
            flat = Reshape(x, rows)
            product = MatMul(flat, weight)
            y = Relu(product)
        }""")
    model.graph.initializer.append(numpy_helper.from_array(pattern(16, 2).numpy(), "weight"))
    return model.SerializeToString()


def frozen_in_onnx():
    """Its weight is in a Constant node, which the first release stored as a constant."""
    from onnx import parser

    return parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        frozen (float[batch, 1, 4, 4] x) => (float[batch, 1, 4, 1] y) {
            w = Constant<value = float[4, 1] {1, -2, 3, 0.5}>()
            y = MatMul(x, w)
        }""").SerializeToString()


def fill(http):
    weights = {name: tensor.tolist() for name, tensor in classifier(steps=0).state_dict().items()}
    http.put("Classifier", json=DEFINITION)
    http.put("Classifier/weights", json={"weights": weights})
    http.post("Classifier/train", json={**ONE_STEP, "epochs": 2})
    http.post("Classifier/prune", json={"keep": 2})
    for name in ("deleted", "projection"):
        http.put(name, json=DEFINITION)
        http.delete(name)
    for name, model in (("projection", projection_in_onnx()), ("frozen", frozen_in_onnx())):
        http.put(name, content=model, headers={"Content-Type": "application/x-onnx"})
    http.put("half", json=DEFINITION | {"dtype": "bfloat16"})
    http.post("half/train", json=ONE_STEP)


def replies(http):
    for name in (each["name"] for each in http.get("").json()["networks"]):
        for number in http.get(name).json()["versions"]:
            at = {"params": {"version": number}, "headers": {"Accept": "application/json"}}
            yield {
                "description": http.get(name, **at).json(),
                "weights": http.get(f"{name}/weights", **at).json()["weights"],
                "outputs": http.post(f"{name}/forward", json={"inputs": ONE_STEP["inputs"]}, **at).json()["outputs"],
            }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, serving(folder) as server:
        hooks = {"response": [httpx.Response.raise_for_status]}
        with httpx.Client(base_url=f"{server.url}/v1/networks", timeout=120, event_hooks=hooks) as session:
            fill(session)
            recorded = json.dumps(list(replies(session)))
        shutil.copytree(Path(folder, "store/networks"), Path(sys.argv[1], "networks"))
        Path(sys.argv[1], "replies.json").write_text(recorded + "\n")
