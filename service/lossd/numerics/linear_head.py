"""Cross-entropy through a linear layer, a block of rows at a time, so that the logits are never all in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from lossd.limits import checkpoint
from lossd.numerics.backward import gradients
from lossd.numerics.calculus import first_order_only, times
from lossd.numerics.indexing import label_weights
from lossd.numerics.primitives import primitive

Gradients: TypeAlias = list[Tensor | None]

SCRATCH_LOGITS = 1 << 24  # enough rows of a large vocabulary for the matrix products to run at full speed
FLOAT64_LOGITS = 1 << 18  # how many are widened to float64 at once
FLOAT64_WORK = 1 << 26  # multiply-adds up to which float64 costs no time worth saving


@dataclass(frozen=True)
class LinearHead:
    shape: torch.Size  # of one row's logits
    losses: Callable[[Tensor, Tensor], Tensor]  # the cross-entropy of logits and targets, with the options below
    weight: Tensor | None
    ignore_index: int
    smoothing: float
    bare: bool  # `losses` adds nothing to the cross-entropy, so the float32 form can stand in for it
    eager: bool  # every loss will have the same upstream gradient, so the first pass can differentiate too

    def without_unused_nans(self, hidden: Tensor, target: Tensor) -> Tensor:
        """An unused row may hold NaN, which a gradient of 0 would not keep out of the matrix products."""
        if (self.smoothing or not self.bare) and target.is_floating_point():
            return hidden
        if target.is_floating_point():
            used = target
        else:
            used = label_weights(target, self.weight if self.bare and not self.smoothing else None, self.ignore_index)[
                1
            ]
        unused = ~used[..., None].flatten(1).any(1, keepdim=True)
        return hidden.masked_fill(unused & ~hidden.isfinite(), 0) if unused.any() else hidden

    def sweep(
        self, tensors: tuple[Any, ...], needs: tuple[bool, ...], upstream: Tensor | None = None
    ) -> tuple[Tensor, Gradients]:
        """The losses, and the needed gradients of the hidden states, the weight, the bias and the target."""
        hidden, matrix, bias, target = tensors
        by_hidden, by_matrix, by_bias, by_target = found = [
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
            if self.bare and hidden.dtype == torch.float32 and target.ndim == 1:
                scale = self._in_float32(logits, target[rows], given, values[rows]).float()
            else:
                self._in_float64(
                    logits, target[rows], given, values[rows], None if by_target is None else by_target[rows]
                )
                scale = logits.new_ones(len(logits), 1)
            if by_hidden is not None:
                torch.mm(logits, matrix, out=by_hidden[rows]).mul_(scale)
            if by_matrix is not None:
                by_matrix.addmm_(logits.T, block * scale)
            if by_bias is not None:
                by_bias.addmv_(logits.T, scale[:, 0])
        return values, found

    def _in_float32(self, logits: Tensor, ids: Tensor, upstream: Tensor | None, out: Tensor) -> Tensor:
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

    def _in_float64(
        self, logits: Tensor, target: Tensor, upstream: Tensor | None, out: Tensor, by_target: Tensor | None
    ) -> None:
        """The same in float64, for any target, and with no factor left over."""
        most = _rows_within(FLOAT64_LOGITS, logits.shape[1])
        for start in range(0, len(logits), most):
            checkpoint()
            rows = slice(start, start + most)
            scores = logits[rows].unflatten(1, self.shape).detach().double().requires_grad_(upstream is not None)
            truth = target[rows].detach()
            truth = truth.double().requires_grad_(by_target is not None) if truth.is_floating_point() else truth
            with torch.enable_grad():
                values = self.losses(scores, truth)
            out[rows] = values.detach()
            if upstream is not None:
                leaves = {"scores": scores} if by_target is None else {"scores": scores, "truth": truth}
                found = gradients([(values, upstream[rows])], leaves)
                logits[rows] = found["scores"].flatten(1)
                if by_target is not None:
                    by_target[rows] = found["truth"]


@primitive
def linear_losses(hidden: Tensor, matrix: Tensor, bias: Tensor | None, target: Tensor, head: LinearHead) -> Tensor:
    logits = hidden.double() @ matrix.double().T
    return head.losses((logits if bias is None else logits + bias).unflatten(1, head.shape), target)


@linear_losses.stable
def _(hidden: Tensor, matrix: Tensor, bias: Tensor | None, target: Tensor, head: LinearHead) -> Tensor:
    hidden = head.without_unused_nans(hidden, target)

    def losses(dtype: torch.dtype) -> Tensor:
        layer = hidden.to(dtype), matrix.to(dtype), None if bias is None else bias.to(dtype)
        values: Tensor = _Chunked.apply(head, *layer, target)  # type: ignore[no-untyped-call]
        return values

    narrow = torch.float64 not in (hidden.dtype, matrix.dtype) and len(hidden) * matrix.numel() > FLOAT64_WORK
    return values if narrow and (values := losses(torch.float32)).isfinite().all() else losses(torch.float64)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: LinearHead, *tensors: Tensor | None) -> Tensor:
        needs = tuple(need and head.eager for need in ctx.needs_input_grad[1:])
        values, found = head.sweep(tensors, needs)
        ctx.head, ctx.tensors, ctx.gradients = head, tensors, found if head.eager else None
        return values

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("it never holds all its logits; ask cross_entropy for theirs")
        found, ctx.gradients = ctx.gradients, None
        factor = upstream.flatten()[0] if upstream.numel() else 0
        if found is None or (upstream != factor).any():
            return None, *ctx.head.sweep(ctx.tensors, ctx.needs_input_grad[1:], upstream)[1]
        return None, *(None if gradient is None else gradient.mul_(factor) for gradient in found)


def _rows_within(logits: int, width: int) -> int:
    """A power of two, which suits the matrix kernels."""
    return 1 << max(logits // max(width, 1), 1).bit_length() - 1
