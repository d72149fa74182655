"""Mistakes in a backward pass that is written by hand, which leave the values right."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from lossd.verify.networks.graph_runner import Application, Change, Values
from lossd.verify.networks.segment import Segment
from lossd.verify.networks.slips.slip import LayerSlip, on_operand, on_result

Scaling = tuple[str, str, Callable[[Tensor], Tensor]]  # a slug, words that complete "the gradient is", and the change


def of_steps(segment: Segment) -> Iterator[LayerSlip]:
    """What flows through one step into one operand. For a weight, that is its whole gradient."""
    for step in segment.layers:
        for is_data in (False, True):
            for position, name in segment.float_operands(step, data=is_data).items():
                what = "its input" if is_data else name if name in segment.runner.weights else "its weight"
                if is_data or name in segment.runner.weights or name in segment.runner.terms:
                    for slug, words, function in _scalings(segment, segment.shape(name)):
                        change = on_operand(position, partial(_with_gradient, function))
                        detail = f"gradient of operand {position} {words}"
                        yield LayerSlip(slug, step, detail, f"the gradient of {what} is {words}", change)


def of_outputs(segment: Segment) -> Iterator[LayerSlip]:
    upstream = dict(segment.runner.upstream)
    for step in (step for step in segment.steps if not upstream.keys().isdisjoint(step.outputs)):
        name = next(name for name in step.outputs if name in upstream)
        shape, changes = segment.shape(name), list(_scalings(segment, ()))
        count = max(torch.Size(shape).numel(), 1)
        changes.append(("grad-not-scaled", "that of the output's mean, not its sum", partial(torch.div, other=count)))
        changes.append(("grad-not-scaled", "that of a sum, not a mean", partial(torch.mul, other=count)))
        if upstream[name] is not None:
            changes.append(("upstream-ignored", "that for an upstream gradient of ones", torch.ones_like))
        for slug, words, function in changes:
            change = on_result(partial(_with_gradient, function))
            yield LayerSlip(slug, step, f"every gradient {words}", f"every gradient is {words}", change, shared=True)


def only_backward(slips: Iterable[LayerSlip]) -> Iterator[LayerSlip]:
    """Any slip of the forward pass can be made in the backward pass alone."""
    for slip in slips:
        slug = "one-edit" if slip.slug == "layer-skipped" else slip.slug
        change = partial(_in_backward, slip.change)
        yield slip._replace(
            slug=slug,
            detail=f"backward: {slip.detail}",
            words=f"in the backward pass only, {slip.words}",
            change=change,
        )


def _scalings(segment: Segment, shape: tuple[int, ...]) -> Iterator[Scaling]:
    rows = max((len(tensor) for tensor in segment.runner.call.inputs.values() if tensor.ndim), default=1)
    yield "one-edit", "left out", torch.zeros_like
    yield "grad-sign-flipped", "of the wrong sign", torch.neg
    if rows > 1:
        yield "grad-not-scaled", "divided by the batch size", partial(torch.div, other=rows)
        yield "grad-not-scaled", "multiplied by the batch size", partial(torch.mul, other=rows)
    yield "constant-factor", "doubled, as when it is added twice", partial(torch.mul, other=2)
    yield "constant-factor", "halved", partial(torch.div, other=2)
    if len(shape) == 2:
        yield "layout", "transposed", lambda grad: grad.T.reshape(grad.shape)
    if len(shape) > 2:
        yield "layout", "flipped in its window", partial(torch.flip, dims=list(range(2, len(shape))))


def _with_gradient(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if not x.requires_grad:
        return x
    seen = x.clone()
    seen.register_hook(function)
    return seen


class _Detached(Values):
    """A run's values, with no gradient for its weights or for its data."""

    def __init__(self, values: Values, *, weights: bool) -> None:
        super().__init__(values.runner, values.dtype, values.noise)
        self._values, self._weights = values, weights

    def __missing__(self, name: str) -> Tensor:
        tensor = self._values[name]
        return tensor.detach() if (name not in self.runner.data) == self._weights else tensor


def _in_backward(change: Change, applied: Application) -> list[Tensor]:
    """The right result, with the right gradient for the weights and the changed step's for the data."""
    step = applied.step
    right = Application(step, _Detached(applied.values, weights=False)).results()
    changed = Application(step, _Detached(applied.values, weights=True)).apply(change).values()
    return [one + (other - other.detach()) for one, other in zip(right, changed, strict=False)]
