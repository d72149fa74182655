"""Devices, with what stands in for a GPU on a machine that has none."""

import logging
import subprocess
import sys

import numpy as np
import pytest
import torch

import lossd
from lossd import devices
from lossd.engine import catalogue
from lossd.local import LocalClient
from lossd.precision import FULL_FLOAT32
from lossd_client.errors import InvalidError
from tests.stand_in_gpu import GPU, stand_in_gpu

pytestmark = pytest.mark.filterwarnings("ignore::lossd_client.LossdWarning")


def test_a_card_that_is_counted_but_cannot_be_used_is_passed_over_with_a_reason(monkeypatch, caplog):
    def old_driver(*_, **__):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).\nPlease update")

    monkeypatch.setattr(devices, "present", lambda: {"cpu": devices.CPU, "cuda": GPU})
    monkeypatch.setattr(torch, "ones", old_driver)
    devices._why_unusable.cache_clear()
    try:
        assert devices.choose("auto", work=1e15) == devices.choose("auto", work=1e15) == devices.CPU
        with pytest.raises(InvalidError, match=r"cuda cannot be used: .* too old"):
            devices.choose("cuda")
    finally:
        devices._why_unusable.cache_clear()
    [record] = caplog.records
    assert record.levelno == logging.WARNING and "too old" in record.getMessage()


def test_a_callers_lower_precision_is_off_until_the_last_call_ends():
    switch = torch.backends.mkldnn.matmul
    switch.fp32_precision = "bf16"
    try:
        with FULL_FLOAT32:
            lossd.compute("mse_loss", {"input": [1.0], "target": [2.0]})
            assert switch.fp32_precision == "ieee"
        assert switch.fp32_precision == "bf16"
    finally:
        switch.fp32_precision = "none"


@pytest.mark.extended
def test_tf32_is_off_within_a_call_and_torch_is_afterwards_as_it_was():
    script = """
import torch, lossd
from lossd.precision import FULL_FLOAT32

torch.cuda.device_count = lambda: 1
backends = torch.backends
def state():
    backends.fp32_precision = "ieee"  # shows which settings are still inherited
    inherited = backends.cudnn.conv.fp32_precision
    backends.fp32_precision = "none"
    return inherited, backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision()

for wish in ("highest", "high"):
    if wish != "highest":
        torch.set_float32_matmul_precision(wish)
    before = state()
    lossd.compute("mse_loss", {"input": [1.0], "target": [2.0]}, device="cpu")
    with FULL_FLOAT32:
        assert backends.cudnn.conv.fp32_precision == backends.cuda.matmul.fp32_precision == "ieee"
    assert state() == before, (state(), before)
torch.export.export(torch.nn.Linear(2, 2), (torch.ones(1, 2),))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_stand_in_has_the_rules_of_a_gpu():
    with stand_in_gpu() as name:
        there, here = torch.ones(2, device=name), torch.ones(2)
        leaf = here.to(name).requires_grad_()
        [grad] = torch.autograd.grad((leaf * there * torch.tensor(2.0)).sum(), [leaf])
        assert (grad.device, here.device, grad.cpu().numpy().tolist()) == (GPU, devices.CPU, [2, 2])
        with pytest.raises(RuntimeError, match="two devices"):
            there[:1] + here
        with pytest.raises(TypeError, match="numpy"):
            grad.numpy()


def assert_same(got, want):
    assert got.device == "cuda:0"
    for section in ("outputs", "grads", "hessians"):
        for name, array in getattr(want, section, {}).items():
            np.testing.assert_allclose(getattr(got, section)[name], array, rtol=1e-5, atol=1e-7, err_msg=name)


@pytest.mark.extended
@pytest.mark.parametrize("name", catalogue.losses())
def test_every_loss_keeps_its_tensors_on_the_device(name):
    example = catalogue.example(catalogue.find(name)) | {"grad": True}
    with stand_in_gpu() as device:
        assert_same(lossd.compute(name, **example, device=device), lossd.compute(name, **example))
        if catalogue.find(name).plain:
            try:
                want = lossd.compute(name, **example, hessian=True)
            except InvalidError as refusal:
                assert refusal.field == "hessian"
            else:
                assert_same(lossd.compute(name, **example, hessian=True, device=device), want)


@pytest.mark.extended
def test_a_network_keeps_its_tensors_on_the_device(tmp_path):
    kinds = [{"type": "conv2d", "filters": 2, "kernel": 3}, {"type": "batch_norm"}, {"type": "activation"}]
    kinds += [
        {"type": "max_pool2d", "kernel": 2},
        {"type": "flatten"},
        {"type": "dropout"},
        {"type": "dense", "units": 3},
    ]
    layers = [kind | {"name": f"layer{index}"} for index, kind in enumerate(kinds)]
    batch = {"x": np.random.default_rng(0).normal(size=(4, 1, 4, 4)).astype(np.float32)}, {"target": [0, 1, 2, 1]}
    client, losses = LocalClient(store=str(tmp_path)), {}
    with stand_in_gpu() as gpu:
        for device, name in [(gpu, "there"), ("cpu", "here")]:
            definition = {"inputs": {"x": {"shape": [1, 4, 4]}}, "layers": layers, "loss": {"name": "cross_entropy"}}
            client.put_network(name, definition)
            options = {"epochs": 2, "batch_size": 2, "shuffle": True, "device": device}
            losses[name] = client.train(name, *batch, optimizer={"name": "adam", "lr": 0.01}, **options).losses
        assert losses["there"] == pytest.approx(losses["here"])
        assert_same(client.evaluate("there", *batch, grad=True, device=gpu), client.evaluate("here", *batch, grad=True))
