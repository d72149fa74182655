"""Each operator against onnx's reference implementation, and its gradient against finite differences."""

import math

import numpy as np
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from lossd.devices import to_numpy
from lossd.networks.operators import OPERATORS
from tests.graph.operator_cases import CASES, floats, reals
from tests.graph.running import Imported, node, run

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)


def test_every_operator_has_a_case():
    assert {case.op for case in CASES} == OPERATORS.keys() - {"SequenceAt"}


@each_case
def test_values_match_the_reference(case, device):
    model = case.model()
    got = Imported(model, device=torch.device(device)).run(case.inputs).outputs.values()
    for ours, theirs in zip(got, ReferenceEvaluator(model).run(None, case.inputs), strict=True):
        np.testing.assert_allclose(to_numpy(ours), theirs, rtol=1e-5, atol=1e-6, strict=True)


@each_case
def test_gradients_match_finite_differences(case):
    imported = Imported(case.model())
    inputs = {name: torch.tensor(array) for name, array in case.inputs.items()}
    plan = imported.executor.plan(inputs, dtype=torch.float64)
    leaves = {name: inputs[name].double().requires_grad_() for name in plan.sources if inputs[name].is_floating_point()}

    def function(*tensors):
        outputs = plan.run(inputs | dict(zip(leaves, tensors, strict=True)), imported.device).outputs.values()
        return tuple(output.double() for output in outputs)

    assert all(each.dtype == torch.float64 for each in plan.outputs.values() if each.dtype.is_floating_point)
    assert not leaves or torch.autograd.gradcheck(function, tuple(leaves.values()), fast_mode=True)


@pytest.mark.parametrize(("op", "function"), [("Softmax", torch.softmax), ("LogSoftmax", torch.log_softmax)])
def test_before_opset_13_a_softmax_spans_all_later_axes(op, function):
    x = reals(2, 3, 4)
    want = function(torch.tensor(x).flatten(1), 1).view(2, 3, 4)
    torch.testing.assert_close(run([node(op, ["x"], ["y"])], {"x": x}, opset=11), want)


def test_a_small_loss_keeps_its_digits_and_so_does_its_gradient():
    x = torch.tensor([[0, -30, -math.inf]], requires_grad=True)
    nodes = [node("SoftmaxCrossEntropyLoss", ["x", "labels"], ["y"])]
    loss = run(nodes, {"x": x, "labels": np.array([0])})
    odds = math.exp(-30)
    np.testing.assert_allclose(loss.item(), odds, rtol=1e-6)
    np.testing.assert_allclose(torch.autograd.grad(loss, x)[0], [[-odds, odds, 0]], rtol=1e-6)


@pytest.mark.parametrize("row", [[math.nan], [1, math.nan], [math.inf, 1], [-math.inf] * 2])
def test_undefined_log_probabilities_are_nan(row):
    assert run([node("LogSoftmax", ["x"], ["y"])], {"x": floats([row])}).isnan().all()


@pytest.mark.parametrize(("sizes", "position", "want"), [(2, -1, [4]), (2, 1, [2, 3]), ([1, 4], 1, [1, 2, 3, 4])])
def test_a_piece_of_a_split(sizes, position, want):
    nodes = [node("SplitToSequence", ["x", "sizes"], ["pieces"]), node("SequenceAt", ["pieces", "position"], ["y"])]
    assert run(nodes, {"x": np.arange(5)}, {"sizes": sizes, "position": position}).tolist() == want


def test_before_opset_21_a_group_norm_has_a_scale_for_each_group():
    x, scale, bias = reals(2, 6, 3), reals(2), reals(2)
    groups = x.reshape(2, 2, 9)
    normal = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    nodes = [node("GroupNormalization", ["x", "scale", "bias"], ["y"], num_groups=2)]
    got = run(nodes, {"x": x, "scale": scale, "bias": bias}, opset=18)
    np.testing.assert_allclose(got, (normal * scale[:, None] + bias[:, None]).reshape(x.shape), atol=1e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [(1, 1e-2), (11, 1e-6)])
def test_attention_takes_its_softmax_in_the_precision_that_it_names(precision, tolerance):
    query, key, value = 1 + reals(1, 1, 3, 4), 1e3 + reals(1, 1, 5, 4), reals(1, 1, 5, 4)
    scores = torch.tensor(query).double() @ torch.tensor(key).double().mT / 2
    nodes = [node("Attention", ["q", "k", "v"], ["y"], softmax_precision=precision)]
    got = run(nodes, {"q": query, "k": key, "v": value}, opset=23)
    np.testing.assert_allclose(got, scores.softmax(-1) @ torch.tensor(value).double(), atol=tolerance)
