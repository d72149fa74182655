"""What every plain loss gets from being written in primitives: a textbook form, and derivatives of any order."""

import pytest
import torch

from lossd.engine.call import bind
from lossd.engine.catalogue import losses
from lossd.numerics import textbook
from lossd.numerics.backward import gradients
from lossd.numerics.calculus import NoSecondDerivativeError
from tests.losses.calls import LIMITS, PLAIN, assert_close, example

FIRST_ORDER_ONLY = {
    "ctc_loss",
    "linear_cross_entropy",
    "triplet_margin_loss",
    "triplet_margin_with_distance_loss",
    "contrastive_loss",
}


def variants(name):
    """The example, and the example with each switch flipped."""
    inputs, params = example(name)
    yield inputs, params
    for key, param in losses()[name].params.items():
        if isinstance(param.default, bool) and key != "constant_alpha":  # which asks for what is not a derivative
            yield inputs, params | {key: not params.get(key, param.default)}


def functions(name):
    """For each variant that the loss takes: its values as a function of its differentiable inputs, and those."""
    for inputs, params in variants(name):
        try:
            call = bind(losses()[name], {"inputs": inputs, "params": params, "grad": True}, LIMITS)
        except ValueError:
            continue
        tensors = {key: torch.tensor(array) for key, array in call.inputs.items()}

        def values(*leaves, call=call, tensors=tensors):
            return call.loss.terms(tensors | dict(zip(call.grad, leaves, strict=True)), call.params).values

        yield values, [tensors[key].requires_grad_() for key in call.grad]


@pytest.mark.parametrize("name", PLAIN)
def test_the_textbook_form_is_the_same_function(name):
    for values, leaves in functions(name):
        stable = values(*leaves)
        with textbook():
            plain = values(*leaves)
        assert_close(plain.detach(), stable.detach(), 1e-10, 1e-14)
        upstream = torch.linspace(0.5, 2, stable.numel(), dtype=torch.float64).reshape(stable.shape)
        got, want = (gradients([(each, upstream)], dict(enumerate(leaves))) for each in (plain, stable))
        for key in want:
            assert_close(got[key], want[key], 1e-9, 1e-13)


@pytest.mark.parametrize("name", [name for name in PLAIN if name not in FIRST_ORDER_ONLY])
def test_a_second_backward_pass_matches_finite_differences(name):
    for values, leaves in functions(name):
        assert torch.autograd.gradgradcheck(values, leaves, atol=1e-6, rtol=1e-5, fast_mode=True)


@pytest.mark.parametrize("name", sorted(FIRST_ORDER_ONLY))
def test_a_second_backward_pass_that_cannot_be_made_is_an_error(name):
    for values, leaves in functions(name):
        with pytest.raises(NoSecondDerivativeError):
            gradients([(values(*leaves), None)], dict(enumerate(leaves)), create_graph=True)
