"""Quirks that several frameworks share."""

import torch
from torch import Tensor

from lossd.frameworks.declaration import Quirk

BROADCASTS = "Prediction and target are broadcast against each other."


def normalised_before_broadcast(left: str, right: str) -> Quirk:
    return Quirk(
        "Each input is scaled to unit length before the two are broadcast.",
        lambda call: vars(call)[left].shape != vars(call)[right].shape,
    )


def half_slope_at_margin(scores: str, signs: str) -> Quirk:
    return Quirk(
        "Exactly at the margin the hinge has half its slope.",
        lambda call: (vars(call)[scores] * vars(call)[signs] == 1).any(),
        gradient_only=True,
    )


def zero_times_infinity(name: str) -> Quirk:
    return Quirk(
        f"An infinite value in {name} gives NaN, also where it is multiplied by 0.",
        lambda call: vars(call)[name].isinf().any(),
    )


def capped_bce_quirks(name: str) -> tuple[Quirk, Quirk]:
    return (
        Quirk("Each logarithm is floored at -100.", lambda call: _nearest_certainty(vars(call)[name]) < 3.8e-44),
        Quirk(
            "The gradient is (p - y) / max(p (1 - p), 1e-12), also where the value is capped.",
            lambda call: _nearest_certainty(vars(call)[name]) < 1e-12,
            gradient_only=True,
        ),
    )


def _nearest_certainty(probabilities: Tensor) -> float:
    return float(torch.minimum(probabilities, 1 - probabilities).min()) if probabilities.numel() else 1.0
