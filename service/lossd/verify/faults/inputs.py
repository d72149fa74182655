"""The same call on inputs that were repeated, ignored, moved about or transformed."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations, permutations, product

import torch
from torch import Tensor
from torch.nn import functional

from lossd.devices import to_numpy
from lossd.spec import Content, Kind
from lossd.verify.faults.parts import Transform, with_inputs
from lossd.verify.faults.registry import Scope, fault
from lossd.verify.reference import Reference
from lossd.verify.variants import Tensors, Variant

# The words complete "the result with x ...".
_USUAL: dict[str, Transform] = {
    "taken as 0": lambda x: x * 0,
    "negated": torch.neg,
    "taken from 1": lambda x: 1 - x,
    "squared": torch.square,
    "under a square root": torch.sqrt,
    "passed through exp": torch.exp,
    "passed through log": torch.log,
    "passed through a sigmoid": torch.sigmoid,
    "taken as 1": lambda x: x * 0 + 1,
}
_RARE: dict[str, Transform] = {
    "inverted": torch.reciprocal,
    "doubled": lambda x: 2 * x,
    "halved": lambda x: x / 2,
    "without its sign": torch.abs,
    "clamped at 0": torch.relu,
    "clamped between 0 and 1": lambda x: x.clamp(0, 1),
    "passed through softplus": functional.softplus,
    "passed through tanh": torch.tanh,
    "passed through log1p": torch.log1p,
    "passed through a log-sigmoid": functional.logsigmoid,
    "turned into logits": torch.logit,
    "rounded to whole numbers": torch.round,
    "cut off to whole numbers": torch.trunc,
    "mapped from 0 and 1 to -1 and 1": lambda x: 2 * x - 1,
    "mapped from -1 and 1 to 0 and 1": lambda x: (x + 1) / 2,
    "scaled to a sum of 1": lambda x: x / x.sum(),
    "scaled to a mean of 1": lambda x: x / x.mean(),
    "replaced by its mean": lambda x: x.mean().expand_as(x),
}


@fault(
    "other-input",
    scope=Scope.GENERAL,
    rarity=1,
    fix="Check what the caller passes: each input once, in its place, and in the form that the loss takes.",
)
def other_input(reference: Reference) -> Iterator[Variant]:
    """The call was made on other inputs."""
    for variant in (*_transformed(reference), *_exchanged(reference), *_rearranged(reference)):
        yield replace(variant, explanation=f"This is the result with {variant.detail}.")
    for name in reference.call.grad if len(reference.call.grad) > 1 else ():
        detached = with_inputs([name], Tensor.detach, f"{name} detached")
        yield replace(detached, explanation=f"No gradient flows to {name}: it is detached.", degenerate=True)
    for name, other in product(reference.call.grad, reference.floats):
        if name != other and reference.inputs[name].shape == reference.inputs[other].shape:
            explanation = f"The gradient given for {name} is that by {other}."
            yield Variant(f"by {other}", on_inputs=(partial(_rerouted, name, other),), explanation=explanation)


def _rerouted(name: str, other: str, inputs: Tensors) -> Tensors:
    return inputs | {name: inputs[name].detach(), other: inputs[other] + (inputs[name] - inputs[name].detach())}


def _exchanged(reference: Reference) -> Iterator[Variant]:
    def taking(sources: dict[str, str], inputs: Tensors) -> Tensors:
        return inputs | {name: inputs[source] for name, source in sources.items()}

    shapes = {name: reference.inputs[name].shape for name in reference.floats}
    alike = [(one, other) for one, other in permutations(shapes, 2) if shapes[one] == shapes[other]]
    for one, other in alike:
        # A loss of two inputs is usually 0 where they are the same, so that 0 is no accident.
        repeated = Variant(f"{other} in the place of {one}", on_inputs=(partial(taking, {one: other}),))
        yield replace(repeated, degenerate=len(alike) == 2)
    pairs = [pair for pair in combinations(shapes, 2) if pair in alike]
    for swaps in [*combinations(pairs, 1), *combinations(pairs, 2)]:
        sources = dict(swaps) | {other: one for one, other in swaps}
        if len(sources) == 2 * len(swaps):
            detail = ", and ".join(f"{one} and {other} swapped" for one, other in swaps)
            yield Variant(detail, on_inputs=(partial(taking, sources),))


def _transformed(reference: Reference) -> Iterator[Variant]:
    """Inputs that belong together, such as a reference model's two, tend to be treated alike."""
    names = reference.floats
    compared = reference.named(Kind.PREDICTION, Kind.TARGET)
    groups = [*combinations(names, 1), *combinations(compared[:4], 2), tuple(compared)]
    for group in filter(None, dict.fromkeys(groups)):
        first = group[0]
        usual, rare = dict(_USUAL), dict(_RARE)
        if reference.inputs[first].ndim:
            usual |= _along(reference.class_axis(first))
        if first in reference.holding(Content.BOXES) or _may_be_boxes(reference.inputs[first]):
            usual |= _BOX_FORMATS
        for transforms in (usual, rare):
            for words, transform in transforms.items():
                yield with_inputs(group, transform, f"{' and '.join(group)} {words}", rare=transforms is rare)


def _along(axis: int) -> dict[str, Transform]:
    def hardened(x: Tensor) -> Tensor:
        return x * 0 + (x == x.amax(axis, keepdim=True))

    return {
        "passed through a softmax": lambda x: x.softmax(axis),
        "passed through a log-softmax": lambda x: x.log_softmax(axis),
        "scaled to length 1": lambda x: functional.normalize(x, dim=axis),
        "scaled to sum to 1 over the classes": lambda x: x / x.sum(axis, keepdim=True),
        "replaced by a one-hot of its largest element": hardened,
    }


def _may_be_boxes(x: Tensor) -> bool:
    """For a user's function, whose inputs have no declared content."""
    return x.shape[-1:] == (4,) and bool((x[..., :2] <= x[..., 2:]).all())


def _from_corner_and_size(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], -1)


def _from_centre_and_size(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


_BOX_FORMATS: dict[str, Transform] = {
    "read as x, y, width, height": _from_corner_and_size,
    "read as centre, width, height": _from_centre_and_size,
    "1 larger, as when both edges count as pixels": lambda boxes: boxes + boxes.new_tensor([0, 0, 1, 1]),
}


def _rearranged(reference: Reference) -> Iterator[Variant]:
    for name, tensor in reference.inputs.items():
        for words, transform in _rearrangements(tensor).items():
            if tensor.is_floating_point() or _is_legal(reference, name, transform(tensor)):
                yield with_inputs([name], transform, f"{name} {words}", rare=tensor.dtype != torch.bool)


def _is_legal(reference: Reference, name: str, tensor: Tensor) -> bool:
    """The engine's checks keep a bad index or length away from torch."""
    inputs = {**reference.call.inputs, name: to_numpy(tensor.contiguous())}
    return reference.rebound(reference.loss, inputs, reference.params) is not None


def _rearrangements(tensor: Tensor) -> dict[str, Transform]:
    changes: dict[str, Transform] = {}
    if tensor.dtype == torch.bool:
        changes |= {"inverted": torch.logical_not, "true everywhere": torch.ones_like}
    elif not tensor.is_floating_point():
        changes |= {"at its largest value everywhere": lambda x: x.max().expand_as(x), "1 lower": _one_lower}
        changes |= {"0 where it is negative": lambda x: x.clamp(min=0)}
    if tensor.ndim:
        changes |= {"at its first row everywhere": lambda x: x[:1].expand_as(x), "in reverse": lambda x: x.flip(-1)}
    if tensor.ndim > 1:
        changes["reshaped where it should be transposed"] = lambda x: x.reshape(x.mT.shape).mT
        changes["laid out transposed"] = lambda x: x.mT.reshape(x.shape)
    if tensor.ndim > 3:
        changes["read as channels last"] = lambda x: x.reshape(x.movedim(1, -1).shape).movedim(-1, 1)
    return changes


def _one_lower(x: Tensor) -> Tensor:
    """Never newly negative: a user's function has no checks, and some of torch's kernels would write out of bounds."""
    return x.where(x <= 0, x - 1)
