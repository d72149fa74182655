"""Fill the cache with the kernels of the commonest calls, for every family of processor, as the image does.

python -m lossd.engine.backends.compiled.warming [LOSS ...]
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product

from lossd.engine import catalogue
from lossd.engine.backends.compiled import machine
from lossd.engine.backends.compiled.graph import UnsupportedError
from lossd.engine.backends.compiled.kernel import derive
from lossd.engine.backends.compiled.library import signature_of
from lossd.engine.backends.compiled.program import Signature
from lossd.engine.call import bind
from lossd.limits import Limits
from lossd.spec import Kind
from lossd.spec.declaration import Loss
from lossd_client.errors import LossdError

# The type and the length of the axes, in a call sent as binary and in one written as JSON.
_KINDS = (("float32", 1000), ("float64", 10))


def warm(loss: Loss) -> None:
    for signature in _usual_calls(loss):
        for target in machine.TARGETS:
            try:
                source = derive(signature, target).source
            except UnsupportedError:
                return
            machine.machine_code(source, target)


def _usual_calls(loss: Loss) -> Iterator[Signature]:
    """The example, less its optional inputs and its numeric options, with longer axes."""
    inputs = {name: value for name, value in loss.example_inputs.items() if loss.inputs[name].required}
    params = {name: value for name, value in loss.example_params.items() if isinstance(value, bool | str)}
    predictions = [name for name in inputs if loss.inputs[name].role.kind is Kind.PREDICTION]
    for (dtype, length), grad in product(_KINDS, (False, predictions, True)):
        document = {"inputs": inputs, "params": params, "grad": grad, "dtype": dtype}
        with suppress(LossdError):
            if signature := signature_of(bind(loss, document, Limits.model_construct(), "cpu")):
                yield _lengthened(signature, length)


def _lengthened(signature: Signature, length: int) -> Signature:
    sizes: dict[str, int] = {}
    arrays = {}
    for key, array in signature.arrays.items():
        labelled = zip(signature.axes[key[1]][array.has_rows :], array.shape, strict=True)
        shape = [sizes.setdefault(label, length + len(sizes)) if label else size for label, size in labelled]
        arrays[key] = array._replace(shape=tuple(shape))
    return replace(signature, arrays=arrays)


if __name__ == "__main__":
    for each in map(catalogue.find, sys.argv[1:] or catalogue.losses()):
        if each.widened:
            warm(each)
