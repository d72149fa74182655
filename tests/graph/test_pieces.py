"""Long kernels run in pieces, so that a deadline holds within one operator."""

import time

import pytest
import torch

from lossd.limits import Deadline, under
from lossd.networks.operators import pieces
from lossd_client.errors import LimitError
from tests.graph.operator_cases import CASES, bools, case, reals
from tests.graph.running import Imported

LONG = ("Attention", "AveragePool", "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "MaxPool")
USES = [
    *(use for use in CASES if use.op in LONG),
    case("MatMul", reals(4), reals(3, 4, 5)),
    case("Gemm", reals(5, 3), reals(3, 4), reals(4)),
    case("Gemm", reals(5, 3), reals(3, 4), reals(5, 4)),
    case("Einsum", reals(3, 3, 4), reals(1, 5, 4), equation="iij,ikj->kij"),
    case("MaxPool", reals(1, 1, 9, 8), kernel_shape=[2, 3], strides=[3, 1], pads=[1, 1, 1, 1]),
    case("AveragePool", reals(1, 1, 11), kernel_shape=[4], strides=[2], pads=[1, 1], ceil_mode=1),
    case("Conv", reals(3, 5, 4), reals(10, 1, 2), reals(10), group=5),
    case("ConvTranspose", reals(2, 6, 3), reals(6, 2, 2), reals(6), group=3),
    case("Attention", reals(2, 3, 8), reals(2, 5, 4), reals(2, 5, 6), bools(2, 4, 3, 5), q_num_heads=4, kv_num_heads=2),
    case("Attention", *(reals(2, 2, 3, 4) for _ in "qkv"), reals(2, 1, 1, 3), is_causal=1),
]


def run(use):
    inputs = {name: torch.tensor(array, requires_grad=array.dtype != bool) for name, array in use.inputs.items()}
    return Imported(use.model()).run(inputs, gradients=True).outputs["y0"], inputs


@pytest.mark.parametrize("piece_work", [1, 70, 3000, 300_000])
@pytest.mark.parametrize("use", USES, ids=lambda use: use.op)
def test_pieces_give_the_values_and_gradients_of_the_whole(use, piece_work, monkeypatch):
    def results():
        y, inputs = run(use)
        upstream = torch.arange(y.numel()).sin().view(y.shape)
        return y, torch.autograd.grad(y, [each for each in inputs.values() if each.requires_grad], upstream)

    whole = results()
    monkeypatch.setattr(pieces, "PIECE_WORK", piece_work)
    torch.testing.assert_close(results(), whole)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("op", LONG)
def test_the_deadline_stops_an_operator_half_way(op, backward, monkeypatch):
    deadline, done = Deadline(1000, time.monotonic()), []

    def expire(*_):
        done.append(op)
        deadline.seconds = 0

    def watched(kernel, axes, work, in_pieces=pieces.in_pieces):
        def piece(*tensors):
            result = kernel(*tensors)
            if not backward:
                expire()
            elif result.requires_grad:
                result.grad_fn.register_hook(expire)
            return result

        return in_pieces(piece, axes, work)

    monkeypatch.setattr(pieces, "PIECE_WORK", 1)
    monkeypatch.setattr(pieces, "in_pieces", watched)
    with under(deadline), pytest.raises(LimitError, match="LOSSD_COMPUTE_TIMEOUT"):
        run(next(use for use in USES if use.op == op))[0].sum().backward()
    assert done == [op]
