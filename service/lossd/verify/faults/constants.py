"""The right result times, or plus, a number that has a meaning."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from lossd.spec import Content, Kind
from lossd.verify.edits.steps import LARGEST_EPSILON
from lossd.verify.faults.registry import Scope, fault
from lossd.verify.reference import Reference
from lossd.verify.variants import Variant


class _Constant(NamedTuple):
    value: float
    name: str
    rare: bool = False
    also: str = ""  # its other meanings on this input

    @property
    def shown(self) -> str:
        also = f", which here is also {self.also}" if self.also else ""
        return self.name if self.name == f"{self.value:g}" else f"{self.name} ({self.value:.6g}{also})"


_FACTORS = (
    *(_Constant(number, str(number), number != 4) for number in (3, 4, 8, 10, 100, 255, 1000)),
    _Constant(math.log(2), "ln 2"),
    _Constant(math.log(10), "ln 10"),
    _Constant(1.5, "3/2", True),
    _Constant(math.sqrt(2), "the square root of 2", True),
    _Constant(math.pi, "pi", True),
)
_OFFSETS = (
    _Constant(1, "1"),
    _Constant(math.log(2), "ln 2"),
    _Constant(math.log(2 * math.pi) / 2, "ln(2 pi) / 2"),
    _Constant(math.log(2 * math.pi), "ln(2 pi)", True),
    _Constant(0.5, "1/2", True),
    _Constant(2, "2", True),
)


@fault(
    "constant-factor",
    scope=Scope.GENERAL,
    rarity=1,
    fix="Look for this factor in your formula or its normalisation: it is missing, or there once too often.",
)
def constant_factor(reference: Reference) -> Iterator[Variant]:
    """The result is a plain multiple of the right one."""
    options, sizes = list(_options(reference)), list(_sizes(reference))
    constants = [
        *options,
        *(_Constant(value**2, f"{name} squared") for value, name, *_ in options),
        *sizes,
        *_FACTORS,
        *(_Constant(1 - value, f"1 - {name}", True) for value, name, *_ in options),
        *(_Constant(value / (value - 1), f"n / (n - 1), where n is {name}", True) for value, name, *_ in sizes),
        *(_Constant(math.sqrt(value), f"the square root of {name}", True) for value, name, *_ in (*options, *sizes)),
    ]
    if (divisor := float(reference.right.divisor())) > 1:
        ratio = "the ratio of {} to what the mean divides by".format
        constants += [_Constant(n / divisor, ratio(name), also=also and ratio(also)) for n, name, _, also in sizes]
    yield Variant("-1", factor=-1, explanation="This is the right result with the wrong sign.")
    for constant in constants:
        value, name, rare, _ = constant
        if value > 0 and value != 1:
            for factor, verb in ((value, "times"), (1 / value, "divided by")):
                explanation = f"This is the right result {verb} {constant.shown}."
                yield Variant(f"{verb} {name}", factor=factor, explanation=explanation, rare=rare)


@fault(
    "constant-offset",
    scope=Scope.GENERAL,
    rarity=1,
    fix="One side has a constant term that the other lacks. It leaves the gradient alone, so add it or allow for it.",
)
def constant_offset(reference: Reference) -> Iterator[Variant]:
    """The result is the right one plus a plain constant."""
    right, sizes = reference.right, list(_sizes(reference))
    constants = [*_OFFSETS, *_options(reference), *(_Constant(math.log(n), f"ln of {name}") for n, name, *_ in sizes)]
    # A constant in each term adds up under a sum, and one in each element under any reduction.
    repeats = {1.0: ""}
    if right.reduction == "sum":
        repeats = {float(right.values.numel()): ", for each term"} | repeats
    elements = reference.inputs[reference.prediction].numel()
    repeats.setdefault(elements / (1 if right.reduction == "sum" else right.values.numel()), ", for each element")
    for position, (times, where) in enumerate(repeats.items()):
        for constant in constants:
            value, name, rare, _ = constant
            for sign, verb in ((1, "plus"), (-1, "minus")):
                explanation = f"This is the right result {verb} {constant.shown}{where}."
                offset, is_rare = sign * value * times, rare or position > 0
                yield Variant(f"{verb} {name}{where}", offset=offset, explanation=explanation, rare=is_rare)


def _options(reference: Reference) -> Iterator[_Constant]:
    for name, value in reference.params.items():
        if isinstance(value, float) and 0 < value < 1e100:
            yield _Constant(value, name, value < LARGEST_EPSILON)


def _sizes(reference: Reference) -> Iterator[_Constant]:
    """Each number once, under the first of its meanings."""
    right, layout, inputs = reference.right, reference.call.layout, reference.inputs
    sizes: list[tuple[float, str]] = [
        (layout.rows, "the number of rows"),
        (layout.classes, "the number of classes or features"),
    ]
    sizes += [(right.values.numel(), "the number of terms"), (float(right.total_weight()), "the terms' total weight")]
    for name, tensor in inputs.items():
        sizes += [(size, f"the size of axis {axis} of {name}") for axis, size in enumerate(tensor.shape)]
        sizes += [(tensor.numel(), f"the number of elements in {name}")]
        sizes += [(tensor.shape[start:].numel(), f"the size of {name} from axis {start} on") for start in (1, 2)]
    counts: list[tuple[float, str]] = [(int((right.values != 0).sum()), "the number of terms that are not 0")]
    summed = reference.holding(Content.MASK, Content.WEIGHTS, Content.INPUT_LENGTHS, Content.TARGET_LENGTHS)
    summed += [name for name in reference.holding(Content.PROBABILITIES) if name in reference.named(Kind.TARGET)]
    counts += [(float(inputs[name].sum()), f"the sum of {name}") for name in summed]
    first_names = dict(reversed(sizes + counts))
    for size, name in sizes + counts:
        if 1 < size < math.inf and first_names[size] == name:
            # A count that happens to equal a size may well be the one that was meant.
            yield _Constant(size, name, also=" and ".join(it for count, it in counts if count == size and it != name))
