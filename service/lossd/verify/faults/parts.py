"""What faults are built from: changes to terms, and other log-probabilities inside a cross-entropy."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossd.devices import TORCH_DTYPES
from lossd.spec import Params, Terms
from lossd.verify.faults.registry import NPAIR, SOFTMAXES
from lossd.verify.reference import Formula, Reference, Tensors, Variant, addends


def mapped(terms: Terms, change: Callable[[Tensor], Tensor]) -> Terms:
    summands = None if terms.summands is None else change(terms.summands)
    return replace(terms, values=change(terms.values), summands=summands)


def each_term(change: Callable[[Tensor], Tensor], detail: str = "", *, rare: bool = False) -> Variant:
    return Variant(detail, edits=(lambda terms, _: mapped(terms, change),), rare=rare)


def scaled(factor: float, detail: str = "") -> Variant:
    return each_term(lambda values: values * factor, detail)


def divided_by(count: float, detail: str = "") -> Variant:
    """The sum of the terms over `count`, in place of the reduction."""

    def edit(terms: Terms, _: Tensors) -> Terms:
        parts = addends(terms)
        return replace(terms, values=parts, summands=None, reduction="mean", weights=parts.new_tensor(count))

    return Variant(detail, edits=(edit,))


def fed(name: str, change: Callable[[Tensor], Tensor], detail: str = "", *, rare: bool = False) -> Variant:
    return Variant(detail, feeds=(lambda inputs: inputs | {name: change(inputs[name])},), rare=rare)


def spoilt(reference: Reference, marked: Tensor, detail: str = "") -> Variant:
    """NaN in the marked terms and in the gradients behind them. Marks that match no term spoil all."""

    def spoil(values: Tensor) -> Tensor:
        marks = marked.reshape(values.shape) if marked.numel() == values.numel() else marked.any()
        return values * torch.ones_like(values).masked_fill(marks, math.nan)

    if reference.family in SOFTMAXES:
        marked = marked.expand(reference.right.values.shape)
    return each_term(spoil, detail)


def rounded(values: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """Rounded to a type and widened again. The gradient passes through."""
    return values + (values.to(TORCH_DTYPES[dtype]).double() - values).nan_to_num(0, math.inf, -math.inf).detach()


def claimed(reference: Reference) -> np.dtype[Any]:
    return next(iter(reference.precisions.values()))


def logits_of(reference: Reference, inputs: Tensors) -> tuple[Tensor, int] | None:
    """The argument of the loss's softmax, and its axis."""
    if reference.family == NPAIR:
        return (inputs["anchor"] @ inputs["positive"].T, 1)
    logits = inputs[reference.prediction]
    return (logits, reference.class_axis(reference.prediction)) if logits.ndim else None


def with_log_probabilities(reference: Reference, log_softmax: Callable[[Tensor, int], Tensor]) -> Formula:
    """The loss with another function in the place of its log-softmax, and every option still honoured."""

    def formula(inputs: Tensors, params: Params) -> Terms:
        logits, axis = logits_of(reference, inputs) or (inputs[reference.prediction], 0)
        scores = log_softmax(logits, axis)
        if reference.family in SOFTMAXES:
            return Terms(scores.exp() if reference.family == "softmax" else scores)
        if reference.family == NPAIR:
            return _rescored_pairs(reference.formula(inputs, params), inputs["labels"], logits.log_softmax(1) - scores)
        # Fed the scores, the loss normalises them. That adds their logsumexp times the row's total target weight,
        # and the loss of equal logits is that weight times log C.
        terms = reference.formula(inputs | {reference.prediction: scores}, params)
        uniform = reference.formula(inputs | {reference.prediction: torch.zeros_like(scores)}, params).values
        excess = scores.logsumexp(axis).reshape(uniform.shape) * uniform / math.log(max(logits.shape[axis], 2))
        return mapped(terms, lambda values: values - excess.masked_fill(uniform == 0, 0))

    return formula


def _rescored_pairs(terms: Terms, labels: Tensor, lost: Tensor) -> Terms:
    same = labels.reshape(-1, 1) == labels.reshape(1, -1)
    extra = lost.masked_fill(~same, 0).sum(1) / same.sum(1)
    return mapped(terms, lambda values: values + (extra if values.shape == extra.shape else extra.mean()))


def with_binary_logs(reference: Reference, logs: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Formula:
    """A binary cross-entropy with other values for log p and log(1 - p), as functions of its prediction."""

    def formula(inputs: Tensors, params: Params) -> Terms:
        target = inputs[reference.target or ""]
        if smoothing := params.get("label_smoothing"):
            target = target * (1 - smoothing) + smoothing / 2
        log_yes, log_no = logs(inputs[reference.prediction])
        values = -(inputs.get("pos_weight", 1) * target * log_yes + (1 - target) * log_no) * inputs.get("weight", 1)
        terms = reference.formula(inputs, params)
        if values.shape != terms.values.shape:  # Keras averages the last axis first
            values = values.mean(params.get("axis", -1))
            values = values * inputs["sample_weight"].reshape(-1) if "sample_weight" in inputs else values
        return replace(terms, values=values, summands=None)

    return formula
