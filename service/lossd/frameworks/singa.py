"""Apache SINGA 2.0.0."""

import math
from dataclasses import replace
from typing import Annotated

import torch
from torch import Tensor

from lossd.frameworks import examples
from lossd.frameworks.arithmetic import one_hot, straight_through
from lossd.frameworks.declaration import ArgumentMapping, Derived, Framework, Quirk
from lossd.spec import NON_NEGATIVE, Content, Kind, Logits, Role
from lossd.spec.roles import CLASS_IDS

singa = Framework("singa", "SINGA", "Apache SINGA 2.0.0", has_float64=False, losses_are_classes=True)

_FLOOR = math.log(torch.finfo(torch.float32).tiny)
_CLASS_WEIGHTS = Role(Kind.TARGET, "A weight for each class.", NON_NEGATIVE, content=Content.DISTRIBUTION)
_Target = Annotated[
    Tensor, replace(CLASS_IDS, description="A class id a row, or a row of class weights.", dense=_CLASS_WEIGHTS)
]


@singa.loss(
    r"-\sum_c \frac{y_c}{\sum_k y_k} \log \max(\operatorname{softmax}(x)_c, 2^{-126})",
    ["x: N C, y: N", "x: N C, y: N 1", "x: N C, y: N C", "x: C, y: ", "x: C, y: 1", "x: C, y: C"],
    (examples.LOGITS, examples.CLASS_IDS),
    ArgumentMapping(
        "cross_entropy",
        x="input",
        y=Derived(
            "target",
            "",
            lambda call: call.target,
            lambda call: call.y if call.y.is_floating_point() else call.y.reshape(call.x.shape[:-1]),
        ),
    ),
    Quirk(
        "Probabilities are floored at the smallest normal float32, so a loss is at most 87.3; the gradient is not.",
        lambda call: (call.x.log_softmax(-1) < _FLOOR).any(),
    ),
    Quirk(
        "A row of class weights is divided by its sum.",
        lambda call: call.y.is_floating_point() and ((call.y.sum(-1) - 1).abs() > 1e-6).any(),
    ),
    "There is one loss a row, and no reduction.",
    "SINGA reads a target's bytes as int32 whatever its type; here targets are read by value.",
)
def softmax_cross_entropy(x: Logits, y: _Target) -> Tensor:
    """Softmax cross-entropy of each row of logits."""
    x = torch.atleast_2d(x)
    log_probabilities = x.log_softmax(1)
    dense = y.is_floating_point()
    shares = (y / y.sum(-1, keepdim=True)).reshape(x.shape) if dense else one_hot(y.reshape(-1), x.shape[1], x)
    return -(shares * straight_through(log_probabilities.clamp_min(_FLOOR), surrogate=log_probabilities)).sum(1)
