"""The hinges between every true class and every false one."""

import torch
from torch import Tensor

from lossd.numerics.calculus import nan_or_zero, weigh
from lossd.numerics.primitives import primitive


@primitive
def multilabel_hinge(scores: Tensor, ids: Tensor, listed: Tensor, is_true: Tensor) -> Tensor:
    """For each false class, the sum of its hinges with the true ones, which are the `listed` entries of `ids`."""
    longest = int(listed.sum(-1).max()) if listed.numel() else 0
    hinges = (1 - scores.gather(-1, ids[..., :longest])[..., None] + scores[..., None, :]).relu()
    return (hinges * listed[..., :longest, None]).sum(-2) * ~is_true


@multilabel_hinge.stable
def _(scores: Tensor, ids: Tensor, listed: Tensor, is_true: Tensor) -> Tensor:
    # Sorting spares us the C x C pairs. A false class is charged for the k lowest true scores: k times its hinge with
    # the highest of them, plus how far the others lie below that one. No term is negative, so nothing cancels.
    longest = max(int(listed.count_nonzero(-1).max()), 1) if listed.numel() else 0
    ranked = scores.gather(-1, ids[..., :longest]).masked_fill(~listed[..., :longest], torch.inf).sort(-1).values
    ranks = torch.arange(ranked.shape[-1], device=scores.device)
    below = (ranked.diff(prepend=ranked[..., :1]).nan_to_num(0, torch.inf) * ranks).cumsum(-1)
    fixed = scores.detach()
    reach = fixed + 1
    reach = reach.nextafter(fixed.abs() * 2).where((reach == fixed) & fixed.isfinite(), reach)  # where the 1 is lost
    count = torch.searchsorted(ranked.detach().contiguous(), reach.contiguous()).masked_fill_(is_true, 0)
    highest = (count - 1).clamp_(min=0)
    charges = weigh(scores - ranked.gather(-1, highest) + 1, count) + below.gather(-1, highest)
    return charges + nan_or_zero(scores) * scores.nan_to_num()
