"""What can be done to a value by mistake, in words, as source and as a function."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lossd.verify.edits.steps import Edit, Key, Step, on_operand, on_result


class Transform(NamedTuple):
    words: str  # completes "x is ..."
    template: str
    function: Callable[[Any], Any]


NEGATED = Transform("negated", "-_", operator.neg)
DETACHED = Transform("detached, so that no gradient flows through it", "_.detach()", Tensor.detach)
COMPLEMENT = Transform("taken from 1", "1 - _", lambda x: 1 - x)
SQUARED = Transform("squared", "_ ** 2", lambda x: x**2)
ROOTED = Transform("put under a square root", "_ ** 0.5", lambda x: x**0.5)
DOUBLED = Transform("doubled", "2 * _", lambda x: 2 * x)
HALVED = Transform("halved", "_ / 2", lambda x: x / 2)
INVERTED = Transform("inverted", "1 / _", lambda x: 1 / x)
PLUS_ONE = Transform("1 too large", "_ + 1", lambda x: x + 1)
MINUS_ONE = Transform("1 too small", "_ - 1", lambda x: x - 1)
ABSOLUTE = Transform("taken without its sign", "_.abs()", torch.abs)
AVERAGED = Transform("replaced by its mean", "_.mean()", lambda x: x.mean().expand_as(x))
OF_NUMBERS = (NEGATED, COMPLEMENT, SQUARED, ROOTED, DOUBLED, HALVED, INVERTED, PLUS_ONE, MINUS_ONE)
OF_TENSORS = (
    ABSOLUTE,
    AVERAGED,
    Transform("clamped at 0", "_.relu()", torch.relu),
    Transform("clamped between 0 and 1", "_.clamp(0, 1)", lambda x: x.clamp(0, 1)),
    Transform("passed through exp", "_.exp()", torch.exp),
    Transform("passed through log", "_.log()", torch.log),
    Transform("passed through a sigmoid", "_.sigmoid()", torch.sigmoid),
)
OF_MATRICES = (
    Transform("passed through a softmax", "_.softmax(-1)", lambda x: x.softmax(-1)),
    Transform("scaled to length 1", "normalize(_, dim=-1)", lambda x: functional.normalize(x, dim=-1)),
    Transform("averaged over the rows", "_.mean(0)", lambda x: x.mean(0, keepdim=True).expand_as(x)),
    Transform("averaged along its last axis", "_.mean(-1, keepdim=True)", lambda x: x.mean(-1, True).expand_as(x)),
    Transform("summed along its last axis", "_.sum(-1, keepdim=True)", lambda x: x.sum(-1, True).expand_as(x)),
)
TRANSPOSED = Transform("transposed", "_.mT", lambda x: x.mT)
AS_COLUMN = Transform("a column, which broadcasts against the rows", "_[:, None]", lambda x: x[:, None])
AS_ROW = Transform("without its last axis, so it broadcasts along the wrong one", "_[..., 0]", lambda x: x[..., 0])


def transformed(steps: tuple[Step, ...], transform: Transform, operand: Key | None = None) -> Edit:
    change = on_result(transform.function) if operand is None else on_operand(operand, transform.function)
    return Edit(steps, change, f"`{{old}}` is {transform.words}", transform.template, operand)
