"""The real losses of torch, optax and Keras, each as a function that `assert_loss` can call."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from lossd.engine.catalogue import losses
from lossd.testing import Arrays


class Real(NamedTuple):
    name: str  # lossd's
    function: Callable[..., Any]
    arrays: Arrays = "torch"


def of_torch(prefix: str = "") -> Iterator[Real]:
    """Held to the plain names, and so to the right value; with the prefix `torch.`, to lossd's account of torch."""
    for name in (name.removeprefix("torch.") for name in losses() if name.startswith("torch.")):
        yield Real(prefix + name, partial(_call_torch, getattr(torch.nn.functional, name)))


def _call_torch(function: Callable[..., Any], *inputs: torch.Tensor, **keywords: Any) -> Any:
    if keywords.keys() & {"softcap", "lse_square_scale"}:  # which the plain loss has from Liger
        raise NotImplementedError
    return function(*inputs, **keywords)


def of_optax() -> Iterator[Real]:
    import optax

    for name in (name for name in losses() if name.startswith("optax.")):
        yield Real(name, getattr(optax.losses, name.removeprefix("optax.")), "jax")


def of_keras() -> Iterator[Real]:
    """On torch unless `KERAS_BACKEND` says jax, which compiles each operation for each shape and is far slower."""
    on_jax = os.environ.setdefault("KERAS_BACKEND", "torch") == "jax"
    import keras

    def call(loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None, **options: Any) -> Any:
        return loss(**options, dtype=keras.backend.standardize_dtype(y_pred.dtype))(y_true, y_pred, sample_weight)

    for name in (name for name in losses() if name.startswith("keras.")):
        yield Real(
            name, partial(call, getattr(keras.losses, name.removeprefix("keras."))), "jax" if on_jax else "torch"
        )


LIBRARIES: dict[str, Callable[[], Iterator[Real]]] = {
    "torch": of_torch,
    "torch-quirks": partial(of_torch, "torch."),
    "optax": of_optax,
    "keras": of_keras,
}

_SUM = "a float16 sum overflows before it is divided"
# By name and type. tests/verify/test_libraries.py shows that these faults are real.
FAULTS = {
    **{("ctc_loss", dtype): "the gradient assumes a log_softmax" for dtype in ("float64", "float32")},
    **{("soft_margin_loss", dtype): "exp overflows" for dtype in ("float64", "float32", "float16", "bfloat16")},
    **{(name, "float16"): _SUM for name in ("cross_entropy", "linear_cross_entropy", "nll_loss")},
    ("multilabel_soft_margin_loss", "float16"): _SUM,
    ("binary_cross_entropy", "float16"): "the gradient is NaN at a probability of 0 or 1",
    ("cosine_embedding_loss", "float16"): "the product of the squared lengths overflows",
    ("gaussian_nll_loss", "float16"): "the gradient overflows on the way at a small variance",
}
