"""The requests of the network operations."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import Field

from lossd.networks.layers import Seed
from lossd.networks.loss_choice import MOST_TERMS, Losses, read_losses
from lossd.networks.optimizers import Optimizer
from lossd.validation import Model, TensorField, parse, read_tensors
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import FloatName

_Names = Annotated[list[str], Field(fail_fast=True)]
_Count = Annotated[int, Field(ge=1, lt=2**53)]
_PLACES = {str(place): place for place in range(MOST_TERMS)}


class RunRequest(Model):
    inputs: dict[str, TensorField] = Field(description="By name, each with its batch axis.")
    training: bool = Field(False, description="Drop out, and normalise by the batch's own statistics.")
    seed: Seed | None = Field(None, description="Makes dropout repeatable.")
    grad: bool | _Names = Field(False, description="Parameters or inputs to differentiate by; true: all parameters.")
    dtype: FloatName | None = Field(None, description="Compute in this type instead of the weights'.")
    device: str | None = Field(None, min_length=1, description="auto, cpu, cuda or cuda:N.")


class ForwardRequest(RunRequest):
    outputs: _Names | None = Field(None, min_length=1, description="Layers to return instead of the outputs.")
    grad_outputs: dict[str, TensorField] | None = Field(None, description="By output name. Default: ones for all.")


class RunWithLossRequest(RunRequest):
    targets: dict[str, TensorField] | list[dict[str, TensorField]] = Field(
        default_factory=dict, description="The loss's other inputs, by its names. A list, for a list of losses."
    )
    loss: Losses | None = Field(None, description="Instead of the network's own; without a name, on top of it.")


class EvaluateRequest(RunWithLossRequest):
    grad_outputs: dict[str, TensorField] | None = Field(None, description="The loss's upstream gradient. Default: 1.")
    row_totals: bool = Field(False, description="Add the outputs row_sum and row_weight: each row's part of totals.")


class TrainRequest(RunWithLossRequest):
    optimizer: Annotated[Optimizer, Field(discriminator="name")]
    base_version: int | None = Field(None, ge=0, description="Refuse with 409 unless this is the newest version.")
    epochs: _Count = 1
    batch_size: _Count | None = Field(None, description="Rows in each step; by default all of them.")
    shuffle: bool = Field(False, description="Take the rows in a new order in each epoch.")
    training: bool = Field(True, description="False turns dropout off and freezes the running statistics.")
    seed: Seed | None = Field(None, description="For dropout and shuffling; by default the definition's.")
    grad: bool | _Names = Field(True, description="The parameters to train; the others stay as they are.")


class WeightsRequest(Model):
    weights: dict[str, TensorField] = Field(description="Every parameter and buffer, by name.")


class PruneRequest(Model):
    keep: _Count = Field(description="How many of the newest versions stay.")


Request = TypeVar("Request", bound=RunWithLossRequest)


def read_loss_request(model: type[Request], document: Mapping[str, Any]) -> Request:
    targets, document = document.get("targets"), read_losses(document)
    if isinstance(targets, Mapping) and targets and targets.keys() <= _PLACES.keys():  # a list, sent as safetensors
        targets = [targets.get(str(place)) for place in range(1 + max(map(_PLACES.__getitem__, targets)))]
    if not isinstance(targets, list | tuple):
        return parse(model, read_tensors(document))
    if len(targets) > MOST_TERMS or not all(isinstance(each, Mapping | None) for each in targets):
        raise InvalidError("targets should be an object, or a list with an object for each loss", "targets", "input")
    entries = {f"targets.{place}": each or {} for place, each in enumerate(targets)}
    decoded = list(read_tensors(entries, tuple(entries)).values())
    return parse(model, read_tensors({**document, "targets": decoded}))
