"""Connectionist temporal classification (Graves et al., 2006)."""

from collections.abc import Mapping
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from lossd.limits import STEP_WORK, Cost
from lossd.numerics.ctc import ctc_nll
from lossd.spec import (
    NON_NEGATIVE,
    Blank,
    Content,
    InputWarning,
    Kind,
    Layout,
    LogProbabilities,
    Params,
    Reduction,
    Role,
    Terms,
    elementwise_cost,
    loss,
    refuse_where,
)
from lossd.spec.shapes import Shape
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array

Transcripts = Annotated[
    Tensor,
    Role(Kind.INTEGER, "Class ids without blanks: padded rows, or all rows end to end.", content=Content.TRANSCRIPTS),
]
InputLengths = Annotated[
    Tensor, Role(Kind.INTEGER, "The frames in each row.", NON_NEGATIVE, enforced=True, content=Content.INPUT_LENGTHS)
]
TargetLengths = Annotated[
    Tensor, Role(Kind.INTEGER, "The labels in each row.", NON_NEGATIVE, enforced=True, content=Content.TARGET_LENGTHS)
]


def ctc_cost(layout: Layout) -> Cost:
    """For frames T, rows N, classes C and labels S. A transcript longer than the frames is not followed to its end."""
    frames, rows = layout["T"] + 1, layout["N"]
    cells, scores = frames * rows * (2 * min(layout["S"], frames) + 1), frames * rows * layout["C"]
    alignments = Cost(memory=8 * (6 * cells + 4 * scores), work=1000 * cells + 200 * scores + 12 * frames * STEP_WORK)
    return alignments + elementwise_cost(rows * layout["S"])


def check_ctc(
    shape: Shape,
    labels: Array,
    input_lengths: Array,
    label_lengths: Array,
    blank: int,
    names: tuple[str, str, str] = ("targets", "input_lengths", "target_lengths"),
) -> None:
    """Refuse what would read out of bounds in scores of this shape. Padding may hold anything."""
    frames, classes = shape[0], shape[-1]
    labels_name, input_lengths_name, label_lengths_name = names
    if not 0 <= blank < classes:
        raise InvalidError(f"blank is {blank}, but there are {classes} classes", "params.blank", "out_of_range")
    refuse_where(input_lengths > frames, input_lengths, input_lengths_name, f"at most the {frames} frames given")
    room = labels.shape[-1]
    refuse_where(label_lengths > room, label_lengths, label_lengths_name, f"at most the {room} labels given")
    if labels.ndim == 1 and len(shape) == 3:
        if (total := int(label_lengths.sum())) != room:
            message = f"{label_lengths_name} adds up to {total}, but {labels_name} holds {room} labels end to end"
            raise InvalidError(message, f"inputs.{label_lengths_name}", "shape")
        read = np.ones(room, bool)
    else:
        read = np.arange(room) < label_lengths.reshape(*labels.shape[:-1], 1)
    wrong = (labels < 0) | (labels >= classes) | (labels == blank)
    refuse_where(read & wrong, labels, labels_name, f"a class id below {classes} other than the blank, {blank}")


def _check(inputs: Mapping[str, Array], params: Params) -> InputWarning | None:
    labels, frames, lengths = inputs["targets"], inputs["input_lengths"], inputs["target_lengths"]
    check_ctc(inputs["log_probs"].shape, labels, frames, lengths, params["blank"])
    return None if params["zero_infinity"] else _too_few_frames(labels, frames.ravel(), lengths.ravel())


def _too_few_frames(labels: Array, frames: Array, lengths: Array) -> InputWarning | None:
    """A transcript needs a frame for each label, and one more for the blank between two equal labels."""
    flat = labels.ravel()
    starts = np.arange(len(lengths)) * labels.shape[1] if labels.ndim == 2 else lengths.cumsum() - lengths
    repeats = np.concatenate([[0], (flat[1:] == flat[:-1]).cumsum(), [0]])
    needed = lengths + repeats[starts + (lengths - 1).clip(0)] - repeats[starts]
    for row in np.flatnonzero(needed > frames)[:1]:
        message = f"row {row} has {frames[row]} frames, but its transcript needs {needed[row]}, so its loss is infinite"
        return InputWarning("no_alignment", f"{message}; zero_infinity makes it 0")
    return None


@loss(
    formula=r"-\log \sum_{\pi \to y} \prod_t e^{x_{t, \pi_t}}",
    shapes=[
        "log_probs: T N C, targets: N S, input_lengths: N, target_lengths: N",
        "log_probs: T N C, targets: S, input_lengths: N, target_lengths: N",
        "input_lengths: , target_lengths: , log_probs: T C, targets: S",
        "input_lengths: 1, target_lengths: 1, log_probs: T C, targets: S",
        "input_lengths: 1, target_lengths: 1, log_probs: T C, targets: 1 S",
    ],
    example={
        "log_probs": [[[-0.6931, -1.2040, -1.6094]], [[-1.3863, -0.5108, -1.8971]], [[-1.6094, -2.3026, -0.3567]]],
        "targets": [[1, 2]],
        "input_lengths": [3],
        "target_lengths": [2],
    },
    rows="N",
    check=_check,
    cost=ctc_cost,
    widens_itself=True,
    source="torch.nn.functional.ctc_loss",
    symbols={r"\pi": "an alignment", "t": "the frame"},
    aliases=["connectionist temporal classification"],
)
def ctc_loss(
    log_probs: LogProbabilities,
    targets: Transcripts,
    input_lengths: InputLengths,
    target_lengths: TargetLengths,
    *,
    blank: Blank = 0,
    reduction: Reduction = "mean",
    zero_infinity: Annotated[bool, Field(description="Give a row with no possible alignment a loss of 0.")] = False,
) -> Terms:
    """Negative log-likelihood of transcripts, over all their alignments to the frames.

    The mean first divides each loss by its transcript's length. The gradient is by `log_probs` themselves.
    """
    batched = log_probs if log_probs.ndim == 3 else log_probs[:, None]
    frames, lengths = input_lengths.flatten(), target_lengths.flatten()
    values = ctc_nll(batched, targets, frames, lengths, blank).reshape(log_probs.shape[1:-1])
    if zero_infinity:
        values = values.masked_fill(values == torch.inf, 0)
    return Terms(values, reduction, summands=values / lengths.clamp(min=1).reshape(values.shape))
