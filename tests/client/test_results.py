"""pandas' objects on the way in; results, warnings and merged batches on the way out."""

import uuid

import numpy as np
import pytest
import torch
from torch.nn import functional

import lossd
from lossd_client import DTypeError, InvalidError, LossdWarning, NetworkBuilder, merge


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


@pytest.fixture
def network(client):
    """Two heads: three classes, and a number."""
    net = NetworkBuilder({"x": [4]}, seed=0).add("output", "dense", units=3).add("size", "dense", "x", units=1)
    client.put_network(name := uuid.uuid4().hex, net)
    return name


def test_the_same_labels_in_another_order_are_refused(pd):
    series = pd.Series([1.0, 2, 3], ["a", "b", "c"])
    frame = pd.DataFrame([[1.0, 2, 3], [4, 5, 6]], columns=series.index)
    for name, inputs, more in [
        ("mse_loss", {"input": series, "target": series[::-1]}, {}),
        ("mse_loss", {"input": frame, "target": frame[::-1]}, {}),
        ("mse_loss", {"input": frame, "target": frame[["c", "a", "b"]]}, {}),
        ("cross_entropy", {"input": frame, "target": pd.Series([0, 1], [1, 0])}, {}),
        ("cross_entropy", {"input": frame, "target": [0, 1], "weight": series[::-1]}, {}),
        ("softmax", {"input": series}, {"grad": True, "grad_outputs": {"output": series[::-1]}}),
    ]:
        with pytest.raises(InvalidError, match="in another order"):
            lossd.compute(name, inputs, **more)


def test_other_labels_pair_by_position(pd):
    series = pd.Series([1.0, 2, 3], [7, 5, 6])
    for index in ([0, 1, 2], ["a", "b", "c"], pd.Index([7, 5, 6], "Int64")):
        assert lossd.compute("l1_loss", {"input": series, "target": series.set_axis(index)}).loss == 0


@pytest.mark.parametrize(
    "types", [("Float64", "Int64"), ("Float32", "boolean"), ("float64", "bool"), ("double[pyarrow]", "UInt16")]
)
def test_nullable_and_mixed_frames_are_read(pd, types):
    frame = pd.DataFrame({"a": [0.5, 2], "b": [1, 0]}).astype(dict(zip("ab", types, strict=True)))
    result = lossd.compute("l1_loss", {"input": frame, "target": np.zeros((2, 2), bool)}, {"reduction": "none"})
    assert result.loss.tolist() == [[0.5, 1], [2, 0]]
    assert lossd.functional.nll_loss([[0.0, -np.inf]], pd.Series([0], dtype="UInt32")) == 0


def test_numbers_held_as_python_objects_are_read(pd):
    frame = pd.DataFrame({"a": [0.5, 2], "b": [1, 0]}).convert_dtypes()
    for value in (frame.to_numpy(), pd.Series([np.array([0.5, 1]), np.array([2, 0])])):
        assert lossd.functional.l1_loss(value, np.zeros((2, 2)), reduction="none").tolist() == [[0.5, 1], [2, 0]]


def test_a_missing_value_is_no_nan(pd):
    series = pd.Series([1, None], dtype="Float64")
    for value, place in [(series, r"input\[1\] "), (series.to_frame(), r"input\[1\]\[0\] "), (series.array, "input")]:
        with pytest.raises(DTypeError, match=place + ".*(missing|masked)"):
            lossd.compute("mse_loss", {"input": value, "target": np.zeros(value.shape)})


def test_second_derivatives(either_client):
    for rows in (1, 300):
        inputs = {"input": np.zeros(rows), "target": np.ones(rows)}
        result = either_client.compute(
            "binary_cross_entropy_with_logits", inputs, {"reduction": "sum"}, hessian=["input"]
        )
        assert result.hessians["input"].tolist() == [0.25] * rows


def test_a_forward_pass_has_no_loss(client, network):
    result = client.forward(network, {"x": np.ones((9, 4), np.float32)})
    with pytest.raises(InvalidError, match="forward pass has no loss"):
        _ = result.loss
    assert not hasattr(result, "loss") and "'output': <float32 array of shape (9, 3)>" in repr(result)


def test_a_write_passes_on_its_warning(either_client, network):
    weights = either_client.weights(network)
    weights["size.bias"] = np.float32([np.nan])
    with pytest.warns(LossdWarning, match="size.bias") as caught:
        either_client.set_weights(network, weights)
    assert caught[0].message.code == "not_finite"


def test_merged_batches_are_the_whole():
    logits, labels, weight = torch.linspace(-2, 3, 30).double().sin().view(10, 3), torch.arange(10) % 3, [1.0, 2, 5]
    labels[:2] = -100
    with pytest.warns(LossdWarning, match="over nothing"):
        merged = merge(
            lossd.compute("cross_entropy", {"input": logits[rows], "target": labels[rows], "weight": weight})
            for rows in (slice(2), slice(2, 3), slice(3, None))
        )
    assert merged.mean_loss == pytest.approx(
        functional.cross_entropy(logits, labels, torch.tensor(weight).double()).item(), 1e-14
    )


def test_merged_batches_of_several_heads_are_the_whole(client, network):
    x, labels, sizes = torch.linspace(0, 99, 400).sin().view(100, 4), torch.arange(100) % 3, torch.ones(100, 1)
    loss = [
        {"name": "cross_entropy", "output": "output"},
        {"name": "mse_loss", "output": "size", "weight": torch.tensor(0.5)},
    ]
    results = [
        client.evaluate(network, {"x": x[rows]}, [{"target": labels[rows]}, {"target": sizes[rows]}], loss=loss)
        for rows in (slice(3), slice(3, None))  # as JSON, and as safetensors
    ]
    weights = {name: torch.tensor(array) for name, array in client.weights(network).items()}
    logits, predicted = (functional.linear(x, weights[f"{n}.weight"], weights[f"{n}.bias"]) for n in ("output", "size"))
    merged = merge(results)
    want = functional.cross_entropy(logits, labels) + 0.5 * functional.mse_loss(predicted, sizes)
    assert merged.mean_loss == pytest.approx(want.item(), 1e-6)
    assert merged.terms[0].metrics == {"accuracy": (logits.argmax(1) == labels).sum().item() / 100}


def test_what_does_not_add_up_is_not_merged(client, network):
    batch = {"x": np.ones((2, 4))}, {"target": [0, 1]}
    first = client.evaluate(network, *batch, loss={"name": "cross_entropy", "output": "output"})
    client.set_weights(network, client.weights(network))
    second = client.evaluate(network, *batch, loss={"name": "cross_entropy", "output": "output"})
    coupled = client.compute("npair_loss", **client.describe("npair_loss")["example"])
    for results, cause in [([], "no results"), ([first, second], "different versions"), ([coupled], "rows interact")]:
        with pytest.raises(InvalidError, match=cause):
            merge(results)
