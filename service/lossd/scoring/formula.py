"""What each row is scored by: a loss, perhaps behind a network, and how the columns of a file become its inputs."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lossd.scoring.backend import InProcess
from lossd_client import Client, Result
from lossd_client.errors import InvalidError, clip, suggest
from lossd_client.wire.dtypes import FLOATS, Array
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import UntypedTensor, WireTensor, values

_TOKEN_LOSSES = ("cross_entropy", "nll_loss", "linear_cross_entropy")
_REAL_KINDS = ("prediction", "target", "constant")


@dataclass(frozen=True)
class Formula:
    loss: Document  # its entry in the catalogue
    params: Mapping[str, Any] = field(default_factory=dict)
    constants: Mapping[str, WireTensor] = field(default_factory=dict)  # inputs that are the same for every row
    network: Document | None = None  # the description of one version, so that training meanwhile changes nothing
    classes_last: bool = False
    dtype: str | None = None
    device: str | None = None

    @property
    def name(self) -> str:
        return str(self.loss["name"])

    @property
    def all_params(self) -> dict[str, Any]:
        own = self._own_loss
        return {**(own["params"] if own.get("name") == self.name else {}), **self.params}

    @property
    def summed(self) -> bool:
        return bool((self.loss["defaults"] | self.all_params).get("reduction") == "sum")

    @property
    def prediction(self) -> str:
        return next(str(name) for name, each in self.loss["inputs"].items() if each["kind"] == "prediction")

    @property
    def network_inputs(self) -> Mapping[str, Document]:
        return self.network["inputs"] if self.network else {}

    @property
    def inputs(self) -> dict[str, bool]:
        """What the user can give, and whether it is required."""
        output = self._own_loss.get("output") if self._own_loss.get("name") == self.name else None
        predicted = () if not self.network else output if isinstance(output, dict) else [self.prediction]
        own = {name: each["required"] for name, each in self.loss["inputs"].items() if name not in predicted}
        return dict.fromkeys(self.network_inputs, True) | own

    @property
    def labels(self) -> str | None:
        """The input that class names are read for."""
        return next((name for name in self.inputs if self._kind(name) not in ("prediction", None)), None)

    @property
    def chooses_a_class(self) -> bool:
        return (self.loss["like"] or self.name) in ("cross_entropy", "nll_loss", "focal_loss", "multi_margin_loss")

    def has_perplexity(self, given: Collection[str]) -> bool:
        """Only a plain mean of surprisals is the logarithm of one."""
        reshaped = self.summed or "weight" in given or self.all_params.get("label_smoothing")
        return self.name.removeprefix("torch.") in _TOKEN_LOSSES and not reshaped

    def check_names(self, given: Collection[str]) -> None:
        for name in given:
            if name not in self.inputs:
                problem = "comes from the network" if name in self.loss["inputs"] else f"is no input of {self.name}"
                raise InvalidError(f"{clip(name)} {problem}; {suggest(name, self.inputs)}", code="input")

    def predicted_shape(self, rows: Mapping[str, WireTensor]) -> tuple[int, ...] | None:
        """The shape of one row's prediction, where that is known beforehand."""
        if self.network is None:
            return values(rows[self.prediction]).shape[1:] if self.prediction in rows else None
        ports = list(self.network["outputs"].values())
        return self._declared(ports[0]) if len(ports) == 1 and not self._own_loss.get("output") else None

    def row_axis(self, name: str) -> int:
        """A file has its rows first, but CTC, for one, has time first."""
        return 1 if self._pattern(name).lstrip("~&").split()[1:2] == ["N"] else 0

    def call(self, engine: Client | InProcess, rows: Mapping[str, WireTensor]) -> Result:
        tensors = {name: self._arranged(name, rows) for name in rows} | dict(self.constants)
        options: dict[str, Any] = {"dtype": self.dtype, "device": self.device, "row_totals": True}
        if self.network is None:
            # Otherwise a float32 file of predictions would round the targets beside it.
            options["dtype"] = self.dtype or (None if self.loss["framework"] else "float64")
            return engine.compute(self.name, tensors, self.params, **options)
        inputs = {name: tensors.pop(name) for name in self.network_inputs}
        options |= {"loss": {"name": self.name, "params": self.all_params}, "version": self.network["version"]}
        return engine.evaluate(self.network["name"], inputs, tensors, **options)

    @property
    def _own_loss(self) -> Document:
        return (self.network and self.network["loss"]) or {}

    def _kind(self, name: str) -> str | None:
        return None if name in self.network_inputs else str(self.loss["inputs"][name]["kind"])

    def _pattern(self, name: str) -> str:
        """An input's part of the loss's first signature, such as `N C *D`."""
        parts = (part.partition(":") for signature in self.loss["shapes"][:1] for part in signature.split(","))
        return next((pattern.strip() for own, _, pattern in parts if own.strip() == name and self._kind(name)), "")

    def _arranged(self, name: str, rows: Mapping[str, WireTensor]) -> WireTensor:
        array = values(rows[name])
        if self._kind(name) == "prediction" and array.dtype not in FLOATS:
            return self._arranged(name, {**rows, name: UntypedTensor(array.astype(np.float64))})
        array = array.reshape(len(array), *self._row_shape(name, array, rows))
        if self.classes_last and array.ndim > 2 and self._kind(name):
            array = np.moveaxis(array, -1, 1)
        if axis := self.row_axis(name):
            array = np.moveaxis(array, 0, min(axis, array.ndim - 1))
        return UntypedTensor(array) if isinstance(rows[name], UntypedTensor) else array

    def _row_shape(self, name: str, array: Array, rows: Mapping[str, WireTensor]) -> tuple[int, ...]:
        """A table cannot say that 64 columns are an image, or whether one column is a number or a list of one."""
        shape: tuple[int, ...] = array.shape[1:]
        if name in self.network_inputs:
            declared = self._declared(self.network_inputs[name])
            return (
                declared if declared is not None and len(shape) < 2 and math.prod(declared) == array[0].size else shape
            )
        if self.loss["framework"] or shape not in ((), (1,)) or (predicted := self.predicted_shape(rows)) is None:
            return shape
        pattern = self._pattern(name)
        if pattern == "N" or (self._kind(name) == "integer" and self.chooses_a_class and len(predicted) == 1):
            return ()
        broadcasts = pattern.startswith("~")
        matches = pattern == self._pattern(self.prediction) and predicted in ((), (1,))
        return (1,) * len(predicted) if self._kind(name) in _REAL_KINDS and (broadcasts or matches) else shape

    def _declared(self, port: Document) -> tuple[int, ...] | None:
        """The shape of one row of a network's input or output, if it is fixed."""
        if self.network is None or port["shape"] is None:
            return None
        shape = tuple(port["shape"][0 if self.network["batched"] else 1 :])
        return shape if all(isinstance(size, int) for size in shape) else None


def find_loss(engine: Client | InProcess, name: str | None, network: Document | None) -> Document:
    """The catalogue's entry for the loss named, or else for the network's own."""
    name = name or ((network and network["loss"]) or {}).get("name")
    if not name:
        reason = "the network has no loss of its own, so " if network else ""
        raise InvalidError(f"{reason}name a loss first, as in: lossd score mse_loss FILE input=COLUMN target=COLUMN")
    return engine.describe(name)
