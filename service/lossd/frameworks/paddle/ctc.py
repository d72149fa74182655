"""Paddle's CTC, which is warp-ctc."""

import math
from collections.abc import Mapping
from typing import Annotated

import torch
from pydantic import Field

from lossd.frameworks import examples
from lossd.frameworks.arguments import PaddedTranscripts, ZeroInfinity
from lossd.frameworks.arithmetic import straight_through
from lossd.frameworks.ctc import batched, lacks_alignment, negative_log_likelihoods, padded_targets, unnormalised
from lossd.frameworks.declaration import ArgumentMapping, Derived, Quirk
from lossd.frameworks.paddle import paddle
from lossd.frameworks.shapes import check_not_empty
from lossd.losses.ctc import InputLengths, TargetLengths, check_ctc, ctc_cost
from lossd.spec import Blank, Logits, Params, Reduction, Terms
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array


def _check(inputs: Mapping[str, Array], params: Params) -> None:
    check_not_empty(inputs, params)
    names = "labels", "input_lengths", "label_lengths"
    labels, frames, lengths = (inputs[name] for name in names)
    check_ctc(inputs["log_probs"].shape, labels, frames, lengths, params["blank"], names)
    if not lengths.any():
        message = "a batch with no label at all crashes Paddle; use the plain ctc_loss"
        raise InvalidError(message, "inputs.label_lengths", "out_of_range")


def _flat(source: str, name: str) -> Derived:
    return Derived(
        source, "as a vector", lambda call: torch.atleast_1d(vars(call)[source]), lambda call: vars(call)[name]
    )


@paddle.loss(
    r"-\log \sum_{\pi \to y} \prod_t \operatorname{softmax}(x_t)_{\pi_t}",
    "log_probs: T N C, labels: N S, input_lengths: N, label_lengths: N",
    examples.CTC,
    ArgumentMapping(
        "ctc_loss",
        log_probs=Derived(
            "log_probs", "as a batch", lambda call: batched(call.log_probs), lambda call: call.log_probs.log_softmax(2)
        ),
        labels=Derived("targets", "one padded row a sequence", padded_targets, lambda call: call.labels),
        input_lengths=_flat("input_lengths", "input_lengths"),
        label_lengths=_flat("target_lengths", "label_lengths"),
    ),
    Quirk(
        "Despite its name, log_probs holds raw scores: a softmax is applied to it.",
        lambda call: unnormalised(call.log_probs),
    ),
    Quirk(
        "Probabilities are floored at the smallest normal number, so in float32 a frame costs at most 87.3.",
        lambda call: (call.log_probs.softmax(2) < torch.finfo(call.log_probs.dtype).tiny).any(),
    ),
    Quirk("The gradient is by the raw scores, through that softmax.", gradient_only=True),
    Quirk(
        "With no possible alignment the loss is 0, whatever zero_infinity says.",
        lambda call: lacks_alignment(call.labels, call.input_lengths, call.label_lengths).any(),
    ),
    Quirk(
        "The mean divides by label lengths even where they are 0, which gives infinity.",
        lambda call: call.reduction == "mean" and not call.label_lengths.all(),
    ),
    "norm_by_times leaves the value as it is, and divides only the gradient by the number of frames.",
    "Where a probability rounds to exactly 1, Paddle's gradient can be 1 too high; that is not reproduced.",
    "A batch with no label at all crashes Paddle, so it is refused.",
    check=_check,
    cost=ctc_cost,
    symbols={r"\pi": "an alignment", "t": "the frame"},
)
def ctc_loss(
    log_probs: Logits,
    labels: PaddedTranscripts,
    input_lengths: InputLengths,
    label_lengths: TargetLengths,
    *,
    blank: Blank = 0,
    reduction: Reduction = "mean",
    norm_by_times: Annotated[bool, Field(description="Divide each row's gradient by its frames.")] = False,
    zero_infinity: ZeroInfinity = False,
) -> Terms:
    """Negative log-likelihood of label sequences, over all their alignments to the frames.

    The mean first divides each loss by its label length.
    """
    floor = math.log(torch.finfo(torch.promote_types(log_probs.dtype, torch.float32)).tiny)
    # torch's kernel already gives the gradient by the scores behind a softmax.
    logs = straight_through(log_probs.log_softmax(2).clamp_min(floor), surrogate=log_probs)
    possible = ~lacks_alignment(labels, input_lengths, label_lengths)
    values = negative_log_likelihoods(
        logs, labels, input_lengths * possible, label_lengths * possible, blank, zero_infinity
    )
    if norm_by_times:
        values = straight_through(values, surrogate=values / input_lengths)
    return Terms(values, reduction, summands=values / label_lengths)
