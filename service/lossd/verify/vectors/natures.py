"""What kind of numbers a float input holds, going by its role, the parameters and the loss's example."""

from enum import Enum, auto

import numpy as np

from lossd.spec import NON_NEGATIVE, PLUS_OR_MINUS_ONE, UNIT_INTERVAL, Kind, Params, Role, input_warnings
from lossd.spec.declaration import Loss
from lossd.verify.reference import LOGIT_SWITCHES, family_of, means_logits


class Nature(Enum):
    REAL = auto()
    LOGITS = auto()
    POSITIVE = auto()
    NEGATIVE = auto()
    FRACTIONS = auto()
    SIGNS = auto()
    DISTRIBUTION = auto()
    LOG_DISTRIBUTION = auto()
    BOXES = auto()


def nature_of(loss: Loss, name: str, role: Role, params: Params) -> Nature:
    if role.kind is Kind.CONSTANT:
        return Nature.SIGNS if role.domain is PLUS_OR_MINUS_ONE else Nature.POSITIVE
    # Binary and overlap losses take each probability by itself.
    separate = "binary" in loss.name.lower() or "sigmoid" in params
    if role.kind is Kind.PREDICTION:
        if switches := [params[switch] for switch in (*LOGIT_SWITCHES, "sigmoid", "softmax") if switch in params]:
            return Nature.LOGITS if any(switches) else Nature.FRACTIONS if separate else Nature.DISTRIBUTION
        if params.get("log_input") is False:
            return Nature.POSITIVE
        if role.warning_check is input_warnings.unnormalised_log_probabilities:
            return Nature.LOG_DISTRIBUTION
        if means_logits(family_of(loss), role):
            return Nature.LOGITS
    elif params.get("log_target"):
        return Nature.LOG_DISTRIBUTION
    elif role.warning_check is input_warnings.unnormalised_probabilities:
        return Nature.DISTRIBUTION
    return _like_example(loss, name, role, separate) if name in loss.example else Nature.REAL


def _like_example(loss: Loss, name: str, role: Role, separate: bool) -> Nature:
    """Frameworks take numbers outside a formula's domain, so for them only the example shows what is meant."""
    example = np.asarray(loss.example[name], np.float64)
    fractions = not UNIT_INTERVAL.outside(example).any()
    if role.domain is PLUS_OR_MINUS_ONE or set(example.flat) == {-1, 1}:
        return Nature.SIGNS
    if role.domain not in (None, UNIT_INTERVAL, NON_NEGATIVE):
        return Nature.BOXES
    if fractions and not separate and example.ndim > 1 and np.allclose(example.sum(-1), 1):
        return Nature.DISTRIBUTION
    if role.domain is UNIT_INTERVAL or (fractions and not loss.plain):
        return Nature.FRACTIONS
    if role.domain or ((example >= 0).all() and not loss.plain):
        return Nature.POSITIVE
    return Nature.NEGATIVE if (example < 0).all() else Nature.REAL
