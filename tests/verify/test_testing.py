import numpy as np
import pytest
import torch

from lossd.testing import assert_loss


def mean_absolute_error(x, t):
    return np.abs(x - t).mean(), np.sign(x - t) / x.size


def test_a_right_numpy_function_passes():
    assert_loss(mean_absolute_error, "l1_loss", arrays="numpy")


@pytest.mark.extended
def test_a_numpy_gradient_is_checked():
    with pytest.raises(AssertionError, match="grad-not-scaled"):
        assert_loss(lambda x, t: (np.abs(x - t).mean(), {"input": np.sign(x - t)}), "l1_loss", arrays="numpy")


def test_a_module_gets_only_the_keywords_of_its_forward():
    assert_loss(torch.nn.L1Loss(), "l1_loss", grad=False)


def test_the_message_is_the_diagnosis():
    def port(x, t, reduction):
        if reduction != "mean":
            raise NotImplementedError
        return ((x - t) ** 2).mean() / 2

    with pytest.raises(AssertionError, match=r"(?s)port is not mse_loss\nhalf-factor: .* got .* Fix: .* 0 passed"):
        assert_loss(port, "mse_loss", dtype=torch.float64)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, t: (x - t).abs().mean().detach(), "autograd cannot differentiate"),
        pytest.param(lambda x, t: 1 / 0, "raised ZeroDivisionError", marks=pytest.mark.extended),
        pytest.param(lambda x, t: None, "not a torch tensor", marks=pytest.mark.extended),
        (mean_absolute_error, 'arrays="numpy"'),
        (lambda x, t: NotImplemented, "skipped every vector"),
    ],
)
def test_a_function_that_gives_no_answer_fails(function, message):
    with pytest.raises(AssertionError, match=message):
        assert_loss(function, "l1_loss")
