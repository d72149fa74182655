"""`client.functional` and `lossd.functional`, held to torch's own losses."""

import ast
import asyncio
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional as torch_losses
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lossd
from lossd.engine import catalogue
from lossd_client import AsyncClient, Client, LossdWarning, functional
from scripts import stubs

LABELS = torch.tensor([0, 3, 1, 4, 2, 0])


@pytest.fixture(params=["client", "in process"])
def F(request):
    return request.getfixturevalue("client").functional if request.param == "client" else lossd.functional


def leaf(*shape, dtype=torch.float64, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(dtype).requires_grad_()


def value_and_grads(call, leaves, upstream=None):
    output = call(*leaves)
    return output, torch.autograd.grad(output, leaves, upstream)


class Counting(httpx.HTTPTransport):
    requests = 0

    def handle_request(self, request):
        self.requests += 1
        return super().handle_request(request)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("name", "others", "options"),
    [
        ("cross_entropy", [LABELS, torch.arange(1.0, 6).double()], {"label_smoothing": 0.1, "ignore_index": 3}),
        ("huber_loss", [leaf(6, 5, seed=1)], {"delta": 0.5}),
        ("triplet_margin_loss", [leaf(6, 5, seed=1), leaf(6, 5, seed=2)], {"swap": True}),
    ],
)
def test_values_and_gradients_are_torchs_for_any_upstream(F, name, others, options, reduction):
    inputs = [leaf(6, 5), *others]
    leaves, found = [each for each in inputs if each.requires_grad], []
    for losses in (F, F, torch_losses):  # a second call knows from the first whether the output is a scalar
        output = getattr(losses, name)(*inputs, reduction=reduction, **options)
        found.append((output, torch.autograd.grad(output, leaves, leaf(output.numel(), seed=3).reshape(output.shape))))
    assert_close(found[0], found[2])
    assert_close(found[1], found[2])


@pytest.mark.filterwarnings("ignore::lossd_client.LossdWarning")
def test_every_loss_gives_what_compute_gives():
    for loss in catalogue.losses().values():
        example = catalogue.example(loss)
        want = lossd.compute(loss.name, **example, dtype="float64")
        arguments = example["inputs"] | example["params"]
        prediction = torch.tensor(np.array(arguments[loss.prediction], float), requires_grad=True)
        got = getattr(lossd.functional, loss.name)(**arguments | {loss.prediction: prediction})
        (3 * got).sum().backward()
        np.testing.assert_allclose(got.detach(), want.loss, 1e-12, err_msg=loss.name)
        np.testing.assert_allclose(prediction.grad, 3 * want.grads[loss.prediction], 1e-6, 1e-12, err_msg=loss.name)


def test_inputs_with_the_same_gradient_each_get_their_own():
    a, b, c, d = leaves = [-leaf(4, seed=seed).abs() for seed in range(4)]
    want = torch.autograd.grad(-3 * torch_losses.logsigmoid(0.1 * (a - b - c + d)).mean(), leaves)
    assert_close(torch.autograd.grad(3 * lossd.functional.dpo_loss(*leaves, beta=0.1).mean(), leaves), want)


def test_without_torch_tensors_the_result_is_numpys(F):
    assert type(F.mse_loss([1, 2], np.zeros(2, np.float32))) is np.float32
    assert F.log_softmax([[0, 0]], 1).tolist() == [[-np.log(2)] * 2]
    assert F.paddle.mse_loss([1, 3], [0, 0]) == 5


def test_a_scalar_loss_and_its_backward_pass_cost_one_request(server):
    with Client(server.url, transport=(transport := Counting())) as client:
        (0.3 * client.functional.cross_entropy(leaf(6, 5), LABELS)).backward()
    assert transport.requests == 1


def test_a_retained_graph_accumulates_and_a_freed_one_refuses(F):
    x = leaf(6, 5)
    [want] = torch.autograd.grad(torch_losses.cross_entropy(x, LABELS), x)
    loss = F.cross_entropy(x, LABELS)
    for _ in range(2):
        loss.backward(retain_graph=True)
    loss.backward()
    assert_close(x.grad, 3 * want)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_gradient_penalty_is_refused_and_not_taken_for_zero(F, reduction):
    x = leaf(6, 5)
    [grad] = torch.autograd.grad(F.cross_entropy(x, LABELS, reduction=reduction).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="second backward pass"):
        (grad.square().sum() + x.sum()).backward()


def test_a_forward_mode_tangent_is_refused_and_not_dropped():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        lossd.functional.mse_loss(forward_ad.make_dual(torch.ones(2), torch.ones(2)), [0, 0])


def test_under_autocast_the_loss_is_float32(F):
    x, weight = leaf(6, 8, dtype=torch.float32), leaf(5, 8, dtype=torch.float32, seed=1)

    def step(losses):
        with torch.autocast("cpu"):
            loss = losses.cross_entropy(torch_losses.linear(x, weight), LABELS)
        return loss, torch.autograd.grad(loss, weight)

    assert_close(step(F), step(torch_losses))
    with torch.autocast("cpu"):
        got = F.linear_cross_entropy(x, weight, LABELS)
    assert_close(got, torch_losses.cross_entropy(x @ weight.T, LABELS))


def test_loss_scaling_saves_a_float16_gradient(F):
    x = torch.full((4096,), 2.0**-16, dtype=torch.float16, requires_grad=True)
    loss = F.mse_loss(x, torch.zeros_like(x))
    (loss * 2.0**14).backward()
    assert loss.dtype == torch.float16 and x.grad.unique().tolist() == [2.0**-13]  # unscaled, 2^-27 rounds to 0


def test_bfloat16_stays_bfloat16(F):
    x = leaf(6, 5, dtype=torch.bfloat16)
    got = value_and_grads(lambda x: F.cross_entropy(x, LABELS), [x])
    assert_close(got, value_and_grads(lambda x: torch_losses.cross_entropy(x.double(), LABELS).bfloat16(), [x]))


def test_torchs_modes_do_not_reach_the_engine():
    x, F = leaf(6, 5), lossd.functional
    want = value_and_grads(lambda x: torch_losses.smooth_l1_loss(x.sin(), x.detach()), [x])
    step = lambda x: F.smooth_l1_loss(x.sin(), x.detach())  # noqa: E731
    assert_close(value_and_grads(lambda x: checkpoint(step, x, use_reentrant=False), [x]), want)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not step(x).requires_grad
            grad = lossd.compute("smooth_l1_loss", {"input": [3.0], "target": [0]}, grad=["input"]).grads["input"]
            assert grad.tolist() == [1]


@pytest.mark.extended
def test_a_compiled_step_runs():
    step = lambda x: lossd.functional.cross_entropy(2 * x, LABELS)  # noqa: E731
    want = value_and_grads(lambda x: torch_losses.cross_entropy(2 * x, LABELS), [leaf(6, 5)])
    assert_close(value_and_grads(torch.compile(step, backend="eager"), [leaf(6, 5)]), want)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda F, x: F.huber_loss(x, x, delta=torch.tensor(1.0, requires_grad=True)), "delta requires grad"),
        (lambda F, x: F.mse_loss(list(x), [0, 0]), "input requires grad"),
        (lambda F, x: F.mse_loss(x, x, False), "give options by keyword"),
        (lambda F, x: F.smooth_l1_loss(x, x, 2.0), "give options by keyword"),
        (lambda F, x: F.huber_loss(x, x, detla=2), "did you mean delta"),
        (lambda F, x: F.mse_loss(x, x, reduction=None), "reduction is None"),
        (lambda F, x: F.hubber_loss, "did you mean huber_loss"),
    ],
)
def test_what_would_go_wrong_in_silence_is_refused(F, call, cause):
    with pytest.raises(lossd.LossdError, match=cause):
        call(F, leaf(2))


def test_an_option_may_be_a_torch_scalar(F):
    assert F.huber_loss(torch.tensor([4.0]), torch.zeros(1), delta=torch.tensor(2.0)) == 6


def test_a_warning_points_at_the_callers_line(F):
    with pytest.warns(LossdWarning, match="sums to 1") as caught:
        F.cross_entropy(torch.tensor([[0.5, 0.5]]), torch.tensor([1]))
    assert [each.filename for each in caught] == [__file__]


def test_a_loss_that_the_client_was_not_built_with_is_looked_up(server, monkeypatch):
    monkeypatch.setattr(functional, "_built_in", dict)
    with Client(server.url) as client:
        assert client.functional.paddle.huber_loss(torch.tensor([[3.0]]), [[0]], delta=2) == 4
        assert list(inspect.signature(client.functional.smooth_l1_loss).parameters)[:2] == ["input", "target"]
        assert not hasattr(client.functional, "acme")


def test_a_loss_can_be_pickled_and_imported(F):
    from lossd.functional import l1_loss

    assert pickle.loads(pickle.dumps(F.l1_loss))([3], [1]) == l1_loss([3], [1]) == 2
    assert {"l1_loss", "keras"} <= set(dir(F))


def test_an_async_clients_losses_are_awaited(server):
    async def step(x):
        async with AsyncClient(server.url) as client:
            losses = await client.functional.mse_loss(x, [0, 0], reduction="none")
            losses.backward(torch.tensor([1.0, 10.0]))

    asyncio.run(step(x := torch.tensor([1.0, 2.0], requires_grad=True)))
    assert x.grad.tolist() == [2, 40]


def test_compute_says_when_it_cuts_a_graph(client):
    with pytest.warns(LossdWarning, match="use functional"):
        client.compute("mse_loss", {"input": leaf(2), "target": [0, 0]})


def test_the_client_needs_no_torch(server):
    program = f"import sys, lossd_client; print(lossd_client.Client({server.url!r}).functional.l1_loss([3], [1]))"
    ran = subprocess.run([sys.executable, "-c", program + "; assert 'torch' not in sys.modules"], capture_output=True)
    assert (ran.returncode, ran.stdout) == (0, b"2.0\n")


def test_the_stubs_are_current():
    for path, source in stubs.sources().items():
        current = ast.dump(ast.parse(path.read_text(encoding="utf-8"))) == ast.dump(ast.parse(source))
        assert current, "run python -m scripts.stubs"


@pytest.mark.extended
def test_mypy_finds_misspelt_names_and_arguments(tmp_path):
    pytest.importorskip("mypy")
    calls = ["cross_entropy([], [], label_smoothing=0.1)", "paddle.npair_loss([], [], [])"]
    calls += ["cros_entropy([], [])", "cross_entropy([], [], smoothing=0.1)", "mse_loss([], [], reduction='avg')"]
    lines = [f"{owner}.{call}" for owner in ("lossd_client.Client().functional", "lossd.functional") for call in calls]
    (tmp_path / "use.py").write_text("\n".join(["import lossd, lossd_client", *lines]))
    read = "lossd, lossd.functional, lossd_client, lossd_client.client, lossd_client.functional, lossd_client._stubs"
    settings = f"[mypy]\nmypy_path = service:client\nfollow_imports = skip\n[mypy-{read.replace(' ', '')}]\n"
    (tmp_path / "mypy.ini").write_text(settings + "follow_imports = silent")  # reading torch would take a minute
    command = [sys.executable, "-m", "mypy", "--config-file", tmp_path / "mypy.ini", tmp_path / "use.py"]
    command += ["--cache-dir", tmp_path / "cache"]
    ran = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert {int(line.split(":")[1]) for line in ran.stdout.splitlines() if ": error:" in line} == {4, 5, 6, 9, 10, 11}
