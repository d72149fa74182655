"""Shape signatures, such as `"input: N C *D, target: N *D, weight: C"`.

    N      one axis; a name has one size throughout. The letters mean nothing.
    1      an axis of that size
    *D     any number of axes. In `*A C *B` the loss's axis option says where C is.
    ~ ...  broadcasts to the pattern, as weights do
    & ...  broadcasts together with the other `&` inputs, as frameworks do; the pattern describes the result

An input that a signature does not list may not be given with it.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import zip_longest
from typing import NamedTuple, TypeAlias

from lossd_client.errors import InvalidError

Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """How the shapes of one call fit a signature."""

    sizes: dict[str, Shape]  # by name: one size for `N`, any number for `*D`
    axes: dict[str, tuple[str | None, ...]]  # by input: the name of each axis, None where it is broadcast
    row_axes: dict[str, int]  # the inputs that have a row axis, and where
    class_axes: dict[str, int]  # the same for the class axis
    rows: int
    classes: int  # 1 where there is no class axis
    elements: int  # of the largest input, after broadcasting
    broadcast: tuple[str, ...]  # `&` inputs, if their shapes differ

    def __getitem__(self, name: str) -> int:
        """The size of an axis, or the product of a group's sizes; 1 for a name that the signature lacks."""
        return math.prod(self.sizes.get(name, ()))


class AxisNames(NamedTuple):
    """The names of a loss's special axes in its signatures."""

    rows: str | None
    classes: str | None
    placed: tuple[str, int] | None  # the name and value of the option that says where the class axis is


class _MismatchError(Exception):
    """Takes the name of an input, and the shape that it should have."""


@lru_cache(maxsize=1024)
def fit(signatures: tuple[str, ...], shapes: tuple[tuple[str, Shape], ...], names: AxisNames) -> Layout:
    """Fit the first signature that will."""
    given, misses = dict(shapes), []
    for signature in signatures:
        try:
            return _fit(_parse(signature), given, names)
        except _MismatchError as miss:
            misses.append(miss.args)  # not the exception, whose traceback would keep the caller's tensors alive
    name = max((name for name, _ in misses), key=list(given).index)
    wanted = " or ".join(dict.fromkeys(wanted for other, wanted in misses if other == name))
    lead = next(iter(given))
    beside = "" if name == lead else f" beside {lead} of shape {list(given[lead])}"
    columns = (each for each, shape in shapes if len(shape) == 2 and shape[1] == 1)
    cure = next((each for each in columns if _fits(signatures, given | {each: given[each][:1]}, names)), None)
    message = f"{name} has shape {list(given[name])}, but{beside} it must be {wanted}"
    raise InvalidError(f"{message}; flatten {cure}" if cure else message, f"inputs.{name}", "shape")


def _fits(signatures: tuple[str, ...], given: dict[str, Shape], names: AxisNames) -> bool:
    for signature in signatures:
        with suppress(_MismatchError, InvalidError):
            _fit(_parse(signature), given, names)
            return True
    return False


def check_axis(name: str, axis: int, rank: int) -> int:
    """The axis, counted from the front."""
    if not -rank <= axis < rank:
        raise InvalidError(f"{name} is {axis}, but the tensor has {rank} axes", f"params.{name}", "param")
    return axis % rank


def broadcast_shape(shapes: Mapping[str, Shape]) -> Shape:
    common: Shape = ()
    for name, shape in shapes.items():
        pairs = list(zip_longest(reversed(common), reversed(shape), fillvalue=1))
        if any(1 not in pair and pair[0] != pair[1] for pair in pairs):
            message = f"{name} has shape {list(shape)}, which does not broadcast with {list(common)}"
            raise InvalidError(message, f"inputs.{name}", "shape")
        common = tuple(left if right == 1 else right for left, right in reversed(pairs))
    return common


def named_axes(signature: str, name: str) -> list[str | None]:
    """The parts of an input's pattern: the name of a single axis, or None for a group or a fixed size."""
    _, tokens = _parse(signature).get(name, ("", []))
    return [None if token.isdigit() or token.startswith("*") else token for token in tokens]


@cache
def _parse(signature: str) -> dict[str, tuple[str, list[str]]]:
    patterns = {}
    for part in signature.split(","):
        name, pattern = map(str.strip, part.split(":"))
        patterns[name] = (pattern[:1] if pattern[:1] in "~&" else "", pattern.lstrip("~&").split())
    return patterns


def _fit(patterns: dict[str, tuple[str, list[str]]], given: dict[str, Shape], names: AxisNames) -> Layout:
    if unlisted := next((name for name in given if name not in patterns), None):
        raise _MismatchError(unlisted, "left out")
    joined = {name: shape for name, shape in given.items() if patterns[name][0] == "&"}
    common = broadcast_shape(joined)
    sizes: dict[str, Shape] = {}
    axes: dict[str, tuple[str | None, ...]] = {}
    full: dict[str, Shape] = {}
    for name, (mode, tokens) in patterns.items():
        if name not in given:
            continue
        if mode != "~" and not _bind(tokens, common if mode == "&" else given[name], sizes, names.placed):
            raise _MismatchError(name, _show(tokens, sizes))
        labelled = [(_label(token, index), size) for token in tokens for index, size in enumerate(_sizes(token, sizes))]
        shape, full[name] = given[name], tuple(size for _, size in labelled)
        aligned = labelled[max(len(labelled) - len(shape), 0) :]
        if len(aligned) < len(shape) or any(
            own not in (1, size) for own, (_, size) in zip(shape, aligned, strict=True)
        ):
            raise _MismatchError(name, f"broadcastable to {_show(tokens, sizes)}")
        axes[name] = tuple(label if own == size else None for own, (label, size) in zip(shape, aligned, strict=True))

    lead = next(iter(axes))
    # In `*S D`, an empty `*S` leaves no rows: D is not to be split.
    has_first = any(_sizes(token, sizes) for token in patterns[lead][1][:1])
    row = names.rows if names.rows in sizes else next(iter(axes[lead]), None) if has_first else None
    if row == names.classes or len(given[lead]) < len(full[lead]):
        row = None
    row_axes, class_axes = (
        {name: labels.index(label) for name, labels in axes.items() if label and label in labels}
        for label in (row, names.classes)
    )
    rows = next((given[name][index] for name, index in row_axes.items()), 1)
    elements = max(math.prod(size or 1 for size in shape) for shape in full.values())
    classes = math.prod(sizes.get(names.classes or "", ()))
    broadcast = tuple(joined) if len(set(joined.values())) > 1 else ()
    return Layout(sizes, axes, row_axes, class_axes, rows, classes, elements, broadcast)


def _bind(tokens: list[str], shape: Shape, sizes: dict[str, Shape], axis: tuple[str, int] | None) -> bool:
    lengths = {token: len(known) for token in tokens if (known := sizes.get(token.lstrip("*"))) is not None}
    free = [token for token in tokens if token.startswith("*") and token not in lengths]
    if len(free) == 2 and axis and shape:
        lengths[free.pop(0)] = check_axis(*axis, len(shape))
    if free:
        lengths[free[0]] = max(len(shape) - sum(lengths.get(token, 1) for token in tokens if token != free[0]), 0)
    if sum(lengths.get(token, 1) for token in tokens) != len(shape):
        return False
    found, start = dict(sizes), 0
    for token in tokens:
        part = shape[start : (start := start + lengths.get(token, 1))]
        if part != ((int(token),) if token.isdigit() else found.setdefault(token.lstrip("*"), part)):
            return False
    sizes.update(found)
    return True


def _sizes(token: str, sizes: dict[str, Shape]) -> Shape:
    return (int(token),) if token.isdigit() else sizes[token.lstrip("*")]


def _label(token: str, index: int) -> str | None:
    return None if token.isdigit() else f"{token[1:]}{index}" if token.startswith("*") else token


def _show(tokens: list[str], sizes: dict[str, Shape]) -> str:
    parts = (sizes.get(token.lstrip("*"), ["..." if token.startswith("*") else token]) for token in tokens)
    return f"[{', '.join(str(size) for part in parts for size in part)}]"
