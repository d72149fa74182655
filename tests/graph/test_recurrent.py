"""LSTM, GRU and RNN: exported modules against torch, and what torch never exports against onnxruntime."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from tests.graph.exporting import export
from tests.graph.operator_cases import case, reals
from tests.graph.running import Imported


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.layer = kind(3, 4, batch_first=True, **options)

    def forward(self, x):
        sequence, last = self.layer(x)
        return (
            sequence * sum(each.mean(0).mean(-1) for each in (last if type(last) is tuple else [last]))[:, None, None]
        )


DEEP = {"num_layers": 2, "bidirectional": True}


@pytest.mark.parametrize(
    ("kind", "options", "dynamo"),
    [
        *((kind, options, False) for kind in (nn.LSTM, nn.GRU, nn.RNN) for options in ({"bias": False}, DEEP)),
        *(pytest.param(kind, DEEP, True, marks=pytest.mark.extended) for kind in (nn.LSTM, nn.GRU)),
    ],
)
def test_values_and_gradients_match_torch(kind, options, dynamo):
    torch.manual_seed(0)
    module = Recurrent(kind, **options).eval()
    axes = {0: "batch"} if dynamo else {0: "batch", 1: "steps"}
    imported = Imported(export(module, {"x": torch.randn(2, 5, 3)}, axes, dynamo=dynamo))
    x = torch.randn(3, 5 if dynamo else 7, 3, requires_grad=True)
    theirs = dict(module.named_parameters())
    assert imported.parameters.keys() == theirs.keys()
    want, got = module(x), imported.run({"x": x}, gradients=True).outputs["y"]
    torch.testing.assert_close(got, want)
    upstream = torch.randn_like(want)
    torch.testing.assert_close(
        torch.autograd.grad(got, [x, *map(imported.parameters.get, theirs)], upstream),
        torch.autograd.grad(want, [x, *theirs.values()], upstream),
    )


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [("RNN", 1, {}), ("GRU", 3, {}), ("GRU", 3, {"linear_before_reset": 1}), ("LSTM", 4, {})],
)
def test_lengths_first_states_and_peepholes_match_onnxruntime(op, gates, attributes, direction):
    sides, lengths = 1 + (direction == "bidirectional"), np.array([4, 1, 3], np.int32)
    arrays = [reals(4, 3, 5), reals(sides, 2 * gates, 5), reals(sides, 2 * gates, 2), reals(sides, 4 * gates), lengths]
    arrays += [reals(sides, 3, 2), reals(sides, 3, 2), reals(sides, 6)] if op == "LSTM" else [reals(sides, 3, 2)]
    use = case(op, *arrays, outputs=2 + (op == "LSTM"), opset=14, hidden_size=2, direction=direction, **attributes)
    wanted = onnxruntime.InferenceSession(use.model().SerializeToString()).run(None, use.inputs)
    for got, want in zip(Imported(use.model()).run(use.inputs).outputs.values(), wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5, strict=True)
