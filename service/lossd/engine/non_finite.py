"""Why a result is NaN or infinite."""

import numpy as np

from lossd.engine.call import Call
from lossd.spec import InputWarning
from lossd_client.wire.dtypes import FLOATS, NAMES, Array
from lossd_client.wire.tensors import position


def explain(
    call: Call, what: str, rows: slice | None, result: Array | None, *, read: bool = True
) -> InputWarning | None:
    """Only `rows` of the inputs are read, and none without `read`: the others may hold gradients by now."""
    if result is not None and np.isfinite(result).all():
        return None  # only their sum overflowed
    for test, spelt in ((np.isnan, "NaN"), (np.isinf, "infinite")) if read else ():
        for name, array in call.inputs.items():
            if array.dtype not in FLOATS:
                continue
            axis = call.layout.row_axes.get(name)
            block = array if rows is None or axis is None else array[(slice(None),) * axis + (rows,)]
            if (marked := test(block)).any():
                index = list(np.unravel_index(np.argmax(marked), block.shape))
                if rows is not None and axis is not None:
                    index[axis] += rows.start
                place = position(name, int(np.ravel_multi_index(index, array.shape)) if index else 0, array.shape)
                return InputWarning("not_finite", f"{what} is not finite; {place} is {spelt}")
    cause = f"the formula takes the logarithm of 0, divides by 0 or overflows {NAMES[call.dtype]} on these inputs"
    return InputWarning("not_finite", f"{what} is not finite: {cause}")
