"""What the frameworks' CTC losses share."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lossd.dialects.declaration import Arguments


def padded_labels(call: Arguments) -> Tensor:
    """The targets of a plain call, one row a sequence."""
    targets: Tensor = call.targets
    if targets.ndim == 2:
        return targets
    lengths = call.target_lengths.reshape(-1).tolist()
    if not lengths:
        return targets.new_zeros(0, 0)
    return pad_sequence(list(targets[: sum(lengths)].split(lengths)), batch_first=True)


def lacks_alignment(labels: Tensor, frames: Tensor, lengths: Tensor) -> bool:
    """A sequence needs a frame for each label, and one more between equal neighbours."""
    used = torch.arange(labels.shape[1], device=labels.device)[1:] < lengths[:, None]
    return bool((lengths + ((labels[:, 1:] == labels[:, :-1]) & used).sum(1) > frames).any())


def unnormalised(scores: Tensor) -> bool:
    return bool((scores.logsumexp(-1).abs() > 4 * torch.finfo(scores.dtype).eps).any())
