"""Roles and options that several frameworks share, beyond those of `lossd.spec`."""

from dataclasses import replace
from typing import Annotated, TypeAlias

from pydantic import AfterValidator, Field
from torch import Tensor

from lossd.spec import PLUS_OR_MINUS_ONE, Content, Kind, Option, Role, When
from lossd.spec.roles import BINARY_LOGITS, CLASS_IDS, LOGITS, PROBABILITIES, TARGET_DISTRIBUTION
from lossd_client.wire.dtypes import FloatName


def _nonzero(number: float) -> float:
    if not number:
        raise ValueError("Input should not be 0")
    return number


Nonzero: TypeAlias = Annotated[float, AfterValidator(_nonzero)]
Axes: TypeAlias = Annotated[
    int | list[int] | None, Field(description="The axis or axes to reduce; null for all."), Option.AXIS
]
Cast: TypeAlias = Annotated[FloatName | None, Field(description="The type to convert to first.")]
FromLogits: TypeAlias = Annotated[bool, Field(description="Whether the prediction holds logits, or probabilities.")]
LogTarget: TypeAlias = Annotated[bool, Field(description="Whether the target holds logarithms.")]
ZeroInfinity: TypeAlias = Annotated[bool, Field(description="Replace an infinite loss by 0.")]

FOCAL_SYMBOLS = {"p_t": "the probability given to the label", r"\alpha_t": "`alpha` for a label of 1, else 1 - `alpha`"}
PAIR_SYMBOLS = {"s": "the cosine of two rows", "p": "a row with the anchor's label", "n": "a row with another"}

DISTRIBUTION = replace(TARGET_DISTRIBUTION, kind=Kind.PREDICTION, description="Predicted class probabilities.")

Distribution = Annotated[Tensor, DISTRIBUTION]
TargetDistribution = Annotated[Tensor, TARGET_DISTRIBUTION]
CheckedProbabilities = Annotated[Tensor, replace(PROBABILITIES, enforced=True)]
UncheckedClassIds = Annotated[Tensor, replace(CLASS_IDS, enforced=False)]
SignTargets = Annotated[Tensor, Role(Kind.TARGET, "1 or -1.", PLUS_OR_MINUS_ONE, content=Content.SIGNS)]
PaddedTranscripts = Annotated[
    Tensor, Role(Kind.INTEGER, "Class ids without blanks, one padded row a sequence.", content=Content.TRANSCRIPTS)
]
TargetEmbeddings = Annotated[Tensor, Role(Kind.TARGET, "True vectors.", content=Content.EMBEDDINGS)]


def logits_or_probabilities(option: str, *, default: bool, binary: bool = False) -> Role:
    """The role of a prediction that holds logits if `option` is true, and probabilities if it is false."""
    roles = {True: BINARY_LOGITS, False: PROBABILITIES} if binary else {True: LOGITS, False: DISTRIBUTION}
    return replace(
        roles[default],
        description=f"Logits if {option} is true, and otherwise probabilities.",
        when=(When(option, not default, roles[not default]),),
    )
