"""Signatures and shape checks for the frameworks' functions, whose axes often depend on an option."""

import math
from collections.abc import Callable, Mapping, Sequence

from lossd.spec import Params
from lossd.spec.declaration import Signatures
from lossd.spec.shapes import Shape, broadcast_shape, check_axis
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array

ROWS_ARE_COMPARED = "each row is scored against the others"


def reduced_axes(axis: int | Sequence[int] | None, rank: int) -> list[int]:
    """An `axis` parameter as distinct axes counted from the front."""
    listed = range(rank) if axis is None else [axis] if isinstance(axis, int) else axis
    axes = [check_axis("axis", each, rank) for each in listed]
    if len(set(axes)) < len(axes) or (not axes and axis is not None):
        raise InvalidError("axis must name at least one axis, and none twice", "params.axis", "param")
    return axes


def couples_rows(params: Params) -> str | None:
    axis = params["axis"]
    pooled = axis is None or 0 in (axis if isinstance(axis, list) else [axis])
    return "axis includes the batch axis, so the rows are reduced together" if pooled else None


def check_reducible(axis: int | Sequence[int] | None, *ranks: int) -> None:
    """For formulas that reduce each of their broadcast inputs on its own: `axis` must mean the same in all."""
    if axis is not None and len({tuple(each - rank for each in reduced_axes(axis, rank)) for rank in ranks}) > 1:
        raise InvalidError("the inputs differ in rank, so axis must count from the end", "params.axis", "param")


def exact_signature(shape: Shape, reduced: Sequence[int] = (), *, rows: bool = True) -> str:
    """The signature of exactly this shape. With `rows`, its first axis is the rows unless that is reduced."""
    names = ({0: "N"} if rows and 0 not in reduced else {}) | ({reduced[0]: "C"} if len(reduced) == 1 else {})
    return " ".join(names.get(axis, str(size)) for axis, size in enumerate(shape))


def reduction_signature(*names: str) -> Callable[[Params, Mapping[str, Shape]], str]:
    """The signature of inputs that broadcast together and are then reduced along `axis`, perhaps under a mask."""

    def shapes(params: Params, given: Mapping[str, Shape]) -> str:
        common = broadcast_shape({name: given[name] for name in names})
        result = exact_signature(common, reduced_axes(params["axis"], len(common)))
        return ", ".join([*(f"{name}: & {result}" for name in names), f"where: ~ {result}"])

    return shapes


def softmax_signature(name: str, axis_name: str, default: Callable[[int], int] = lambda _: -1) -> Signatures:
    """The signature of a softmax's input, which may be a single number. `default` picks an axis from the rank."""

    def shapes(params: Params, given: Mapping[str, Shape]) -> str:
        rank, axis = len(given[name]), params[axis_name]
        axis = check_axis(axis_name, default(rank) if axis is None else axis, max(rank, 1))
        return f"{name}: {exact_signature(given[name], [axis])}"

    return shapes


def check_has_classes(name: str, classes: int) -> None:
    if not classes:
        raise InvalidError(f"{name} has no classes", f"inputs.{name}", "shape")


def check_not_empty(inputs: Mapping[str, Array], params: Params) -> None:
    name, array = next(iter(inputs.items()))
    if not array.size:
        raise InvalidError(f"{name} is empty, which the framework refuses", f"inputs.{name}", "shape")


def check_equal_ranks(inputs: Mapping[str, Array], params: Params) -> None:
    lead, rank = next((name, array.ndim) for name, array in inputs.items())
    for name, array in inputs.items():
        if array.ndim != rank:
            raise InvalidError(f"{name} has {array.ndim} axes, but {lead} has {rank}", f"inputs.{name}", "shape")


def check_norm_order(inputs: Mapping[str, Array], params: Params) -> None:
    check_equal_ranks(inputs, params)
    if not 0 <= params["p"] < math.inf and not all(array.shape[-1] for array in inputs.values()):
        raise InvalidError(f"vectors with no elements have no norm of order {params['p']}", "params.p", "param")
