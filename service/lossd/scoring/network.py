"""What scoring needs to know of a stored network, read from its description."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lossd_client.errors import InvalidError, clip, suggest
from lossd_client.wire.dtypes import DTYPES, Array
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import WireTensor, values

# The names under which transformers exports these two inputs.
MASK, _POSITIONS = "attention_mask", "position_ids"
_BATCH_ROWS = 256
_BATCH_TOKENS = 512  # each may get a logit for every word of a vocabulary


@dataclass(frozen=True)
class ScoredNetwork:
    description: Document  # of one version, so that training meanwhile changes nothing
    outputs: Mapping[str, str]  # the network's output for each input of the loss that it gives

    @classmethod
    def feeding(cls, description: Document, loss: str, prediction: str, chosen: str | None) -> "ScoredNetwork":
        """The output is the one chosen, that of the network's own loss, its only real one, or the loss's namesake."""
        own, outputs = own_loss(description), list(description["outputs"])
        output = chosen or own.get("output")
        if isinstance(output, dict) and own["name"] == loss:
            return cls(description, output)
        if not isinstance(output, str):
            floats = [
                name for name, port in description["outputs"].items() if "float" in (port.get("dtype") or "float")
            ]
            output = (floats or outputs)[0] if len(floats or outputs) == 1 else prediction
            if output not in outputs:
                problem = f"{clip(description['name'])} has several outputs, so name one with --output"
                raise InvalidError(f"{problem}; {suggest('', outputs)}")
        return cls(description, {prediction: output})

    @property
    def identity(self) -> Document:
        return {key: self.description[key] for key in ("name", "version")}

    @property
    def inputs(self) -> dict[str, bool]:
        """Whether each is required. A mask and positions can be made."""
        ports = self.description["inputs"]
        return {name: name not in (MASK, _POSITIONS) or set(ports) <= {MASK, _POSITIONS} for name in ports}

    @property
    def classes(self) -> tuple[str, ...]:
        """The names that the model itself gives to its classes, as one from scikit-learn does."""
        ports = (self.description["outputs"].get(output, {}) for output in self.outputs.values())
        return next((tuple(map(str, port["classes"])) for port in ports if port.get("classes")), ())

    def row_shape(self, side: str, name: str) -> tuple[int, ...] | None:
        """The shape of one row of one of its `inputs` or `outputs`, if that is fixed."""
        shape = self._declared(side, name)
        return shape if shape is not None and all(isinstance(size, int) for size in shape) else None

    def takes_any_length(self, name: str) -> bool:
        shape = self._declared("inputs", name)
        return shape is None or (bool(shape) and not isinstance(shape[0], int))

    def batch_rows(self, tensors: Mapping[str, WireTensor]) -> int:
        """By default. A network's activations may be far larger than its inputs."""
        ports = self.description["inputs"]
        is_for_one_row = not self.description["batched"] and any(
            (each["shape"] or [0])[0] == 1 for each in ports.values()
        )
        # Dynamic quantisation takes its scale from the whole batch, so a row's loss would depend on its neighbours.
        if is_for_one_row or any(layer["type"].count("DynamicQuantize") for layer in self.description["layers"]):
            return 1
        tokens = self._tokens(tensors)
        return _BATCH_ROWS if tokens is None else min(_BATCH_ROWS, max(1, _BATCH_TOKENS // max(tokens.shape[1], 1)))

    def shaped(self, name: str, array: Array) -> Array:
        """A table cannot say that 64 columns are an image, or whether one column is a number or a list of one."""
        declared = self.row_shape("inputs", name)
        fits = declared is not None and array.ndim < 3 and math.prod(declared) == array[0].size
        return array.reshape(len(array), *declared) if declared is not None and fits else array

    def completed(self, inputs: Mapping[str, WireTensor]) -> dict[str, WireTensor]:
        """With the mask and the positions that it takes and was not given. A batch's rows are of one length."""
        ports, made = self.description["inputs"], {}
        if missing := [name for name in ports if name not in inputs]:
            tokens = self._tokens(inputs)
            shape = (values(next(iter(inputs.values()))) if tokens is None else tokens).shape[:2]
            mask = values(inputs[MASK]) != 0 if MASK in inputs else np.ones(shape, np.bool_)
            made = {MASK: mask, _POSITIONS: (mask.cumsum(-1) - 1).clip(0)}
        return {**inputs, **{name: made[name].astype(DTYPES[ports[name]["dtype"]]) for name in missing}}

    def _tokens(self, tensors: Mapping[str, WireTensor]) -> Array | None:
        ports = self.description["inputs"]
        ids = (name for name in tensors if name in ports and "int" in ports[name]["dtype"])
        arrays = (values(tensors[name]) for name in ids if self.takes_any_length(name))
        return next((array for array in arrays if array.ndim == 2), None)

    def _declared(self, side: str, name: str) -> tuple[Any, ...] | None:
        shape = self.description[side].get(name, {}).get("shape")
        return None if shape is None else tuple(shape[0 if self.description["batched"] else 1 :])


def own_loss(description: Document | None) -> Document:
    """Empty if there is none, or a sum of several."""
    loss = description and description["loss"]
    if isinstance(loss, list) and len(loss) == 1 and loss[0].get("weight", 1) == 1:
        [loss] = loss
    return loss if isinstance(loss, dict) else {}
