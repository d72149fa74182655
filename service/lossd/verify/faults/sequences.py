"""Faults in how a language model's targets are lined up with its positions."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from lossd.spec import Content, Kind, Option, Terms
from lossd.verify.edits.steps import Value
from lossd.verify.faults.parts import mapped, with_inputs
from lossd.verify.faults.registry import fault
from lossd.verify.faults.traits import either, has_input, has_option
from lossd.verify.reference import Reference
from lossd.verify.variants import Tensors, Variant

_SHIFTS = {0: "the shift is missing", 2: "the shift is made twice", -1: "the shift goes the wrong way"}
_TWICE_FLAT = "the shift is made twice, the second time across the ends of the sequences"
_TORCH_IGNORES = -100
_can_ignore = has_option(Option.IGNORE_INDEX)


def _token_ids(reference: Reference) -> list[str]:
    """In a user's function, the whole numbers of which there is one for each row and position of the prediction."""
    shape = reference.inputs[reference.prediction].shape
    names = [] if reference.built_in or len(shape) != 3 or shape[1] < 3 else reference.named(Kind.INTEGER)
    return [name for name in names if reference.inputs[name].shape == shape[:2]]


def _explained(detail: str) -> str:
    return f"Each position should be scored against the next token, but {detail}."


@fault(
    "target-shifted",
    either(_token_ids, lambda reference: has_input(Content.CLASS_IDS)(reference) and _can_ignore(reference)),
    fix="Shift the targets exactly once.",
)
def target_shifted(reference: Reference) -> Iterator[Variant]:
    """Each position was scored against the target of the position next to it."""
    yield from _shifts_around_a_function(reference)
    for name in reference.holding(Content.CLASS_IDS)[-1:] if reference.ignored_id is not None else ():
        ids, due = reference.inputs[name], int(reference.call.roles[name].shifted)
        if ids.shape[-1:] <= (1,):
            return
        for shift in (due + 1, due - 1, *([-1] if due else [])):
            shifted = functional.pad(ids, (-shift, shift), value=reference.ignored_id)
            detail = _SHIFTS[shift] if due else f"target i {'-+'[shift > 0]} 1"
            yield _scored_against(reference, name, shifted, detail)
        if due:
            without_last = functional.pad(ids[..., :-1], (0, 1), value=reference.ignored_id)
            across = _shifted_flat(ids, reference.ignored_id)
            yield _scored_against(reference, name, without_last, "the last position is dropped, with no shift")
            yield _scored_against(reference, name, across, "the shift runs across the ends of the sequences")
            again = functional.pad(
                _shifted_flat(ids[..., 1:], reference.ignored_id), (0, 1), value=reference.ignored_id
            )
            yield _scored_against(reference, name, again, _TWICE_FLAT)
        yield replace(_scored_against(reference, name, ids.roll(-1, -1), "the shift wraps around"), rare=not due)


def _shifted_flat(ids: Tensor, ignored: int | None) -> Tensor:
    return functional.pad(ids.flatten(), (-1, 1), value=ignored).reshape(ids.shape)


def _scored_against(reference: Reference, name: str, ids: Tensor, detail: str) -> Variant:
    """Each position against its own one of `ids`. A loss that shifts them is given one more position to shift in."""
    if not reference.call.roles[name].shifted:
        return with_inputs([name], lambda _: ids, detail)
    axes = reference.call.layout.axes
    axis = axes[reference.prediction].index(axes[name][-1])
    longer = with_inputs([reference.prediction], lambda x: torch.cat([x, x.detach().narrow(axis, 0, 1)], axis))
    earlier = with_inputs([name], lambda _: functional.pad(ids, (1, 0), value=reference.ignored_id))

    def shortened(terms: Terms, _: Tensors) -> Terms:
        weights = None if terms.weights is None else terms.weights[..., :-1]
        return replace(mapped(terms, lambda values: values[..., :-1]), weights=weights)

    return replace(longer + earlier, detail=detail, explanation=_explained(detail), on_terms=(shortened,))


def _shifts_around_a_function(reference: Reference) -> Iterator[Variant]:
    """Nothing is known of what it ignores, so its inputs are cut or lengthened by one position."""
    for name in _token_ids(reference)[:1]:
        shape = reference.inputs[name].shape
        targets = [each for each, tensor in reference.inputs.items() if tensor.shape == shape]
        scores = [each for each, tensor in reference.inputs.items() if tensor.ndim == 3 and tensor.shape[:2] == shape]
        shifted = with_inputs(scores, lambda x: x[:, :-1].contiguous()) + with_inputs(
            targets, lambda y: y[:, 1:].clone()
        )
        if not _shifts_itself(reference):
            yield replace(shifted, detail="target i + 1")
            return
        longer = with_inputs(scores, lambda x: torch.cat([x, x[:, :1].detach()], 1))
        unshifted = longer + with_inputs(targets, lambda y: torch.cat([y[:, :1], y], 1))
        for shift, variant in ((0, unshifted), (2, shifted)):
            yield replace(variant, detail=_SHIFTS[shift], explanation=_explained(_SHIFTS[shift]))
        detail = "the last position is dropped, with no shift"
        yield replace(with_inputs(targets, lambda y: y.roll(1, 1), detail), explanation=_explained(detail))
        if (reference.inputs[name] == _TORCH_IGNORES).any():
            again = with_inputs([name], lambda y: torch.cat([y[:, :1], _shifted_flat(y[:, 1:], _TORCH_IGNORES)], 1))
            yield replace(again, detail=_TWICE_FLAT, explanation=_explained(_TWICE_FLAT))


def _shifts_itself(reference: Reference) -> bool:
    slicings = (step for step in reference.trace.steps if step.name == "getitem" and not step.result.floating)
    indices = (step.operands.get(1, Value()).constant for step in slicings)
    return any(isinstance(index, tuple) and slice(1, None) in index for index in indices)
