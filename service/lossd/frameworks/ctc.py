"""What the frameworks' CTC losses share."""

import torch
from torch import Tensor
from torch.nn import functional

from lossd.frameworks.arithmetic import in_float32_or_wider
from lossd.frameworks.declaration import Arguments


def padded(labels: Tensor, lengths: Tensor, width: int) -> Tensor:
    """The first `width` labels of each sequence, one row a sequence, with 0 past its end."""
    places = torch.arange(width, device=labels.device)
    present = places < lengths[:, None]
    starts = (lengths.cumsum(0) - lengths)[:, None]
    return (labels[:, :width] if labels.ndim == 2 else labels[(starts + places) * present]) * present


def padded_targets(call: Arguments) -> Tensor:
    """The targets of a plain call, one row a sequence."""
    targets: Tensor = call.targets
    lengths = call.target_lengths.flatten()
    return targets if targets.ndim == 2 else padded(targets, lengths, max(lengths.tolist(), default=0))


def batched(log_probs: Tensor) -> Tensor:
    return log_probs if log_probs.ndim == 3 else log_probs[:, None]


def negative_log_likelihoods(
    log_probs: Tensor, labels: Tensor, frames: Tensor, lengths: Tensor, blank: int, zero_infinity: bool
) -> Tensor:
    """torch's kernel. Its memory grows with the labels, so those beyond any possible alignment are dropped."""
    capped = lengths.clamp_max(len(log_probs) + 1)
    labels = padded(labels, lengths, int(capped.max()))
    return in_float32_or_wider(functional.ctc_loss, log_probs, labels, frames, capped, blank, "none", zero_infinity)


def lacks_alignment(labels: Tensor, frames: Tensor, lengths: Tensor) -> Tensor:
    """A sequence needs a frame for each label, and one more between equal neighbours."""
    used = torch.arange(labels.shape[1], device=labels.device)[1:] < lengths[:, None]
    return lengths + ((labels[:, 1:] == labels[:, :-1]) & used).sum(1) > frames


def unnormalised(scores: Tensor) -> bool:
    return bool((scores.logsumexp(-1).abs() > 4 * torch.finfo(scores.dtype).eps).any())
