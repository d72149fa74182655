"""NVIDIA's `tritonclient.http`, unchanged, against torch's own numbers."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn import functional

from tests.service.calls import BINARY

pytestmark = pytest.mark.extended

GENERATOR = torch.Generator().manual_seed(0)
LOGITS, LABELS = torch.randn(3000, 5, generator=GENERATOR), torch.randint(5, (3000,), generator=GENERATOR)


@pytest.fixture(scope="module")
def triton(server):
    from tritonclient.http import InferenceServerClient

    with InferenceServerClient(f"127.0.0.1:{server.port}") as connected:
        yield connected


def infer(triton, model, arrays, names=None, binary=True, **options):
    from tritonclient.http import InferInput, InferRequestedOutput
    from tritonclient.utils import np_to_triton_dtype

    inputs = [
        InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)
        for name, array in arrays.items()
    ]
    return triton.infer(model, inputs, outputs=names and [InferRequestedOutput(n, binary) for n in names], **options)


@pytest.fixture(scope="module")
def network(http):
    """Version 2 has the weights of the module."""
    torch.manual_seed(0)
    module = torch.nn.ModuleDict({"dense": torch.nn.Linear(5, 5)})
    layers = [{"name": "dense", "type": "dense", "units": 5}]
    definition = {"inputs": {"x": {"shape": [5]}}, "layers": layers, "loss": {"name": "cross_entropy"}}
    http.put("/v1/networks/for-triton", json=definition).raise_for_status()
    weights = safetensors.torch.save(module.state_dict())
    http.put("/v1/networks/for-triton/weights", content=weights, headers=BINARY).raise_for_status()
    return module["dense"]


def test_health_and_metadata(triton, network):
    assert triton.is_server_live() and triton.is_server_ready()
    assert triton.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    assert triton.is_model_ready("paddle.huber_loss") and triton.is_model_ready("network.for-triton", "1")
    assert not triton.is_model_ready("none") and not triton.is_model_ready("network.for-triton", "3")
    loss = triton.get_model_metadata("cross_entropy")
    assert [port["name"] for port in loss["inputs"]] == ["input", "target", "weight"]
    assert [port["name"] for port in loss["outputs"]] == ["loss", "grads.input", "grads.target"]
    assert triton.get_model_metadata("network.for-triton") == {
        "name": "network.for-triton",
        "versions": ["2"],
        "platform": "lossd",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 5]}],
        "outputs": [{"name": "dense", "datatype": "FP32", "shape": [-1, 5]}],
    }


def test_every_loss_has_metadata(triton, http):
    for entry in http.get("/v1/losses").json()["losses"]:
        assert triton.get_model_metadata(entry["name"])["inputs"]


@pytest.mark.parametrize("rows", [2, 3000])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
def test_a_loss_and_its_gradient(triton, binary, compression, rows):
    logits = LOGITS[:rows].double().requires_grad_()
    wanted = functional.cross_entropy(logits, LABELS[:rows], label_smoothing=0.1, reduction="sum")
    result = infer(
        triton,
        "cross_entropy",
        {"input": LOGITS[:rows].numpy(), "target": LABELS[:rows].numpy()},
        ["loss", "grads.input"],
        binary,
        parameters={"label_smoothing": 0.1, "reduction": "sum"},
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
        request_id="a-call",
        priority=1,
        timeout=10**7,
    )
    assert result.get_response()["id"] == "a-call"
    assert (result.as_numpy("loss").shape, result.as_numpy("loss").dtype) == ((), np.float32)
    assert result.as_numpy("loss") == pytest.approx(wanted.item())
    np.testing.assert_allclose(result.as_numpy("grads.input"), torch.autograd.grad(wanted, logits)[0], atol=1e-6)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "float64"])
def test_every_type_of_target(triton, dtype, binary):
    arrays = {"input": np.float64([3, 3]), "target": np.array([0, 1], dtype)}
    assert infer(triton, "mse_loss", arrays, binary=binary).as_numpy("loss") == 6.5


@pytest.mark.parametrize("datatype", ["FP16", "BF16"])
def test_sixteen_bit_floats(triton, datatype):
    from tritonclient.http import InferInput
    from tritonclient.utils import triton_to_np_dtype

    inputs = [
        InferInput(name, [2], datatype).set_data_from_numpy(np.array(values, triton_to_np_dtype(datatype)))
        for name, values in {"input": [1, 2], "target": [0, 0]}.items()
    ]
    result = triton.infer("mse_loss", inputs)
    assert (result.get_output("loss")["datatype"], result.as_numpy("loss")) == (datatype, 2.5)


@pytest.mark.parametrize("binary", [True, False])
def test_what_is_not_finite_travels_both_ways(triton, binary):
    arrays = {"input": np.float32([np.nan, -np.inf, 2]), "target": np.zeros(3, np.float32)}
    result = infer(triton, "mse_loss", arrays, ["loss"], binary, parameters={"reduction": "none"})
    np.testing.assert_equal(result.as_numpy("loss"), [np.nan, np.inf, 4])


@pytest.mark.parametrize("binary", [True, False])
def test_a_networks_outputs_loss_and_gradients(triton, network, binary):
    model, x, labels = "network.for-triton", LOGITS[:8], LABELS[:8]
    scores = network(x)
    forward = infer(triton, model, {"x": x.numpy()}, binary=binary).as_numpy("dense")
    np.testing.assert_allclose(forward, scores.detach(), atol=1e-6)
    older = infer(triton, model, {"x": x.numpy()}, binary=binary, model_version="1")
    assert older.get_response()["model_version"] == "1"

    wanted = functional.cross_entropy(scores, labels, label_smoothing=0.2)
    arrays, names = (
        {"x": x.numpy(), "targets.target": labels.numpy()},
        ["loss", "grads.dense.weight", "metrics.accuracy"],
    )
    result = infer(triton, model, arrays, names, binary, parameters={"label_smoothing": 0.2})
    assert result.as_numpy("loss") == pytest.approx(wanted.item())
    assert result.as_numpy("metrics.accuracy") == (scores.argmax(1) == labels).double().mean().item()
    np.testing.assert_allclose(result.as_numpy(names[1]), torch.autograd.grad(wanted, network.weight)[0], atol=1e-6)

    arrays["targets.target"] = x.numpy()
    other = infer(triton, model, arrays, binary=binary, parameters={"loss": "l1_loss"})
    assert other.as_numpy("loss") == pytest.approx(functional.l1_loss(scores, x).item())


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_an_error_reaches_the_caller_in_words(triton, compression):
    from tritonclient.utils import InferenceServerException

    arrays = {"input": LOGITS[:1].numpy(), "target": np.array([7])}
    with pytest.raises(InferenceServerException, match=r"\[422\] target\[0\] is 7, but input has 5 classes"):
        infer(triton, "cross_entropy", arrays, response_compression_algorithm=compression)
