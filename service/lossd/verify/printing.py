"""Numbers copied from a log: how many digits they show, and so how much their rounding can hide."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lossd_client.wire.dtypes import Array

_SAMPLE = 4096
_FEWEST_DIGITS, _FEWEST_INPUT_DECIMALS, _SEVERAL = 3, 3, 2
_FLOAT32_DIGITS, _FLOAT64_DIGITS = 9, 15  # enough for any float32; as many as any float64 holds
_SCIENTIFIC_FROM, _SCIENTIFIC_BELOW = 1e5, 1e-3


@dataclass(frozen=True)
class Printing:
    """Half a unit of the last printed digit, for each element. A tensor that is absent is exact."""

    candidate: Mapping[str, Tensor] = field(default_factory=dict)  # by dotted path
    inputs: Mapping[str, Tensor] = field(default_factory=dict)


class _Spelling(NamedTuple):
    value: float
    digits: int  # significant ones
    decimals: int


def half_unit(array: Array, decimals: int) -> Array:
    return np.full(array.shape, 0.5 * 10.0**-decimals)


def guess_candidate(bare: Mapping[str, Array]) -> dict[str, Array]:
    """Half a last digit for those of a candidate's bare tensors that may be rounded prints."""
    spellings = {path: _spellings(array) for path, array in bare.items()}
    digits = {path: max((each.digits for each in found), default=0) for path, found in spellings.items()}
    printed = [path for path in bare if _FEWEST_DIGITS <= digits[path] <= _FLOAT64_DIGITS]
    if not printed:
        return {}
    # 2.5 beside 0.1234 was printed as 2.5000.
    decimals = max(each.decimals for path in printed for each in spellings[path])
    short = {path: half_unit(bare[path], decimals) for path in bare if digits[path] < _FEWEST_DIGITS}
    return short | {path: _half_digits(bare[path], spellings[path]) for path in printed}


def guess_input(array: Array) -> Array | None:
    """Half a last digit, if several elements show the same three or more decimals."""
    found = _spellings(array)
    if not found or max(each.digits for each in found) > _FLOAT64_DIGITS:
        return None
    decimals, digits = max(each.decimals for each in found), max(each.digits for each in found)
    fixed = sum(each.decimals == decimals for each in found) >= _SEVERAL
    scientific = digits > _FEWEST_INPUT_DECIMALS and sum(each.digits == digits for each in found) >= _SEVERAL
    if decimals < _FEWEST_INPUT_DECIMALS or not (fixed or (scientific and _spans_magnitudes(found))):
        return None
    return _half_digits(array, found) if _spans_magnitudes(found) else half_unit(array, decimals)


def is_widened_float32(bare: Mapping[str, Array]) -> bool:
    """Whether there are long numbers, and all are exactly float32 values, as `tolist` and `item` give them."""
    long = [each.value for array in bare.values() for each in _spellings(array) if each.digits > _FLOAT32_DIGITS]
    return bool(long) and all(_nearest_float32(value) == value for value in long)


def may_be_printed_float32(bare: Mapping[str, Array]) -> bool:
    return all(
        each.digits <= _FLOAT32_DIGITS and abs(_nearest_float32(each.value) - each.value) <= 0.5 * 10.0**-each.decimals
        for array in bare.values()
        for each in _spellings(array)
    )


def _nearest_float32(value: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(value))


def _spellings(array: Array) -> list[_Spelling]:
    """The shortest decimals that stand for a sample of the numbers."""
    numbers = array[np.isfinite(array) & (array != 0)].astype(np.float64)
    sample = numbers[:: len(numbers) // _SAMPLE + 1].tolist()
    parts = (Decimal(repr(value)).normalize().as_tuple() for value in sample)
    return [_Spelling(value, len(part.digits), -int(part.exponent)) for value, part in zip(sample, parts, strict=True)]


def _spans_magnitudes(found: list[_Spelling]) -> bool:
    """Whether torch or numpy would have printed these in scientific notation."""
    sizes = [abs(each.value) for each in found]
    return min(sizes) < _SCIENTIFIC_BELOW * max(*sizes, 1) or max(sizes) >= _SCIENTIFIC_FROM


def _half_digits(array: Array, found: list[_Spelling]) -> Array:
    """The larger under two readings: a fixed number of decimals, and a fixed number of significant digits."""
    decimals, digits = max(each.decimals for each in found), max(each.digits for each in found)
    sizes = np.nan_to_num(np.abs(array), posinf=0)
    with np.errstate(divide="ignore"):
        half = np.maximum(half_unit(array, decimals), 0.5 * 10 ** (np.floor(np.log10(sizes)) + 1 - digits))
    return np.asarray(np.where(sizes < _SCIENTIFIC_FROM, np.minimum(half, 0.5), half))
