"""What faults are built from."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossd.devices import TORCH_DTYPES
from lossd.spec import Content, Terms
from lossd.verify.edits.steps import Change, Edit, Step
from lossd.verify.variants import Tensors, Variant

Transform = Callable[[Tensor], Tensor]


def mapped(terms: Terms, change: Transform) -> Terms:
    summands = None if terms.summands is None else change(terms.summands)
    return replace(terms, values=change(terms.values), summands=summands)


def each_term(change: Transform, detail: str = "", *, rare: bool = False) -> Variant:
    return Variant(detail, on_terms=(lambda terms, _: mapped(terms, change),), rare=rare)


def reduced_as(reduction: Any) -> Variant:
    return Variant(on_terms=(lambda terms, _: replace(terms, reduction=reduction),))


def divided_by(count: float, detail: str = "", *, rare: bool = False) -> Variant:
    """The sum of the terms over `count`, in place of the reduction."""

    def divide(terms: Terms, _: Tensors) -> Terms:
        parts = terms.addends
        return replace(terms, values=parts, summands=None, reduction="mean", weights=parts.new_tensor(count))

    return Variant(detail, on_terms=(divide,), rare=rare)


def with_inputs(names: Collection[str], change: Transform, detail: str = "", *, rare: bool = False) -> Variant:
    def changed(inputs: Tensors) -> Tensors:
        return {name: change(tensor) if name in names else tensor for name, tensor in inputs.items()}

    return Variant(detail, on_inputs=(changed,), rare=rare)


def with_steps(steps: tuple[Step, ...], change: Change, detail: str = "", *, rare: bool = False) -> Variant:
    return Variant(detail, edits=(Edit(steps, change),), rare=rare)


def straight_through(exact: Tensor, coarse: Tensor) -> Tensor:
    """The values of `coarse`, with the gradient of `exact`."""
    return coarse.detach().double() + (exact - exact.detach()).nan_to_num(0, 0, 0)


def rounded(values: Tensor, dtype: np.dtype[Any]) -> Tensor:
    return straight_through(values, values.to(TORCH_DTYPES[dtype]))


def coarse_sigmoids(dtype: np.dtype[Any]) -> Iterator[Change]:
    """Near 1 a sigmoid's last bit decides log(1 - p), and depends on how the sigmoid was written."""

    def coarse(form: Transform, operation: Any) -> Tensor:
        return straight_through(operation.run(), form(operation.operands[0].to(TORCH_DTYPES[dtype])))

    yield partial(coarse, torch.sigmoid)
    yield partial(coarse, lambda x: 1 / (1 + (-x).exp()))


def conversion(have: Content, wanted: Content, axis: int) -> Transform | None:
    """What a caller does to an input that is due in another form, such as the logarithm of a distribution."""
    conversions: dict[tuple[Content, Content], Transform] = {
        (Content.LOGITS, Content.LOG_DISTRIBUTION): lambda x: x.log_softmax(axis),
        (Content.LOGITS, Content.DISTRIBUTION): lambda x: x.softmax(axis),
        (Content.LOG_DISTRIBUTION, Content.DISTRIBUTION): torch.exp,
        (Content.DISTRIBUTION, Content.LOG_DISTRIBUTION): torch.log,
        (Content.BINARY_LOGITS, Content.PROBABILITIES): torch.sigmoid,
        (Content.SIGNS, Content.PROBABILITIES): lambda x: (x + 1) / 2,
        (Content.PROBABILITIES, Content.SIGNS): lambda x: 2 * x - 1,
    }
    return conversions.get((have, wanted))
