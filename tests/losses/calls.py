"""Calling the engine as its doors do."""

import numpy as np

from lossd.engine.catalogue import losses
from lossd.engine.compute import prepare
from lossd.limits import Limits
from lossd.spec import Kind

LIMITS = Limits()
NAMES = list(losses())
PLAIN = [name for name in NAMES if losses()[name].plain]


def compute(name, inputs, params=None, **fields):
    return prepare(name, {"inputs": inputs, "params": params or {}, **fields}, LIMITS).run()


def split(name, arguments):
    """Inputs and parameters, from both by name."""
    inputs = {key: value for key, value in arguments.items() if key in losses()[name].inputs}
    return inputs, {key: value for key, value in arguments.items() if key not in inputs}


def call(name, grad=True, **arguments):
    return compute(name, *split(name, arguments), grad=grad)


def example(name, dtype=np.float64):
    """The declared example, with its inputs as arrays."""
    inputs, params = split(name, losses()[name].example)
    for key, value in inputs.items():
        kind, array = losses()[name].inputs[key].role.kind, np.array(value)
        floats = kind in (Kind.PREDICTION, Kind.TARGET, Kind.CONSTANT) or array.dtype.kind == "f"
        inputs[key] = array.astype(dtype) if floats else array
    return inputs, params


def main_output(reply):
    return next(iter(reply["outputs"].values()))


def tensors(reply):
    return reply["outputs"] | {f"gradient of {name}": grad for name, grad in reply["grads"].items()}


def codes(reply):
    return [warning["code"] for warning in reply["warnings"]]


def assert_close(got, want, rtol=1e-12, atol=0.0, note=""):
    np.testing.assert_allclose(
        np.asarray(got, np.float64), np.asarray(want, np.float64), rtol, atol, err_msg=note, strict=True
    )


def assert_same_reply(got, want, rtol=1e-12, atol=0.0):
    assert tensors(got).keys() == tensors(want).keys()
    for name, tensor in tensors(want).items():
        assert_close(tensors(got)[name], tensor, rtol, atol, name)
