"""What each row is scored by: a loss, perhaps behind a network, and how a file's columns become its inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lossd.scoring.declared_loss import DeclaredLoss
from lossd.scoring.network import MASK, ScoredNetwork
from lossd.scoring.rows import like
from lossd_client import Result
from lossd_client.client import Methods
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import FLOATS, Array
from lossd_client.wire.tensors import UntypedTensor, WireTensor, values

_REAL_KINDS = ("prediction", "target", "constant")


class ModelResult(NamedTuple):
    result: Result  # of the loss, with each row's totals
    warnings: Sequence[Mapping[str, Any]]
    inputs: Mapping[str, WireTensor]  # of the loss; a network's outputs are among them only if they were fetched


@dataclass(frozen=True)
class ScoredModel:
    loss: DeclaredLoss
    network: ScoredNetwork | None = None
    constants: Mapping[str, WireTensor] = field(default_factory=dict)  # inputs that are the same for every row
    classes: tuple[str, ...] = ()  # the names that its labels are given by
    classes_last: bool = False
    dtype: str | None = None
    device: str | None = None

    @property
    def inputs(self) -> dict[str, bool]:
        """What the user can give, and whether it is required."""
        predicted = self.network.outputs if self.network else ()
        own = {name: each["required"] for name, each in self.loss.inputs.items() if name not in predicted}
        return (self.network.inputs if self.network else {}) | own

    def feeds_network(self, name: str) -> bool:
        return self.network is not None and name in self.network.inputs

    def row_axis(self, name: str) -> int:
        return 0 if self.feeds_network(name) else self.loss.row_axis(name)

    def ragged_from(self, name: str) -> int | None:
        if self.network and self.feeds_network(name):
            return 1 if self.network.takes_any_length(name) or self._padded_length else None
        return self.loss.ragged_from(name, classes_last=self.classes_last)

    def predicted_shape(self, rows: Mapping[str, WireTensor]) -> tuple[int, ...] | None:
        """The shape of one row's prediction, where that is known beforehand."""
        prediction = self.loss.prediction
        if self.network and prediction in self.network.outputs:
            return self.network.row_shape("outputs", self.network.outputs[prediction])
        return values(rows[prediction]).shape[1:] if prediction in rows else None

    def call(self, engine: Methods, rows: Mapping[str, WireTensor], *, fetch_outputs: bool = False) -> ModelResult:
        """A network's outputs may be far larger than its inputs, so they are fetched only where needed."""
        rows = self._padded(rows)
        own = {name: each for name, each in rows.items() if not self.feeds_network(name)}
        constants, warnings = dict(self.constants), []
        options: dict[str, Any] = {"dtype": self.dtype, "device": self.device}
        if network := self.network:
            inputs = {name: like(rows[name], network.shaped(name, values(rows[name]))) for name in rows.keys() - own}
            inputs |= {name: constants.pop(name) for name in network.inputs if name in constants}
            inputs, (name, version) = network.completed(inputs), network.identity.values()
            if not (fetch_outputs or self.classes_last):
                targets = self._arranged(own, self.predicted_shape(rows)) | constants
                loss = {"name": self.loss.name, "params": self.loss.params, "output": network.outputs}
                evaluated = engine.evaluate(
                    name, inputs, targets, loss=loss, row_totals=True, version=version, **options
                )
                return ModelResult(evaluated, evaluated.warnings, targets)
            wanted = list(dict.fromkeys(network.outputs.values()))
            forward = engine.forward(name, inputs, outputs=wanted, version=version, **options)
            own |= {each: forward.outputs[output] for each, output in network.outputs.items()}
            warnings = forward.warnings
        predicted = values(own[self.loss.prediction]).shape[1:] if self.loss.prediction in own else None
        tensors = self._arranged(own, predicted) | constants
        # Otherwise the rows' losses would be rounded to the type of a float32 file.
        options["dtype"] = self.dtype or (None if self.loss.entry["framework"] or network else "float64")
        result = engine.compute(self.loss.name, tensors, self.loss.params, row_totals=True, **options)
        return ModelResult(result, [*warnings, *result.warnings], tensors)

    def first_scored_padding(self, rows: Mapping[str, WireTensor]) -> int | None:
        """The first row in which a next-token loss would count a position that the network's mask hides."""
        labels = next((name for name, each in self.loss.inputs.items() if each["shifted"] and name in rows), None)
        if labels is None or MASK not in rows or values(rows[MASK]).shape != values(rows[labels]).shape:
            return None
        scored = (values(rows[MASK]) == 0) & (values(rows[labels]) != self.loss.option("ignore_index"))
        return int(np.nonzero(scored)[0][0]) if scored.any() else None

    @property
    def _padded_length(self) -> int | None:
        """Of a next-token model that was exported for one length. It does not see what is added on the right."""
        if not self.network or not any(each["shifted"] for each in self.loss.inputs.values()):
            return None
        shape = self.network.row_shape("inputs", next(iter(self.network.inputs)))
        return shape[0] if shape and len(shape) == 1 else None

    def _padded(self, rows: Mapping[str, WireTensor]) -> Mapping[str, WireTensor]:
        def pad(name: str, array: Array) -> Array:
            if not length or array.ndim != 2 or array.shape[1] >= length:
                return array
            fill = 0 if self.feeds_network(name) else self.loss.option("ignore_index")
            return np.concatenate([array, np.full((len(array), length - array.shape[1]), fill, np.int64)], axis=1)

        length = self._padded_length
        return {name: like(each, pad(name, values(each))) for name, each in rows.items()} if length else rows

    def _arranged(self, rows: Mapping[str, WireTensor], predicted: tuple[int, ...] | None) -> dict[str, WireTensor]:
        """From the types and axes of a file to those of the loss."""
        if self.classes_last and predicted is not None and len(predicted) < 2:
            problem = f"--classes-last has no effect, as a row of {self.loss.prediction} has no other axis"
            raise InvalidError(f"{problem}; leave it out")
        arranged = {}
        for name, tensor in rows.items():
            tensor = self._typed(name, tensor)
            array = values(tensor)
            array = array.reshape(len(array), *self._row_shape(name, array.shape[1:], predicted))
            if self.classes_last and predicted is not None and array.ndim == len(predicted) + 1:
                array = np.moveaxis(array, -1, self.loss.class_axis(self.loss.prediction) or 1)
            if axis := self.loss.row_axis(name):
                array = np.moveaxis(array, 0, min(axis, array.ndim - 1))
            arranged[name] = like(tensor, array)
        return arranged

    def _typed(self, name: str, tensor: WireTensor) -> WireTensor:
        array, kind = values(tensor), self.loss.inputs[name]["kind"]
        if kind == "prediction" and array.dtype not in FLOATS:
            return UntypedTensor(array.astype(np.float64))
        if kind == "integer" and array.dtype == np.bool_:
            return array.astype(np.int64)
        return (
            2 * array - 1
            if self.classes and name == self.loss.labels and self.loss.content(name) == "signs"
            else tensor
        )

    def _row_shape(self, name: str, shape: tuple[int, ...], predicted: tuple[int, ...] | None) -> tuple[int, ...]:
        """A table cannot say whether one column is a number or a list of one."""
        loss = self.loss
        if loss.entry["framework"] or shape not in ((), (1,)) or predicted is None:
            return shape
        pattern, leading = loss.pattern(name), loss.pattern(loss.prediction)
        is_one_for_each_row = bool(leading) and pattern == [leading[loss.row_axis(loss.prediction)]] != leading
        if (is_one_for_each_row and not pattern[0].startswith("*")) or (
            name == loss.labels and loss.chooses_a_class and len(predicted) == 1
        ):
            return ()
        matches = pattern == leading and predicted in ((), (1,))
        is_real = loss.inputs[name]["kind"] in _REAL_KINDS
        return (1,) * len(predicted) if is_real and (loss.broadcasts(name) or matches) else shape
