"""The replies of the network routes, as OpenAPI shows them."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from lossd.networks.layers import Definition
from lossd.networks.loss_choice import Losses
from lossd.server.routes.openapi import CallWarning
from lossd.validation import TensorField

_Runtime = Literal["graph", "onnxruntime"]
_Number = float | Literal["NaN", "Infinity", "-Infinity"]
_Shape = list[int | str | None] | None


class VersionSummary(BaseModel):
    name: str
    version: int
    created: str = Field(description="ISO 8601, in UTC.")
    source: Literal["layers", "onnx"]
    parameter_count: int
    made_by: Literal["put", "weights", "train"]
    optimizer: str | None = Field(description="Whose state the version holds.")
    steps: int = Field(description="Of training, since the weights were last set.")


class UnreadableNetwork(BaseModel):
    name: str
    error: str


class NetworkList(BaseModel):
    networks: list[VersionSummary | UnreadableNetwork]


class TensorType(BaseModel):
    dtype: str
    shape: _Shape = Field(description="An axis of any length is null or a name.")


class OutputType(TensorType):
    classes: list[int | str] | None = Field(None, description="What its columns, or its indices, stand for.")


class DescribedLayer(BaseModel):
    """A layer with all its options, or a node of an ONNX model."""

    model_config = ConfigDict(extra="allow")

    name: str
    type: str
    sources: list[str] = Field(alias="from")
    shape: _Shape


class Network(VersionSummary):
    runtime: _Runtime
    runtime_reason: str | None = Field(description="What lossd's graph cannot hold, if onnxruntime runs the model.")
    batched: bool = Field(description="Whether the shapes of inputs, layers and outputs leave out the batch axis.")
    inputs: dict[str, TensorType]
    outputs: dict[str, OutputType]
    parameters: dict[str, TensorType]
    buffers: dict[str, TensorType]
    layers: list[DescribedLayer]
    loss: Losses | None
    definition: Definition | None


class NetworkStored(Network):
    warnings: list[CallWarning]


class NetworkWithHistory(Network):
    versions: list[int]
    history: list[VersionSummary] = Field(description="The newest 20 versions, newest first.")


class _Ran(BaseModel):
    version: int
    device: str
    warnings: list[CallWarning]


class ForwardReply(_Ran):
    runtime: _Runtime
    outputs: dict[str, TensorField]
    grads: dict[str, TensorField]


class NetworkTotals(BaseModel):
    """Each adds up across batches. `sum` and `weight` are absent where rows interact, the counts without labels."""

    sum: _Number | None = None
    weight: _Number | None = None
    correct: int | None = None
    counted: int | None = None


class LossTerm(BaseModel):
    name: str | None
    output: str
    weight: float
    loss: _Number = Field(description="Before its weight.")
    totals: NetworkTotals | None = None
    metrics: dict[str, float]


class EvaluateReply(ForwardReply):
    totals: NetworkTotals | None = None
    metrics: dict[str, float] = Field(description="`accuracy`, where the targets are class labels.")
    terms: list[LossTerm] | None = Field(None, description="For a list of losses.")


class TrainReply(_Ran):
    losses: list[float] = Field(description="One for each step, before its update.")


class WeightsReply(BaseModel):
    weights: dict[str, TensorField]
    version: int


class WeightsStored(BaseModel):
    version: int
    warnings: list[CallWarning]


class Pruned(BaseModel):
    removed: list[int]


class Deleted(BaseModel):
    deleted: str
