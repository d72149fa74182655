"""Options that several losses share."""

from collections.abc import Mapping
from enum import Enum
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from lossd_client.wire.dtypes import FloatName

Params: TypeAlias = Mapping[str, Any]


class Option(Enum):
    """Marks an option that lossd itself reads, as in `Annotated[int, Option.IGNORE_INDEX]`.

    The values are torch's or Liger's names for these options. An option of that name needs no mark.
    """

    REDUCTION = "reduction"
    IGNORE_INDEX = "ignore_index"
    LABEL_SMOOTHING = "label_smoothing"
    AVERAGE = "size_average"  # false turns a mean into a sum
    Z_LOSS = "lse_square_scale"
    BLANK = "blank"
    OUTPUT_TYPE = "dtype"
    AXIS = "dim"
    ITEM_COUNT = "num_items_in_batch"  # what a mean divides by instead, under gradient accumulation
    HUBER_THRESHOLD = "huber_threshold"  # torch's `delta` and `beta` mean other things in other losses


Axis = Annotated[int, Field(description="The class axis."), Option.AXIS]
Blank = Annotated[int, Field(description="The class that stands for no label."), Option.BLANK]
Delta = Annotated[
    float, Field(ge=0, description="The error at which the square gives way to a line."), Option.HUBER_THRESHOLD
]
Epsilon = Annotated[float, Field(description="A small number, placed as the formula shows.")]
Gamma = Annotated[float, Field(description="The focusing exponent; 0 gives the cross-entropy.")]
IgnoreIndex = Annotated[int, Field(description="Targets with this id are left out."), Option.IGNORE_INDEX]
Margin = Annotated[float, Field(description="The gap beyond which the loss is 0.")]
OutputType = Annotated[
    FloatName | None, Field(description="The output's float type, if not that of the call."), Option.OUTPUT_TYPE
]
Reduction: TypeAlias = Annotated[
    Literal["mean", "sum", "none"], Field(description="How the losses are combined."), Option.REDUCTION
]
Smoothing = Annotated[
    float,
    Field(ge=0, le=1, description="The share of the target spread evenly over the classes."),
    Option.LABEL_SMOOTHING,
]
Swap = Annotated[bool, Field(description="Measure the negative from the positive, where that is nearer.")]
Temperature = Annotated[float, Field(gt=0, description="Scores are divided by this.")]
