"""Every operation on stored networks."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from lossd.devices import to_numpy
from lossd.engine.task import Task
from lossd.limits import Cost, Limits, checkpoint
from lossd.networks import onnx_runtime
from lossd.networks.description import describe, summarize
from lossd.networks.evaluation import evaluate, forward
from lossd.networks.graph import bytes_of, elements_of
from lossd.networks.layers import lower_definition
from lossd.networks.objective import Objective
from lossd.networks.passes import not_finite, rounded
from lossd.networks.requests import PruneRequest, WeightsRequest
from lossd.networks.stored import BlobCache, Manifest, StoredNetwork, Structure
from lossd.networks.training import Training, read_train_request
from lossd.networks.weights import fit_weights
from lossd.spec import InputWarning
from lossd.store import Parts, Store, check_name, digest_of
from lossd.validation import parse, read_tensors
from lossd_client.errors import ConflictError, NotFoundError, StorageError
from lossd_client.wire import safetensors
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import values

T = TypeVar("T")

_STORE_WORK = 100  # hashing and writing one byte, on the scale of `Cost.work`
_SYNC_WORK = 1e8  # waiting for the disk or the bucket
_HISTORY = 20  # versions told in detail


class Networks:
    """Safe to share between threads. Every method may wait for the store, also those that only return a `Task`.

    Documents are those of the HTTP routes, with numpy arrays for tensors. Without a `version`, the newest is meant.
    """

    def __init__(self, store: Store, limits: Limits, device: str = "auto") -> None:
        self._store, self._limits, self._device = store, limits, device
        self._cache = BlobCache(limits.max_memory // 4)

    def listing(self) -> Document:
        networks = []
        for name in self._store.names():
            checkpoint()
            try:
                networks.append(summarize(self._store.read(name)))
            except NotFoundError:
                continue  # deleted meanwhile
            except StorageError as error:
                networks.append({"name": name, "error": str(error)})
        return {"networks": networks}

    def describe(self, name: str, version: int | None = None) -> Document:
        """One version's inputs, layers, outputs and weights, without the values."""
        return self.using(name, version, lambda network: describe(network.version, network.structure))

    def history(self, name: str) -> Document:
        """The numbers of all versions, and how the newest few came about."""
        versions = self._store.versions(name)
        history = []
        for number in reversed(versions[-_HISTORY:]):
            try:
                history.append(summarize(self._store.read(name, number)))
            except (NotFoundError, StorageError):
                continue  # pruned meanwhile, or damaged, which whoever reads that version is told
        return {"versions": versions, "history": history}

    def put(self, name: str, definition: Mapping[str, Any], base_version: int | None = None) -> Task:
        check_name(name)
        lowered = lower_definition(definition, self._limits)
        read, graph = lowered.definition, lowered.graph
        written = read.model_dump(by_alias=True, exclude_unset=True)
        structure = Structure(graph, written, lowered.layers, read.loss, read.seed)
        if read.loss:
            Objective.of(structure, None, self._limits)
        manifest = Manifest("layers", sum(map(elements_of, graph.parameters.values())))

        def run() -> Document:
            blobs = structure.blobs() | {"weights": safetensors.encode(lowered.initial_weights())}
            return self._create(name, manifest, structure, blobs, base_version, [])

        return Task(self._price_storing(sum(map(bytes_of, (graph.parameters | graph.buffers).values()))), run)

    def put_onnx(self, name: str, body: bytes, base_version: int | None = None) -> Task:
        from lossd.networks.onnx_import import read_upload

        check_name(name)
        upload = read_upload(body, self._limits)
        structure = Structure(
            upload.graph, layers=upload.layers, obstacle=upload.obstacle, classes=upload.classes, shapes=upload.shapes
        )
        blobs = structure.blobs()
        blobs["onnx"], blobs["weights"] = [upload.model], safetensors.encode(upload.weights)

        def run() -> Document:
            if upload.obstacle:
                digests = digest_of(blobs["onnx"]), digest_of(blobs["weights"])
                onnx_runtime.OnnxModel(digests, lambda: blobs["onnx"], upload.classes).check(
                    upload.obstacle, self._limits
                )
            warnings = not_finite({key: upload.weights[key] for key in upload.graph.parameters}, "the weight ")
            return self._create(
                name, Manifest("onnx", upload.parameter_count), structure, blobs, base_version, warnings
            )

        return Task(self._price_storing(sum(len(part) for parts in blobs.values() for part in parts)), run)

    def forward(self, name: str, document: Mapping[str, Any], version: int | None = None) -> Task:
        return self.using(name, version, lambda network: forward(network, document, self._device))

    def evaluate(self, name: str, document: Mapping[str, Any], version: int | None = None) -> Task:
        return self.using(name, version, lambda network: evaluate(network, document, self._device))

    def weights(self, name: str, version: int | None = None) -> Document:
        def read(network: StoredNetwork) -> Document:
            _require_graph(network, "reading the weights")
            tensors = network.weights()
            return {
                "weights": {key: to_numpy(tensors[key]) for key in network.ports},
                "version": network.version.number,
            }

        return self.using(name, version, read)

    def put_weights(self, name: str, document: Mapping[str, Any], base_version: int | None = None) -> Task:
        """New weights start afresh: the optimizer's state and the count of steps are left behind."""
        given = parse(WeightsRequest, read_tensors(document)).weights

        def prepare(network: StoredNetwork) -> Task:
            _require_graph(network, "setting weights")
            weights, dtype = fit_weights(network, given)
            manifest = Manifest(network.manifest.source, network.manifest.parameter_count, "weights", dtype)

            def run() -> Document:
                masks = {key: weights[key][weights[key] != -math.inf] for key in network.graph.buffers}
                warnings = not_finite(weights | masks, "the weight ")
                for key in filter(given.__contains__, weights):
                    warnings = warnings or rounded(values(given[key]), weights[key], key, "declare its dtype")
                version = network.write_next(manifest, {"weights": weights})
                return {"version": version.number, "warnings": [warning._asdict() for warning in warnings]}

            return Task(self._price_storing(sum(array.nbytes for array in weights.values())), run)

        return self._update(name, base_version, prepare)

    def train(self, name: str, document: Mapping[str, Any]) -> Task:
        request = read_train_request(document)

        def prepare(network: StoredNetwork) -> Task:
            _require_graph(network, "training")
            training = Training(network, request, self._device)
            return Task(training.cost + Cost(work=_SYNC_WORK), training.run)

        return self._update(name, request.base_version, prepare)

    def prune(self, name: str, document: Mapping[str, Any]) -> Document:
        return {"removed": self._store.prune(name, parse(PruneRequest, document).keep)}

    def delete(self, name: str) -> Document:
        self._store.delete(name)
        return {"deleted": name}

    def using(self, name: str, version: int | None, use: Callable[[StoredNetwork], T]) -> T:
        return self._store.load(
            name, version, lambda found: use(StoredNetwork(found, self._store, self._cache, self._limits))
        )

    def _create(
        self,
        name: str,
        manifest: Manifest,
        structure: Structure,
        blobs: Mapping[str, Parts],
        base_version: int | None,
        warnings: list[InputWarning],
    ) -> Document:
        with self._store.lease(name):
            version = self._store.write(name, manifest.dump(), blobs, base_version)
        return describe(version, structure) | {"warnings": [warning._asdict() for warning in warnings]}

    def _price_storing(self, size: int) -> Cost:
        self._limits.check("max_reply", size, "the size of the weights")  # what is stored can be fetched again
        cost = Cost(memory=size, work=_SYNC_WORK + _STORE_WORK * size)
        self._limits.admit(cost)
        return cost

    def _update(self, name: str, base_version: int | None, prepare: Callable[[StoredNetwork], Task]) -> Task:
        """A write on top of the newest version. If another came first, it fails or, with no base, is prepared again."""

        def on_newest(network: StoredNetwork) -> tuple[int, Task]:
            newest = network.version.number
            if base_version not in (None, newest):
                message = f"base_version is {base_version}, but the newest version of {name} is {newest}"
                raise ConflictError(message, "base_version")
            return newest, prepare(network)

        first = self.using(name, None, on_newest)

        def run() -> Document:
            base, task = first
            with self._store.lease(name):
                while True:
                    if self._store.read(name).number != base:
                        base, task = self.using(name, None, on_newest)
                    try:
                        return task.run()
                    except (ConflictError, NotFoundError):  # not found: the base was pruned before it was read
                        if self._store.read(name).number == base:
                            raise
                    checkpoint()

        return Task(first[1].cost, run)


def _require_graph(network: StoredNetwork, purpose: str) -> None:
    if network.structure.obstacle:
        raise onnx_runtime.refusal(purpose, network.structure.obstacle)
