import numpy as np
import pytest
import torch
from torch.nn import functional

from lossd.testing import assert_loss
from lossd_client import LossdError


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


def test_a_pass_says_how_much_was_skipped(capsys):
    result = assert_loss(lambda x, t: (x - t).abs().mean(), "l1_loss", grad=False)
    assert result.skipped > 5 and f"{result.skipped} skipped\ngradients checked: none" in capsys.readouterr().out


def test_a_function_that_takes_only_small_inputs_does_not_pass():
    with pytest.raises(AssertionError, match="skipped every large vector"):
        assert_loss(lambda x, t: (x - t).abs().mean() if x.numel() < 1000 else NotImplemented, "l1_loss")


def test_the_given_call_may_not_be_skipped():
    call = {"inputs": {"input": [1.0, 2.0], "target": [0.0, 0.5]}, "params": {"reduction": "sum"}}
    with pytest.raises(AssertionError, match="skipped the call that was given"):
        assert_loss(lambda x, t: (x - t).abs().mean(), "l1_loss", **call)


def test_the_given_call_is_run_at_its_own_size(no_search):
    def kernel(x, t):
        return (x - t).abs().mean() * (1 + (len(x) == 77))

    with pytest.raises(AssertionError, match="l1_loss/given"):
        assert_loss(kernel, "l1_loss", inputs={"input": torch.arange(77.0), "target": -torch.ones(77)})


def test_one_exception_fails_one_vector():
    def kernel(x, t):
        return (x - t).abs().mean() + 0 / (len(x) - 1031)

    with pytest.raises(AssertionError, match=r"(?s)on l1_loss/long, l1_loss/long/forward it raised Zero.* 2 failed"):
        assert_loss(kernel, "l1_loss")


def test_a_second_value_is_not_dropped():
    with pytest.raises(AssertionError, match="further value"):
        assert_loss(lambda x, t: ((x - t).abs().mean(), x.sum()), "l1_loss")


@pytest.mark.extended
def test_a_reference_model_is_held_constant_unless_asked(no_search):
    def dpo(chosen, rejected, ref_chosen, ref_rejected):
        return -functional.logsigmoid(0.1 * (chosen - rejected - (ref_chosen - ref_rejected).detach())).mean()

    assert assert_loss(dpo, "dpo_loss").gradients == {"chosen_logps", "rejected_logps"}
    with pytest.raises(AssertionError, match="cannot differentiate"):
        assert_loss(dpo, "dpo_loss", grad=["ref_chosen_logps"])


def test_grad_names_the_gradients_to_check():
    assert assert_loss(lambda x, t: (x.detach() - t).abs().mean(), "l1_loss", grad=["target"]).gradients == {"target"}


def focal(x, t, alpha=0.25, gamma=2.0):
    nll = functional.binary_cross_entropy_with_logits(x, t, reduction="none")
    return (alpha * t + (1 - alpha) * (1 - t)) * (x.sigmoid() * (1 - t) + (1 - x.sigmoid()) * t) ** gamma * nll


@pytest.mark.extended
@pytest.mark.parametrize(
    ("function", "name", "vector"),
    [
        (focal, "sigmoid_focal_loss", "confident-gamma=0.5"),
        (lambda p, t: -(t * p.log() + (1 - t) * (1 - p).log()).mean(), "binary_cross_entropy", "confident"),
    ],
)
def test_a_nan_on_a_confident_row_fails_by_default(function, name, vector, no_search):
    with pytest.raises(AssertionError, match=f"{name}/{vector}"):
        assert_loss(function, name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"params": {"reduction": "sum"}}, "pass inputs too"),
        ({"arrays": "numpy", "device": "cuda"}, "no effect"),
        ({"arrays": "tensorflow"}, "must be 'torch'"),
        ({"dtype": torch.int32}, "float32"),
        ({"inputs": {}}, "must be a dict"),
    ],
)
def test_a_bad_argument_is_refused(arguments, message):
    with pytest.raises(LossdError, match=message):
        assert_loss(functional.l1_loss, "l1_loss", **arguments)
