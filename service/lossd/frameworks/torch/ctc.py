"""torch's CTC."""

from collections.abc import Mapping

from lossd.frameworks.arguments import ZeroInfinity
from lossd.frameworks.ctc import batched, negative_log_likelihoods
from lossd.frameworks.declaration import Quirk
from lossd.frameworks.shapes import check_not_empty
from lossd.frameworks.torch import torch_loss
from lossd.losses import ctc
from lossd.losses.ctc import InputLengths, TargetLengths
from lossd.spec import Blank, LogProbabilities, Params, Reduction, Terms
from lossd_client.wire.dtypes import Array


def _check(inputs: Mapping[str, Array], params: Params) -> None:
    check_not_empty(inputs, params)
    lengths = inputs["input_lengths"], inputs["target_lengths"]
    ctc.check_ctc(inputs["log_probs"].shape, inputs["targets"], *lengths, params["blank"])


@torch_loss(
    ctc.ctc_loss,
    Quirk("The gradient is by the logits, as if a log_softmax came first.", gradient_only=True),
    check=_check,
    cost=ctc.ctc_cost,
    true_gradient=False,
)
def ctc_loss(
    log_probs: LogProbabilities,
    targets: ctc.Transcripts,
    input_lengths: InputLengths,
    target_lengths: TargetLengths,
    *,
    blank: Blank = 0,
    reduction: Reduction = "mean",
    zero_infinity: ZeroInfinity = False,
) -> Terms:
    """Negative log-likelihood of transcripts, over all their alignments to the frames.

    The mean first divides each loss by its transcript's length.
    """
    values = negative_log_likelihoods(
        batched(log_probs), targets, input_lengths.flatten(), target_lengths.flatten(), blank, zero_infinity
    )
    values = values.reshape(log_probs.shape[1:-1])
    return Terms(values, reduction, summands=values / target_lengths.clamp_min(1).reshape(values.shape))
