"""Cross-entropy through a linear layer, a block of rows at a time, so that the logits are never all in memory."""

from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

import torch
from torch import Tensor

from lossd.limits import ELEMENT_WORK, Cost, checkpoint
from lossd.losses.classification import cross_entropy, label_weights
from lossd.numerics.calculus import times
from lossd.spec import (
    ClassTarget,
    ClassWeight,
    Content,
    Embeddings,
    IgnoreIndex,
    Kind,
    Layout,
    Reduction,
    Role,
    Smoothing,
    Terms,
    elementwise_cost,
    loss,
)

LinearWeight = Annotated[
    Tensor, Role(Kind.PREDICTION, "The layer's weight, one row a class.", content=Content.EMBEDDINGS)
]
LinearBias = Annotated[
    Tensor, Role(Kind.PREDICTION, "The layer's bias; -Infinity masks a class.", content=Content.LOGITS)
]
Gradients: TypeAlias = list[Tensor | None]

SCRATCH_LOGITS = 1 << 24  # enough rows of a large vocabulary for the matrix products to run at full speed
CAREFUL_LOGITS = 1 << 18  # what `cross_entropy` is given at once
FLOAT64_WORK = 1 << 26  # multiply-adds up to which float64 costs no time worth saving


def _cost(layout: Layout) -> Cost:
    rows, width, features = layout["N"], layout["C"] * layout["D"], layout["F"]
    held = 2 * (rows + width) * features + min(rows * width, max(SCRATCH_LOGITS, width)) + 2 * layout.elements
    careful = elementwise_cost(min(rows * width, max(CAREFUL_LOGITS, width)) + rows * layout["D"])
    return careful + Cost(memory=8 * held, work=rows * width * (3 * features + ELEMENT_WORK) + 50 * held)


@loss(
    formula=r"\operatorname{cross\_entropy}(x W^\top + b, \, y)",
    shapes=[
        "input: N F, linear_weight: C *D F, target: N *D, linear_bias: C *D, weight: C",
        "input: N F, linear_weight: C *D F, target: N C *D, linear_bias: C *D, weight: C",
        "linear_weight: C F, input: F, target: , linear_bias: C, weight: C",
        "linear_weight: C F, input: F, target: C, linear_bias: C, weight: C",
    ],
    example={
        "input": [[1.0, 0.5], [-0.5, 1.0]],
        "linear_weight": [[0.9, 0.4], [-0.3, 1.2], [1.1, -0.1]],
        "target": [0, 2],
        "linear_bias": [0.1, 0.0, -0.2],
    },
    classes="C",
    cost=_cost,
    widens_itself=True,
    source="torch.nn.functional.linear_cross_entropy",
)
def linear_cross_entropy(
    input: Embeddings,
    linear_weight: LinearWeight,
    target: ClassTarget,
    linear_bias: LinearBias | None = None,
    weight: ClassWeight | None = None,
    *,
    reduction: Reduction = "mean",
    ignore_index: IgnoreIndex = -100,
    label_smoothing: Smoothing = 0.0,
) -> Terms:
    """Cross-entropy of a linear layer's output, as at the head of a language model, without holding all the logits.

    Small calls compute in float64. Large ones multiply in float32, unless the call is in float64 or float32 overflows.
    """
    batched = input.ndim == 2
    hidden, target = (input, target) if batched else (input[None], target[None])
    head = _Head(
        linear_weight.shape[:-1],
        None if weight is None else weight.double(),
        ignore_index,
        label_smoothing,
        eager=reduction != "none",
    )
    if target.is_floating_point():
        weights, used = None, target
    else:
        weights = label_weights(target, head.weight, ignore_index)[1]
        used = target != ignore_index if label_smoothing else weights
    # An unused row may hold NaN, which a gradient of 0 would not keep out of the matrix products.
    if not (label_smoothing and weights is None):
        unused = ~used[..., None].flatten(1).any(1, keepdim=True)
        hidden = hidden.masked_fill(unused & ~hidden.isfinite(), 0) if unused.any() else hidden

    def losses(dtype: torch.dtype) -> Tensor:
        bias = None if linear_bias is None else linear_bias.flatten().to(dtype)
        matrix = linear_weight.flatten(0, -2).to(dtype)
        values: Tensor = _Chunked.apply(head, hidden.to(dtype), matrix, bias, target)  # type: ignore[no-untyped-call]
        return values

    narrow = input.dtype != torch.float64 and len(hidden) * linear_weight.numel() > FLOAT64_WORK
    if not narrow or not (values := losses(torch.float32)).isfinite().all():
        values = losses(torch.float64)
    return Terms(values if batched else values[0], reduction, weights)


@dataclass(frozen=True)
class _Head:
    shape: torch.Size  # of one row's logits
    weight: Tensor | None
    ignore_index: int
    smoothing: float
    eager: bool  # every loss will have the same upstream gradient, so the first pass can differentiate too

    def sweep(
        self, tensors: tuple[Any, ...], needs: tuple[bool, ...], upstream: Tensor | None = None
    ) -> tuple[Tensor, Gradients]:
        """The losses, and the needed gradients of the hidden states, the weight, the bias and the target."""
        hidden, matrix, bias, target = tensors
        by_hidden, by_matrix, by_bias, by_target = gradients = [
            torch.zeros_like(tensor, dtype=hidden.dtype) if need else None
            for tensor, need in zip(tensors, needs, strict=True)
        ]
        values = hidden.new_empty((len(hidden), *self.shape[1:]), dtype=torch.float64)
        upstream = torch.ones_like(values) if upstream is None else upstream
        most = _rows_within(SCRATCH_LOGITS, len(matrix))
        scratch = hidden.new_empty(min(most, len(hidden)), len(matrix))
        for start in range(0, len(hidden), most):
            checkpoint()
            rows = slice(start, start + most)
            block, given = hidden[rows], upstream[rows] if any(needs) else None
            logits = torch.mm(block, matrix.T, out=scratch[: len(block)])
            if bias is not None:
                logits += bias
            if hidden.dtype == torch.float32 and target.ndim == 1:
                scale = self._quickly(logits, target[rows], given, values[rows]).float()
            else:
                self._carefully(
                    logits, target[rows], given, values[rows], None if by_target is None else by_target[rows]
                )
                scale = logits.new_ones(len(logits), 1)
            if by_hidden is not None:
                torch.mm(logits, matrix, out=by_hidden[rows]).mul_(scale)
            if by_matrix is not None:
                by_matrix.addmm_(logits.T, block * scale)
            if by_bias is not None:
                by_bias.addmv_(logits.T, scale[:, 0])
        return values, gradients

    def _quickly(self, logits: Tensor, ids: Tensor, upstream: Tensor | None, out: Tensor) -> Tensor:
        """Write the losses of class ids to `out`. The logits become their gradient, but for the factor returned.

        That factor, one a row, is cheaper to apply after the matrix products than before.
        """
        kept = (ids != self.ignore_index)[:, None]
        ids, own = label_weights(ids[:, None], self.weight, self.ignore_index)
        own, shared = own.double() * (1 - self.smoothing), 0.0
        picked = logits.sub_(logits.amax(1, keepdim=True)).gather(1, ids).double()
        if self.smoothing:
            spread = logits.new_ones(logits.shape[1]) if self.weight is None else self.weight.float()
            spread = spread * (self.smoothing / len(spread))
            shared, smoothed = spread.sum().item(), (logits @ spread)[:, None]
        # The other classes' odds keep the digits that 1 - p loses.
        right, others = picked.exp(), logits.exp_().scatter_(1, ids, 0).sum(1, keepdim=True).double()
        total = right + others
        log_total = torch.where(picked == 0, others.log1p(), total.log())
        losses = times(own, log_total - picked)
        out.copy_((losses + times(kept, shared * log_total - smoothed) if self.smoothing else losses)[:, 0])
        if upstream is None:
            return total
        if not self.smoothing:
            logits.scatter_(1, ids, -others.float())
            return own * upstream[:, None] / total
        logits.mul_(((own + shared) / total).float()).scatter_(
            1, ids, ((shared * right - own * others) / total).float()
        )
        logits -= spread
        return kept * upstream[:, None]

    def _carefully(
        self, logits: Tensor, target: Tensor, upstream: Tensor | None, out: Tensor, by_target: Tensor | None
    ) -> None:
        """The same in float64, for any target, and with no factor left over."""
        most = _rows_within(CAREFUL_LOGITS, logits.shape[1])
        for start in range(0, len(logits), most):
            checkpoint()
            rows = slice(start, start + most)
            scores = logits[rows].unflatten(1, self.shape).detach().double().requires_grad_(upstream is not None)
            truth = target[rows].detach()
            truth = truth.double().requires_grad_(by_target is not None) if truth.is_floating_point() else truth
            with torch.enable_grad():
                values = cross_entropy(
                    scores, truth, self.weight, ignore_index=self.ignore_index, label_smoothing=self.smoothing
                ).values
                total = None if upstream is None else (values * upstream[rows]).sum()
            out[rows] = values.detach()
            if total is not None:
                found = torch.autograd.grad(total, [scores] if by_target is None else [scores, truth])
                logits[rows] = found[0].flatten(1)
                if by_target is not None:
                    by_target[rows] = found[1]


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: _Head, *tensors: Tensor | None) -> Tensor:
        needs = tuple(need and head.eager for need in ctx.needs_input_grad[1:])
        values, gradients = head.sweep(tensors, needs)
        ctx.head, ctx.tensors, ctx.gradients = head, tensors, gradients if head.eager else None
        return values

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            return None, *ctx.head.sweep(ctx.tensors, ctx.needs_input_grad[1:], upstream)[1]
        factor = upstream.flatten()[0] if upstream.numel() else 0
        return None, *(None if gradient is None else gradient.mul_(factor) for gradient in gradients)


def _rows_within(logits: int, width: int) -> int:
    """A power of two, which suits the matrix kernels."""
    return 1 << max(logits // max(width, 1), 1).bit_length() - 1
