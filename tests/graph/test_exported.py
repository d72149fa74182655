"""What torch's two exporters emit, against the modules themselves, at other sizes than those exported."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.graph.exporting import export
from tests.graph.modules import OWN, PUBLISHED
from tests.graph.running import Imported

SAMPLES = OWN | PUBLISHED
NEWEST_OF_THE_OLDER_EXPORTER = 20


def made(name):
    torch.manual_seed(0)
    module = SAMPLES[name].make().eval()
    for key, buffer in module.named_buffers():
        if "running" in key:
            buffer.uniform_(0.5, 1.5)
    return module


def exported(name, module, opset=None, **how):
    return export(module, SAMPLES[name].draw(2, 5), SAMPLES[name].axes, opset, **how)


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5 * max(1, want.abs().max().item()))


def check(name, device, opset=None, *, dynamo, tuned=True):
    module = made(name)
    imported = Imported(exported(name, module, opset, dynamo=dynamo, tuned=tuned), device=torch.device(device))
    # The older exporter writes the length that it saw into torch's own attention layer.
    inputs = SAMPLES[name].draw(3, 5 if name == "encoder" and not dynamo else 7)
    want, got = module(*inputs.values()), imported.run(inputs, gradients=True).outputs["y"].cpu()
    assert_close(got, want)
    if not tuned:
        return
    upstream = torch.randn_like(want)
    want.backward(upstream)
    got.backward(upstream)
    theirs = dict(module.named_parameters(remove_duplicate=False))
    # The older exporter does not say which tensors were buffers.
    ours = {key: each for key, each in imported.parameters.items() if dynamo or key != "positions"}
    assert {theirs[key] for key in ours} >= {each for each in theirs.values() if each.grad is not None}
    for key, parameter in ours.items():
        if theirs[key].grad is not None:
            assert_close(parameter.grad.cpu(), theirs[key].grad)


@pytest.mark.parametrize("name", OWN)
def test_the_older_exporter(name, device):
    check(name, device, OWN[name].oldest_opset, dynamo=False)
    check(name, device, NEWEST_OF_THE_OLDER_EXPORTER, dynamo=False)
    check(name, device, 17, dynamo=False, tuned=False)


@pytest.mark.extended
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_architectures_by_the_older_exporter(name, device):
    check(name, device, PUBLISHED[name].oldest_opset, dynamo=False)


@pytest.mark.extended
@pytest.mark.parametrize("name", [*OWN, "bert", "gpt2", "vit"])
def test_the_default_exporter(name, device):
    check(name, device, dynamo=True)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_the_default_exporter_with_its_fused_operators(name, device):
    check(name, device, 23, dynamo=True, tuned=False)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.extended)])
@pytest.mark.parametrize("name", ["residual", "decoder"])
def test_an_exported_model_trains_as_in_torch(client, name, dynamo):
    """Running statistics move by the module's own momentum, and masks, infinite ones too, stay as they are."""
    module, network = made(name), f"exported-{name}-{dynamo}"
    client.put_network(network, exported(name, module, dynamo=dynamo))
    inputs = SAMPLES[name].draw(4, 6)
    target = torch.randn_like(module(*inputs.values()))
    settings = {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1}
    optimizer = torch.optim.SGD(module.train().parameters(), **settings)
    for _ in range(3):
        optimizer.zero_grad()
        F.mse_loss(module(*inputs.values()), target).backward()
        optimizer.step()
    client.train(network, inputs, {"target": target}, loss="mse_loss", optimizer={"name": "sgd", **settings}, epochs=3)
    for key, weight in client.weights(network).items():
        np.testing.assert_allclose(weight, module.state_dict()[key], rtol=1e-4, atol=1e-5, err_msg=key)


def test_a_state_dict_loads_into_its_exported_model(client):
    module, inputs = made("residual"), SAMPLES["residual"].draw(2, 5)
    client.put_network("exported-then-loaded", exported("residual", module, dynamo=False))
    other = SAMPLES["residual"].make().eval()
    client.set_weights("exported-then-loaded", other.state_dict())
    assert_close(torch.tensor(client.forward("exported-then-loaded", inputs).outputs["y"]), other(inputs["x"]))
