"""A request to verify a network, and the tensors in its candidate."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
from pydantic import Field
from torch import Tensor

from lossd.devices import to_torch
from lossd.networks.requests import RunRequest
from lossd.validation import Model, TensorField, parse, read_tensors
from lossd.verify import printing
from lossd.verify.candidate import PrintedDecimals
from lossd.verify.rounding import format_of
from lossd_client.errors import DTypeError, InvalidError, clip
from lossd_client.wire.dtypes import FLOATS, Array
from lossd_client.wire.tensors import UntypedTensor, WireTensor, values

Section: TypeAlias = Literal["outputs", "grads"]
Key: TypeAlias = tuple[Section, str]  # a value of the network, or the gradient of a parameter or an input
DType: TypeAlias = np.dtype[Any]


class PortTensors(Model):
    """The numbers that the port gave."""

    outputs: dict[str, TensorField] | None = Field(None, description="By output, layer, ONNX value or torch module.")
    grads: dict[str, TensorField] | None = Field(None, description="By parameter or input.")


class PortRequest(RunRequest, PrintedDecimals):
    candidate: PortTensors
    grad_outputs: dict[str, TensorField] | None = Field(None, description="By output name. Default: ones for all.")

    @property
    def tensors(self) -> dict[Key, WireTensor]:
        """By section and by the candidate's own name."""
        sections: dict[Section, Any] = {"outputs": self.candidate.outputs, "grads": self.candidate.grads}
        return {(section, name): each for section, named in sections.items() for name, each in (named or {}).items()}


@dataclass(frozen=True, eq=False)
class Claim:
    """One of the candidate's tensors, and what in the network it is taken for."""

    name: str
    key: Key
    got: Tensor
    precision: DType
    bare: bool = False
    printed: Tensor | None = None  # half a unit of each element's last printed digit

    @classmethod
    def of(cls, name: str, key: Key, tensor: WireTensor, call_type: DType) -> "Claim":
        """Arithmetic on the weights alone is done in their type, so a wider result promises no more than they do."""
        array = values(tensor)
        precision = narrowest(call_type, array.dtype) if array.dtype in FLOATS else call_type
        return cls(name, key, to_torch(array), precision, isinstance(tensor, UntypedTensor))

    @property
    def path(self) -> str:
        return f"{self.key[0]}.{self.name}"

    @property
    def value(self) -> str:
        return self.key[1]

    def printed_to(self, half_digits: Array | None) -> "Claim":
        return self if half_digits is None else replace(self, printed=to_torch(half_digits))


def read(document: Mapping[str, Any]) -> PortRequest:
    candidate = document.get("candidate")
    if not isinstance(candidate, Mapping):
        message = 'candidate must be an object with your results, such as {"outputs": {"dense": [[0.5, 1.5]]}}'
        raise InvalidError(message, "candidate", "candidate")
    decoded = read_tensors(candidate, tuple(PortTensors.model_fields), "candidate.")
    request = parse(PortRequest, read_tensors(document) | {"candidate": decoded})
    for (section, name), tensor in request.tensors.items():
        if tensor is None:
            field = f"candidate.{section}.{name}"
            raise DTypeError(f'{clip(field)} is null; send NaN as the string "NaN"', field)
    if not any(values(tensor).size for tensor in request.tensors.values()):
        raise InvalidError("candidate has nothing to check; give it outputs, grads or both", "candidate", "candidate")
    if request.device not in (None, "auto", "cpu"):
        raise InvalidError("networks are verified on the CPU; leave out device", "device", "device")
    return request


def narrowest(*dtypes: DType) -> DType:
    return max(dtypes, key=lambda dtype: format_of(dtype).roundoff)


def printed_inputs(request: PortRequest, floats: Mapping[str, Tensor], *, guess: bool) -> dict[str, Tensor]:
    """Half a last digit for each float input that was printed or, with `guess`, may have been."""
    halves: dict[str, Array | None] = {}
    for name in floats:
        tensor = request.inputs[name]
        if request.input_decimals is not None:
            halves[name] = printing.half_unit(values(tensor), request.input_decimals)
        elif guess and isinstance(tensor, UntypedTensor):
            halves[name] = printing.guess_input(tensor.array)
    return {name: to_torch(half) for name, half in halves.items() if half is not None}
