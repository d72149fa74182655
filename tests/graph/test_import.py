"""What an import makes of a model's tensors, and what it refuses."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from lossd.networks.onnx_import.nodes import SUPPORTED
from lossd_client.errors import LossdError
from tests.graph.operator_cases import case, floats, fractions, reals
from tests.graph.running import Imported, model_of, node, run

X = {"x": reals(2, 3)}
RELU = node("Relu", ["x"], ["y"])


def refusal(model):
    with pytest.raises(LossdError) as caught:
        Imported(model)
    return str(caught.value)


def test_everything_unsupported_is_listed_in_one_message():
    branch = helper.make_graph([RELU], "branch", [], [])
    nodes = [node(op, ["x"], [f"y{place}"]) for place, op in enumerate(["STFT", "Det", "Relu", "Det"])]
    nodes += [node("If", ["x"], ["a"], then_branch=branch), node("Relu", ["x"], ["b"], domain="com.example")]
    listed = "Det, If, STFT, com.example.Relu"
    assert refusal(model_of(nodes, X)) == f"the model has operators that lossd's graph lacks ({listed})"


def test_the_manual_lists_the_supported_operators():
    table = (Path(__file__).parents[2] / "docs/onnx.md").read_text().split("Family | Operators")[1].split("\n\n")[0]
    assert {op for row in table.splitlines()[2:] for op in row.split("|")[1].strip().split(", ")} == SUPPORTED


def with_tensor(**fields):
    model = model_of([node("Add", ["x", "w"], ["y"])], X)
    model.graph.initializer.append(TensorProto(**{"name": "w", "data_type": TensorProto.FLOAT} | fields))
    return model


ELSEWHERE = TensorProto(
    data_type=1, data_location=TensorProto.EXTERNAL, external_data=[{"key": "location", "value": "w"}]
)
FAULTS = {
    "not an ONNX model": b"",
    "cut short": model_of([RELU], X).SerializeToString()[:-9],
    "opset_version from 11": model_of([node("Resize", ["x", "x"], ["y"])], X, opset=10),
    "has opset 6": model_of([node("Add", ["x", "x"], ["y"])], X, opset=6),
    "has opset 99": model_of([RELU], X, opset=99),
    "nothing before it gives its input b": model_of([node("Add", ["x", "b"], ["y"]), node("Neg", ["y"], ["b"])], X),
    "two values are named y": model_of([RELU, RELU], X),
    "nothing gives the output z": model_of([RELU], X, outputs=["z"]),
    "its input b is missing": model_of([node("Add", ["x"], ["y"])], X),
    "attribute slope is not supported": model_of([node("Relu", ["x"], ["y"], slope=1)], X),
    "strides is [0]": model_of([node("MaxPool", ["x"], ["y"], kernel_shape=[1], strides=[0])], X),
    "__metadata__ is reserved": model_of([RELU], X, {"__metadata__": reals(1)}),
    "element type uint32": model_of([RELU], {"x": np.ones(1, np.uint32)}),
    "does not fill its shape": with_tensor(dims=[1000], raw_data=bytes(8)),
    "LOSSD_MAX_MEMORY": with_tensor(dims=[2**40, 2**40]),
    "LOSSD_MAX_RANK": with_tensor(dims=[1] * 1000, raw_data=bytes(4)),
    "export with external_data=False": with_tensor(data_location=TensorProto.EXTERNAL),
    "lossd network put": model_of([node("Constant", [], ["y"], value=ELSEWHERE)], X),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_model_is_refused_with_its_cause(cause):
    assert cause in refusal(FAULTS[cause])


@pytest.mark.parametrize(
    "use",
    [
        case("Clip", reals(2, 3), max=0.3, opset=7),
        case("Clip", reals(2, 3), min=-0.1, max=0.3, opset=10),
        case("Pad", reals(2, 3), pads=[0, 1, 2, 0], value=1.5, opset=9),
        case("Pad", reals(2, 3), pads=[0, 1, 0, 2], mode="reflect", opset=9),
        case("Slice", reals(4, 5), starts=[1], ends=[-1], axes=[1], opset=9),
        case("TopK", reals(2, 5), k=2, outputs=2, opset=9),
        case("Softmax", reals(2, 3, 4), opset=7),
        case("Gemm", reals(2, 3), reals(4, 3), reals(4), transB=1, opset=7),
        case("BatchNormalization", reals(2, 3, 4), reals(3), reals(3), reals(3), fractions(3), spatial=1, opset=7),
        case("AveragePool", reals(1, 2, 5, 5), kernel_shape=[3, 3], pads=[0, 0, 1, 1], opset=7),
    ],
    ids=lambda use: use.op,
)
def test_an_old_opset_means_what_it_does_in_onnxruntime(use):
    wanted = onnxruntime.InferenceSession(use.model().SerializeToString()).run(None, use.inputs)
    for got, want in zip(Imported(use.model()).run(use.inputs).outputs.values(), wanted, strict=True):
        np.testing.assert_allclose(got.numpy(), want, atol=1e-6, strict=True)


def test_only_what_can_be_trained_is_a_parameter():
    nodes = [
        node("BatchNormalization", ["x", "scale", "bias", "mean", "var"], ["a"]),
        node("Clip", ["a", "least"], ["b"]),
        node("Reshape", ["b", "shape"], ["c"]),
        node("Resize", ["c", "", "scales"], ["d"]),
        node("Constant", [], ["half"], value=numpy_helper.from_array(floats(0.5))),
        node("Greater", ["visible", "half"], ["kept"]),
        node("Where", ["kept", "d", "penalty"], ["e"]),
        node("Where", ["flag", "e", "gain"], ["y"]),
    ]
    tensors = {name: np.ones(3, np.float32) for name in ("scale", "bias", "mean", "var", "visible")}
    tensors |= {"least": floats(0), "shape": [-1, 3], "scales": floats([2, 1]), "penalty": floats([0, 0, -np.inf])}
    imported = Imported(model_of(nodes, X, tensors | {"flag": True, "gain": floats(2)}))
    assert set(imported.graph.parameters) == {"scale", "bias", "gain"}
    assert set(imported.graph.buffers) == {"mean", "var", "visible", "penalty"}
    assert imported.run(X).outputs["y"].shape == (4, 3)


@pytest.mark.parametrize(("producer", "unnamed"), [("PaddlePaddle", {"/Constant_1"}), ("pytorch", set())])
def test_weights_in_constant_nodes_are_parameters(producer, unnamed):
    held = {"fc.w_0": reals(3, 3), "fc.b_0": reals(1), "bn.w_0": reals(3), "bn.w_1": reals(3), "six": floats(6)}
    held |= {"Constant_2": floats([3]), "/Constant_1": reals(3), "bn.w_2": floats([1, 2, 3])}
    nodes = [node("Constant", [], [name], value=numpy_helper.from_array(array)) for name, array in held.items()]
    nodes += [
        node("Gemm", ["x", "fc.w_0", "fc.b_0"], ["a"]),
        node("BatchNormalization", ["a", "bn.w_0", "bn.w_0", "bn.w_1", "bn.w_2"], ["b"]),
        node("Sum", ["b", "six", "Constant_2", "/Constant_1"], ["y"]),
    ]
    model = model_of(nodes, X)
    model.producer_name = producer
    imported = Imported(model)
    assert set(imported.graph.parameters) == {"fc.w_0", "fc.b_0", "bn.w_0", *unnamed}
    assert set(imported.graph.buffers) == {"bn.w_1", "bn.w_2"}
    normal = (X["x"] @ held["fc.w_0"] + held["fc.b_0"] - held["bn.w_1"]) / np.sqrt(held["bn.w_2"] + 1e-5)
    want = (normal + 1) * held["bn.w_0"] + 9 + held["/Constant_1"]
    np.testing.assert_allclose(imported.run(X).outputs["y"].detach(), want, rtol=1e-5)


def test_in_half_precision_sizes_and_masks_keep_their_digits():
    """bfloat16 has no 301, and its nearest to the least float32 is an infinity, which 0 would turn into NaN."""
    nodes = [
        node("Shape", ["x"], ["size"]),
        node("Cast", ["size"], ["real"], to=TensorProto.FLOAT),
        node("Cast", ["real"], ["whole"], to=TensorProto.INT64),
        node("ConstantOfShape", ["whole"], ["zeros"]),
        node("Constant", [], ["least"], value_float=float(np.finfo(np.float32).min)),
        node("Mul", ["zeros", "least"], ["mask"]),
        node("Add", ["x", "mask"], ["y"]),
    ]
    y = run(nodes, {"x": np.ones(301, np.float32)}, dtype=torch.bfloat16)
    torch.testing.assert_close(y, torch.ones(301, dtype=torch.bfloat16))


def test_in_double_precision_a_cast_rounds_nothing():
    cast = node("Cast", ["x"], ["y"], to=TensorProto.FLOAT)
    assert run([cast], {"x": np.array([0.1])}, dtype=torch.float64).item() == 0.1
