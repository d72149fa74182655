"""What several frameworks do alike. These follow the frameworks' arithmetic, not the most accurate one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeAlias

import torch
from pydantic import AfterValidator, Field
from torch import Tensor
from torch.nn.functional import logsigmoid

from lossd.frameworks.declaration import Quirk, Shapes
from lossd.spec import PLUS_OR_MINUS_ONE, UNIT_INTERVAL, Kind, Params, Role, Terms
from lossd.spec.roles import CLASS_IDS
from lossd.spec.shapes import Shape, broadcast_shape, check_axis
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array, FloatName


def _nonzero(number: float) -> float:
    if not number:
        raise ValueError("Input should not be 0")
    return number


Nonzero: TypeAlias = Annotated[float, AfterValidator(_nonzero)]
Axes: TypeAlias = Annotated[int | list[int] | None, Field(description="The axis or axes to reduce; null for all.")]
Cast: TypeAlias = Annotated[FloatName | None, Field(description="The type to convert to first.")]
LogTarget: TypeAlias = Annotated[bool, Field(description="Whether the target holds logarithms.")]
KLReduction: TypeAlias = Annotated[
    Literal["mean", "batchmean", "sum", "none"], Field(description="mean is by element, batchmean by row.")
]

LogitsOrProbabilities = Annotated[Tensor, Role(Kind.PREDICTION, "Logits or probabilities, as the parameters say.")]
CheckedProbabilities = Annotated[Tensor, Role(Kind.PREDICTION, "Predicted probabilities.", UNIT_INTERVAL, True)]
UncheckedClassIds = Annotated[Tensor, replace(CLASS_IDS, enforced=False)]
SignTargets = Annotated[Tensor, Role(Kind.TARGET, "1 or -1.", PLUS_OR_MINUS_ONE)]
Labels = Annotated[Tensor, Role(Kind.KEY, "Rows with equal labels belong together.")]

BROADCASTS = "Prediction and target are broadcast against each other."
PAIRS = "each row is scored against the others"


class _Graded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, surrogate: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        return None, upstream


def graded(value: Tensor, like: Tensor) -> Tensor:
    """The numbers of `value` with the gradient of `like`, for gradients that are not derivatives."""
    if not like.requires_grad:
        return value
    result: Tensor = _Graded.apply(value.detach(), like)  # type: ignore[no-untyped-call]
    return result


def at_least(values: Tensor, floor: float) -> Tensor:
    """jax's maximum, which gives each side of a tie half the gradient."""
    return torch.maximum(values, values.new_tensor(floor))


def at_most(values: Tensor, ceiling: float) -> Tensor:
    return torch.minimum(values, values.new_tensor(ceiling))


def rising_abs(values: Tensor) -> Tensor:
    """The absolute value, with slope 1 at 0."""
    return torch.where(values >= 0, values, -values)


def huber(errors: Tensor, delta: float) -> Tensor:
    """Unlike torch's, defined for any `delta`."""
    size = errors.abs()
    return torch.where(size <= delta, 0.5 * errors * errors, delta * (size - 0.5 * delta))


def softplus(values: Tensor) -> Tensor:
    """Unlike torch's, with no threshold."""
    return -logsigmoid(-values)


def sigmoid_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return -labels * logsigmoid(logits) - (1 - labels) * logsigmoid(-logits)


def by_label(labels: Tensor, positive: Tensor | float) -> Tensor:
    """`positive` where the label is 1, and its complement where it is 0."""
    return labels * positive + (1 - labels) * (1 - positive)


def pick(values: Tensor, ids: Tensor, axis: int) -> Tensor:
    return values.gather(axis, ids.unsqueeze(axis)).squeeze(axis)


def one_hot(ids: Tensor, classes: int, like: Tensor) -> Tensor:
    """Along a new last axis. An id that is out of range gives zeros."""
    return (ids.unsqueeze(-1) == torch.arange(classes, device=ids.device)).to(like.dtype)


def cast(values: Tensor, dtype: FloatName | None) -> Tensor:
    return values.to(getattr(torch, dtype)) if dtype else values


def widely(function: Callable[..., Tensor], first: Tensor, *rest: Any, **options: Any) -> Tensor:
    """Call one of torch's functions that has no 16-bit kernel."""
    wide = torch.promote_types(first.dtype, torch.float32)
    arguments = (each.to(wide) if getattr(each, "dtype", None) == first.dtype else each for each in (first, *rest))
    return function(*arguments, **options).to(first.dtype)


def kl_terms(values: Tensor, reduction: KLReduction, rows: Shape) -> Terms:
    if reduction != "batchmean":
        return Terms(values, reduction)
    return Terms(values, "mean", values.new_ones(rows))


def pair_masks(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Which pairs of distinct rows share a label, and which do not."""
    same = labels[:, None] == labels
    return same & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device), ~same


def masked_logsumexp(scores: Tensor, kept: Tensor) -> Tensor:
    """Over each row. With nothing kept it is hugely negative but finite, so that its gradient is not NaN."""
    return scores.masked_fill(~kept, torch.finfo(scores.dtype).min).logsumexp(1, keepdim=True)


def reduced_axes(axis: int | Sequence[int] | None, rank: int) -> list[int]:
    """An `axis` parameter as distinct axes counted from the front."""
    listed = range(rank) if axis is None else [axis] if isinstance(axis, int) else axis
    axes = [check_axis("axis", each, rank) for each in listed]
    if len(set(axes)) < len(axes) or (not axes and axis is not None):
        raise InvalidError("axis must name at least one axis, and none twice", "params.axis", "param")
    return axes


def pools_rows(params: Params) -> str | None:
    axis = params["axis"]
    pooled = axis is None or 0 in (axis if isinstance(axis, list) else [axis])
    return "axis takes in the first, so the whole batch has one score" if pooled else None


def check_reducible(axis: int | Sequence[int] | None, *ranks: int) -> None:
    """For formulas that reduce each of their broadcast inputs on its own: `axis` must mean the same in all."""
    if axis is not None and len({tuple(each - rank for each in reduced_axes(axis, rank)) for rank in ranks}) > 1:
        raise InvalidError("the inputs differ in rank, so axis must count from the end", "params.axis", "param")


def pattern(shape: Shape, reduced: Sequence[int] = (), *, rows: bool = True) -> str:
    """The signature of exactly this shape. With `rows`, its first axis is the rows unless that is reduced."""
    names = ({0: "N"} if rows and 0 not in reduced else {}) | ({reduced[0]: "C"} if len(reduced) == 1 else {})
    return " ".join(names.get(axis, str(size)) for axis, size in enumerate(shape))


def reducing(*names: str) -> Callable[[Params, Mapping[str, Shape]], str]:
    """The signature of inputs that broadcast together and are then reduced along `axis`, perhaps under a mask."""

    def shapes(params: Params, given: Mapping[str, Shape]) -> str:
        common = broadcast_shape({name: given[name] for name in names})
        result = pattern(common, reduced_axes(params["axis"], len(common)))
        return ", ".join([*(f"{name}: & {result}" for name in names), f"where: ~ {result}"])

    return shapes


def normalising(name: str, axis_name: str, default: Callable[[int], int] = lambda _: -1) -> Shapes:
    """The signature of a softmax's input, which may be a single number. `default` picks an axis from the rank."""

    def shapes(params: Params, given: Mapping[str, Shape]) -> str:
        rank, axis = len(given[name]), params[axis_name]
        axis = check_axis(axis_name, default(rank) if axis is None else axis, max(rank, 1))
        return f"{name}: {pattern(given[name], [axis])}"

    return shapes


def has_classes(name: str, classes: int) -> None:
    if not classes:
        raise InvalidError(f"{name} has no classes", f"inputs.{name}", "shape")


def has_elements(inputs: Mapping[str, Array], params: Params) -> None:
    name, array = next(iter(inputs.items()))
    if not array.size:
        raise InvalidError(f"{name} is empty, which the framework refuses", f"inputs.{name}", "shape")


def has_equal_ranks(inputs: Mapping[str, Array], params: Params) -> None:
    lead, rank = next((name, array.ndim) for name, array in inputs.items())
    for name, array in inputs.items():
        if array.ndim != rank:
            raise InvalidError(f"{name} has {array.ndim} axes, but {lead} has {rank}", f"inputs.{name}", "shape")


def has_norm(inputs: Mapping[str, Array], params: Params) -> None:
    has_equal_ranks(inputs, params)
    if not 0 <= params["p"] < math.inf and not all(array.shape[-1] for array in inputs.values()):
        raise InvalidError(f"vectors with no elements have no norm of order {params['p']}", "params.p", "param")


def normalised_apart(left: str, right: str) -> Quirk:
    return Quirk(
        "Each input is scaled to unit length before the two are broadcast.",
        lambda call: vars(call)[left].shape != vars(call)[right].shape,
    )


def half_slope(scores: str, signs: str) -> Quirk:
    return Quirk(
        "Exactly at the margin the hinge has half its slope.",
        lambda call: (vars(call)[scores] * vars(call)[signs] == 1).any(),
        gradient_only=True,
    )


def zero_times_infinity(name: str) -> Quirk:
    return Quirk(
        f"An infinite value in {name} gives NaN, also where it is multiplied by 0.",
        lambda call: vars(call)[name].isinf().any(),
    )


def capped_bce_quirks(name: str) -> tuple[Quirk, Quirk]:
    return (
        Quirk("Each logarithm is floored at -100.", lambda call: _nearest_certainty(vars(call)[name]) < 3.8e-44),
        Quirk(
            "The gradient is (p - y) / max(p (1 - p), 1e-12), also where the value is capped.",
            lambda call: _nearest_certainty(vars(call)[name]) < 1e-12,
            gradient_only=True,
        ),
    )


def _nearest_certainty(probabilities: Tensor) -> float:
    return float(torch.minimum(probabilities, 1 - probabilities).min()) if probabilities.numel() else 1.0
