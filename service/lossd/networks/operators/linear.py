"""Matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lossd.networks.operators.registry import Call, Flag, Floats, operator
from lossd.networks.operators.spec import Spec, broadcast, require, require_broadcast_to, same_type


def product_work(multiply_adds: float, dtype: torch.dtype) -> float:
    """Most processors have no fast product in half precision."""
    return multiply_adds * {torch.float32: 1, torch.float64: 2}.get(dtype, 10)


@operator("MatMul")
def matmul(a: Floats, b: Floats) -> Call:
    require(a.rank and b.rank and a.shape[-1] == b.shape[-min(2, b.rank)], f"it cannot multiply {a} by {b}")
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    result = Spec((*batch, *a.shape[-2:-1], *b.shape[1:][-1:]), same_type(a, b))
    # A batched product copies operands that are broadcast or transposed; one with a plain matrix needs no copy of it.
    copied = [a.shaped(batch + each.shape[-2:]) for each in (a, b) if b.rank > 2 or each is a]
    work = product_work(result.extent * a.shape[-1], a.dtype)
    return Call(torch.matmul, result, work, scratch=sum(each.nbytes for each in copied))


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
) -> Call:
    """Beyond ONNX, `a` may have any number of leading axes, as the input of a dense layer may."""
    require(b.rank == 2 and (a.rank == 2 if transA else a.rank), f"it cannot multiply {a} by {b}")
    *rows, inner = a.shape[::-1] if transA else a.shape
    expected, columns = b.shape[::-1] if transB else b.shape
    require(inner == expected, f"its input {a} has {inner} features, but its weight {b} takes {expected}")
    result = Spec((*rows, columns), same_type(a, b, c))
    require_broadcast_to(c, result.shape, "bias")
    fused = alpha == beta == 1 and (c is None or c.shape == (columns,))

    def kernel(a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        a, weight = a.T if transA else a, b if transB else b.T
        if fused:
            return F.linear(a, weight, c)
        product = alpha * F.linear(a, weight)
        return product if c is None or beta == 0 else product + beta * c

    return Call(kernel, result, product_work(result.extent * inner, a.dtype), 0 if fused else 2 * result.nbytes)
