"""Faults of the backward pass, which leave the loss right."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lossd.spec import Content, Option, Terms
from lossd.verify.edits.steps import Edit, PendingStep
from lossd.verify.faults.parts import mapped, with_inputs
from lossd.verify.faults.reduction import last_reduction
from lossd.verify.faults.registry import fault
from lossd.verify.faults.traits import NORMS, either, has_input, has_option, has_rows_apart, has_step, reduces
from lossd.verify.reference import Reference
from lossd.verify.variants import Tensors, Variant


def _other_reductions(reference: Reference) -> list[Variant]:
    return [*last_reduction(reference, "mean", "sum"), *last_reduction(reference, "sum", "mean")]


def _with_right_values(reference: Reference, variant: Variant) -> Variant:
    def keep_values(terms: Terms, _: Tensors) -> Terms:
        return mapped(terms, lambda values: values + (reference.right.values - values).detach())

    return replace(variant, on_terms=(keep_values,))


@fault(
    "grad-not-scaled",
    either(reduces, _other_reductions),
    gradient_only=True,
    fix="Divide the gradient by what the loss is divided by.",
)
def grad_not_scaled(reference: Reference) -> Iterator[Variant]:
    """The gradient is that of the sum though the loss is a mean, or the reverse."""
    right = reference.right
    if not reduces(reference):
        yield from (_with_right_values(reference, each) for each in _other_reductions(reference))
    elif right.reduction == "mean":
        yield Variant("of the sum", on_upstream=(lambda upstream, terms: upstream * terms.divisor().detach(),))
    elif right.reduction == "sum":
        for count in {float(right.total_weight()), float(right.values.numel())} - {0}:
            yield Variant("of the mean", on_upstream=(partial(_times, 1 / count),))
    elif not right.values.ndim:
        yield Variant("of the sum", on_upstream=(partial(_times, reference.call.layout.rows),))


def _times(factor: float, upstream: Tensor, _: Terms) -> Tensor:
    return upstream * factor


@fault(
    "grad-sign-flipped",
    gradient_only=True,
    fix="Negate it: the gradient follows prediction - target, not target - prediction.",
)
def grad_sign_flipped(reference: Reference) -> Iterator[Variant]:
    """The gradient has the wrong sign."""

    def flip(name: str, grads: Tensors) -> Tensors:
        return grads | {name: -grads[name]}

    yield Variant(on_upstream=(partial(_times, -1),))
    if len(reference.call.grad) > 1:
        yield from (Variant(f"for {name}", on_grads=(partial(flip, name),)) for name in reference.call.grad)


@fault(
    "grad-on-ignored",
    has_option(Option.IGNORE_INDEX),
    has_input(Content.LOGITS),
    gradient_only=True,
    fix="Write zeros to the gradient of every ignored position.",
)
def grad_on_ignored(reference: Reference) -> Iterator[Variant]:
    """Ignored positions got a gradient."""
    axis = reference.class_axis(reference.prediction)

    def leak(name: str, label: int | None, terms: Terms, inputs: Tensors) -> Terms:
        logits, ignored = inputs[reference.prediction], reference.scored_ids(name).eq(reference.ignored_id or 0)
        leaked = logits.logsumexp(axis) - (0 if label is None else logits.select(axis, label))
        hidden = (leaked - leaked.detach()).nan_to_num(0) * ignored.reshape(leaked.shape)
        return mapped(terms, lambda values: values + hidden.reshape(values.shape))

    for name in reference.holding(Content.CLASS_IDS)[-1:] if reference.ignored_id is not None else ():
        if reference.scored_ids(name).eq(reference.ignored_id or 0).any():
            yield Variant(on_terms=(partial(leak, name, None),))
            yield Variant("as if their class were 0", on_terms=(partial(leak, name, 0),), rare=True)


@fault(
    "grad-at-zero",
    either(has_step(*NORMS), has_input(Content.BINARY_LOGITS)),
    gradient_only=True,
    fix="Write the derivative out for this point: 0 at a distance of 0, and sigmoid(x) - t at a logit of 0.",
)
def grad_at_zero(reference: Reference) -> Iterator[Variant]:
    """The gradient is wrong only at an exact zero, where autograd met the kink of abs, max or sqrt."""
    norms = reference.trace.named(*NORMS)
    if any((norm == 0).any() for norm in reference.results_of(norms)):
        yield Variant("NaN at a length of 0", edits=(Edit(norms, _root_of_squares),), degenerate=True)
    for name in reference.holding(Content.BINARY_LOGITS):
        if (zeros := reference.inputs[name] == 0).any():
            # The slope at 0 is taken from far to one side, where the sigmoid is 0 or 1.
            for far, detail in ((-40.0, "-t at a logit of 0"), (40.0, "1 - t at a logit of 0")):
                yield _with_right_values(reference, with_inputs([name], partial(torch.add, far * zeros), detail))


def _root_of_squares(operation: PendingStep) -> Any:
    """The same norm, with the slope of a square root at 0."""
    norm, x = operation.run(), operation.operands[0]
    squares = x.square().sum(-1).reshape(norm.shape)
    return norm + 0 * squares.sqrt()


@fault("upstream-ignored", gradient_only=True, fix="Multiply the gradient by grad_outputs.")
def upstream_ignored(reference: Reference) -> Iterator[Variant]:
    """The gradient was computed as if the upstream gradient were all ones."""
    if reference.upstream:
        yield Variant(on_upstream=(lambda upstream, _: torch.ones_like(upstream),))


@fault(
    "upstream-misapplied",
    has_rows_apart,
    gradient_only=True,
    fix="Scale each element's gradient by its own upstream value.",
)
def upstream_misapplied(reference: Reference) -> Iterator[Variant]:
    """One upstream value was applied to every element."""
    if any(upstream.numel() > 1 for upstream in reference.upstream.values()):
        yield Variant("the first", on_upstream=(lambda upstream, _: upstream.flatten()[0],))
        yield Variant("their mean", on_upstream=(lambda upstream, _: upstream.mean(),))
