"""Cells that hold lists, declared by the file or printed by Python, JSON or numpy."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lossd.files.arrow import matches, may_contain, plain, select, to_numpy
from lossd.files.blocks import ArrowArray
from lossd.files.cells import SPACES
from lossd_client.wire.dtypes import Array
from lossd_client.wire.tensors import MAX_RANK

_SAMPLE = 100


@dataclass(frozen=True)
class Unnested:
    lengths: list[Array]  # of the lists at each level, from the outside in; -1 where there is no list
    leaves: ArrowArray

    def commonest_shape(self) -> tuple[int, ...]:
        """So that one odd row is the one reported. Empty lists have no say, and where there is none it is 0."""
        counts = (Counter(level[level > 0][:_SAMPLE].tolist()).most_common(1) for level in self.lengths)
        return tuple(each[0][0] if each else 0 for each in counts)

    def rows(self, values: Array, bad: Array, shape: tuple[int, ...], *, ragged: bool) -> tuple[Array, Array]:
        """The leaves' `values` by row, and a mask of the rows that have a `bad` leaf or another shape."""
        outer = self.lengths[0]
        if all((level == size).all() for level, size in zip(self.lengths, shape, strict=True)) and not bad.any():
            return values.reshape(len(outer), *shape), np.zeros(len(outer), np.bool_)
        marked, owners = np.zeros(len(outer), np.bool_), np.arange(len(outer))
        for depth, (level, size) in enumerate(zip(self.lengths, shape, strict=True)):
            marked[owners[level < 0 if ragged and not depth else level != size]] = True
            owners = np.repeat(owners, level.clip(0))
        marked[owners[bad]] = True
        kept = values[~marked[owners]].reshape(outer[~marked].sum(), *shape[1:])
        if ragged:
            pieces = np.split(kept, np.where(marked, 0, outer).cumsum()[:-1])
            return np.fromiter(pieces, object, len(pieces)), marked
        dense = np.zeros((len(outer), *shape), values.dtype)
        dense[~marked] = kept.reshape((~marked).sum(), *shape)
        return dense, marked


def printed_depth(texts: ArrowArray) -> int | None:
    """How deeply most of the first cells nest their brackets, or None if all are blank."""
    first = texts[:_SAMPLE] if matches(texts[:1], r"\S").all() else select(texts, matches(texts, r"\S"))[:_SAMPLE]
    cells = pc.utf8_slice_codeunits(first, 0, 200).drop_null().to_pylist()
    openings = (re.split(r"[^\s\[]", cell, maxsplit=1)[0] for cell in cells if cell.strip())
    depths = Counter(min(opening.count("["), MAX_RANK) for opening in openings if opening != "[" or "[]" not in cells)
    return depths.most_common(1)[0][0] if depths else (1 if "[]" in cells else None)


def unnest(cells: ArrowArray) -> Unnested:
    lengths = []
    while hasattr(cells.type, "value_type"):
        lengths.append(np.where(to_numpy(cells.is_null()), -1, to_numpy(pc.list_value_length(cells))))
        cells = plain(cells.flatten())
    return Unnested(lengths, cells)


def unnest_printed(texts: ArrowArray, depth: int) -> Unnested:
    """A bracket out of place ends up in a leaf, which is then no number."""
    texts = pc.utf8_trim(texts, SPACES)
    is_empty = matches(texts, r"^\[\s*\]$")
    is_list = to_numpy(pc.starts_with(texts, "[")) & to_numpy(pc.ends_with(texts, "]")) & ~is_empty
    texts, lengths = _inside(select(texts, is_list)), []
    for level in range(depth - 1, 0, -1):
        is_nested = to_numpy(pc.starts_with(texts, "[")) & to_numpy(pc.ends_with(texts, "]"))
        between = rf"(?:\s*\]){{{level}}}\s*,?\s*(?:\[\s*){{{level}}}"
        marked = pc.replace_substring_regex(select(texts, is_nested), between, "]" * level + "\x1f" + "[" * level)
        parts = pc.split_pattern(marked, "\x1f")
        lengths.append(_spread(to_numpy(pc.list_value_length(parts)), is_nested))
        texts = _inside(parts.flatten())
    parts = pc.split_pattern(texts, ",") if may_contain(texts, b",") else pc.ascii_split_whitespace(texts)
    lengths.append(to_numpy(pc.list_value_length(parts)))
    lengths[0] = np.where(is_empty, 0, _spread(lengths[0], is_list))
    return Unnested(lengths, pc.ascii_trim(parts.flatten(), " \t\r\n'\""))


def _inside(texts: ArrowArray) -> ArrowArray:
    inner = pc.binary_slice(texts.view(pa.binary()), 1, -1).view(pa.string())
    return pc.ascii_trim_whitespace(inner)


def _spread(lengths: Array, present: Array) -> Array:
    spread = np.full(len(present), -1)
    spread[present] = lengths
    return spread
