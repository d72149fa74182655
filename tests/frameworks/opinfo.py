"""Write the calls with which torch tests its own functions, and its answers: `python -m tests.frameworks.opinfo FILE`.

This is a program because importing torch's test suite changes global settings of torch and of Hypothesis.
"""

import inspect
import pickle
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db

from tests.frameworks.draws import DRAWS
from tests.frameworks.record import answer_to

TENSORS_AS_PYTHON_VALUES = {"var", "input_lengths", "target_lengths"}


def arguments_of(function, sample):
    """Inputs and parameters by name, or None where a request cannot carry the call."""
    signature = inspect.signature(function)
    if "_stacklevel" in signature.parameters:  # the samples are for torch.softmax, whose dtype comes third
        signature = signature.replace(parameters=[it for it in signature.parameters.values() if it.name[0] != "_"])
    inputs, params = {}, {}
    for key, value in signature.bind(sample.input, *sample.args, **sample.kwargs).arguments.items():
        if isinstance(value, torch.Tensor):
            inputs[key] = value.detach().numpy().copy()
        elif key in TENSORS_AS_PYTHON_VALUES:
            inputs[key] = np.array(value, inputs["input"].dtype if key == "var" else None)
        elif isinstance(value, torch.dtype):
            params[key] = str(value).removeprefix("torch.")
        elif isinstance(value, int | float | str):
            params[key] = value
        elif value is not None and not isinstance(value, torch.nn.PairwiseDistance):  # which is the default
            return None
    return inputs, params


def calls():
    found = defaultdict(list)
    for op in op_db:
        function = op.name.removeprefix("nn.functional.")
        if (name := f"torch.{function}") not in DRAWS:
            continue
        samples = [each for dtype in (torch.float32, torch.float64) for each in op.reference_inputs("cpu", dtype)]
        samples += [each.sample_input for each in op.error_inputs("cpu")] if op.error_inputs_func else []
        for sample in samples:
            if call := arguments_of(getattr(torch.nn.functional, function), sample):
                found[name].append((*call, answer_to(name, *call)))
    return found


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(calls()))
