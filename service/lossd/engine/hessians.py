"""A call's second derivatives, a block of rows at a time."""

import numpy as np

from lossd.devices import to_numpy
from lossd.engine.backends import autograd
from lossd.engine.call import Call
from lossd.limits import checkpoint
from lossd_client.wire.buffers import allocate
from lossd_client.wire.dtypes import Array


@np.errstate(over="ignore")  # what is not finite gets a warning of ours
def hessians(call: Call, weight: float) -> dict[str, Array]:
    """The diagonal for each input asked for. `weight` is what the whole call's mean divides by."""
    diagonals = {name: allocate(call.inputs[name].shape, call.dtype) for name in call.hessian}
    for rows in call.blocks() if diagonals else ():
        checkpoint()
        inputs = call.block(call.inputs, rows)
        for name, out in call.block(diagonals, rows).items():
            # A mean over nothing has derivatives of 0, which dividing by infinity gives.
            out[...] = to_numpy(autograd.hessian(call, inputs, name, weight or np.inf, rows)) + 0.0
    return diagonals
