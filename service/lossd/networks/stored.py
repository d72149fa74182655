"""A network in the store. A version is a `Manifest` and these blobs:

    structure   JSON: the graph, and the definition, layers, loss and seed that came with it
    constants   safetensors: the graph's constants
    weights     safetensors: parameters and buffers
    optimizer   safetensors: the optimizer's state, after training only

New weights carry the first two over unchanged.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from math import prod
from typing import Literal

import orjson
import torch
from torch import Tensor

from lossd.devices import CPU, to_torch
from lossd.limits import Limits
from lossd.networks.cache import Cache
from lossd.networks.execution import Executor
from lossd.networks.graph import Graph, Port
from lossd.networks.layers import LossChoice
from lossd.store import Blob, Parts, Store, Version
from lossd_client.errors import StorageError
from lossd_client.wire import json_form, safetensors
from lossd_client.wire.dtypes import DTYPES, Array
from lossd_client.wire.json_form import Document

FORMAT = 1
_STRUCTURE_GROWTH = 100  # parsed and planned, a graph takes about this many times the bytes of its JSON


@dataclass(frozen=True)
class Manifest:
    source: Literal["layers", "onnx"]
    parameter_count: int
    made_by: Literal["put", "weights", "train"] = "put"
    dtype: str | None = None  # of every float weight, if they are no longer as the graph declares them
    optimizer: str | None = None  # whose state the version holds
    steps: int = 0  # of training, since the weights were last set; with the seed they decide dropout
    epochs: int = 0  # likewise, for shuffling
    format: int = FORMAT

    @classmethod
    def of(cls, version: Version) -> "Manifest":
        if version.manifest.get("format") != FORMAT:
            message = f"version {version.number} of {version.name} was stored by a newer lossd; upgrade this one"
            raise StorageError(message, code="newer_format")
        return cls(**version.manifest)


@dataclass(frozen=True, eq=False)
class Structure:
    """All of a network but its weights."""

    graph: Graph
    definition: Document | None = None  # None for an ONNX model
    layers: list[Document] | None = None
    loss: LossChoice | None = None
    seed: int = 0

    def blobs(self) -> dict[str, Parts]:
        graph, constants = self.graph.dump()
        document = {**vars(self), "graph": graph, "loss": self.loss and self.loss.model_dump()}
        return {"structure": [json_form.encode(document)], "constants": safetensors.encode(constants)}

    @classmethod
    def decode(cls, structure: bytes, constants: bytes) -> "Structure":
        document = orjson.loads(structure)
        graph = Graph.load(document["graph"], safetensors.decode(constants)[0])
        return cls(**{**document, "graph": graph, "loss": document["loss"] and LossChoice(**document["loss"])})


class StoredNetwork:
    """One version, whose parts are read when first wanted. Tensors are shared between threads: never write to them."""

    def __init__(self, version: Version, store: Store, cache: Cache, limits: Limits) -> None:
        self.version, self.manifest, self.limits = version, Manifest.of(version), limits
        self._store, self._cache = store, cache
        structure, constants = version.blobs["structure"], version.blobs["constants"]
        size = _STRUCTURE_GROWTH * structure.size + constants.size
        self.structure, self.executor = cache.get((structure.digest, constants.digest), size, self._read_structure)
        self.graph = self.structure.graph

    @property
    def ports(self) -> dict[str, Port]:
        """The parameters, then the buffers, as the graph declares them."""
        return self.graph.parameters | self.graph.buffers

    def weights(self, device: torch.device = CPU) -> Mapping[str, Tensor]:
        blob = self.version.blobs["weights"]
        return self._cache.get((blob.digest, device), blob.size, lambda: self._read_tensors("weights", device))

    def optimizer_state(self, device: torch.device) -> dict[str, Tensor]:
        """The caller's own copy. Step counts stay on the CPU, where torch wants them."""
        state = self._read_tensors("optimizer", CPU)
        return {key: each.to(CPU if key.startswith("step/") else device, copy=True) for key, each in state.items()}

    def write_next(self, manifest: Manifest, tensors: Mapping[str, Mapping[str, Array]]) -> Version:
        """Store the version after this one, with the same structure. A conflict, unless this one is the newest."""
        blobs: dict[str, Parts | Blob] = {role: self.version.blobs[role] for role in ("structure", "constants")}
        blobs |= {role: safetensors.encode(arrays) for role, arrays in tensors.items()}
        return self._store.write(self.version.name, asdict(manifest), blobs, self.version.number)

    def _read_structure(self) -> tuple[Structure, Executor]:
        contents = (self._store.contents(self.version, role) for role in ("structure", "constants"))
        structure = Structure.decode(*contents)
        return structure, Executor(structure.graph, self.limits)

    def _read_tensors(self, role: str, device: torch.device) -> dict[str, Tensor]:
        arrays, _ = safetensors.decode(self._store.contents(self.version, role))
        with torch.inference_mode(False):
            return {name: to_torch(array, device) for name, array in arrays.items()}


def holds_floats(port: Port) -> bool:
    return port.dtype is None or "float" in port.dtype


def type_of(port: Port, float_type: str | None) -> str:
    """A port's type in a network whose floats, if `float_type` is given, are all of that type."""
    return (float_type if holds_floats(port) else None) or port.dtype or "float32"


def elements_of(weight: Port) -> int:
    return prod(int(size or 0) for size in weight.shape or ())


def bytes_of(weight: Port, float_type: str | None = None) -> int:
    return elements_of(weight) * DTYPES[type_of(weight, float_type)].itemsize
