"""Numbers as people copy them: bare, from `item()`, or printed to a few decimals."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from lossd.testing import verify as verify_here
from lossd_client import LossdWarning
from tests.verify.helpers import slugs, verify


def batch(seed, rows=8, classes=5):
    generator = torch.Generator().manual_seed(seed)
    return 2 * torch.randn(rows, classes, generator=generator), torch.randint(classes, (rows,), generator=generator)


def judged(name, x, target, loss, **fields):
    reply = verify(name, {"inputs": {"input": x, "target": target}, **fields}, {"outputs": {"loss": loss}})
    return reply["verdict"], {warning["code"] for warning in reply["warnings"]}, slugs(reply)


def printed(tensor, decimals=4):
    return np.round(tensor.double().numpy(), decimals).tolist()


@pytest.mark.parametrize("seed", range(3))
def test_float32_results_sent_as_bare_numbers_pass(seed):
    x, y = batch(seed)
    outcome = judged("cross_entropy", x.tolist(), y.tolist(), functional.cross_entropy(x, y).item())
    assert outcome == ("pass", {"assumed-float32"}, [])


@pytest.mark.parametrize(
    ("name", "x", "target", "loss"),
    [
        ("mse_loss", [15.4100, -2.9343, -21.7879, 5.6843], [-10.8452, -13.9860, 4.0335, 8.3803], 371.3712),
        ("binary_cross_entropy", [0.1413, 0.0458, 0.2877, 0.0245, 0.9404], [1, 0, 0, 1, 0], 1.7743),
    ],
)
def test_torchs_own_prints_pass(name, x, target, loss):
    assert judged(name, x, target, loss) == ("pass", {"printed-digits"}, [])


def test_a_printed_number_that_is_off_in_its_third_decimal_fails():
    x, y = batch(0)
    loss = round(functional.cross_entropy(x, y).item() + 0.002, 4)
    assert judged("cross_entropy", printed(x), y.tolist(), loss)[0] == "fail"


def test_a_fault_is_found_through_the_printing():
    x, y = batch(1)
    verdict, _, causes = judged("cross_entropy", printed(x), y.tolist(), printed(8 * functional.cross_entropy(x, y)))
    assert (verdict, causes[0]) == ("fail", "sum-for-mean")


def test_a_declared_type_is_exact():
    x, y = batch(2)
    loss = np.float32(round(functional.cross_entropy(x, y).item(), 3))
    assert judged("cross_entropy", x.numpy(), y.numpy(), loss)[0] == "fail"
    assert judged("cross_entropy", x.numpy(), y.numpy(), loss, decimals=3) == ("pass", set(), [])


def test_a_guess_that_excuses_much_is_suspect_until_the_decimals_are_given():
    case = "mse_loss", [1.002, 2.001, 3.004], [1.001, 2.003, 3.001], 4.21e-6
    assert judged(*case)[:2] == ("suspect", {"printed-digits"})
    assert judged(*case, decimals=8, input_decimals=3)[0] == "pass"


def test_two_digits_are_not_taken_for_a_print():
    assert judged("mse_loss", [1.0], [0.15], 0.72)[0] == "fail"


def test_the_warning_reaches_a_caller_in_process():
    with pytest.warns(LossdWarning, match="rounded print"):
        assert verify_here("l1_loss", {"input": [1, 1, 0], "target": [0, 0, 0]}, candidate={"outputs": {"loss": 0.667}})
