"""Comparing lossd's answer to a call with the framework's."""

import numpy as np

from lossd import LossdError
from tests.frameworks.departures import ANSWERED, REFUSED, listed
from tests.frameworks.record import upstream
from tests.losses.calls import compute, main_output


def refusal(name, inputs, params):
    try:
        compute(name, inputs, params, grad=True)
    except LossdError as error:
        return error
    return None


def assert_same_answers(name, calls):
    """lossd refuses what the framework refused and gives its numbers otherwise, but for the listed departures."""
    compared = 0
    for inputs, params, answer in calls:
        call = f"{ {key: array.shape for key, array in inputs.items()} } {params} of seed {answer.get('seed')}"
        if "refused" in answer:
            assert refusal(name, inputs, params) or listed(ANSWERED, name, inputs | params), f"{call} is answered"
        elif not (listed(REFUSED, name, inputs | params) and refusal(name, inputs, params)):
            assert not (found := disagreement(name, inputs, params, answer)), f"{call}: {found}"
            compared += 1
    assert compared > len(calls) / 3


def disagreement(name, inputs, params, answer):
    """The first tensor that differs, if any. A gradient is held to the framework's only where that is finite."""
    want = np.asarray(answer["value"])
    fields = {"grad": list(answer["grads"])}
    if answer["grads"]:
        fields["grad_outputs"] = {"output" if "softmax" in name[-7:] else "loss": upstream(want.shape, "float64")}
    reply = compute(name, inputs, params, **fields)
    pairs = {"value": (main_output(reply), want)}
    # Beside optax's 1e5 for an impossible alignment, float32 keeps only two digits of the gradient.
    if np.isfinite(want).all() and not (
        name == "optax.ctc_loss" and want.max() > 5e4 and inputs["logits"].itemsize == 4
    ):
        pairs |= {key: (reply["grads"][key], np.array(grad)) for key, grad in answer["grads"].items()}
    single = name.startswith("paddle") or any(
        array.dtype == np.float32 for array in (*inputs.values(), main_output(reply))
    )
    for key, (got, wanted) in pairs.items():
        known = np.isfinite(wanted)
        scale = max(np.abs(wanted[known]).max(initial=0), 1)
        if got.shape != wanted.shape:
            return f"{key} has shape {got.shape}, not {wanted.shape}"
        close = np.isclose(got, wanted, *((1e-4, 2e-5 * scale) if single else (1e-9, 1e-10 * scale)), equal_nan=True)
        if not (close if key == "value" else close | ~known).all():
            return f"{key} is {got.tolist()}, not {wanted.tolist()}"
    return None
