"""optax's CTC, which marks padding with masks and writes log 0 as a large negative number."""

from collections.abc import Mapping
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import pad

from lossd.frameworks import examples
from lossd.frameworks.arguments import PaddedTranscripts
from lossd.frameworks.arithmetic import at_least, at_most, one_hot
from lossd.frameworks.ctc import batched, lacks_alignment, padded_targets, unnormalised
from lossd.frameworks.declaration import ArgumentMapping, Derived, Quirk
from lossd.frameworks.optax import optax
from lossd.limits import STEP_WORK, Cost, checkpoint
from lossd.numerics.primitives import primitive
from lossd.spec import (
    Content,
    InputWarning,
    Kind,
    Layout,
    Logits,
    Option,
    Params,
    Role,
    elementwise_cost,
    pairwise_cost,
)
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array
from lossd_client.wire.tensors import first

_LogitPaddings = Annotated[Tensor, Role(Kind.MASK, "1 where the frames have ended.", content=Content.INPUT_LENGTHS)]
_LabelPaddings = Annotated[Tensor, Role(Kind.MASK, "1 where the labels have ended.", content=Content.TARGET_LENGTHS)]

_STEPS_PER_FRAME = 60
_BYTES_PER_FRAME = 40_000  # autograd's own records


def _cost(layout: Layout) -> Cost:
    rows, frames, labels, classes = (layout[name] for name in "NTSC")
    steps = Cost(memory=_BYTES_PER_FRAME * frames, work=_STEPS_PER_FRAME * STEP_WORK * frames)
    emissions = pairwise_cost(rows * frames, labels + 1, classes) + elementwise_cost(rows * labels * classes)
    return steps + emissions + elementwise_cost(rows * frames * (labels + 1))


def _check(inputs: Mapping[str, Array], params: Params) -> InputWarning | None:
    _, frames, classes = inputs["logits"].shape
    if params["blank_id"] >= classes:
        raise InvalidError(
            f"blank_id is {params['blank_id']}, but logits has {classes} classes", "params.blank_id", "param"
        )
    if not frames:
        raise InvalidError("logits has no frames", "inputs.logits", "shape")
    labels = inputs["labels"]
    if (unknown := ((labels < 0) | (labels >= classes)) & ~inputs["label_paddings"]).any():
        place, value, _ = first(unknown, labels, "labels")
        return InputWarning(
            "out_of_range", f"{place} is {value}, but logits has {classes} classes; optax gives it probability 1"
        )
    return None


def _paddings(lengths: Tensor, width: int) -> Tensor:
    return torch.arange(width, device=lengths.device) >= lengths.reshape(-1, 1)


@optax.loss(
    r"-\log \sum_{\pi \mapsto y} \prod_t \operatorname{softmax}(x_t)_{\pi_t}",
    "logits: N T C, logit_paddings: N T, labels: N S, label_paddings: N S",
    ([examples.LOGITS + examples.TARGETS], [[0, 0, 0, 1]], [[1, 2]], [[0, 0]]),
    ArgumentMapping(
        "ctc_loss",
        logits=Derived(
            "log_probs",
            "batch first",
            lambda call: batched(call.log_probs).transpose(0, 1),
            lambda call: call.logits.log_softmax(2).transpose(0, 1),
        ),
        logit_paddings=Derived(
            "input_lengths",
            "as a padding mask",
            lambda call: _paddings(call.input_lengths, len(call.log_probs)),
            lambda call: (~call.logit_paddings).sum(1),
        ),
        labels=Derived("targets", "one padded row a sequence", padded_targets, lambda call: call.labels),
        label_paddings=Derived(
            "target_lengths",
            "as a padding mask",
            lambda call: _paddings(call.target_lengths, padded_targets(call).shape[1]),
            lambda call: (~call.label_paddings).sum(1),
        ),
        blank_id="blank",
    ),
    Quirk("The gradient is by the logits, through a log_softmax.", gradient_only=True),
    Quirk(
        "It takes logits, batch first, and applies log_softmax.",
        lambda call: unnormalised(call.logits),
    ),
    Quirk(
        "Losses are not divided by their label lengths, as torch's and Paddle's means do.",
        lambda call: call.reduction == "mean",
    ),
    Quirk(
        "With no possible alignment it is about 1e5, not infinity.",
        lambda call: lacks_alignment(call.labels, (~call.logit_paddings).sum(1), (~call.label_paddings).sum(1)).any(),
    ),
    check=_check,
    cost=_cost,
    symbols={r"\pi": "an alignment", "t": "the frame"},
)
def ctc_loss(
    logits: Logits,
    logit_paddings: _LogitPaddings,
    labels: PaddedTranscripts,
    label_paddings: _LabelPaddings,
    *,
    blank_id: Annotated[int, Field(ge=0, description="The class of the blank."), Option.BLANK] = 0,
    log_epsilon: Annotated[float, Field(description="What stands for the logarithm of 0.")] = -100_000,
) -> Tensor:
    """Connectionist temporal classification: the negative log-likelihood of a label sequence over all alignments."""
    # log_epsilon does not fit 16 bits.
    logs = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(2)
    emissions = logs @ one_hot(labels, logs.shape[2], logs).mT
    repeats = pad(labels[:, :-1] == labels[:, 1:], (0, 1))[:, : labels.shape[1]].to(logs.dtype)
    to_next_label, to_blank = log_epsilon * repeats, log_epsilon * (1 - repeats)

    # Log-probabilities of the paths that have given k labels, and end on the k-th or on a blank after it.
    on_label = torch.full_like(repeats, log_epsilon)
    on_blank = pad(on_label, (1, 0))
    frames = zip(emissions.unbind(1), logs[:, :, blank_id, None].unbind(1), logit_paddings.T[:, :, None], strict=True)
    for emission, blank, ended in frames:
        checkpoint()
        ready = _merge_paths(on_blank, on_label + to_next_label)
        on_blank = on_blank.where(ended, _merge_paths(ready + blank, on_label + blank + to_blank))
        on_label = on_label.where(ended, _logaddexp(ready[:, :-1] + emission, on_label + emission))
    likelihoods = at_most(_merge_paths(on_blank, on_label), 0)
    return at_least(-likelihoods.gather(1, (~label_paddings).sum(1, keepdim=True))[:, 0], 0)


def _merge_paths(on_blank: Tensor, from_label: Tensor) -> Tensor:
    return torch.cat([on_blank[:, :1], _logaddexp(on_blank[:, 1:], from_label)], 1)


@primitive
def _logaddexp(one: Tensor, other: Tensor) -> Tensor:
    """Its slopes are `exp(x - result)`, as JAX's are, and so lose the digits that a tolerance must allow for."""
    return torch.stack([one, other]).logsumexp(0)


@_logaddexp.stable
def _(one: Tensor, other: Tensor) -> Tensor:
    return torch.logaddexp(one, other)
