"""Memory for large tensors."""

from typing import Any

import numpy as np

from lossd_client.wire.dtypes import Array


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Uninitialised. numpy asks the kernel for huge pages, which fill several times faster than torch's 4 KB ones."""
    return np.empty(shape, dtype)
