"""The sum over all alignments of a transcript to the frames.

Torch's own kernel differentiates as if a log_softmax came first, and the true gradient cannot be had back from that
without cancellation, so the recursion is written out here. It has no shorter textbook form.
"""

import torch
from torch import Tensor

from lossd.limits import checkpoint
from lossd.numerics.calculus import ClosedForm, closed_form, first_order_only


def ctc_nll(log_probs: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """Each row's negative log-likelihood in float64, from `log_probs` of shape (frames, rows, classes)."""
    followed = lengths.clamp(max=len(log_probs) + 1)  # a longer transcript has no alignment either
    states = _states(targets, lengths, followed, blank)
    return _negative_log_likelihood(_emissions(log_probs, states), states, frames, 2 * followed + 1)[:, 0]


def _emissions(log_probs: Tensor, states: Tensor) -> Tensor:
    """Only these are widened. The states of a class read through one of them, so their gradients add up in float64."""
    places = torch.arange(states.shape[1], device=states.device).expand_as(states)
    chosen = states.new_zeros(log_probs.shape[1:]).scatter_(1, states, places).gather(1, states)
    shape = len(log_probs), -1, -1
    return log_probs.gather(2, states.expand(shape)).double().gather(2, chosen.expand(shape))


def _states(targets: Tensor, lengths: Tensor, followed: Tensor, blank: int) -> Tensor:
    """Each row's labels, with a blank before, between and after them."""
    places = torch.arange(int(followed.max()) if len(followed) else 0, device=targets.device)
    present = places < followed[:, None]
    if targets.ndim == 1:
        labels = targets[((lengths.cumsum(0) - lengths)[:, None] + places) * present]
    else:
        labels = targets[:, : len(places)]
    states = targets.new_full((len(lengths), 2 * len(places) + 1), blank)
    states[:, 1::2] = labels.where(present, blank)
    return states


@closed_form
def _negative_log_likelihood(
    emissions: Tensor, states: Tensor, frame_counts: Tensor, state_counts: Tensor
) -> ClosedForm:
    first_order_only("its gradient comes from a recursion over the frames")
    times, rows, places = (torch.arange(size, device=states.device) for size in emissions.shape)
    past = (times[:, None] >= frame_counts)[..., None]
    # A frame's largest emission is taken out of every path, or it would drown the differences between them.
    offsets = emissions.amax(2, keepdim=True)
    offsets.masked_fill_(past | (offsets > -1) | offsets.isinf(), 0)
    emissions = emissions - offsets
    arrivals = _arrivals(emissions, states)

    def slope() -> Tensor:
        # The ways to finish from a state are the ways to arrive at it in the reversed row.
        back_times = (frame_counts - 1 - times[:, None]) % max(len(times), 1)
        back_places = (state_counts[:, None] - 1 - places) % len(places)
        reverse = back_times[..., None], rows[:, None], back_places
        through = _arrivals(emissions[reverse], states.gather(1, back_places))[reverse].add_(emissions)
        through.add_(arrivals[:-1]).masked_fill_(places >= state_counts[:, None], -torch.inf)
        return through.softmax(2).masked_fill_(past, 0).neg_()

    # Every whole alignment can step into the last blank, one frame past the end.
    return 0 - arrivals[frame_counts, rows, state_counts - 1][:, None] - offsets.sum(0), slope


def _arrivals(emissions: Tensor, states: Tensor) -> Tensor:
    """The log-probability of coming to each state at each frame, before that frame's own emission."""
    frames, rows, width = emissions.shape
    arrivals = emissions.new_full((frames + 1, rows, width), -torch.inf)
    arrivals[0, :, :2] = 0
    # A path stays, steps on, or skips the blank between two different labels.
    barrier = emissions.new_zeros(states.shape).masked_fill_(states == states.roll(2, 1), -torch.inf)
    padded = emissions.new_full((rows, width + 2), -torch.inf)
    stay, step, skip = padded[:, 2:], padded[:, 1:-1], padded[:, :-2]
    for frame in range(frames):
        checkpoint()
        torch.add(arrivals[frame], emissions[frame], out=stay)
        torch.logaddexp(stay.logaddexp(step), skip + barrier, out=arrivals[frame + 1])
    return arrivals
