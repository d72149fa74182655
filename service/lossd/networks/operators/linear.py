"""Matrix products."""

import re
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from lossd.networks.operators.pieces import FreeAxis
from lossd.networks.operators.registry import Flag, Floats, Operation, operator
from lossd.networks.operators.spec import Spec, broadcast, require, require_broadcast_to, same_type

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"


def product_work(multiply_adds: float, dtype: torch.dtype) -> float:
    """Most processors have no fast product in half precision."""
    return multiply_adds * {torch.float32: 1, torch.float64: 2}.get(dtype, 10)


@operator("MatMul")
def matmul(a: Floats, b: Floats) -> Operation:
    require(a.rank and b.rank and a.shape[-1] == b.shape[-min(2, b.rank)], f"it cannot multiply {a} by {b}")
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    result = Spec((*batch, *a.shape[-2:-1], *b.shape[1:][-1:]), same_type(a, b))
    # A batched product copies operands that are broadcast or transposed; one with a plain matrix needs no copy of it.
    copied = [a.shaped(batch + each.shape[-2:]) for each in (a, b) if b.rank > 2 or each is a]
    work = product_work(result.extent * a.shape[-1], a.dtype)
    axes = [FreeAxis(size, axis, [axis - len(batch) - 2] * 2) for axis, size in enumerate(batch)]
    axes += [FreeAxis(a.shape[-2], len(batch), [-2])] if a.rank > 1 else []
    axes += [FreeAxis(b.shape[-1], -1, [None, -1])] if b.rank > 1 else []
    return Operation(torch.matmul, result, work, scratch=sum(each.nbytes for each in copied), free_axes=axes)


@operator("Gemm")
def gemm(
    a: Floats,
    b: Floats,
    c: Floats | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Operation:
    require(b.rank == 2 and a.rank, f"it cannot multiply {a} by {b}")
    swapped = transA and a.rank > 1
    *rows, inner = (*a.shape[:-2], a.shape[-1], a.shape[-2]) if swapped else a.shape
    expected, columns = b.shape[::-1] if transB else b.shape
    require(inner == expected, f"its input {a} has {inner} features, but its weight {b} takes {expected}")
    result = Spec((*rows, columns), same_type(a, b, c))
    require_broadcast_to(c, result.shape, "bias")
    fused = alpha == beta == 1 and (c is None or c.shape == (columns,))

    def kernel(a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        a, weight = a.mT if swapped else a, b if transB else b.T
        if fused:
            return F.linear(a, weight, c)
        product = alpha * F.linear(a, weight)
        return product if c is None or beta == 0 else product + beta * c

    axes = [
        FreeAxis(size, axis, [-1 if swapped and axis == len(rows) - 1 else axis, None, axis - result.rank])
        for axis, size in enumerate(rows)
    ]
    axes.append(FreeAxis(columns, -1, [None, 0 if transB else 1, -1]))
    work = product_work(result.extent * inner, a.dtype)
    return Operation(kernel, result, work, 0 if fused else 2 * result.nbytes, free_axes=axes)


def _einsum_axes(term: str, operand: Spec) -> list[str | int]:
    """A label for each axis: its letter, or under an ellipsis its distance from the ellipsis's end."""
    head, ellipsis, tail = term.partition("...")
    hidden = operand.rank - len(head) - len(tail)
    require(hidden >= 0 if ellipsis else hidden == 0, f"the term {term} does not suit the shape {operand}")
    return [*head, *range(hidden, 0, -1), *tail]


@operator("Einsum")
def einsum(*operands: Floats, equation: Annotated[str, Field(max_length=200)]) -> Operation:
    equation = equation.replace(" ", "")
    require(re.fullmatch(rf"{_TERM}(,{_TERM})*(->{_TERM})?", equation), "its equation cannot be read", "param")
    left, arrow, right = equation.partition("->")
    terms = left.split(",")
    require(len(terms) == len(operands), f"its equation has {len(terms)} terms for {len(operands)} inputs")
    sizes: dict[str | int, int] = {}
    for term, operand in zip(terms, operands, strict=True):
        own: dict[str | int, int] = {}
        for label, size in zip(_einsum_axes(term, operand), operand.shape, strict=True):
            require(own.setdefault(label, size) == size, f"{operand} has no diagonal {term}")
            (sizes[label],) = broadcast([sizes.get(label, 1)], [size])
    if not arrow:
        right = "..." + "".join(sorted(each for each in sizes if isinstance(each, str) and left.count(each) == 1))
    head, ellipsis, tail = right.partition("...")
    hidden = sorted((label for label in sizes if isinstance(label, int)), reverse=True)
    kept = [*head, *(hidden if ellipsis else ()), *tail]
    require(len(set(kept)) == len(kept) and set(kept) <= set(sizes), "its equation's result is not made of its terms")
    everything = Spec(tuple(sizes.values()), same_type(*operands))
    require(everything.rank <= 24, "its equation has over 24 axes", "unsupported")
    # Between two operands nothing larger than they are is made; between more, the order of products decides.
    scratch = 2 * sum(each.nbytes for each in operands) + max(len(operands) - 2, 0) * everything.nbytes
    labels = list(map(_einsum_axes, terms, operands))
    axes = [
        FreeAxis(sizes[label], axis, [own.index(label) if label in own else None for own in labels])
        for axis, label in enumerate(kept)
        if all(own.count(label) < 2 for own in labels)
    ]
    return Operation(
        lambda *tensors: torch.einsum(equation, *tensors),
        everything.shaped(sizes[label] for label in kept),
        product_work(len(operands) * everything.extent, everything.dtype),
        scratch,
        free_axes=axes,
    )
