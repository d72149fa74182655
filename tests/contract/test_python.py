"""What Python callers may pass and what they get back, from both clients and from `lossd.compute`."""

import inspect
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import lossd
import lossd_client
from lossd_client import AsyncClient, Client, LossdError, NotFoundError, Result

PAIR = {"input": [1, 2, 4], "target": [0, 0, 0]}


class Exporting:
    """Array-like and no more, as pandas' and JAX's types are."""

    def __init__(self, array):
        self._array = array

    def __array__(self, dtype=None, copy=None):
        return self._array


def read_only(array):
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


# Each holds the numbers of a float32 array, and gives the call a type.
FORMS = {
    "lists": (lambda x: x.tolist(), np.float64),
    "tuples": (lambda x: tuple(map(tuple, x.tolist())), np.float64),
    "list of rows": (list, np.float64),
    "float16": (lambda x: x.astype(np.float16), np.float16),
    "bfloat16": (lambda x: x.astype(ml_dtypes.bfloat16), ml_dtypes.bfloat16),
    "column-major": (np.asfortranarray, np.float32),
    "reversed": (lambda x: x[::-1].copy()[::-1], np.float32),
    "strided": (lambda x: x.repeat(2, axis=1)[:, ::2], np.float32),
    "big-endian": (lambda x: x.astype(">f4"), np.float32),
    "read-only": (lambda x: read_only(x.copy()), np.float32),
    "unaligned": (unaligned, np.float32),
    "array-like": (Exporting, np.float32),
    "torch": (torch.tensor, np.float32),
    "torch, transposed": (lambda x: torch.tensor(x.T.copy()).T, np.float32),
    "torch, in a graph": (lambda x: torch.tensor(x, requires_grad=True) * 1, np.float32),
    "torch, bfloat16": (lambda x: torch.tensor(x, dtype=torch.bfloat16, requires_grad=True), ml_dtypes.bfloat16),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_array_like_keeps_its_numbers_and_type(from_python, form):
    convert, dtype = FORMS[form]
    for rows in (2, 200):  # as JSON, and as safetensors
        x = (np.arange(rows * 3, dtype=np.float32) % 11 - 4).reshape(rows, 3)
        inputs = {"input": convert(x), "target": np.broadcast_to(np.int8(1), x.shape)}
        result = from_python("mse_loss", inputs, {"reduction": "none"}, grad=["input"])
        assert_array_equal(result.loss, ((x - 1) ** 2).astype(dtype), strict=True)
        assert_array_equal(result.grads["input"], (2 * (x - 1)).astype(dtype), strict=True)


def test_the_parts_of_a_result(from_python):
    result = from_python("huber_loss", PAIR, params={"delta": 2.0}, grad=["input"], device="cpu")
    assert isinstance(result, Result) and isinstance(result.loss, np.float64)
    assert result.loss == result.outputs["loss"] == pytest.approx(8.5 / 3, 1e-15)
    assert result.grads["input"] == pytest.approx([1 / 3, 2 / 3, 2 / 3], 1e-15)
    assert (result.totals, result.warnings, result.device) == ({"sum": 8.5, "weight": 3}, [], "cpu")
    assert pickle.loads(pickle.dumps(result)).loss == result.loss


def test_the_callers_arrays_are_left_alone_and_the_results_are_theirs(from_python):
    logits = np.random.default_rng(0).normal(size=(512, 300)).astype(np.float32)
    inputs = {"input": logits.copy(), "target": np.arange(512) % 300}
    first = from_python("cross_entropy", inputs, grad=["input"]).grads["input"]
    kept = first.copy()
    second = from_python("cross_entropy", inputs, grad=["input"]).grads["input"]
    second += 1
    assert_array_equal(inputs["input"], logits)
    assert_array_equal(first, kept)


@pytest.mark.parametrize("rows", [1, 200])
def test_non_finite_numbers_travel_both_ways(from_python, rows):
    inputs = {"input": [[np.inf, -np.inf, np.nan, 2]] * rows, "target": np.zeros((rows, 4))}
    result = from_python("l1_loss", inputs, {"reduction": "none"})
    assert_array_equal(result.loss, [[np.inf, np.inf, np.nan, 2]] * rows)
    assert np.isnan(result.totals["sum"])


@pytest.mark.parametrize("rows", [1, 200])
def test_a_bare_list_takes_its_type_from_its_role(from_python, rows):
    result = from_python("torch.cross_entropy", {"input": [[0, 50]] * rows, "target": [0.0] * rows})
    assert (result.loss, result.loss.dtype) == (50, np.float32)


def test_a_mean_over_nothing_is_nan_with_a_warning(from_python):
    result = from_python("mse_loss", {"input": np.zeros((0, 3)), "target": np.zeros((0, 3))}, grad=["input"])
    assert np.isnan(result.loss) and result.grads["input"].shape == (0, 3)
    assert [set(warning) for warning in result.warnings] == [{"code", "message"}]


@pytest.mark.parametrize("dtype", ["float16", np.float16, np.dtype("float16"), torch.float16], ids=repr)
def test_a_dtype_in_any_spelling(from_python, dtype):
    assert from_python("mse_loss", PAIR, dtype=dtype).loss.dtype == np.float16
    assert from_python("paddle.log_softmax", {"x": [1, 2]}, {"dtype": dtype}).loss.dtype == np.float16


@pytest.mark.parametrize("delta", [2, np.float32(2), np.int64(2), np.array(2.0), torch.tensor(2.0)], ids=repr)
def test_a_parameter_may_be_any_librarys_number(from_python, delta):
    assert from_python("huber_loss", PAIR, {"delta": delta, "reduction": "sum"}).loss == 8.5


@pytest.mark.parametrize("grad", [True, ("input", "target"), {"input", "target"}, PAIR.keys()])
def test_grad_is_true_or_any_collection_of_names(from_python, grad):
    assert set(from_python("mse_loss", PAIR, grad=grad).grads) == {"input", "target"}


@pytest.mark.parametrize(
    ("change", "kind", "field"),
    [
        ({"inputs": PAIR | {"input": np.arange(3)}}, TypeError, "inputs.input"),
        ({"inputs": PAIR | {"input": np.ones(3, complex)}}, TypeError, "inputs.input"),
        ({"inputs": PAIR | {"input": ["1", "2", "4"]}}, TypeError, "inputs.input"),
        ({"inputs": PAIR | {"input": [1, None, 4]}}, TypeError, "inputs.input"),
        ({"inputs": PAIR | {"input": np.ma.array([1.0, 2, 4], mask=[0, 1, 0])}}, TypeError, "inputs.input"),
        ({"inputs": PAIR | {"input": object()}}, TypeError, "inputs.input"),
        ({"dtype": np.int32}, TypeError, "dtype"),
        ({"dtype": int}, TypeError, "dtype"),
        ({"inputs": PAIR | {"input": [[1, 2], [4]]}}, ValueError, "inputs.input"),
        ({"inputs": PAIR | {"target": [[0], [0], [0]]}}, ValueError, "inputs.target"),
        ({"inputs": {"input": [1]}}, ValueError, "inputs.target"),
        ({"inputs": list(PAIR.values())}, ValueError, "inputs"),
        ({"inputs": {0: np.ones(999)}}, ValueError, "inputs"),
        ({"params": {"detla": 2}}, ValueError, "params.detla"),
        ({"params": {"delta": "2"}}, ValueError, "params.delta"),
        ({"params": ["delta"]}, ValueError, "params"),
        ({"grad": ["logits"]}, ValueError, "grad"),
        ({"device": "cuda:99"}, ValueError, "device"),
    ],
)
def test_a_bad_call_raises_the_builtin_error_and_ours(from_python, change, kind, field):
    with pytest.raises(kind) as caught:
        from_python("huber_loss", **{"inputs": PAIR} | change)
    error = pickle.loads(pickle.dumps(caught.value))  # as it comes back from a worker process
    assert isinstance(error, LossdError) and error.field == field
    assert (error.code == "dtype") == (kind is TypeError)


def test_an_unknown_loss_names_the_nearest(from_python):
    with pytest.raises(NotFoundError, match="did you mean huber_loss"):
        from_python("hubber_loss", PAIR)


@pytest.mark.parametrize("name", ["mse_loss/verify", "mse_loss?x", "mse_loss#", "..", "", "\udc80", None], ids=ascii)
def test_a_name_cannot_reach_another_route(either_client, name):
    with pytest.raises(ValueError, match=r"is not a name|no loss is named"):
        either_client.compute(name, PAIR)


def test_the_catalogue(either_client):
    assert "paddle.npair_loss" in [entry["name"] for entry in either_client.losses()]
    entry = either_client.describe("huber_loss")
    assert entry["defaults"] == {"delta": 1, "reduction": "mean"}
    assert either_client.compute("huber_loss", **entry["example"]).loss > 0


def test_the_two_clients_and_the_function_take_the_same_arguments(client):
    def methods(kind):
        return {name: inspect.signature(method) for name, method in inspect.getmembers(kind) if name[0] != "_"}

    blocking, awaited = methods(Client), methods(AsyncClient)
    assert blocking.pop("close") == awaited.pop("aclose")
    assert blocking == awaited
    assert inspect.iscoroutinefunction(AsyncClient.compute)
    assert inspect.signature(client.compute) == inspect.signature(lossd.compute)


def test_every_error_is_exported():
    errors = {name for name, kind in vars(lossd_client.errors).items() if isinstance(kind, type) and "Error" in name}
    assert errors <= set(lossd_client.__all__)
