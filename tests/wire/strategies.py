import math

import numpy as np
from hypothesis import strategies as st

from lossd_client.wire.dtypes import DTYPES


@st.composite
def arrays(draw):
    """Any bit pattern of any type, at times empty, of rank 0, transposed or reversed."""
    dtype = draw(st.sampled_from(list(DTYPES.values())))
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    size = math.prod(shape) * dtype.itemsize
    raw = np.frombuffer(draw(st.binary(min_size=size, max_size=size)), np.uint8)
    array = (raw % 2 if dtype == np.bool_ else raw).view(dtype).reshape(shape)
    return draw(st.sampled_from([array, array.T, array[::-1] if shape else array]))
