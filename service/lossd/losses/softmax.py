"""Softmax and its logarithm, as functions that a request can name."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from lossd.numerics import softmax as primitives
from lossd.spec import Logits, OutputType, loss
from lossd.spec.shapes import check_axis

Dim = Annotated[int | None, Field(description="The class axis; null means the last.")]

_SHAPES = ["input: *A C *B", "input: "]
_EXAMPLE = {"input": [[2.0, 0.5, -1.0], [0.1, 0.2, 3.0]]}


@loss(
    formula=r"x_c - \log \sum_k e^{x_k}",
    shapes=_SHAPES,
    example=_EXAMPLE,
    axis="dim",
    outputs=("output",),
    source="torch.nn.functional.log_softmax",
)
def log_softmax(input: Logits, *, dim: Dim = -1, dtype: OutputType = None) -> Tensor:
    """Log-probabilities from logits."""
    return primitives.log_softmax(input, _axis(input, dim))


@loss(
    formula=r"\frac{e^{x_c}}{\sum_k e^{x_k}}",
    shapes=_SHAPES,
    example=_EXAMPLE,
    axis="dim",
    outputs=("output",),
    source="torch.nn.functional.softmax",
)
def softmax(input: Logits, *, dim: Dim = -1, dtype: OutputType = None) -> Tensor:
    """Probabilities from logits."""
    return primitives.softmax(input, _axis(input, dim))


def _axis(logits: Tensor, dim: int | None) -> int:
    return check_axis("dim", -1 if dim is None else dim, max(logits.ndim, 1))
