"""What an input is for. Its role fixes its element type, the values it may hold and what looks suspicious in it."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Annotated

import numpy as np
from torch import Tensor

from lossd.losses import suspicions
from lossd.losses.suspicions import Suspicion
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array
from lossd_client.wire.tensors import first


class Kind(Enum):
    PREDICTION = "prediction"  # declared as a float type or not at all; differentiable
    TARGET = "target"  # of any type, and made float; differentiable unless declared integer or bool
    CONSTANT = "constant"  # of any type, and made float; never differentiable
    INTEGER = "integer"  # whole numbers, made int64
    MASK = "mask"  # 0 or 1, made bool
    KEY = "key"  # only compared with its like, so left as it is


@dataclass(frozen=True)
class Domain:
    """The legal values. NaN passes every domain but a discrete one, and comes out as NaN with a warning."""

    description: str  # completes "it must be ..."
    outside: Callable[[Array], Array]


@dataclass(frozen=True)
class Role:
    kind: Kind
    description: str
    domain: Domain | None = None
    # A plain name always refuses a value outside the domain. A prefixed one answers with a warning unless this is set.
    enforced: bool = False
    suspicion: Suspicion | None = None
    # Class ids: the size that bounds them (`enforced` applies), and the parameter that names an exempt id.
    classes: str | None = None
    ignore: str | None = None
    # The role instead, when the input's shape has the class axis C.
    dense: "Role | None" = None


def refuse(wrong: Array, values: Array, name: str, wanted: str) -> None:
    """For a `check`, where the legal values depend on the parameters or on other inputs."""
    if wrong.any():
        place, value = first(wrong, values, name)
        raise InvalidError(f"{place} is {value}, but must be {wanted}", f"inputs.{name}", "out_of_range")


UNIT_INTERVAL = Domain("between 0 and 1", lambda values: (values < 0) | (values > 1))
NON_NEGATIVE = Domain("0 or more", lambda values: values < 0)
PLUS_OR_MINUS_ONE = Domain("1 or -1", lambda values: np.abs(values) != 1)

LOGITS = Role(Kind.PREDICTION, "Raw scores; -Infinity masks a class.", suspicion=suspicions.probabilities_as_logits)
TARGET_PROBABILITIES = Role(Kind.TARGET, "Target probabilities.", UNIT_INTERVAL)
CLASS_IDS = Role(Kind.INTEGER, "Class ids, from 0.", enforced=True, classes="C", ignore="ignore_index")
CLASS_TARGET = Role(
    Kind.INTEGER,
    "Class ids from 0, or probabilities in the prediction's shape.",
    enforced=True,
    classes="C",
    ignore="ignore_index",
    dense=Role(Kind.TARGET, "Class probabilities.", UNIT_INTERVAL, suspicion=suspicions.unnormalised_probabilities),
)

Prediction = Annotated[Tensor, Role(Kind.PREDICTION, "Predicted values.")]
Embeddings = Annotated[Tensor, Role(Kind.PREDICTION, "One vector a row.")]
Scores = Annotated[Tensor, Role(Kind.PREDICTION, "Raw scores.")]
Logits = Annotated[Tensor, LOGITS]
BinaryLogits = Annotated[
    Tensor,
    Role(Kind.PREDICTION, "Raw scores, before the sigmoid.", suspicion=suspicions.probabilities_as_binary_logits),
]
LogProbabilities = Annotated[
    Tensor, Role(Kind.PREDICTION, "Log-probabilities.", suspicion=suspicions.unnormalised_log_probabilities)
]
Probabilities = Annotated[Tensor, Role(Kind.PREDICTION, "Predicted probabilities.", UNIT_INTERVAL)]
Target = Annotated[Tensor, Role(Kind.TARGET, "True values.")]
TargetProbabilities = Annotated[Tensor, TARGET_PROBABILITIES]
Signs = Annotated[Tensor, Role(Kind.CONSTANT, "1 or -1.", PLUS_OR_MINUS_ONE)]
Weight = Annotated[Tensor, Role(Kind.CONSTANT, "A weight for each element.")]
ClassWeight = Annotated[Tensor, Role(Kind.CONSTANT, "A weight for each class.")]
Mask = Annotated[Tensor, Role(Kind.MASK, "True for the elements that count.")]
ClassIds = Annotated[Tensor, CLASS_IDS]
ClassTarget = Annotated[Tensor, CLASS_TARGET]
Groups = Annotated[Tensor, Role(Kind.INTEGER, "Whole numbers; rows with equal ones belong together.")]
Lengths = Annotated[Tensor, Role(Kind.INTEGER, "The length of each sequence.", NON_NEGATIVE, enforced=True)]
