"""How far two networks' class outputs are apart: their KL divergence, and how often they agree on the top class."""

from collections.abc import Sequence

import numpy as np

from lossd.scoring.declared_loss import DeclaredLoss
from lossd.scoring.model import ModelResult, ScoredModel
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array
from lossd_client.wire.tensors import values

_LOGARITHMS = ("logits", "log_distribution", "scores", "binary_logits")
_PROBABILITIES = ("distribution", "probabilities")
_CHUNK_ELEMENTS = 1 << 18


def has_class_outputs(models: Sequence[ScoredModel]) -> bool:
    loss = models[0].loss
    are_networks = len(models) == 2 and all(
        model.network and loss.prediction in model.network.outputs for model in models
    )
    content = loss.content(loss.prediction)
    return are_networks and content in (*_LOGARITHMS, *_PROBABILITIES) and (content != "scores" or loss.chooses_a_class)


def compare_outputs(loss: DeclaredLoss, first: ModelResult, baseline: ModelResult) -> list[tuple[Array, Array]]:
    """Each row's sum and count of KL(baseline ‖ first), then of agreements, over the positions that the loss scores."""
    ours, theirs = (_classes_last(loss, values(each.inputs[loss.prediction])) for each in (first, baseline))
    if ours.shape != theirs.shape:
        problem = (
            f"a row's output has shape {list(ours.shape[1:])} in one network and {list(theirs.shape[1:])} in the other"
        )
        raise InvalidError(f"{problem}, so they cannot be compared", code="classes")
    counted = _scored_positions(loss, first, ours.shape[:-1])
    positions = np.nonzero(counted)
    divergences, agreements = np.zeros(counted.shape), np.zeros(counted.shape)
    step = max(1, _CHUNK_ELEMENTS // ours.shape[-1])
    for start in range(0, len(positions[0]), step):
        chunk = tuple(axis[start : start + step] for axis in positions)
        log_q, log_p = (_log_probabilities(loss, each[chunk].astype(np.float64)) for each in (ours, theirs))
        with np.errstate(all="ignore"):
            terms = np.where(np.isneginf(log_p), 0, np.exp(log_p) * (log_p - log_q))
        divergences[chunk] = terms.sum(-1).clip(0)
        agreements[chunk] = log_p.argmax(-1) == log_q.argmax(-1)
    sums, agreed, counts = (each.reshape(len(each), -1).sum(1, float) for each in (divergences, agreements, counted))
    return [(sums, counts), (agreed, counts)]


def _classes_last(loss: DeclaredLoss, output: Array) -> Array:
    """With the rows first. A binary output, each number of which is a choice of its own, gets a last axis of 1."""
    content, axis = loss.content(loss.prediction), loss.class_axis(loss.prediction)
    if content == "binary_logits" or output.ndim < 2 or (content == "probabilities" and not loss.chooses_a_class):
        return output[..., None]
    return np.moveaxis(output, (loss.row_axis(loss.prediction), -1 if axis is None else axis), (0, -1))


def _scored_positions(loss: DeclaredLoss, answer: ModelResult, shape: tuple[int, ...]) -> Array:
    """All but those whose label is ignored. A shifted label is that of the position before it."""
    given = [name for name in loss.inputs if name in answer.inputs and loss.content(name) == "class_ids"]
    ignored = loss.option("ignore_index")
    if not given or ignored is None or (labels := values(answer.inputs[given[-1]])).shape != shape:
        return np.ones(shape, np.bool_)
    kept = np.asarray(labels != ignored)
    return (
        np.concatenate([kept[..., 1:], np.zeros_like(kept[..., :1])], -1) if loss.inputs[given[-1]]["shifted"] else kept
    )


def _log_probabilities(loss: DeclaredLoss, output: Array) -> Array:
    is_binary = output.shape[-1] == 1
    with np.errstate(all="ignore"):
        if loss.content(loss.prediction) in _PROBABILITIES:
            logits = np.log(np.hstack([1 - output, output]) if is_binary else output)
        else:
            logits = np.hstack([-np.logaddexp(0, output), -np.logaddexp(0, -output)]) if is_binary else output
        logits = logits - logits.max(-1, keepdims=True)
        return np.asarray(logits - np.log(np.exp(logits).sum(-1, keepdims=True)))
