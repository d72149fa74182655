"""Which vectors a loss gets. A plan says what is special about one; those that the loss refuses are left out."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from lossd.engine.requests import params_model
from lossd.spec import Params
from lossd.spec.declaration import Loss
from lossd.verify.faults.registry import REGRESSIONS, SOFT_MARGIN, can_ignore
from lossd.verify.reference import LOGIT_SWITCHES, family_of

Twist: TypeAlias = Literal["extreme", "offset", "zeros", "masked", "saturated", "ties", "tiny", "huge"]

_AXES = ("axis", "dim")
_SMALL = 0.01  # an option whose default is below this is an epsilon, or switched off
_IGNORED = 0.3
# Ordinary plans that torch gets wrong or refuses, which makes them strict.
_BEYOND_TORCH = {SOFT_MARGIN: ("extreme", "extreme-unreduced"), "cosine_embedding_loss": ("more-axes",)}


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
    strict: bool = False


def plans(loss: Loss, *, half: bool) -> Iterator[Plan]:
    """`half` is for float16, where a running sum takes longer to stall."""
    beyond_torch = _BEYOND_TORCH.get(family_of(loss), ())
    ordinary = (*_size_plans(loss, half), *_value_plans(loss), *_option_plans(loss))
    every = [replace(plan, strict=plan.name in beyond_torch) for plan in ordinary]
    every += (replace(plan, strict=True) for plan in _strict_plans(loss))
    yield from every
    # A loss that takes logits only on request is two losses in one.
    for switch in LOGIT_SWITCHES:
        if switch in loss.params and not loss.params[switch].default:
            for plan in (plan for plan in every if switch not in plan.params):
                yield replace(plan, name=f"{plan.name}-{switch}", params={**plan.params, switch: True})


def _size_plans(loss: Loss, half: bool) -> Iterator[Plan]:
    # Some losses reduce only when asked to, and the faults of a mean need one.
    reduction = loss.params["reduction"].default if "reduction" in loss.params else None
    mean = {"reduction": "mean"} if reduction in ("none", "sum") else {}
    yield Plan("small")
    yield Plan("one-row", rows=1)
    yield Plan("odd", rows=7, classes=13)
    yield Plan("wide", rows=3, classes=131)
    yield Plan("long", rows=37 if loss.cost or loss.coupled else 4099 if half else 1031, params=mean)
    yield Plan("more-axes", depth=6, params=mean)
    if family_of(loss) in REGRESSIONS:
        yield Plan("column", rows=7, classes=1, depth=1)


def _value_plans(loss: Loss) -> Iterator[Plan]:
    for twist in ("offset", "zeros", "extreme"):
        yield Plan(twist, rows=9, classes=5, twist=twist)
    if unreduced := _unreduced(loss):
        yield Plan("extreme-unreduced", rows=9, classes=5, twist="extreme", params=unreduced)
        yield Plan("upstream-unreduced", params=unreduced, upstream=True)
    yield Plan("upstream", upstream=True)
    yield Plan("soft-targets", soft=True)
    if can_ignore(loss):
        yield Plan("ignored", ignored=_IGNORED)
        yield Plan("ignored-sequences", depth=6, ignored=_IGNORED)


def _option_plans(loss: Loss) -> Iterator[Plan]:
    options, optional = list(_options(loss)), optional_inputs(loss)
    for name, value in options:
        plan = Plan(f"{name}={value}".lower(), params={name: value})
        if name in _AXES:
            plan = replace(plan, classes=plan.rows)  # so that labels fit either axis
        yield replace(plan, ignored=_IGNORED) if name.startswith("ignore") else plan
    for name in optional:
        yield Plan(name, optional=(name,))
        yield Plan(f"{name}-soft-targets", optional=(name,), soft=True)
    numeric = {name: value for name, value in options if isinstance(value, float)}
    together = Plan("every-option", rows=7, classes=5, params=numeric, optional=optional, ignored=_IGNORED)
    if numeric or optional:
        yield together
        for reduction in (value for name, value in options if name == "reduction"):
            yield replace(together, name=f"every-option-{reduction}", params=numeric | {"reduction": reduction})


def _strict_plans(loss: Loss) -> Iterator[Plan]:
    """Matters of convention, and the inputs on which torch's own kernels fail."""
    unreduced = _unreduced(loss)
    exact = {name: 0.0 for name in ("eps", "epsilon") if name in loss.params}
    yield Plan("no-rows", rows=0)
    if can_ignore(loss):
        yield Plan("all-ignored", ignored=1)
    yield Plan("target-gradient", soft=True, every_gradient=True)
    yield Plan("ties", params=unreduced | exact, twist="ties")
    yield Plan("masked-soft-targets", classes=5, params=unreduced, twist="masked", soft=True)
    for twist in ("masked", "saturated", "tiny", "huge"):
        yield Plan(twist, classes=5, params=unreduced, twist=twist)


def _unreduced(loss: Loss) -> dict[str, Any]:
    return {"reduction": "none"} if "reduction" in loss.params else {}


def optional_inputs(loss: Loss) -> tuple[str, ...]:
    return tuple(name for name, declared in loss.inputs.items() if not declared.required)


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
            usual = 0.4 if name.startswith("label_smooth") else 0.1  # less would hide in bfloat16's rounding
            yield name, round(0.6 * default, 6) if abs(default or 0) > _SMALL else usual
