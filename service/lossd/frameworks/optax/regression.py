"""optax's losses on differences, angles and distances."""

import math
from collections.abc import Mapping
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from lossd.frameworks import examples
from lossd.frameworks.arguments import PAIR_SYMBOLS, Axes, Nonzero, TargetEmbeddings
from lossd.frameworks.arithmetic import at_least, at_most, masked_logsumexp, pair_masks, softplus
from lossd.frameworks.declaration import ArgumentMapping, Arguments, Derived, Quirk
from lossd.frameworks.mappings import cosine_mapping
from lossd.frameworks.optax import optax
from lossd.frameworks.quirks import normalised_before_broadcast
from lossd.frameworks.shapes import ROWS_ARE_COMPARED, check_reducible, couples_rows, reduction_signature
from lossd.spec import Embeddings, Epsilon, Groups, Margin, Mask, Option, Params, Prediction, Target, pairwise_cost
from lossd_client.wire.dtypes import Array

_EQUAL = "predictions: *S, targets: *S"
_BROADCAST = "predictions: & *S, targets: & *S"
_EXAMPLE = (examples.PREDICTIONS, examples.TARGETS)
_ZEROS = "Missing targets mean zeros."


def _mapping(plain: str) -> ArgumentMapping:
    def targets(call: Arguments) -> object:
        return torch.zeros_like(call.predictions) if call.targets is None else call.targets

    return ArgumentMapping(plain, predictions="input", targets=Derived("target", "", lambda call: call.target, targets))


def _errors(predictions: Tensor, targets: Tensor | None) -> Tensor:
    return predictions if targets is None else predictions - targets


def _check_axis(inputs: Mapping[str, Array], params: Params) -> None:
    check_reducible(params["axis"], *(array.ndim for name, array in inputs.items() if name != "where"))


@optax.loss("(x - y)^2", _EQUAL, _EXAMPLE, _mapping("mse_loss"), _ZEROS)
def squared_error(predictions: Prediction, targets: Target | None = None) -> Tensor:
    """Squared error."""
    return _errors(predictions, targets).square()


@optax.loss(
    r"\tfrac12 (x - y)^2", _EQUAL, _EXAMPLE, _mapping("mse_loss"), Quirk("The squared error is halved."), _ZEROS
)
def l2_loss(predictions: Prediction, targets: Target | None = None) -> Tensor:
    """Half the squared error."""
    return 0.5 * squared_error(predictions, targets)


@optax.loss(
    r"\tfrac12 q^2 + \delta (|x - y| - q), \quad q = \min(|x - y|, \delta)",
    _BROADCAST,
    _EXAMPLE,
    _mapping("huber_loss"),
    _ZEROS,
)
def huber_loss(
    predictions: Prediction,
    targets: Target | None = None,
    *,
    delta: Annotated[
        float, Option.HUBER_THRESHOLD, Field(description="The error at which the square gives way to a line.")
    ] = 1.0,
) -> Tensor:
    """Squared error near the target, absolute error beyond `delta`."""
    size = _errors(predictions, targets).abs()
    quadratic = at_most(size, delta)
    return 0.5 * quadratic.square() + delta * (size - quadratic)


@optax.loss(r"\log \cosh(x - y)", _BROADCAST, _EXAMPLE, _mapping("log_cosh_loss"), _ZEROS)
def log_cosh(predictions: Prediction, targets: Target | None = None) -> Tensor:
    """The logarithm of the hyperbolic cosine of the error."""
    errors = _errors(predictions, targets)
    return torch.logaddexp(errors, -errors) - math.log(2)


@optax.loss(
    r"1 - \frac{x \cdot y}{\|x\| \|y\|}",
    reduction_signature("predictions", "targets"),
    _EXAMPLE,
    cosine_mapping("predictions", "targets"),
    normalised_before_broadcast("predictions", "targets"),
    Quirk(
        "epsilon floors the squared norm; at its default of 0, a zero vector gives NaN.",
        lambda call: not (call.predictions.any(call.axis) & call.targets.any(call.axis)).all(),
    ),
    check=_check_axis,
    coupled=couples_rows,
)
def cosine_distance(
    predictions: Embeddings,
    targets: TargetEmbeddings,
    where: Mask | None = None,
    *,
    epsilon: Annotated[float, Field(description="The least that a squared length counts as.")] = 0.0,
    axis: Axes = -1,
) -> Tensor:
    """One minus the cosine of the angle between prediction and target."""
    pair = [vectors if where is None else vectors.where(where, 0) for vectors in (predictions, targets)]
    left, right = (vectors / at_least(vectors.square().sum(axis, keepdim=True), epsilon).sqrt() for vectors in pair)
    return 1 - (left * right if where is None else (left * right).where(where, 0)).sum(axis)


@optax.loss(
    r"\max(0, d(a, p) - d(a, n) + m), \quad d(u, v) = (\textstyle\sum_c (u_c - v_c)^k + \epsilon)^{1/k}",
    reduction_signature("anchors", "positives", "negatives"),
    examples.TRIPLET,
    ArgumentMapping(
        "triplet_margin_loss", anchors="anchor", positives="positive", negatives="negative", norm_degree="p"
    ),
    Quirk("eps is added to the sum of powers, not to each difference.", lambda call: call.eps),
    Quirk("No absolute value is taken, so an odd norm_degree is wrong or NaN.", lambda call: call.norm_degree % 2),
    check=_check_axis,
    coupled=couples_rows,
    symbols={"a": "anchors", "p": "positives", "n": "negatives", "m": "margin", "k": "norm_degree", r"\epsilon": "eps"},
)
def triplet_margin_loss(
    anchors: Embeddings,
    positives: Embeddings,
    negatives: Embeddings,
    *,
    axis: Axes = -1,
    norm_degree: Annotated[Nonzero, Field(description="The degree of the norm.")] = 2,
    margin: Margin = 1.0,
    eps: Epsilon = 1e-6,
) -> Tensor:
    """A hinge that wants each anchor nearer its positive than its negative."""
    degree = anchors.new_tensor(norm_degree)
    near, far = ((((anchors - others) ** degree).sum(axis) + eps) ** (1 / degree) for others in (positives, negatives))
    return at_least(near - far + margin, 0)


@optax.loss(
    r"\operatorname{mean}_{(i, p)} -\log \frac{e^{s_{ip}/\tau}}{e^{s_{ip}/\tau} + \sum_{n} e^{s_{in}/\tau}}",
    "embeddings: N D, labels: N",
    examples.LABELLED_EMBEDDINGS,
    ArgumentMapping("pml.NTXentLoss", is_plain=False),
    Quirk("With no positive pair it is NaN.", lambda call: not pair_masks(call.labels)[0].any()),
    cost=lambda layout: pairwise_cost(layout["N"], layout["N"], layout["D"]),
    coupled=ROWS_ARE_COMPARED,
    symbols=PAIR_SYMBOLS | {r"\tau": "temperature"},
)
def ntxent(
    embeddings: Embeddings,
    labels: Groups,
    *,
    temperature: Annotated[float, Field(description="What the cosines are divided by.")] = 0.07,
) -> Tensor:
    """Cross-entropy of each positive pair's cosine against those of its anchor's negatives."""
    wide = embeddings.to(torch.promote_types(embeddings.dtype, torch.float32))
    units = wide * at_least(wide.square().sum(1, keepdim=True), torch.finfo(wide.dtype).eps).rsqrt()
    scores = units @ units.T / temperature
    positive, negative = pair_masks(labels)
    values = softplus(masked_logsumexp(scores, negative) - scores)
    return (values.where(positive, 0).sum() / positive.sum()).to(embeddings.dtype)
