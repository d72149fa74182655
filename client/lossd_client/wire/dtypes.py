"""The element types that travel."""

from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
FloatName: TypeAlias = Literal["float64", "float32", "float16", "bfloat16"]

_TABLE: list[tuple[str, str, Any]] = [
    ("float64", "F64", np.float64),
    ("float32", "F32", np.float32),
    ("float16", "F16", np.float16),
    ("bfloat16", "BF16", ml_dtypes.bfloat16),
    ("int64", "I64", np.int64),
    ("int32", "I32", np.int32),
    ("int16", "I16", np.int16),
    ("int8", "I8", np.int8),
    ("uint8", "U8", np.uint8),
    ("bool", "BOOL", np.bool_),
]

DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(scalar) for name, _, scalar in _TABLE}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
SAFETENSORS_DTYPES = {code: DTYPES[name] for name, code, _ in _TABLE}
SAFETENSORS_CODES = {dtype: code for code, dtype in SAFETENSORS_DTYPES.items()}
FLOATS = frozenset(dtype for name, dtype in DTYPES.items() if "float" in name)


def name_of(dtype: object) -> str | None:
    """The name of a numpy or torch dtype, or of a scalar type such as `np.float64`."""
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic | float)):
        return np.dtype(dtype).name
    return str(dtype).removeprefix("torch.") if type(dtype).__name__ == "dtype" else None
