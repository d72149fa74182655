"""What an input is for. Its role fixes its element type, its legal values and the warnings that it can raise."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Annotated, Any, NamedTuple

from torch import Tensor

from lossd.spec import input_warnings
from lossd.spec.input_warnings import WarningCheck
from lossd.spec.options import Params
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array
from lossd_client.wire.tensors import first


class Kind(Enum):
    """An input's element type, and whether it has a gradient."""

    PREDICTION = "prediction"  # declared as a float type or not at all; differentiable
    TARGET = "target"  # of any type, and made float; differentiable unless declared integer or bool
    CONSTANT = "constant"  # of any type, and made float; never differentiable
    INTEGER = "integer"  # whole numbers, made int64
    MASK = "mask"  # 0 or 1, made bool
    KEY = "key"  # only compared for equality, so left as it is


class Content(Enum):
    """What an input's numbers stand for. Test vectors, faults, metrics and plots go by this."""

    REAL = "real"
    POSITIVE = "positive"  # variances, rates and counts
    SCORES = "scores"  # compared with each other or with a margin
    LOGITS = "logits"  # a softmax over the class axis makes them probabilities
    BINARY_LOGITS = "binary_logits"  # a sigmoid makes each a probability
    PROBABILITIES = "probabilities"  # each by itself
    DISTRIBUTION = "distribution"  # probabilities that sum to 1 over the classes
    LOG_DISTRIBUTION = "log_distribution"
    LOG_LIKELIHOODS = "log_likelihoods"  # logarithms of probabilities, each by itself
    EMBEDDINGS = "embeddings"  # vectors along the last axis
    BOXES = "boxes"  # x1, y1, x2, y2 along the last axis
    SIGNS = "signs"
    WEIGHTS = "weights"
    MASK = "mask"
    CLASS_IDS = "class_ids"  # checked against the size of the class axis; without one, 0 or 1
    CLASS_ID_LISTS = "class_id_lists"  # several to a row, ended by -1
    GROUPS = "groups"  # rows with equal values belong together
    TRANSCRIPTS = "transcripts"  # sequences of class ids, to be aligned with the prediction's frames
    INPUT_LENGTHS = "input_lengths"  # the frames in each row: a count or, as a mask, 1 past the end
    TARGET_LENGTHS = "target_lengths"  # the same for the transcripts


@dataclass(frozen=True)
class Domain:
    """The legal values. NaN passes every domain but a discrete one, and comes out as NaN with a warning."""

    description: str  # completes "it must be ..."
    outside: Callable[[Any], Any]  # marks the illegal elements of a numpy array
    traceable: bool = False  # `outside` takes a torch tensor too, so a kernel can check each value as it loads it


GIVEN = "<given>"


class When(NamedTuple):
    """The role that an input has instead, when an option has this value or, with `GIVEN`, any but null."""

    option: str
    value: object
    role: "Role"

    def holds(self, params: Params) -> bool:
        value = params.get(self.option)
        return value is not None if self.value is GIVEN else bool(value == self.value)


@dataclass(frozen=True)
class Role:
    kind: Kind
    description: str
    domain: Domain | None = None
    # A plain loss always refuses a value outside the domain. A framework's only warns, unless this is set.
    enforced: bool = False
    content: Content = Content.REAL
    warning_check: WarningCheck | None = None
    # Training holds it fixed, as it does a teacher's logits, so its gradient is checked only on request.
    frozen: bool = False
    # Along the last axis, each value is the target of the position before it, as a language model's labels are.
    shifted: bool = False
    positives_only: bool = False  # a weight for the positive term of a binary loss alone
    dense: "Role | None" = None  # the role instead, when the input has the class axis
    when: tuple[When, ...] = ()

    @property
    def differentiable(self) -> bool:
        return self.kind in (Kind.PREDICTION, Kind.TARGET)

    def resolved(self, params: Params, has_class_axis: bool) -> "Role":
        """The role in one call."""
        role = next((case.role for case in self.when if case.holds(params)), self)
        return role.dense if role.dense and has_class_axis else role


def refuse_where(wrong: Array, values: Array, name: str, wanted: str) -> None:
    """For a `check`, where the legal values depend on the options or on other inputs."""
    if wrong.any():
        place, value, index = first(wrong, values, name)
        raise InvalidError(f"{place} is {value}, but must be {wanted}", f"inputs.{name}", "out_of_range", index)


UNIT_INTERVAL = Domain("between 0 and 1", lambda values: (values < 0) | (values > 1), traceable=True)
NON_NEGATIVE = Domain("0 or more", lambda values: values < 0, traceable=True)
PLUS_OR_MINUS_ONE = Domain("1 or -1", lambda values: abs(values) != 1, traceable=True)

LOGITS = Role(
    Kind.PREDICTION,
    "Raw scores; -Infinity masks a class.",
    content=Content.LOGITS,
    warning_check=input_warnings.probabilities_as_logits,
)
BINARY_LOGITS = Role(
    Kind.PREDICTION,
    "Raw scores, before the sigmoid.",
    content=Content.BINARY_LOGITS,
    warning_check=input_warnings.probabilities_as_binary_logits,
)
LOG_PROBABILITIES = Role(
    Kind.PREDICTION,
    "Log-probabilities.",
    content=Content.LOG_DISTRIBUTION,
    warning_check=input_warnings.unnormalised_log_probabilities,
)
PROBABILITIES = Role(Kind.PREDICTION, "Predicted probabilities.", UNIT_INTERVAL, content=Content.PROBABILITIES)
TARGET_PROBABILITIES = Role(Kind.TARGET, "Target probabilities.", UNIT_INTERVAL, content=Content.PROBABILITIES)
TARGET_DISTRIBUTION = Role(
    Kind.TARGET,
    "Class probabilities.",
    UNIT_INTERVAL,
    content=Content.DISTRIBUTION,
    warning_check=input_warnings.unnormalised_probabilities,
)
CLASS_IDS = Role(Kind.INTEGER, "Class ids, from 0.", enforced=True, content=Content.CLASS_IDS)

Prediction = Annotated[Tensor, Role(Kind.PREDICTION, "Predicted values.")]
Embeddings = Annotated[Tensor, Role(Kind.PREDICTION, "One vector a row.", content=Content.EMBEDDINGS)]
Scores = Annotated[Tensor, Role(Kind.PREDICTION, "Raw scores.", content=Content.SCORES)]
Logits = Annotated[Tensor, LOGITS]
BinaryLogits = Annotated[Tensor, BINARY_LOGITS]
LogProbabilities = Annotated[Tensor, LOG_PROBABILITIES]
Probabilities = Annotated[Tensor, PROBABILITIES]
Target = Annotated[Tensor, Role(Kind.TARGET, "True values.")]
TargetProbabilities = Annotated[Tensor, TARGET_PROBABILITIES]
Signs = Annotated[Tensor, Role(Kind.CONSTANT, "1 or -1.", PLUS_OR_MINUS_ONE, content=Content.SIGNS)]
Weight = Annotated[Tensor, Role(Kind.CONSTANT, "A weight for each element.", content=Content.WEIGHTS)]
ClassWeight = Annotated[Tensor, Role(Kind.CONSTANT, "A weight for each class.", content=Content.WEIGHTS)]
SampleWeight = Annotated[Tensor, Role(Kind.CONSTANT, "A weight for each row.", content=Content.WEIGHTS)]
Mask = Annotated[Tensor, Role(Kind.MASK, "True for the elements that count.", content=Content.MASK)]
ClassIds = Annotated[Tensor, CLASS_IDS]
ClassTarget = Annotated[
    Tensor,
    replace(
        CLASS_IDS,
        description="Class ids from 0, or probabilities in the prediction's shape.",
        dense=TARGET_DISTRIBUTION,
    ),
]
Groups = Annotated[Tensor, Role(Kind.KEY, "Any numbers; rows with equal ones belong together.", content=Content.GROUPS)]
