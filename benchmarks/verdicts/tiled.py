"""Losses worked through in blocks, as GPU kernels are, with backward passes of their own. Each can have one fault."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Backward = Callable[[Tensor], tuple[Tensor, ...]]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Callable[..., tuple[Tensor, Backward]], *inputs: Tensor) -> Tensor:
        loss, ctx.kernel = kernel(*inputs)
        ctx.dtype = inputs[0].dtype
        return loss.to(ctx.dtype)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(grad.to(ctx.dtype) for grad in ctx.kernel(*upstream))


def _fused(kernel: Callable[..., tuple[Tensor, Backward]], *inputs: Tensor) -> Tensor:
    loss: Tensor = _Fused.apply(kernel, *inputs)  # type: ignore[no-untyped-call]
    return loss


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _as_if_contiguous(tensor: Tensor) -> Tensor:
    """What a kernel reads that takes the tensor's pointer and ignores its strides. Past the storage, zeros."""
    held = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    memory = tensor.as_strided((min(int(held), tensor.numel()),), (1,))
    return torch.nn.functional.pad(memory, (0, tensor.numel() - len(memory))).reshape(tensor.shape)


@dataclass
class Kernels:
    fault: str = ""
    block: int = 1024

    def has(self, fault: str) -> bool:
        return self.fault == fault

    def logsumexp(self, x: Tensor) -> Tensor:
        """The online softmax, along the last axis."""
        classes = x.shape[-1]
        read = {"first-256": 256, "first-4096": 4096, "one-block-of-65536": 65536}.get(self.fault, classes)
        if self.has("full-last-block-dropped") and classes % self.block == 0:
            read -= self.block
        peak, total = x.new_full(x.shape[:-1], 0 if self.has("maximum-from-0") else -math.inf), x.new_zeros(())
        for start in range(0, min(read, classes), self.block):
            part = x[..., start : min(start + self.block, read)]
            if self.has("spare-lanes-read-0"):
                part = torch.nn.functional.pad(part, (0, -part.shape[-1] % 32))
            if self.has("reads-next-row") and part.shape[-1] < self.block < classes:
                part = torch.cat([part, x.roll(-1, 0)[..., : -classes % 4]], -1)
            top = peak if self.has("maximum-of-first-block") and start else peak.maximum(part.amax(-1))
            top = torch.full_like(top, 10) if self.has("fixed-maximum") else top
            shift = top if self.has("masked-block") else top.nan_to_num(neginf=0)
            total = total * (1 if self.has("no-rescale") else (peak - shift).exp())
            peak, total = top, total + (part - shift[..., None]).exp().sum(-1)
        return peak + total.log()

    def reduced(self, losses: Tensor, reduction: str, count: Tensor | int, dtype: torch.dtype) -> Tensor:
        if self.has("grid-of-65535-rows"):
            losses = losses * (torch.arange(len(losses)) < 65535)
        if reduction == "none":
            return losses
        total = losses.sum().to(dtype) if self.has("sum-in-16-bits") else losses.sum()
        return total / count if reduction == "mean" else total

    def row_scales(self, upstream: Tensor, rows: int, reduction: str, count: Tensor | int) -> Tensor:
        if self.has("upstream-stride"):
            upstream = _as_if_contiguous(upstream)
        if self.has("first-upstream"):
            upstream = upstream.flatten()[0]
        divided = reduction == "mean" or (reduction == "none" and self.has("unreduced-gradient-divided"))
        return (_wide(upstream) / (count if divided else 1)).expand(rows)[:, None]

    def rows(
        self, x: Tensor, labels: Tensor, ignore_index: int, smoothing: float = 0, cap: float | None = None, z: float = 0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's cross-entropy and its gradient, and which rows count."""
        kept = labels >= 0 if self.has("only-negative-ids-ignored") else labels != ignore_index
        labels = labels.short().long() if self.has("16-bit-labels") else labels
        places = labels * kept + torch.arange(len(x)) * x.shape[1]
        places = places % 2**16 if self.has("16-bit-offsets") else places
        if cap and self.has("tanh-from-exp"):
            x = cap * ((x / cap).exp() - (-x / cap).exp()) / ((x / cap).exp() + (-x / cap).exp())
        elif cap:
            x = cap * (x / cap).tanh()
        lse = self.logsumexp(x)
        losses = (lse - x.flatten()[places]) * kept
        if smoothing:
            spread = (lse - x.mean(1)) * (1 if self.has("ignored-rows-smoothed") else kept)
            losses = (1 - smoothing) * losses + smoothing * spread
        normaliser = self.logsumexp(x[:, -self.block :]) if self.has("z-loss-of-one-block") else lse
        slopes = (x - lse[:, None]).exp() * (1 + 2 * z * normaliser[:, None]) - smoothing / x.shape[1]
        slopes = (0 * slopes if self.has("no-softmax-term") else slopes).contiguous()
        slopes.view(-1)[places] -= 1 - smoothing
        slopes = slopes * (1 - (x / cap) ** 2) if cap else slopes
        if self.has("past-shared-memory") and x.shape[1] > 12288:
            losses, slopes = 0 * losses, 0 * slopes
        return losses + z * normaliser**2 * kept, slopes * kept[:, None], kept

    def cross_entropy(
        self, x: Tensor, labels: Tensor, ignore_index: int = -100, label_smoothing: float = 0, reduction: str = "mean"
    ) -> Tensor:
        if x.ndim != 2 or labels.is_floating_point():
            raise NotImplementedError
        if self.has("0-without-gradient") and not x.requires_grad:
            return x.new_zeros(len(x) if reduction == "none" else ())

        def kernel(x: Tensor) -> tuple[Tensor, Backward]:
            read = _as_if_contiguous(x) if self.has("row-stride") else x
            losses, slopes, kept = self.rows(_wide(read), labels, ignore_index, label_smoothing)
            count = len(x) if self.has("ignored-rows-counted") else kept.sum()
            loss = self.reduced(losses, reduction, count, x.dtype)
            return loss, lambda upstream: (slopes * self.row_scales(upstream, len(x), reduction, count),)

        return _fused(kernel, x)

    def linear_cross_entropy(
        self,
        x: Tensor,
        head: Tensor,
        labels: Tensor,
        ignore_index: int = -100,
        reduction: str = "mean",
        softcap: float | None = None,
        lse_square_scale: float = 0,
    ) -> Tensor:
        if x.ndim != 2 or head.ndim != 2 or labels.is_floating_point():
            raise NotImplementedError

        def kernel(x: Tensor, head: Tensor) -> tuple[Tensor, Backward]:
            logits = _wide(x) @ _wide(head).T
            logits = logits.bfloat16().to(logits) if self.has("16-bit-logits") else logits
            losses, slopes, kept = self.rows(logits, labels, ignore_index, 0, softcap, lse_square_scale)

            def backward(upstream: Tensor) -> tuple[Tensor, ...]:
                scales = self.row_scales(upstream, len(x), reduction, kept.sum())
                by_head = slopes * (scales[0] if self.has("first-upstream-for-head") else scales)
                return (slopes * scales) @ _wide(head), by_head.T @ _wide(x)

            return self.reduced(losses, reduction, kept.sum(), x.dtype), backward

        return _fused(kernel, x, head)

    def log_softmax(self, x: Tensor) -> Tensor:
        return x - self.logsumexp(x)[..., None]

    def softmax(self, x: Tensor, dim: int) -> Tensor:
        return self.log_softmax(_wide(x).movedim(dim, -1)).exp().movedim(-1, dim).to(x.dtype)

    def distillation_loss(self, student: Tensor, teacher: Tensor, temperature: float = 1) -> Tensor:
        def kernel(student: Tensor) -> tuple[Tensor, Backward]:
            logs, targets = (self.log_softmax(_wide(each) / temperature) for each in (student, teacher))
            reloaded = self.log_softmax(_wide(student)) if self.has("reload-not-scaled") else logs
            rows = student.numel() // student.shape[-1]
            loss = (targets.exp() * (targets - logs)).nan_to_num().sum() * temperature**2 / rows
            return loss, lambda upstream: ((reloaded.exp() - targets.exp()) * (upstream.item() * temperature / rows),)

        return _fused(kernel, student)

    def generalized_jsd_loss(self, student: Tensor, teacher: Tensor, beta: float = 0.5) -> Tensor:
        if beta in (0, 1):
            raise NotImplementedError
        logs, targets = _wide(student).log_softmax(-1), _wide(teacher).log_softmax(-1)
        if self.has("log-of-mixture"):
            mixture = ((1 - beta) * logs.exp() + beta * targets.exp()).log()
        else:
            mixture = torch.logaddexp(logs + math.log(1 - beta), targets + math.log(beta))
        terms = beta * targets.exp() * (targets - mixture) + (1 - beta) * logs.exp() * (logs - mixture)
        return (terms.sum() / len(student)).to(student.dtype)

    def kl_div(self, logs: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
        def kernel(logs: Tensor) -> tuple[Tensor, Backward]:
            terms = _wide(target).xlogy(_wide(target)) - (_wide(target) * _wide(logs)).where(target > 0, 0)
            count = {"mean": logs.numel(), "batchmean": len(logs)}.get(reduction, 1)
            divisor = 1 if self.has("gradient-not-divided") and reduction == "batchmean" else count
            loss = terms if reduction == "none" else terms.sum() / count
            return loss, lambda upstream: (-_wide(target) * upstream / divisor,)

        return _fused(kernel, logs)

    def mse_loss(self, x: Tensor, target: Tensor) -> Tensor:
        chunks = (_wide(x) - _wide(target)).square().flatten().split(8 * self.block)
        if self.has("mean-of-chunk-means"):
            return torch.stack([chunk.mean() for chunk in chunks]).mean().to(x.dtype)
        return (torch.stack([chunk.sum() for chunk in chunks]).sum() / x.numel()).to(x.dtype)
