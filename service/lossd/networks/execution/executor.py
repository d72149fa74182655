"""The way to run a graph: check a call's inputs against it, and find or make the plan for their shapes."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from cachetools import LRUCache
from torch import Tensor

from lossd.devices import to_torch
from lossd.limits import Limits, checkpoint
from lossd.networks.execution.plan import ExecutionPlan
from lossd.networks.execution.planner import InputsNeededError, Planner
from lossd.networks.graph import Graph, Port
from lossd.networks.operators import Spec
from lossd.networks.operators.spec import shown, type_name
from lossd_client.errors import DTypeError, InvalidError, LossdError, clip, suggest

_CACHED_NODES = 20_000  # over all the cached plans of one graph; a planned node takes about 2 kB


class Executor:
    """Keep one for each graph, and share it between threads."""

    def __init__(self, graph: Graph, limits: Limits) -> None:
        self.graph = graph
        self._limits = limits
        self._weights = {name: _fixed(port) for name, port in (graph.parameters | graph.buffers).items()}
        self._plans: LRUCache[Hashable, ExecutionPlan] = LRUCache(1 + min(64, _CACHED_NODES // (1 + len(graph.nodes))))
        self._lock = threading.Lock()

    def plan(
        self,
        inputs: Mapping[str, Tensor],
        *,
        training: bool = False,
        gradients: bool = False,
        outputs: Sequence[str] | None = None,
        dtype: torch.dtype | None = None,
    ) -> ExecutionPlan:
        """Plan a run on these inputs, which are on the CPU and are read only where their values decide a shape.

        `outputs` may name any values of the graph. With `dtype`, floats are computed in that type.
        """
        wanted = tuple(self.graph.outputs if outputs is None else outputs)
        key = (*((name, each.shape, each.dtype) for name, each in inputs.items()), training, gradients, wanted, dtype)
        with self._lock:
            if plan := self._plans.get(key):
                return plan
        # Tensors made in inference mode could not be used by a later run that wants gradients.
        with torch.inference_mode(False), torch.no_grad():
            specs = check_inputs(self.graph.inputs, inputs, self._limits)
            _check_rows(self.graph.inputs, specs)
            planner = self._planner(specs, inputs, training, dtype)
            plan = replace(planner.plan(self.graph.nodes, wanted, gradients), buffers=frozenset(self.graph.buffers))
        if planner.reusable:
            with self._lock:
                self._plans[key] = plan
        return plan

    def dry_run(self) -> None:
        """Where the graph fixes the shapes of all its inputs, raise now what every run would raise."""
        ports = self.graph.inputs
        if all(port.shape is not None and all(type(size) is int for size in port.shape) for port in ports.values()):
            planner = self._planner({name: _fixed(port) for name, port in ports.items()}, {}, False, None)
            try:
                self._limits.admit(planner.plan(self.graph.nodes, list(self.graph.outputs)).cost)
            except InputsNeededError:
                return

    def shapes(self, inputs: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """Of the graph's values, as far as they follow from these shapes of its inputs."""
        ports = self.graph.inputs
        specs = {name: _fixed(replace(ports[name], shape=shape)) for name, shape in inputs.items()}
        planner = self._planner(specs, {}, False, None)
        with suppress(LossdError):
            planner.plan(self.graph.nodes, list(self.graph.outputs))
        checkpoint()  # raises again if it was the deadline that stopped the planner
        return {name: spec.shape for name, spec in planner.specs.items()}

    def _planner(
        self, specs: Mapping[str, Spec], inputs: Mapping[str, Tensor], training: bool, dtype: torch.dtype | None
    ) -> Planner:
        given = {**self._weights, **specs}
        constants = {name: to_torch(array) for name, array in self.graph.constants.items()}
        return Planner(given, inputs, constants, self._limits, training, dtype)


def check_inputs(ports: Mapping[str, Port], inputs: Mapping[str, Tensor], limits: Limits) -> dict[str, Spec]:
    """The inputs' shapes, and the types that they are read as."""
    for name in inputs:
        if name not in ports:
            problem = f"the network has no input {clip(name)}; {suggest(name, ports)}"
            raise InvalidError(problem, f"inputs.{name}", "input")
    specs: dict[str, Spec] = {}
    for name, port in ports.items():
        field = f"inputs.{name}"
        if name not in inputs:
            raise InvalidError(f"the input {clip(name)} is required", field, "input")
        spec = Spec.of(inputs[name])
        limits.check("max_rank", spec.rank, f"the rank of {clip(name)}", field)
        if fault := _shape_fault(spec, port):
            raise InvalidError(f"{clip(name)} has shape {spec}, but {fault}", field, "shape")
        dtype = getattr(torch, port.dtype) if port.dtype else spec.dtype
        if spec.dtype != dtype and not (spec.dtype.is_floating_point and dtype.is_floating_point):
            raise DTypeError(f"{clip(name)} is {type_name(spec.dtype)}, but the network takes {port.dtype}", field)
        specs[name] = spec.typed(dtype)
    return specs


def _fixed(port: Port) -> Spec:
    return Spec(tuple(int(size or 0) for size in port.shape or ()), getattr(torch, port.dtype or "float32"))


def _shape_fault(spec: Spec, port: Port) -> str | None:
    if port.shape is None:
        return None
    pairs = list(zip(port.shape, spec.shape, strict=False))
    if spec.rank != len(port.shape) or any(isinstance(due, int) and due != size for due, size in pairs):
        return "the network takes " + shown(["any" if due is None else due for due in port.shape]).replace("'", "")
    return None


def _check_rows(ports: Mapping[str, Port], specs: Mapping[str, Spec]) -> None:
    """First axes of one name have one size. Exporters also give one name to later axes that differ, such as lengths."""
    rows: dict[str, int] = {}
    for name, spec in specs.items():
        axis = (ports[name].shape or [None])[0]
        if isinstance(axis, str) and rows.setdefault(axis, spec.shape[0]) != spec.shape[0]:
            problem = f"{clip(name)} has shape {spec}, but its axis {clip(axis)} is {rows[axis]} elsewhere"
            raise InvalidError(problem, f"inputs.{name}", "shape")
