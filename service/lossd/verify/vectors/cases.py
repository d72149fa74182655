"""Which vectors a loss gets. A case says what is special about one; those that do not suit the loss are left out."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Literal, TypeAlias

import numpy as np

from lossd.engine.requests import params_model
from lossd.spec import Content, Option, Params
from lossd.spec.declaration import Loss

EdgeCase: TypeAlias = Literal["extreme", "confident", "offset", "zeros", "masked", "saturated", "ties", "tiny", "huge"]

_SMALL = 0.01  # an option whose default is below this is an epsilon, or switched off
_IGNORED = 0.3
_MOST_PAIRED = 5  # options, beyond which their pairs are too many


@dataclass(frozen=True)
class Case:
    name: str
    rows: int = 5
    classes: int = 3
    length: int | None = None  # the size of the other named axes: features, frames or positions
    depth: int | None = None  # the size of one more axis
    params: Params = field(default_factory=dict)
    optional: tuple[str, ...] = ()  # the optional inputs that are given
    soft: bool = False  # probabilities in place of class ids, and fractions in place of 0 and 1
    ignored: float = 0  # the share of positions to ignore, where the loss can
    edge: EdgeCase | None = None
    upstream: bool = False
    gradient: bool = True
    target_gradient: bool = False
    large: bool = False
    strict: bool = False

    @property
    def longest(self) -> int:
        return max(self.rows, self.classes, self.length or 0, self.depth or 0)

    @property
    def seed(self) -> int:
        """From all but the names, so that a loss gets the same numbers whatever it calls its arguments."""
        traits = replace(self, name="", params={}, optional=())
        return zlib.crc32(repr((traits, [*self.params.values()], len(self.optional))).encode())

    @property
    def group(self) -> str:
        return "large" if self.large else "extreme" if self.edge in ("extreme", "confident") else "ordinary"


def cases(loss: Loss, dtype: np.dtype[Any]) -> Iterator[Case]:
    """The most telling first, among those that take much room."""
    every = [*_small_sizes(loss, dtype), *_values(loss), *_options(loss), *_pairs(loss), *_large_sizes(loss, dtype)]
    if loss.inputs[loss.prediction].role.content is Content.EMBEDDINGS:  # most libraries take them only as a matrix
        every = [replace(case, strict=True) if case.depth else case for case in every]
    every += (replace(case, strict=True) for case in _strict(loss))
    yield from every
    # A loss that takes logits only on request is two losses in one.
    for switch in loss.inputs[loss.prediction].role.when:
        if switch.value is True and not loss.params[switch.option].default:
            for case in (case for case in every if switch.option not in case.params):
                yield replace(case, name=f"{case.name}-{switch.option}", params={**case.params, switch.option: True})


def _small_sizes(loss: Loss, dtype: np.dtype[Any]) -> Iterator[Case]:
    mean, content = _mean(loss), loss.inputs[loss.prediction].role.content
    yield Case("small")
    yield Case("one-row", rows=1)
    yield Case("odd", rows=7, classes=13)
    yield Case("wide", rows=3, classes=131)
    # A running sum takes longer to stall in float16.
    yield Case("long", rows=37 if loss.coupling(defaults(loss)) else 4099 if dtype == np.float16 else 1031, params=mean)
    yield Case("more-axes", depth=6, params=mean)
    if content is Content.REAL:
        yield Case("column", rows=7, classes=1, depth=1)


def _large_sizes(loss: Loss, dtype: np.dtype[Any]) -> Iterator[Case]:
    """Sizes at and one off the powers of two at which kernels tile, chunk and narrow their indices."""
    mean, unreduced, coupled = _mean(loss), _unreduced(loss), loss.coupling(defaults(loss))

    def sized(axis: str, size: int, suffix: str = "", **traits: Any) -> Case:
        others = {"rows": 3 if size < 2**13 or coupled else 2, "params": mean if axis != "classes" else {}}
        return Case(f"{axis}-{size}{suffix}", **{**others, axis: size, "large": size > 2**14, **traits})

    yield from (sized("classes", 2**10 - 1), sized("classes", 2**12 + 1), sized("length", 2**8 + 1))
    yield sized("classes", 2**11, "-extreme", rows=4, edge="extreme")
    yield sized("classes", 2**10 + 1, "-soft-targets", soft=True)
    yield sized("classes", 2**8 + 1, "-unreduced", rows=2**5 + 1, params=unreduced, upstream=True, ignored=_IGNORED)
    # Masks are the rule before a softmax by itself, and rare before a loss.
    yield sized("classes", 2**12 + 3, "-masked", rows=2, edge="masked", upstream=True, strict=_is_loss(loss))
    yield sized("rows", 2**10, classes=8)
    yield sized("rows", 2**13 - 1, ignored=_IGNORED)
    if coupled:  # every row meets every other
        yield sized("rows", 2**9 - 1, large=True)
    yield sized("classes", 2**17 + 1, rows=3 if coupled else 1, gradient=dtype.itemsize > 2)
    yield sized("classes", 2**16 + 1, gradient=False)
    # The gradient of a softmax's plain sum is 0.
    yield sized("classes", 2**15 + 1, upstream=not _is_loss(loss))
    yield sized("rows", 2**16 + 1, classes=2, gradient=False)
    if unreduced and dtype.itemsize == 2:  # a mean of so many hides the last rows in its rounding
        yield sized("rows", 2**16 + 1, "-unreduced", classes=2, params=unreduced, gradient=False)
    yield sized("rows", 2**15 + 1, classes=2)
    yield sized("classes", 2**15, gradient=False)
    yield sized("length", 2**12 + 1)
    yield sized("depth", 2**15 - 1, classes=2, gradient=False)
    for name, traits in _each_alone(loss).items():
        yield sized("classes", 2**11 + 1, f"-{name}", **traits)
        yield sized("rows", 2**11 + 1, f"-{name}", classes=2, ignored=_IGNORED, **traits)
    for name, traits in _each_alone(loss).items():
        yield sized("classes", 2**15 + 1, f"-{name}", gradient=False, **traits)
    if not loss.class_axis:
        yield sized("rows", 2**18 + 1, classes=1, gradient=False)


def _is_loss(loss: Loss) -> bool:
    return loss.outputs[0] == "loss"


def _each_alone(loss: Loss) -> dict[str, dict[str, Any]]:
    """Each optional input and each real option, as the fields of a case."""
    # The smallest value, since a cap or a temperature divides.
    reals = sorted((each for each in option_values(loss) if isinstance(each[1], float)), key=lambda each: -each[1])
    values = dict(reals)
    inputs: dict[str, dict[str, Any]] = {name: {"optional": (name,)} for name in optional_inputs(loss)}
    return inputs | {name: {"params": {name: values[name]}} for name in loss.params if name in values}


def _values(loss: Loss) -> Iterator[Case]:
    for edge in ("offset", "zeros", "extreme", "confident"):
        yield Case(edge, rows=9, classes=5, edge=edge)
    for name, traits in _each_alone(loss).items():
        # Whether a gradient passes a floor of epsilon is a convention.
        yield Case(f"extreme-{name}", rows=9, classes=5, edge="extreme", gradient=name not in _epsilons(loss), **traits)
    if unreduced := _unreduced(loss):
        yield Case("extreme-unreduced", rows=9, classes=5, edge="extreme", params=unreduced)
        yield Case("confident-unreduced", rows=9, classes=5, edge="confident", params=unreduced)
        yield Case("upstream-unreduced", params=unreduced, upstream=True, ignored=_IGNORED)
    yield Case("upstream", upstream=True)
    yield Case("soft-targets", soft=True)
    if Option.IGNORE_INDEX in loss.option_names:
        yield Case("ignored", ignored=_IGNORED)
        yield Case("ignored-sequences", depth=6, ignored=_IGNORED)


def _pairs(loss: Loss) -> Iterator[Case]:
    """Options meet, and an implementation that lacks one of them skips the case that has them all."""
    alone = _each_alone(loss)
    for pair in combinations(alone, 2) if 2 < len(alone) <= _MOST_PAIRED else ():
        params = {name: value for each in pair for name, value in alone[each].get("params", {}).items()}
        optional = tuple(name for name in pair if name in loss.inputs)
        yield Case("-".join(pair), rows=7, classes=5, params=params, optional=optional, ignored=_IGNORED)


def _options(loss: Loss) -> Iterator[Case]:
    optional, numbers, marked = optional_inputs(loss), _numbers(loss), loss.option_names
    together = Case("every-option", rows=7, classes=5, params=numbers, optional=optional, ignored=_IGNORED)
    if numbers or optional:
        yield together
    for name, value in option_values(loss):
        case = Case(f"{name}={value}".lower(), params={name: value}, ignored=_IGNORED)
        if name in (loss.axis, marked.get(Option.AXIS)):
            yield replace(case, classes=case.rows)  # so that labels fit either axis
            continue
        yield case
        if name in numbers and value < 1 < loss.params[name].default:  # a power below 1 is infinitely steep at 0
            yield replace(case, name=f"confident-{case.name}", rows=9, classes=5, edge="confident")
        if name not in numbers and (numbers or optional):
            label = value if name == marked.get(Option.REDUCTION) else case.name
            yield replace(together, name=f"every-option-{label}", params={**numbers, name: value})
    for name in optional:
        yield Case(name, optional=(name,), ignored=_IGNORED)
        yield Case(f"{name}-soft-targets", optional=(name,), soft=True)


def _strict(loss: Loss) -> Iterator[Case]:
    """Matters of convention, and the rare inputs on which torch's own kernels fail."""
    unreduced = _unreduced(loss)
    exact = dict.fromkeys(_epsilons(loss), 0.0)
    yield Case("no-rows", rows=0)
    if Option.IGNORE_INDEX in loss.option_names:
        yield Case("all-ignored", ignored=1)
    yield Case("target-gradient", soft=True, target_gradient=True)
    yield Case("ties", params={**unreduced, **exact}, edge="ties")
    yield Case("masked-soft-targets", classes=5, params=unreduced, edge="masked", soft=True)
    for edge in ("masked", "saturated", "tiny", "huge"):
        yield Case(edge, classes=5, params=unreduced, edge=edge)


def _reduction(loss: Loss, value: str) -> Params:
    return {name: value} if (name := loss.option_names.get(Option.REDUCTION)) else {}


def _unreduced(loss: Loss) -> Params:
    return _reduction(loss, "none")


def _mean(loss: Loss) -> Params:
    """Some losses reduce only when asked to, and the faults of a mean need one."""
    return _reduction(loss, "mean") if loss.option(Option.REDUCTION, defaults(loss)) in ("none", "sum") else {}


def defaults(loss: Loss) -> dict[str, Any]:
    """The example gives the options that have none."""
    return {
        name: loss.example[name] if each.default is each.empty else each.default for name, each in loss.params.items()
    }


def optional_inputs(loss: Loss) -> tuple[str, ...]:
    return tuple(name for name, declared in loss.inputs.items() if not declared.required)


def _numbers(loss: Loss) -> dict[str, float]:
    """One other value for each option that is a real number by default."""
    numbers: dict[str, float] = {}
    for name, value in option_values(loss):
        if isinstance(value, float) and isinstance(loss.params[name].default, float | int):
            numbers.setdefault(name, value)
    return numbers


def _epsilons(loss: Loss) -> list[str]:
    return [name for name in _numbers(loss) if 0 < loss.params[name].default < _SMALL]


def option_values(loss: Loss) -> Iterator[tuple[str, Any]]:
    """For each option, values that differ visibly from its default."""
    marks = {name: option for option, name in loss.option_names.items()}
    for name, schema in params_model(loss).model_json_schema()["properties"].items():
        default, mark = schema.get("default", loss.example.get(name)), marks.get(name)
        branches = schema.get("anyOf", [schema])
        kinds = {branch.get("type") for branch in branches}
        values: list[Any] = []
        if mark is Option.OUTPUT_TYPE:
            continue
        if choices := [choice for branch in branches for choice in branch.get("enum", ())]:
            distinct = {str(choice).lower(): choice for choice in choices}
            values = [choice for text, choice in distinct.items() if text != str(default).lower()]
        elif "boolean" in kinds:
            values = [not default]
        elif mark is Option.AXIS or name == loss.axis:
            values = [0]
        elif mark in (Option.IGNORE_INDEX, Option.BLANK):
            values = [2]
        elif mark is Option.LABEL_SMOOTHING:
            values = [0.4]  # less would hide in bfloat16's rounding
        elif "number" in kinds:
            values = _other_numbers(default, loss.example.get(name))
        elif "integer" in kinds:
            values = [2 * (default or 1) + 1]
        yield from ((name, value) for value in dict.fromkeys(values) if value != default)


def _other_numbers(default: float | None, example: object) -> list[float]:
    usual = [float(example)] if isinstance(example, float | int) else []
    if default is None:
        return [0.1, 3.0, *usual]
    if abs(default) <= _SMALL:
        return [0.1, *usual]
    if isinstance(default, int):  # such as the order of a norm, which few libraries take as a fraction
        return [default + 1.0, 1.0]
    return [round(0.6 * default, 6), *([default + 1.0, 0.5] if default > 1 else []), *usual]
