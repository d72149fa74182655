"""Graphs that would crash, hang or exhaust a careless server."""

import time
import warnings
from random import Random

import numpy as np
import pytest
import torch
from onnx import TensorProto

from lossd.limits import Deadline, Limits, under
from lossd.networks.operators import OPERATORS
from lossd_client.errors import InvalidError, LimitError, LossdError
from tests.graph.operator_cases import case, floats, reals
from tests.graph.random_graphs import TRIALS
from tests.graph.running import Imported, model_of, node, run

IMAGE, FILTER = reals(1, 1, 4, 4), reals(1, 1, 3, 3)
HUGE = [10**6, 10**6]

TOO_LARGE = [
    case("ConstantOfShape", HUGE),
    case("ConstantOfShape", [2**62, 2**62, 0]),
    case("Expand", reals(1), HUGE),
    case("Tile", reals(2, 2), HUGE),
    case("Range", 0, 10**12, 1),
    case("OneHot", [0], 10**12, reals(2)),
    case("Pad", reals(2, 2), HUGE * 2),
    case("Resize", reals(2, 2), None, None, HUGE),
    case("Conv", IMAGE, FILTER, pads=[10**5] * 4),
    case("Conv", IMAGE, FILTER, pads=[10**9] * 4, strides=[10**9] * 2),
    case("ConvTranspose", IMAGE, FILTER, strides=HUGE),
    case("MaxPool", IMAGE, kernel_shape=[10**9] * 2, pads=[10**9 // 2] * 4, strides=[10**9] * 2),
    case("AveragePool", IMAGE, kernel_shape=[10**9] * 2, auto_pad="SAME_UPPER"),
    case("MatMul", reals(200_000, 1), reals(1, 200_000)),
    case("Einsum", *[reals(1000)] * 5, equation="a,b,c,d,e->"),
]
OUT_OF_RANGE = [
    case("Gather", reals(3), [10**7]),
    case("GatherElements", reals(3), [-4]),
    case("GatherND", reals(3, 3), [[0, 3]]),
    case("ScatterElements", reals(3), [3], reals(1)),
    case("ScatterND", reals(3), [[2**63 - 1]], reals(1)),
    case("NegativeLogLikelihoodLoss", reals(1, 3), [-1]),
    case("SoftmaxCrossEntropyLoss", reals(1, 3), [3]),
    case("RotaryEmbedding", reals(1, 1, 1, 2), reals(4, 1), reals(4, 1), [[4]]),
    case("Div", [1], [0]),
    case("Mod", [1], [0]),
]


@pytest.mark.parametrize("case", TOO_LARGE, ids=lambda case: case.op)
def test_a_size_is_priced_before_it_is_allocated(case):
    with pytest.raises(LimitError, match=r"LOSSD_MAX_(MEMORY|WORK)"):
        Imported(case.model()).run(case.inputs)


@pytest.mark.parametrize("case", OUT_OF_RANGE, ids=lambda case: case.op)
def test_no_kernel_sees_a_bad_index_or_divisor(case):
    with pytest.raises(InvalidError) as caught:
        Imported(case.model()).run(case.inputs)
    assert caught.value.code == "out_of_range"


def test_the_least_integer_over_minus_one_does_not_trap():
    assert run([node("Mod", ["a", "b"], ["y"])], {"a": np.array([-(2**63)]), "b": np.array([-1])}).item() == 0


def test_a_shape_computed_from_the_data_is_priced_on_every_call(client):
    nodes = [node("Mul", ["x", "x"], ["squares"]), node("Cast", ["squares"], ["sizes"], to=TensorProto.INT64)]
    model = model_of([*nodes, node("ConstantOfShape", ["sizes"], ["y"])], {"x": reals(2)})
    client.put_network("sized-by-data", model.SerializeToString())
    assert client.forward("sized-by-data", {"x": [2, 3]}).outputs["y"].shape == (4, 9)
    with pytest.raises(LimitError, match="LOSSD_MAX_MEMORY"):
        client.forward("sized-by-data", {"x": [1000, 1000]})
    with pytest.raises(InvalidError, match="is not a shape"):
        client.forward("sized-by-data", {"x": [np.nan, 1]})
    assert client.forward("sized-by-data", {"x": [1, 2]}).outputs["y"].shape == (1, 4)


def test_the_work_of_finding_a_shape_is_bounded_too():
    nodes = [node("Expand", ["x", "large"], ["many"]), node("NonZero", ["many"], ["y"])]
    with pytest.raises(LimitError, match="cost too much to compute ahead"):
        run(nodes, {"x": floats([1])}, {"large": [10**9]})


def chain(op, length, inputs=1, **attributes):
    names = ["x", *map(str, range(length - 1)), "y"]
    return [node(op, [names[place]] * inputs, [names[place + 1]], **attributes) for place in range(length)]


def test_a_long_chain_runs_and_a_doubling_one_is_refused():
    assert run(chain("Neg", 2001), {"x": floats([1])}).item() == -1
    with pytest.raises(LimitError):
        run(chain("Concat", 100, inputs=2, axis=0), {"x": floats([1])})


@pytest.mark.parametrize("nodes", [chain("Neg", 101), chain("Sum", 1, inputs=1000)], ids=["nodes", "inputs"])
def test_the_size_of_a_graph_is_limited(nodes):
    with pytest.raises(LimitError, match="LOSSD_MAX_NODES"):
        Imported(model_of(nodes, {"x": floats([1])}), Limits(max_nodes=100))


def price(model, inputs, **options):
    return Imported(model).executor.plan({name: torch.tensor(each) for name, each in inputs.items()}, **options).cost


@pytest.mark.parametrize(("op", "arguments"), [("Gather", ["first"]), ("Slice", ["first", "second"])])
def test_the_gradient_of_a_part_is_priced_by_the_whole(op, arguments):
    parts = [node(op, ["many", *arguments], [f"part{place}"]) for place in range(300)]
    nodes = [node("Expand", ["x", "large"], ["many"]), *parts, node("Sum", [each.output[0] for each in parts], ["y"])]
    inputs = {"x": floats([1])}
    model = model_of(nodes, inputs, {"large": [20_000_000], "first": [0], "second": [1]})
    assert price(model, inputs).work < 1e9 < 1e11 < price(model, inputs, gradients=True).work


@pytest.mark.parametrize(
    ("op", "rows", "groups", "dtype", "seconds"),
    [("Conv", 1, 300_000, np.float32, 1.3), ("ConvTranspose", 1200, 1500, np.float64, 2.9)],
)
def test_a_convolution_is_priced_by_its_groups_and_rows(op, rows, groups, dtype, seconds):
    """`seconds` is what one core took."""
    use = case(op, np.ones((rows, groups, 1, 1), dtype), np.ones((groups, 1, 1, 1), dtype), group=groups)
    assert seconds / 2 < price(use.model(), use.inputs).work / 2e10 < 2 * seconds


@pytest.mark.parametrize(
    "use",
    [case("Neg", reals(2)), case("RNN", reals(3, 1, 1), reals(1, 1, 1), reals(1, 1, 1))],
    ids=lambda use: use.op,
)
def test_a_backward_pass_stops_at_the_deadline(use):
    inputs = {name: torch.tensor(array, requires_grad=True) for name, array in use.inputs.items()}
    y = Imported(use.model()).run(inputs, gradients=True).outputs["y0"]
    with under(Deadline(1, time.monotonic() - 2)), pytest.raises(LimitError, match="LOSSD_COMPUTE_TIMEOUT"):
        y.sum().backward()


@pytest.mark.parametrize("op", sorted(op for op in OPERATORS if op.startswith("Reduce")))
def test_a_reduction_of_booleans_runs(op):
    assert run([node(op, ["x"], ["y"])], {"x": np.array([True, False])}).shape == (1,)


def test_deep_nesting_is_refused():
    model = model_of([], {})
    declared = model.graph.input.add().type
    for _ in range(200):
        declared = declared.sequence_type.elem_type
    declared.tensor_type.elem_type = TensorProto.FLOAT
    with pytest.raises(LossdError, match="not an ONNX model"):
        Imported(model)


@pytest.mark.parametrize("count", [500, pytest.param(5000, marks=pytest.mark.extended)])
@pytest.mark.parametrize("trial", TRIALS)
def test_a_random_graph_runs_as_planned_or_is_refused(trial, count):
    with warnings.catch_warnings(action="ignore"):
        ran = sum(trial(Random(seed)) for seed in range(count))
    assert 0 < ran < count
