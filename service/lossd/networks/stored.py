"""A network in the store. A version is a `Manifest` and these blobs:

    structure   JSON: the graph, and the definition, layers, loss and seed that came with it
    constants   safetensors: the graph's constants
    onnx        of an ONNX model only: the model without its weights, for onnxruntime
    weights     safetensors: parameters and buffers
    optimizer   safetensors: the optimizer's state, after training only
    master      safetensors: the trained weights before they were rounded to the network's type, if they were

New weights carry the first three over unchanged.
"""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import Any, Literal, TypeVar

import orjson
import torch
from cachetools import LRUCache, cached
from torch import Tensor

from lossd.devices import CPU, to_numpy, to_torch
from lossd.limits import Limits
from lossd.networks.execution import Executor
from lossd.networks.graph import Graph, Port
from lossd.networks.loss_choice import Losses, dump_losses, read_losses
from lossd.networks.onnx_runtime import OnnxModel
from lossd.store import Blob, Parts, Store, Version
from lossd_client.errors import InvalidError, StorageError, clip, suggest
from lossd_client.wire import json_form, safetensors
from lossd_client.wire.dtypes import Array
from lossd_client.wire.json_form import Document

T = TypeVar("T")

FORMAT = 2  # 1 had no `onnx` or `master` blob, no list of losses, and no network that onnxruntime runs
_CARRIED = ("structure", "constants", "onnx")
_STRUCTURE_GROWTH = 100  # parsed and planned, a graph takes about this many times the bytes of its JSON
_MOST_CACHED = 256


@dataclass(frozen=True)
class Manifest:
    source: Literal["layers", "onnx"]
    parameter_count: int
    made_by: Literal["put", "weights", "train"] = "put"
    dtype: str | None = None  # of every float weight, if they are no longer as the graph declares them
    optimizer: str | None = None  # whose state the version holds
    steps: int = 0  # of training, since the weights were last set; with the seed they decide dropout
    epochs: int = 0  # likewise, for shuffling

    @classmethod
    def of(cls, version: Version) -> "Manifest":
        fields = dict(version.manifest)
        if fields.pop("format", None) not in range(1, FORMAT + 1):
            message = f"version {version.number} of {version.name} was stored by a newer lossd; upgrade this one"
            raise StorageError(message, code="newer_format")
        return cls(**fields)

    def dump(self) -> Document:
        return asdict(self) | {"format": FORMAT}


@dataclass(frozen=True, eq=False)
class Structure:
    """All of a network but its weights."""

    graph: Graph  # only the inputs and outputs, if there is an obstacle
    definition: Document | None = None  # None for an ONNX model
    layers: list[Document] | None = None  # None where they are the graph's nodes
    loss: Losses | None = None
    seed: int = 0
    obstacle: str | None = None  # why the graph cannot hold the model, which onnxruntime then runs
    classes: dict[str, list[Any]] = field(default_factory=dict)  # by output: what its columns or indices stand for
    shapes: dict[str, list[Any]] = field(default_factory=dict)  # of the nodes' outputs, where they are known

    def check_value(self, name: str, at: str) -> None:
        if name not in self._values:
            raise InvalidError(
                f"the network has no output {clip(name)}; {suggest(name, self.graph.outputs)}", at, "param"
            )

    def blobs(self) -> dict[str, Parts]:
        graph, constants = self.graph.dump()
        document = {name: getattr(self, name) for name in self.__dataclass_fields__}
        document |= {"graph": graph, "loss": dump_losses(self.loss)}
        return {"structure": [json_form.encode(document)], "constants": safetensors.encode(constants)}

    @classmethod
    def decode(cls, structure: bytes, constants: bytes) -> "Structure":
        document = read_losses(orjson.loads(structure))
        return cls(**{**document, "graph": Graph.load(document["graph"], safetensors.decode(constants)[0])})

    @cached_property
    def _values(self) -> set[str]:
        inner = [name for node in self.graph.nodes for name in node.outputs if name]
        return {*self.graph.inputs, *self.graph.outputs, *inner, *(layer["name"] for layer in self.layers or ())}


class BlobCache:
    """What was last read from the store. Keys name contents, so no entry goes stale."""

    def __init__(self, budget: int) -> None:
        self._least, self._most = budget / _MOST_CACHED, budget / 2  # a graph and its weights always fit together
        entries: LRUCache[Hashable, tuple[float, Any]] = LRUCache(budget, getsizeof=itemgetter(0))
        # With the condition, a burst of requests for one large network reads it once.
        remembered = cached(entries, key=lambda key, size, load: key, condition=threading.Condition())
        self._get = remembered(lambda key, size, load: (size, load()))

    def get(self, key: Hashable, size: int, load: Callable[[], T]) -> T:
        value: T = self._get(key, min(max(size, self._least), self._most), load)[1]
        return value


class StoredNetwork:
    """One version, whose parts are read when first wanted. Tensors are shared between threads: never write to them."""

    def __init__(self, version: Version, store: Store, cache: BlobCache, limits: Limits) -> None:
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

    @property
    def has_onnx_model(self) -> bool:
        return "onnx" in self.version.blobs and self.manifest.dtype is None

    def weights(self, device: torch.device = CPU) -> Mapping[str, Tensor]:
        blob = self.version.blobs["weights"]
        return self._cache.get((blob.digest, device), blob.size, lambda: self.read_tensors("weights", device))

    def read_tensors(self, role: str, device: torch.device = CPU) -> dict[str, Tensor]:
        """Empty if the version has no such blob."""
        arrays = safetensors.decode(self._store.contents(self.version, role))[0] if role in self.version.blobs else {}
        with torch.inference_mode(False):
            return {name: to_torch(array, device) for name, array in arrays.items()}

    def read_onnx(self, parse: Callable[[bytes], T]) -> T | None:
        """What `parse` makes of the ONNX file, if the version has one."""
        if (blob := self.version.blobs.get("onnx")) is None:
            return None
        size = _STRUCTURE_GROWTH * self.version.blobs["structure"].size
        return self._cache.get((blob.digest, parse), size, lambda: parse(self._store.contents(self.version, "onnx")))

    def onnx_model(self, outputs: Sequence[str]) -> OnnxModel:
        """The model with this version's weights, and with any inner values among `outputs` as outputs too."""
        inner = tuple(name for name in outputs if name not in self.graph.outputs)

        def read() -> Parts:
            from lossd.networks.onnx_import import additions

            weights = {name: to_numpy(tensor) for name, tensor in self.weights().items()}
            return [self._store.contents(self.version, "onnx"), additions(weights, inner)]

        digests = (self.version.blobs[role].digest for role in ("onnx", "weights"))
        return OnnxModel((*digests, *inner), read, self.structure.classes)

    def write_next(self, manifest: Manifest, tensors: Mapping[str, Mapping[str, Array]]) -> Version:
        """Store the version after this one, with the same structure. A conflict, unless this one is the newest."""
        blobs: dict[str, Parts | Blob] = {role: blob for role, blob in self.version.blobs.items() if role in _CARRIED}
        blobs |= {role: safetensors.encode(arrays) for role, arrays in tensors.items()}
        return self._store.write(self.version.name, manifest.dump(), blobs, self.version.number)

    def _read_structure(self) -> tuple[Structure, Executor]:
        contents = (self._store.contents(self.version, role) for role in ("structure", "constants"))
        structure = Structure.decode(*contents)
        return structure, Executor(structure.graph, self.limits)
