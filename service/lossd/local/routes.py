"""What each of a client's calls does in this process."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from lossd import limits
from lossd.engine import catalogue, compute
from lossd.engine.task import Task
from lossd.precision import FULL_FLOAT32
from lossd.settings import Settings
from lossd.store import open_store
from lossd_client._calls import ApiCall, checked_timeout
from lossd_client.errors import LimitError, UnavailableError
from lossd_client.wire.json_form import Document

if TYPE_CHECKING:
    from lossd.networks import Networks


class Routes:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = Settings(**settings)

    def answer(self, call: ApiCall[Any]) -> Document:
        seconds = None if call.timeout is ... else checked_timeout(call.timeout)
        started = time.monotonic()
        with ExitStack() as stack:
            _leave_callers_torch_modes(stack)
            if seconds:
                stack.enter_context(limits.under(limits.Deadline(seconds, started)))
            try:
                reply = self._dispatch(call.route, call.name, call.request, call.query)
                return reply.run() if isinstance(reply, Task) else reply
            except LimitError:
                if time.monotonic() - started > (seconds or math.inf):
                    raise UnavailableError(f"the call took over {seconds:g} s", code="timeout") from None
                raise

    def _dispatch(self, route: str, name: str, request: Any, query: Mapping[str, Any]) -> Task | Document:
        settings = self._settings
        match route.split():
            case ["POST", "/v1/losses/{name}"]:
                return compute.prepare(name, request, settings, settings.device)
            case ["GET", "/v1/losses/{name}"]:
                return catalogue.describe(catalogue.find(name))
            case ["GET", "/v1/losses"]:
                return catalogue.listing()
            case ["GET", "/readyz"]:
                return {}
            case [_, path] if path.startswith("/v1/networks"):
                return self._network_routes(name, request, query)[route]()
        return self._verify_routes(name, request, query)[route]()

    def _verify_routes(self, name: str, request: Any, query: Mapping[str, Any]) -> dict[str, Callable[[], Task]]:
        from lossd.verify import compare, diagnosis, vectors

        settings = self._settings
        return {
            "POST /v1/losses/{name}/verify": lambda: diagnosis.prepare(name, request, settings, settings.device),
            "POST /v1/losses/{name}/compare": lambda: compare.prepare(name, request, settings, settings.device),
            "GET /v1/losses/{name}/vectors": lambda: vectors.prepare(name, limits=settings, **query),
        }

    def _network_routes(
        self, name: str, request: Any, query: Mapping[str, Any]
    ) -> dict[str, Callable[[], Task | Document]]:
        networks = self._networks
        put = networks.put_onnx if isinstance(request, bytes) else networks.put
        return {
            "GET /v1/networks": networks.listing,
            "PUT /v1/networks/{name}": lambda: put(name, request, **query),
            "GET /v1/networks/{name}": lambda: networks.describe(name, **query) | networks.history(name),
            "DELETE /v1/networks/{name}": lambda: networks.delete(name),
            "POST /v1/networks/{name}/prune": lambda: networks.prune(name, request),
            "POST /v1/networks/{name}/forward": lambda: networks.forward(name, request, **query),
            "POST /v1/networks/{name}/evaluate": lambda: networks.evaluate(name, request, **query),
            "POST /v1/networks/{name}/verify": lambda: self._verify_network(name, request, **query),
            "POST /v1/networks/{name}/train": lambda: networks.train(name, request),
            "GET /v1/networks/{name}/weights": lambda: networks.weights(name, **query),
            "PUT /v1/networks/{name}/weights": lambda: networks.put_weights(name, request, **query),
        }

    def _verify_network(self, name: str, request: Any, version: int | None = None) -> Task:
        from lossd.verify.networks.diagnosis import prepare

        return self._networks.using(name, version, lambda network: prepare(network, request))

    @cached_property
    def _networks(self) -> "Networks":
        from lossd.networks import Networks

        return Networks(open_store(self._settings.store, self._settings), self._settings, self._settings.device)


def _leave_callers_torch_modes(stack: ExitStack) -> None:
    """Autocast would round the engine's products, and inference mode would stop its backward pass."""
    stack.enter_context(FULL_FLOAT32)
    for device in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device):
            stack.enter_context(torch.autocast(device, enabled=False))
    if torch.is_inference_mode_enabled():
        stack.enter_context(torch.inference_mode(False))
    # Activation checkpointing and offloading would take the engine's saved tensors for the model's.
    stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, _same))


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
