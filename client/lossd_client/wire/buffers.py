"""Memory for large tensors."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from lossd_client.wire.dtypes import Array


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Uninitialised. numpy asks the kernel for huge pages, which fill several times faster than torch's 4 KB ones."""
    return np.empty(shape, dtype)


def slices(parts: Iterable[bytes | memoryview], most: int) -> Iterator[memoryview]:
    return (memoryview(part)[start : start + most] for part in parts for start in range(0, len(part), most))
