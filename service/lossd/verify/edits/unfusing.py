"""Textbook forms of torch's fused functions, so that a fault inside one of them can be found too."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor

from lossd.numerics import elementary, softmax
from lossd.spec.declaration import LOSSES, Loss

Form = Callable[..., Tensor]


def _log_softmax(logits: Tensor, dim: int, *_: Any, **__: Any) -> Tensor:
    return softmax.log_softmax.textbook_form(logits, dim)


def _softmax(logits: Tensor, dim: int, *_: Any, **__: Any) -> Tensor:
    return softmax.softmax.textbook_form(logits, dim)


def _logsumexp(logits: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    return logits.exp().sum(dim, keepdim=keepdim).log()


def _log_sigmoid(logits: Tensor) -> Tensor:
    return logits.sigmoid().log()


def _xlogy(x: Tensor, y: Tensor) -> Tensor:
    return x * y.where(x != 0, 1).log()


def _cosine_similarity(a: Tensor, b: Tensor, dim: int = 1, eps: float = 0) -> Tensor:
    return (a * b).sum(dim) / (a.norm(2, dim) * b.norm(2, dim))  # type: ignore[no-any-return]


def _pairwise_distance(a: Tensor, b: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    return (a - b + eps).norm(p, -1, keepdim=keepdim)  # type: ignore[no-any-return]


_FORMS: dict[str, Form] = {
    "log_softmax": _log_softmax,
    "softmax": _softmax,
    "logsumexp": _logsumexp,
    "log_sigmoid": _log_sigmoid,
    "softplus": elementary.softplus.textbook_form,
    "xlogy": _xlogy,
    "cosine_similarity": _cosine_similarity,
    "pairwise_distance": _pairwise_distance,
}


@cache
def textbook_form(name: str) -> Form | None:
    """A plain loss takes the arguments of torch's function of the same name, so it serves as that one's form."""
    if name in _FORMS:
        return _FORMS[name]
    return partial(_plain_loss, LOSSES[name]) if name in LOSSES else None


def _plain_loss(loss: Loss, *tensors: Tensor, **options: Any) -> Tensor:
    given = {name: value for name, value in options.items() if value is not None}
    return loss.terms(dict(zip(loss.inputs, tensors, strict=False)), given).reduced()
