"""Which vectors a loss gets. A plan says what is special about one; those that the loss refuses are left out."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from lossd.engine.requests import params_model
from lossd.losses.registry import Loss, Params
from lossd.verify.faults.registry import REGRESSIONS, SOFT_MARGIN, can_ignore
from lossd.verify.subject import family_of

Twist: TypeAlias = Literal["extreme", "offset", "zeros", "masked", "saturated", "ties", "tiny", "huge"]

_AXES = ("axis", "dim")
_SMALL = 0.01  # an option whose default is below this is an epsilon, or switched off


@dataclass(frozen=True)
class Plan:
    name: str
    rows: int = 5
    classes: int = 3
    depth: int | None = None  # the size of one more axis
    params: Params = field(default_factory=dict)
    optional: tuple[str, ...] = ()  # the optional inputs that are given
    soft: bool = False  # probabilities in place of class ids, and fractions in place of 0 and 1
    ignored: float = 0  # the share of positions to ignore
    twist: Twist | None = None
    upstream: bool = False
    every_gradient: bool = False  # by the targets too


def default_plans(loss: Loss, *, half: bool) -> Iterator[Plan]:
    """What any sound kernel gets right. `half` is for float16, where a running sum takes longer to stall."""
    family, ignores = family_of(loss), can_ignore(loss)
    share = 0.3 if ignores else 0
    unreduced = {"reduction": "none"} if "reduction" in loss.params else {}
    yield Plan("small")
    yield Plan("one-row", rows=1)
    yield Plan("odd", rows=7, classes=13)
    yield Plan("wide", rows=3, classes=131)
    yield Plan("long", rows=37 if loss.cost or loss.coupled else 4099 if half else 1031)
    yield Plan("more-axes", depth=6)
    if family in REGRESSIONS:
        yield Plan("column", rows=7, classes=1, depth=1)
    for twist in ("offset", "zeros", "extreme"):
        if (family, twist) != (SOFT_MARGIN, "extreme"):
            yield Plan(twist, rows=7, classes=5, twist=twist)
            yield Plan(f"{twist}-unreduced", rows=7, classes=5, twist=twist, params=unreduced)
    yield Plan("soft-targets", soft=True)
    if ignores:
        yield Plan("ignored", ignored=share)
        yield Plan("ignored-sequences", depth=6, ignored=share)

    # Some losses reduce only when asked to, and the faults of a mean need one.
    mean = {"reduction": "mean"} if "reduction" in loss.params and not _averages(loss) else {}
    if mean:
        yield Plan("long-mean", rows=37 if loss.cost or loss.coupled else 4099 if half else 1031, params=mean)
        yield Plan("more-axes-mean", depth=6, ignored=share, params=mean)
    options = list(_options(loss))
    for name, value in options:
        plan = Plan(f"{name}={value}".lower(), params={name: value})
        if name in _AXES:
            plan = replace(plan, classes=plan.rows)  # so that labels fit either axis
        yield replace(plan, ignored=share) if name.startswith("ignore") else plan
    optional = optional_inputs(loss)
    for name in optional:
        yield Plan(name, optional=(name,))
        yield Plan(f"{name}-soft-targets", optional=(name,), soft=True)
    numeric = {name: value for name, value in options if isinstance(value, float)}
    for reduction in [value for name, value in options if name == "reduction"] + [None]:
        params = numeric | ({"reduction": reduction} if reduction else {})
        name = f"every-option-{reduction}" if reduction else "every-option"
        yield Plan(name, rows=7, classes=5, params=params, optional=optional, ignored=share)
    yield Plan("upstream", upstream=True)
    yield Plan("upstream-unreduced", params=unreduced, upstream=True)


def strict_plans(loss: Loss) -> Iterator[Plan]:
    """Matters of convention, and the inputs on which torch's own kernels fail."""
    unreduced = {"reduction": "none"} if "reduction" in loss.params else {}
    exact = {name: 0.0 for name in ("eps", "epsilon") if name in loss.params}
    yield Plan("no-rows", rows=0)
    if can_ignore(loss):
        yield Plan("all-ignored", ignored=1)
    yield Plan("target-gradient", soft=True, every_gradient=True)
    yield Plan("ties", params=unreduced | exact, twist="ties")
    yield Plan("masked-soft-targets", classes=5, params=unreduced, twist="masked", soft=True)
    for twist in ("masked", "saturated", "tiny", "huge"):
        yield Plan(twist, classes=5, params=unreduced, twist=twist)
    yield Plan("extreme-strict", rows=7, classes=5, params=unreduced, twist="extreme")


def optional_inputs(loss: Loss) -> tuple[str, ...]:
    return tuple(name for name, declared in loss.inputs.items() if not declared.required)


def _averages(loss: Loss) -> bool:
    return loss.params["reduction"].default not in ("none", "sum")


def _options(loss: Loss) -> Iterator[tuple[str, Any]]:
    """For each parameter, values that differ visibly from its default."""
    for name, schema in params_model(loss).model_json_schema()["properties"].items():
        default = schema.get("default", loss.example.get(name))
        branches = schema.get("anyOf", [schema])
        kinds = {branch.get("type") for branch in branches}
        if name == "dtype":
            continue
        if choices := [choice for branch in branches for choice in branch.get("enum", ())]:
            distinct = {
                str(choice).lower(): choice for choice in choices if str(choice).lower() != str(default).lower()
            }
            yield from ((name, choice) for choice in distinct.values())
        elif "boolean" in kinds:
            yield name, not default
        elif name in _AXES:
            yield name, 0
        elif name.startswith(("ignore", "blank")):
            yield name, 2
        elif name in ("p", "norm_degree"):
            yield name, default + 1
        elif "number" in kinds:
            yield name, round(0.6 * default, 6) if abs(default or 0) > _SMALL else 0.1
