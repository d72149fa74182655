"""Every operation on stored networks."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, TypeVar

from lossd.devices import to_numpy
from lossd.engine.task import Task
from lossd.limits import Cost, Limits, checkpoint
from lossd.networks.cache import Cache
from lossd.networks.description import describe, summarize
from lossd.networks.evaluation import evaluate
from lossd.networks.layers import lower_definition
from lossd.networks.objective import choose_objective
from lossd.networks.passes import forward, not_finite
from lossd.networks.requests import PruneRequest, WeightsRequest
from lossd.networks.stored import Manifest, StoredNetwork, Structure, bytes_of, elements_of
from lossd.networks.training import Training, read_train_request
from lossd.networks.weights import fit_weights
from lossd.store import Store, check_name
from lossd.validation import parse, read_tensors
from lossd_client.errors import ConflictError, NotFoundError, StorageError
from lossd_client.wire import safetensors
from lossd_client.wire.dtypes import Array
from lossd_client.wire.json_form import Document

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
        self._cache = Cache(limits.max_memory // 4)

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
        return self._with(name, version, lambda network: describe(network.version, network.structure))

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
        if read.loss:
            choose_objective(graph, read.loss, None, self._limits)
        written = read.model_dump(by_alias=True, exclude_unset=True)
        structure = Structure(graph, written, lowered.layers, read.loss, read.seed)
        return self._create(name, structure, lowered.initial_weights, base_version)

    def put_onnx(self, name: str, model: bytes, base_version: int | None = None) -> Task:
        from lossd.networks.onnx_import import import_model

        check_name(name)
        graph, weights = import_model(model, self._limits)
        return self._create(name, Structure(graph), lambda: weights, base_version)

    def forward(self, name: str, document: Mapping[str, Any], version: int | None = None) -> Task:
        return self._with(name, version, lambda network: forward(network, document, self._device))

    def evaluate(self, name: str, document: Mapping[str, Any], version: int | None = None) -> Task:
        return self._with(name, version, lambda network: evaluate(network, document, self._device))

    def weights(self, name: str, version: int | None = None) -> Document:
        def read(network: StoredNetwork) -> Document:
            tensors = network.weights()
            return {
                "weights": {key: to_numpy(tensors[key]) for key in network.ports},
                "version": network.version.number,
            }

        return self._with(name, version, read)

    def put_weights(self, name: str, document: Mapping[str, Any], base_version: int | None = None) -> Task:
        """New weights start afresh: the optimizer's state and the count of steps are left behind."""
        given = parse(WeightsRequest, read_tensors(document)).weights

        def prepare(network: StoredNetwork) -> Task:
            weights, dtype = fit_weights(network, given)
            manifest = Manifest(network.manifest.source, network.manifest.parameter_count, "weights", dtype)

            def run() -> Document:
                warnings = [notice._asdict() for notice in not_finite(weights, "the weight ")]
                return {"version": network.write_next(manifest, {"weights": weights}).number, "warnings": warnings}

            return Task(self._price_storing(sum(array.nbytes for array in weights.values())), run)

        return self._update(name, base_version, prepare)

    def train(self, name: str, document: Mapping[str, Any]) -> Task:
        request = read_train_request(document)

        def prepare(network: StoredNetwork) -> Task:
            training = Training(network, request, self._device)
            return Task(training.cost + Cost(work=_SYNC_WORK), training.run)

        return self._update(name, request.base_version, prepare)

    def prune(self, name: str, document: Mapping[str, Any]) -> Document:
        return {"removed": self._store.prune(name, parse(PruneRequest, document).keep)}

    def delete(self, name: str) -> Document:
        self._store.delete(name)
        return {"deleted": name}

    def _with(self, name: str, version: int | None, use: Callable[[StoredNetwork], T]) -> T:
        return self._store.load(
            name, version, lambda found: use(StoredNetwork(found, self._store, self._cache, self._limits))
        )

    def _create(
        self, name: str, structure: Structure, weights: Callable[[], Mapping[str, Array]], base_version: int | None
    ) -> Task:
        graph = structure.graph
        ports = (graph.parameters | graph.buffers).values()
        cost = self._price_storing(sum(map(bytes_of, ports)) + sum(each.nbytes for each in graph.constants.values()))
        manifest = Manifest(
            "layers" if structure.definition else "onnx", sum(map(elements_of, graph.parameters.values()))
        )

        def run() -> Document:
            blobs = structure.blobs() | {"weights": safetensors.encode(weights())}
            with self._store.lease(name):
                version = self._store.write(name, asdict(manifest), blobs, base_version)
            return describe(version, structure)

        return Task(cost, run)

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

        first = self._with(name, None, on_newest)

        def run() -> Document:
            base, task = first
            with self._store.lease(name):
                while True:
                    if self._store.read(name).number != base:
                        base, task = self._with(name, None, on_newest)
                    try:
                        return task.run()
                    except (ConflictError, NotFoundError):  # not found: the base was pruned before it was read
                        if self._store.read(name).number == base:
                            raise
                    checkpoint()

        return Task(first[1].cost, run)
