"""Exported models, whose values do not have their modules' names."""

import copy

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from torch import nn

from lossd import testing
from lossd_client import InvalidError, layer_values
from tests.graph.exporting import export
from tests.ports.numpy_ports import Block, block

BLOCK_BUGS = {
    "scaled embedding": ("embed", "constant-factor"),
    "interleaved heads": ("attn", "layout"),
    "key before query": ("attn", "layout"),
    "no scale": ("attn", "other-option"),
    "scale by the width": ("attn", "other-option"),
    "no mask": ("attn", "other-input"),
    "softmax axis": ("attn", "other-option"),
    "joined without transposing": ("attn", "layout"),
    "transposed attn.proj": ("attn.proj", "layout"),
    "first norm's weights": ("ln2", "other-input"),
    "tanh gelu": ("mlp.1", "other-option"),
}


class Residual(nn.Module):
    """As in torchvision, one ReLU works in place and is called twice."""

    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.relu = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
        self.mix = nn.Conv2d(4, 4, 1)
        self.bn.running_var.uniform_(0.2, 2)

    def forward(self, x):
        y = self.mix(self.relu(self.bn(self.conv(x))))
        y += x
        return self.relu(y)


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Sequential(Residual(), Residual()), nn.Flatten(), nn.Linear(144, 6), nn.Tanh())
    return module.eval(), {"x": torch.randn(2, 4, 6, 6)}


@pytest.fixture(scope="module")
def transformer(stored):
    torch.manual_seed(0)
    module, inputs = Block().eval(), {"ids": torch.randint(50, (2, 7)), "mask": torch.ones(2, 7, dtype=torch.int64)}
    inputs["mask"][1, 4:] = 0
    verify = stored(export(module, inputs, {0: "batch"}, 17, dynamo=False, tuned=False))
    arrays = [each.numpy() for each in inputs.values()]
    return lambda *options: verify(inputs, block(*arrays, module.state_dict(), *options))


@pytest.mark.parametrize("tuned", [True, False], ids=["as it is", "folded"])
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_modules_are_matched_with_either_exporter(stored, resnet, dynamo, tuned):
    module, inputs = resnet
    verify = stored(export(module, inputs, {0: "batch"}, dynamo=dynamo, tuned=tuned))
    verdict = verify(inputs, layer_values(module, inputs["x"]))
    assert verdict.verdict == "pass"
    flatten = {"1"} if dynamo else set()  # goes unmatched with this exporter
    assert set(verdict.unmatched) - flatten == (set() if tuned else {"0.0.conv", "0.1.conv"})
    assert {"0.1.bn", "0.1.relu", "0.1.relu#2", "<output>"} <= verdict.matched.keys()
    wrapped = verify(inputs, layer_values(nn.Sequential(module), inputs["x"]))
    assert wrapped.verdict == "pass" and "0.0.1.mix" in wrapped.matched
    faulty = copy.deepcopy(module)
    faulty[0][1].bn.eps = 1e-3
    assert verify(inputs, layer_values(faulty, inputs["x"])).first == "0.1.bn"


def test_hooks_that_neither_copy_nor_count_calls_are_no_alarm(stored, resnet):
    module, inputs = copy.deepcopy(resnet)
    verify, values = stored(export(module, inputs, {0: "batch"}, dynamo=False)), {}
    for name, child in list(module.named_modules())[1:]:
        child.register_forward_hook(lambda _, __, result, name=name: values.update({name: result.detach()}))
    module(inputs["x"])
    assert verify(inputs, values).verdict == "pass"


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_transformer_block_in_numpy_passes(transformer, dtype):
    verdict = transformer("", dtype)
    assert (verdict.verdict, verdict.unmatched) == ("pass", [])


@pytest.mark.parametrize("bug", BLOCK_BUGS)
def test_a_fault_in_a_transformer_block(transformer, bug):
    verdict = transformer(bug)
    assert (verdict.verdict, verdict.causes[0]["layer"], verdict.causes[0]["slug"]) == ("fail", *BLOCK_BUGS[bug])
    assert verdict.first == BLOCK_BUGS[bug][0]


class _SlopeLeftOut(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.tanh()

    @staticmethod
    def backward(_, upstream):
        return upstream


def test_gradients_and_a_wrong_backward_pass(resnet):
    module, inputs = copy.deepcopy(resnet)
    model = export(module, inputs, {0: "batch"}, dynamo=False)
    verdict = testing.assert_network(module, model, inputs, grad=True)
    assert sum(path.startswith("grads.") for path in verdict.checks) == len(list(module.parameters()))
    module[3].forward = _SlopeLeftOut.apply
    with pytest.raises(AssertionError, match=r"(?s)first wrong layer: 3\n.*in the backward pass only"):
        testing.assert_network(module, model, inputs, grad=True)


def test_one_wrong_gradient(stored, resnet):
    module, inputs = resnet
    verify, parameters = stored(export(module, inputs, {0: "b"}, dynamo=False)), dict(module.named_parameters())
    grads = dict(zip(parameters, torch.autograd.grad(module(inputs["x"]).sum(), [*parameters.values()]), strict=True))
    assert verify(inputs, grads=grads).verdict == "pass"
    verdict = verify(inputs, grads=grads | {"0.1.mix.bias": grads["0.1.mix.bias"] / 2})
    assert (verdict.verdict, verdict.first, verdict.causes[0]["slug"]) == ("fail", "0.1.mix", "grad-not-scaled")


def test_a_model_that_only_onnxruntime_runs_gets_the_layer_and_no_cause(stored):
    nodes = [
        helper.make_node("Tanh", ["x"], ["a"]),
        helper.make_node("Shrink", ["a"], ["b"], lambd=0.3),
        helper.make_node("Exp", ["b"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, 8]) for name in "xy")
    graph = helper.make_graph(nodes, "shrink", [x], [y])
    verify = stored(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9).SerializeToString()
    )
    inputs = {"x": np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)}

    def port(bound):
        a = np.tanh(inputs["x"])
        return {"a": a, "b": a * (abs(a) > bound), "y": np.exp(a * (abs(a) > bound))}

    assert (verify(inputs, port(0.3)).verdict, verify(inputs, port(0.3)).runtime) == ("pass", "onnxruntime")
    verdict = verify(inputs, port(0.5))
    assert [check["ok"] for check in verdict.checks.values()] == [True, False, True]
    assert (verdict.first, verdict.causes[0]["slug"]) == ("b", "unexplained")
    with pytest.raises(InvalidError, match="Shrink"):
        verify(inputs, grads=inputs)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[1][0][-1])


def test_an_lstm_whose_first_result_is_unused_and_whose_gates_are_in_another_order(stored):
    torch.manual_seed(0)
    module, inputs = Recurrent().eval(), {"x": torch.randn(3, 9, 6)}
    verify = stored(export(module, inputs, {}, 17, dynamo=False))
    assert verify(inputs, layer_values(module, inputs["x"])).verdict == "pass"
    for each in module.lstm.parameters():
        each.data = each.data.unflatten(0, (4, -1))[[0, 2, 1, 3]].flatten(0, 1)
    verdict = verify(inputs, layer_values(module, inputs["x"]))
    assert (verdict.first, verdict.causes[0]["slug"]) == ("lstm", "layout")


def test_another_interpolation(stored):
    module, inputs = nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear")), {"x": torch.randn(1, 2, 5, 5)}
    verify = stored(export(module, inputs, {}, 17, dynamo=False))
    verdict = verify(inputs, {"0": nn.functional.interpolate(inputs["x"], scale_factor=2)})
    assert (verdict.first, verdict.causes[0]["detail"]) == ("0", "mode: nearest")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_values_and_gradients_in_16_bits_pass(stored, resnet, dtype):
    module, inputs = copy.deepcopy(resnet)
    verify, x = stored(export(module, inputs, {}, dynamo=False)), inputs["x"].to(dtype)
    module.to(dtype)(x).sum().backward()
    grads = {name: each.grad for name, each in module.named_parameters()}
    assert verify(inputs, layer_values(module, x), grads).verdict == "pass"
