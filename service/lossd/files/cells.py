"""What single cells mean: numbers as people write them, class names, groups and keys."""

import re
from contextlib import suppress
from decimal import Decimal, InvalidOperation

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lossd.files.arrow import matches, may_contain, plain, select, to_numpy
from lossd.files.blocks import ArrowArray
from lossd.files.columns import Column, tidy
from lossd_client.wire.dtypes import Array

SPACES = " \t\r\n\u00a0\u202f"
_NOT_FINITE = r"(?i)^[-+]?(inf(inity)?|nan)$"
_NUMBER = rf"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$|{_NOT_FINITE}"
_RESPELLINGS = {
    "\u2212": "-",
    "(?i)^true$": "1",
    "(?i)^false$": "0",
    r"^(?:np\.\w+\((.*)\)|['\"](.*)['\"])$": r"\1\2",  # as Python prints a list of numpy's scalars, or of strings
}
_SAMPLE = 2000
_HASHES = np.random.default_rng(0).integers(0, 1 << 64, (32, 256), np.uint64)  # by a byte's position and value


def parse_numbers(texts: ArrowArray, decimal_mark: str | None = ".") -> tuple[Array, Array]:
    """The values, and a mask of the cells that hold none."""
    if decimal_mark == ",":
        texts = pc.replace_substring(pc.replace_substring(texts, ".", "?"), ",", ".")
    parsed = _cast(texts)
    if parsed is None:
        parsed = _cast(texts := pc.utf8_trim(texts, SPACES))
    if parsed is not None:
        numbers, bad = to_numpy(parsed), to_numpy(parsed.is_null())
    else:
        numbers, bad = np.zeros(len(texts)), ~matches(texts, _NUMBER)
        numbers[~bad] = to_numpy(select(texts, ~bad).cast(pa.float64()))
        others = select(texts, bad)
        for pattern, replacement in _RESPELLINGS.items():
            others = pc.replace_substring_regex(others, pattern, replacement)
        if (readable := matches(others, _NUMBER)).any():
            places = np.flatnonzero(bad)[readable]
            numbers[places], bad[places] = parse_numbers(select(others, readable))
            finite = np.isfinite(numbers)
            finite[places] = True
            return numbers, bad | _overflowed(texts, finite)
    return numbers, bad | _overflowed(texts, np.isfinite(numbers))


def _cast(texts: ArrowArray) -> ArrowArray | None:
    """Arrow is slow to fail on many cells, so a few go first."""
    try:
        texts[:16].cast(pa.float64())
        return texts.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _overflowed(texts: ArrowArray, finite: Array) -> Array:
    """Arrow reads 1e999 as infinity."""
    marked = ~finite
    if marked.any():
        marked[marked] = ~matches(select(texts, marked), _NOT_FINITE)
    return marked


def find_decimal_mark(texts: ArrowArray) -> str | None:
    """12,5 proves the mark. 1,234 does not, as that could also be a thousand."""
    for start in range(0, len(texts) if may_contain(texts, b".,") else 0, _SAMPLE):
        sample = pc.utf8_trim(texts[start : start + _SAMPLE], SPACES)
        proves = ~matches(sample, r"^\D?[1-9]\d?\d?[.,]\d\d\d$")
        commas, points = (
            (proves & matches(sample, rf"^[-+\x{{2212}}]?\d*[{mark}]\d+([eE][-+]?\d+)?$")).sum() for mark in ",."
        )
        if commas or points:
            return "," if commas > points else "."
    return None


def distinct(cells: ArrowArray | Array) -> tuple[Array, list[str | None]]:
    """Each cell's place in a list of the different ones, which are tidy text, or None for a blank."""
    if isinstance(cells, np.ndarray):
        different, codes = np.unique(cells, return_inverse=True)
    else:
        encoded = plain(cells).dictionary_encode(null_encoding="encode")
        different, codes = encoded.dictionary, to_numpy(encoded.indices)
    names: dict[str | None, int] = {}
    places = [names.setdefault(name, len(names)) for name in _spell(different)]
    return np.array(places, np.intp)[codes].reshape(np.shape(codes)), list(names)


def _spell(cells: ArrowArray | Array) -> list[str | None]:
    if isinstance(cells, np.ndarray):
        spelt = (np.strings.decode(cells) if cells.dtype.kind == "S" else cells.astype(str)).tolist()
        blank = cells != cells
    elif pa.types.is_floating(cells.type):
        spelt, blank = to_numpy(cells).astype(str).tolist(), to_numpy(cells.is_null(nan_is_null=True))
    else:
        texts = cells.cast(pa.string())
        if pa.types.is_temporal(cells.type):
            texts = pc.replace_substring_regex(texts, r"\.0+(\D|$)", r"\1")
        spelt, blank = texts.to_pylist(), to_numpy(cells.is_null())
    # In `a, "b"` the quotes are not at the start of the cell, so the parser has left them.
    tidied = (
        None if is_blank else tidy(re.sub(r'^ +"(.*)" *$', r"\1", x)) for x, is_blank in zip(spelt, blank, strict=True)
    )
    return [name or None for name in tidied]


def class_ids(cells: ArrowArray | Array, column: Column) -> tuple[Array, Array]:
    """Each name's place among the classes, and a mask of the cells that name none."""
    codes, names = distinct(cells)
    known: dict[object, int | None] = {} if column.ignored is None else {Decimal(column.ignored): column.ignored}
    loose: dict[object, int | None] = {}
    for place, name in enumerate(column.classes):
        # Case and the spelling of a number matter only where they tell two classes apart.
        known[name], loose[meaning(name)] = place, None if meaning(name) in loose else place
    known |= loose
    ids = [None if name is None else known.get(name, known.get(meaning(name))) for name in names]
    return np.array([each or 0 for each in ids], np.int64)[codes], np.array([each is None for each in ids], bool)[codes]


def meaning(name: str) -> Decimal | tuple[str]:
    """Equal for `Cat` and `cat`, and for `1`, `1.0` and `True`."""
    if name.casefold() in ("false", "true"):
        return Decimal(name.casefold() == "true")
    with suppress(InvalidOperation):
        if "_" not in name and (number := Decimal(name.replace("\u2212", "-"))).is_finite():
            return number
    return (name.casefold(),)


def keys(cells: ArrowArray) -> ArrowArray:
    """Text by which rows are matched. 7 and 7.0 are one key, as pandas writes either, but 007 is another."""
    if pa.types.is_floating(cells.type):
        with suppress(pa.ArrowInvalid):
            cells = cells.cast(pa.int64())
    if pa.types.is_integer(cells.type):
        return cells.cast(pa.string())
    texts = pc.utf8_trim(cells.cast(pa.string()), SPACES)
    if not pc.all(pc.string_is_ascii(texts)).as_py():
        texts = pc.replace_substring(pc.utf8_normalize(texts, "NFC"), "\u00a0", " ")
    return pc.replace_substring_regex(texts, r"^(-?\d+)\.0+$", r"\1") if may_contain(texts, b".") else texts


def hashes(texts: ArrowArray) -> Array:
    """Arrow hashes only for its own use. Equal texts get equal numbers, and a null that of an empty text."""
    _, offsets, data = texts.buffers()
    ends = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset)
    positions = np.arange(ends[0], ends[-1], dtype=np.int32) - np.repeat(ends[:-1], np.diff(ends))
    terms = _HASHES[positions % len(_HASHES), np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]]]
    sums = np.diff(np.concatenate([np.zeros(1, np.uint64), terms.cumsum()])[ends - ends[0]])
    return np.asarray(sums ^ (sums >> 29))  # so that a sum of hashes tells 12 and 34 from 14 and 32
