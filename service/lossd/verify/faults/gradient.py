"""Faults of the backward pass, which leave the loss right."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lossd.spec import Kind, Terms
from lossd.verify.faults.parts import fed, mapped
from lossd.verify.faults.registry import BCEL, CE, TRIPLET, can_ignore, fault, has_option
from lossd.verify.reference import Reference, Tensors, Variant, divisor


@fault(needs=has_option("reduction"), gradient_only=True, fix="Divide the gradient by what the loss is divided by.")
def grad_not_scaled(reference: Reference) -> Iterator[Variant]:
    """The gradient is that of the sum though the loss is a mean, or the reverse."""
    right = reference.right
    if right.reduction == "mean":
        yield Variant("of the sum", upstreams=(lambda upstream, terms: upstream * divisor(terms).detach(),))
    elif right.reduction == "sum":
        for count in {float(divisor(replace(right, reduction="mean"))), float(right.values.numel())} - {0}:
            yield Variant("of the mean", upstreams=(partial(_times, 1 / count),))
    elif not right.values.ndim:
        yield Variant("of the sum", upstreams=(partial(_times, reference.call.layout.rows),))


def _times(factor: float, upstream: Tensor, _: Terms) -> Tensor:
    return upstream * factor


@fault(gradient_only=True, fix="Negate it: the gradient follows prediction - target, not target - prediction.")
def grad_sign_flipped(reference: Reference) -> Iterator[Variant]:
    """The gradient has the wrong sign."""

    def flip(name: str, grads: Tensors) -> Tensors:
        return grads | {name: -grads[name]}

    yield Variant(upstreams=(partial(_times, -1),))
    if len(reference.call.grad) > 1:
        yield from (Variant(f"for {name}", regrades=(partial(flip, name),)) for name in reference.call.grad)


@fault(CE, needs=can_ignore, gradient_only=True, fix="Write zeros to the gradient of every ignored position.")
def grad_on_ignored(reference: Reference) -> Iterator[Variant]:
    """Ignored positions got a gradient."""
    ids, axis = reference.inputs[reference.target or ""], reference.class_axis(reference.prediction)
    if reference.ignored_id is None or ids.is_floating_point() or not (ignored := ids == reference.ignored_id).any():
        return

    def leak(label: int | None, terms: Terms, inputs: Tensors) -> Terms:
        logits = inputs[reference.prediction]
        leaked = logits.logsumexp(axis) - (0 if label is None else logits.select(axis, label))
        hidden = (leaked - leaked.detach()).nan_to_num(0) * ignored.reshape(leaked.shape)
        return mapped(terms, lambda values: values + hidden.reshape(values.shape))

    yield Variant(edits=(partial(leak, None),))
    yield Variant("as if their class were 0", edits=(partial(leak, 0),), rare=True)


@fault(
    TRIPLET,
    BCEL,
    gradient_only=True,
    fix="Write the derivative out for this point: 0 at a distance of 0, and sigmoid(x) - t at a logit of 0.",
)
def grad_at_zero(reference: Reference) -> Iterator[Variant]:
    """The gradient is wrong only at an exact zero, where autograd met the kink of abs, max or sqrt."""
    if reference.family == BCEL:
        yield from _at_logit_zero(reference)
        return
    anchor, *others = reference.named(Kind.PREDICTION)
    if len({reference.inputs[name].shape for name in (anchor, *others)}) > 1:
        return
    touching = {name: (reference.inputs[name] == reference.inputs[anchor]).all(-1, keepdim=True) for name in others}
    touching[anchor] = touching[others[0]] | touching[others[1]]

    def spoil(grads: Tensors) -> Tensors:
        return {name: grad.masked_fill(touching[name], math.nan) for name, grad in grads.items()}

    if touching[anchor].any():
        yield Variant("NaN at a distance of 0", regrades=(spoil,))


def _at_logit_zero(reference: Reference) -> Iterator[Variant]:
    """The slope at 0 is taken from far to one side, where the sigmoid is 0 or 1, and the value is kept."""
    zeros = reference.inputs[reference.prediction] == 0

    def keep_values(terms: Terms, _: Tensors) -> Terms:
        return mapped(terms, lambda values: values + (reference.right.values - values).detach())

    if zeros.any():
        for far, detail in ((-40.0, "-t at a logit of 0"), (40.0, "1 - t at a logit of 0")):
            yield replace(fed(reference.prediction, partial(torch.add, far * zeros), detail), edits=(keep_values,))


@fault(gradient_only=True, fix="Multiply the gradient by grad_outputs.")
def upstream_ignored(reference: Reference) -> Iterator[Variant]:
    """The gradient was computed as if the upstream gradient were all ones."""
    if reference.upstream:
        yield Variant(upstreams=(lambda upstream, _: torch.ones_like(upstream),))


@fault(
    needs=lambda loss: "reduction" in loss.params or not loss.coupled,
    gradient_only=True,
    fix="Scale each element's gradient by its own upstream value.",
)
def upstream_misapplied(reference: Reference) -> Iterator[Variant]:
    """One upstream value was applied to every element."""
    if any(upstream.numel() > 1 for upstream in reference.upstream.values()):
        yield Variant("the first", upstreams=(lambda upstream, _: upstream.flatten()[0],))
        yield Variant("their mean", upstreams=(lambda upstream, _: upstream.mean(),))
