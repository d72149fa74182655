"""Parameters that several losses share."""

from typing import Annotated

from pydantic import Field

from lossd_client.wire.dtypes import FloatName

Axis = Annotated[int, Field(description="The class axis.")]
Delta = Annotated[float, Field(ge=0, description="The error at which the square gives way to a line.")]
Epsilon = Annotated[float, Field(description="A small number, placed as the formula shows.")]
Gamma = Annotated[float, Field(description="The focusing exponent; 0 gives the cross-entropy.")]
IgnoreIndex = Annotated[int, Field(description="Targets with this id are left out.")]
Margin = Annotated[float, Field(description="The gap beyond which the loss is 0.")]
OutputType = Annotated[FloatName | None, Field(description="The output's float type, if not that of the call.")]
Smoothing = Annotated[float, Field(ge=0, le=1, description="The share of the target spread evenly over the classes.")]
Swap = Annotated[bool, Field(description="Measure the negative from the positive, where that is nearer.")]
Temperature = Annotated[float, Field(gt=0, description="Scores are divided by this.")]
