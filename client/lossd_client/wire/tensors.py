"""The one strict reading of a tensor, whether it came as JSON or as a Python value."""

import math
import re
import sys
from array import array as Packed
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from lossd_client.errors import DTypeError, InvalidError, LimitError, clip, suggest
from lossd_client.wire.dtypes import DTYPES, FLOATS, NAMES, Array

# The objects whose values are tensors. A candidate has a reply's, and `targets` may be a list of such objects.
REQUEST_SECTIONS = ("inputs", "targets", "grad_outputs", "weights")
REPLY_SECTIONS = ("outputs", "grads", "hessians")

MAX_RANK = 32
# An empty tensor costs no bytes to send, yet a result can have an element for each of its rows.
MAX_EMPTY_EXTENT = 1 << 24
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_INDEXED_HINT = "; use Array.from in JavaScript, or .to_numpy().tolist() in pandas"
_BASE64 = re.compile(r"(?=.*[A-Z])([\w+/]{2}[\w+/=]{2})+")
_EXACT_INTEGERS = 2.0**53


@dataclass(slots=True)
class UntypedTensor:
    """Numbers with no declared type, held as float64 (or bool) until their role gives them one."""

    array: Array


WireTensor: TypeAlias = Array | UntypedTensor


class OverflowingLiteral(str):
    """A JSON number too large for float64, kept as text so that it cannot pass for infinity."""

    __slots__ = ()


def read_tensor(value: object, field: str) -> WireTensor:
    """Read a number, nested lists, a `{dtype, shape, data}` object or anything array-like."""
    if isinstance(value, UntypedTensor):
        return value
    if isinstance(value, list | tuple | int | float | OverflowingLiteral) or (
        isinstance(value, str) and value in _NON_FINITE
    ):
        return np.asarray(value) if isinstance(value, np.generic) else UntypedTensor(_read_nested(value, field))
    if isinstance(value, dict):
        return _read_object(value, field)
    if isinstance(value, range):
        return read_tensor(list(value), field)
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__") or isinstance(value, memoryview | Packed):
        return _read_array_like(value, field)
    raise DTypeError(f"{short(field)} is {_describe(value)}; send a number, nested lists or a tensor object", field)


def values(tensor: WireTensor) -> Array:
    return tensor.array if isinstance(tensor, UntypedTensor) else tensor


def convert(array: Array, dtype: np.dtype[Any], field: str) -> Array:
    """Change the element type. Floats may round; any other change of value is refused."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if dtype not in FLOATS:
            wrong = converted != array
            if array.dtype in FLOATS:
                wrong |= np.abs(array, dtype=np.float64) >= _EXACT_INTEGERS
        elif np.count_nonzero(wrong := np.isinf(converted)):
            wrong = wrong & np.isfinite(array)
        else:
            return converted
    if not np.count_nonzero(wrong):
        return converted
    place, value, index = first(wrong, array, field)
    if dtype in FLOATS:
        problem = f"overflows {NAMES[dtype]}; ask for a wider dtype"
    elif not float(value).is_integer():
        problem = "is not a whole number"
    elif dtype == np.int64 and array.dtype in FLOATS:
        problem = "is too large to be exact; declare the tensor as int64"
    else:
        problem = f"does not fit {NAMES[dtype]}"
    raise InvalidError(f"{place} is {value}, which {problem}", field, "out_of_range", index)


def first(wrong: Array, array: Array, field: str) -> tuple[str, int | float, tuple[int, ...]]:
    """The first marked element: its name, as in `target[1]`, its value and its index."""
    offset = int(np.argmax(wrong))
    value = float(array.flat[offset]) if array.dtype in FLOATS else int(array.flat[offset])
    return position(field, offset, array.shape), value, tuple(map(int, np.unravel_index(offset, array.shape)))


def position(field: str, index: int, shape: tuple[int, ...]) -> str:
    return short(field) + "".join(f"[{step}]" for step in np.unravel_index(index, shape))


def short(field: str) -> str:
    return clip(field.removeprefix("inputs."))


def read_shape(shape: object, field: str) -> tuple[int, ...]:
    if not isinstance(shape, list | tuple) or not all(_is_size(size) for size in shape):
        raise InvalidError(f"the shape of {short(field)} must be a list of whole numbers, 0 or more", field, "shape")
    if len(shape) > MAX_RANK:
        raise InvalidError(f"{short(field)} has {len(shape)} axes; the most is {MAX_RANK}", field, "shape")
    if 0 in shape and math.prod(size or 1 for size in shape) > MAX_EMPTY_EXTENT:
        raise LimitError(f"{short(field)} is empty, but its other axes span over {MAX_EMPTY_EXTENT} elements", field)
    return tuple(map(int, shape))


def _is_size(size: object) -> bool:
    return (type(size) is int or (type(size) is float and size.is_integer())) and 0 <= size < 2**62


def _read_array_like(value: Any, field: str) -> WireTensor:
    if type(value) is not np.ndarray:
        if np.ma.is_masked(value):
            raise DTypeError(f"{short(field)} has masked elements; fill them first", field)
        if hasattr(type(value), "detach"):
            value = _from_torch(value, field)
        elif hasattr(type(value), "isna") and hasattr(value, "to_numpy"):
            value = _from_pandas(value, field)
        elif isinstance(nulls := getattr(value, "null_count", 0), int) and nulls:  # Arrow would make them NaN
            raise DTypeError(f"{short(field)} has {nulls} missing values; fill or drop them first", field)
    array = np.asarray(value)
    if array.dtype == object and array.ndim and array.size:  # such as a nullable frame's values, or a column of vectors
        return UntypedTensor(_read_nested(array.tolist(), field))
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    if array.dtype not in NAMES and array.dtype.kind == "u":
        array = convert(array, DTYPES["int64"], field)
    if array.dtype not in NAMES:
        raise DTypeError(f"{short(field)} has dtype {clip(array.dtype)}; use one of {', '.join(DTYPES)}", field)
    read_shape(array.shape, field)
    return array


def _from_torch(tensor: Any, field: str) -> Any:
    try:
        if str(tensor.dtype) == "torch.bfloat16":  # torch will not hand this type to numpy
            bits = tensor.detach().resolve_neg().view(sys.modules["torch"].int16)
            return bits.numpy(force=True).view(DTYPES["bfloat16"])
        return tensor.numpy(force=True) if "torch" in str(tensor.dtype) else tensor.detach().cpu()
    except (TypeError, RuntimeError) as error:
        raise DTypeError(f"{short(field)} cannot be read as an array: {clip(error, 150)}", field) from None


def _from_pandas(labelled: Any, field: str) -> Any:
    """A frame of nullable columns, or of booleans beside numbers, would otherwise become Python objects."""
    columns = list(labelled.dtypes) if labelled.ndim == 2 else [labelled.dtype]
    stored = [getattr(each, "numpy_dtype", each) for each in columns]
    if not stored or not all(isinstance(each, np.dtype) and each.kind in "biuf" for each in stored):
        return labelled
    nullable = np.array([not isinstance(each, np.dtype) for each in columns])  # in other columns NaN is a number
    if nullable.any() and (missing := np.asarray(labelled.isna()) & nullable).any():
        place = position(field, int(np.argmax(missing)), missing.shape)
        raise DTypeError(f"{place} is missing (NA); fill or drop it first", field)
    return labelled.to_numpy(np.result_type(*stored))


def _read_object(value: dict[Any, Any], field: str) -> Array:
    if value.keys() != {"dtype", "shape", "data"}:
        hint = _INDEXED_HINT if _has_indices(value) else ""
        raise DTypeError(f"{short(field)} must have exactly the keys dtype, shape and data{hint}", field)
    name, data = value["dtype"], value["data"]
    if isinstance(name, list) and len(name) == 1:  # R writes a scalar as a list of one
        name = name[0]
    if not isinstance(name, str) or name not in DTYPES:
        raise DTypeError(f"{short(field)} has the unknown dtype {clip(name)}; {suggest(name, DTYPES)}", field)
    dtype, shape = DTYPES[name], read_shape(value["shape"], field)
    if isinstance(data, dict | str) and data not in tuple(_NON_FINITE):
        hint = _INDEXED_HINT if isinstance(data, dict) else ""
        raise DTypeError(f"the data of {short(field)} is {_describe(data)}, not a list{hint}", field)
    array = data.array if isinstance(data, UntypedTensor) else _read_nested(data, field, exact=dtype == np.int64)
    if array.dtype == np.bool_ and dtype != np.bool_:
        raise DTypeError(f"{short(field)} is declared {name}, but holds true and false", field)
    if array.size != math.prod(shape) or (array.ndim > 1 and array.size and array.shape != shape):
        raise InvalidError(
            f"{short(field)} has shape {list(shape)}, but its data has {list(array.shape)}", field, "shape"
        )
    return convert(array.reshape(shape), dtype, field)


def _has_indices(value: dict[Any, Any]) -> bool:
    return "0" in value or any(isinstance(column, dict) for column in value.values())


def _read_nested(value: object, field: str, *, exact: bool = False) -> Array:
    shape, leaves = _flatten(value, field)
    kinds = set(map(type, leaves))
    if kinds == {bool}:
        return np.array(leaves, np.bool_).reshape(shape)
    if not kinds <= {int, float}:
        leaves = [_NON_FINITE.get(leaf, leaf) if type(leaf) is str else leaf for leaf in leaves]
        for index, leaf in enumerate(leaves):
            if type(leaf) not in (int, float):
                raise _not_a_number(leaf, position(field, index, shape), field)
    try:
        return np.array(leaves, np.int64 if exact and kinds == {int} else np.float64).reshape(shape)
    except OverflowError:
        place = position(field, max(range(len(leaves)), key=lambda index: abs(leaves[index])), shape)
        raise InvalidError(f"{place} is too large for its type", field, "out_of_range") from None


def _flatten(value: object, field: str) -> tuple[tuple[int, ...], list[Any]]:
    """The shape and the elements of nested lists, read a level at a time so that depth costs no recursion."""
    shape: tuple[int, ...] = ()
    level: list[Any] = [value]
    while level:
        if any(hasattr(kind, "tolist") for kind in set(map(type, level))):
            level = [item.tolist() if hasattr(item, "tolist") else item for item in level]
        if not isinstance(level[0], list | tuple):
            break
        if len(shape) == MAX_RANK:
            raise InvalidError(f"{short(field)} is nested over {MAX_RANK} deep", field, "shape")
        length = len(level[0])
        for index, row in enumerate(level):
            if not isinstance(row, list | tuple) or len(row) != length:
                place = position(field, index, shape)
                raise InvalidError(f"{place} is not a list of {length}, as the rows before it are", field, "shape")
        shape, level = (*shape, length), list(chain.from_iterable(level))
    return shape, level


def _not_a_number(leaf: object, place: str, field: str) -> Exception:
    if isinstance(leaf, list | tuple):
        return InvalidError(f"{place} is a list, but its neighbours are numbers", field, "shape")
    if isinstance(leaf, OverflowingLiteral):
        return InvalidError(f"{place} is {clip(leaf)}, which overflows float64", field, "out_of_range")
    if isinstance(leaf, dict):
        return DTypeError(f"{place} is an object, not a number{_INDEXED_HINT}", field)
    hint = '; write non-finite ones as "NaN", "Infinity" or "-Infinity"' if leaf is None or type(leaf) is str else ""
    return DTypeError(f"{place} is {_describe(leaf)}, not a number{hint}", field)


def _describe(value: object) -> str:
    if value is None:
        return "null"
    if isinstance(value, str):
        base64 = " (Go writes []uint8 as base64; use []int)" if _BASE64.fullmatch(value[-64:]) else ""
        return f"the text {clip(value, 20)!r}{base64}"
    if isinstance(value, dict):
        return "an object"
    return str(value).lower() if isinstance(value, bool) else f"of type {type(value).__name__}"
