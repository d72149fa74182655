"""The way to run a graph: check a call's inputs against it, and find or make the plan for their shapes."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import torch
from cachetools import LRUCache
from torch import Tensor

from lossd.devices import to_torch
from lossd.limits import Limits
from lossd.networks.execution.plan import ExecutionPlan
from lossd.networks.execution.planner import InputsNeededError, Planner
from lossd.networks.graph import Graph, Port
from lossd.networks.operators import Spec
from lossd.networks.operators.spec import shown, type_name
from lossd_client.errors import DTypeError, InvalidError, clip, suggest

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
            planner = self._planner(check_inputs(self.graph.inputs, inputs, self._limits), inputs, training, dtype)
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

    def _planner(
        self, specs: Mapping[str, Spec], inputs: Mapping[str, Tensor], training: bool, dtype: torch.dtype | None
    ) -> Planner:
        given = {**self._weights, **specs}
        constants = {name: to_torch(array) for name, array in self.graph.constants.items()}
        return Planner(given, inputs, constants, self._limits, training, dtype)


def check_inputs(
    ports: Mapping[str, Port], inputs: Mapping[str, Tensor], limits: Limits, *, named_axes: bool = True
) -> dict[str, Spec]:
    """The inputs' shapes, and the types that they are read as. With `named_axes`, axes of one name have one size."""
    for name in inputs:
        if name not in ports:
            problem = f"the network has no input {clip(name)}; {suggest(name, ports)}"
            raise InvalidError(problem, f"inputs.{name}", "input")
    specs: dict[str, Spec] = {}
    named_sizes: dict[str, int] | None = {} if named_axes else None
    for name, port in ports.items():
        field = f"inputs.{name}"
        if name not in inputs:
            raise InvalidError(f"the input {clip(name)} is required", field, "input")
        spec = Spec.of(inputs[name])
        limits.check("max_rank", spec.rank, f"the rank of {clip(name)}", field)
        if fault := _shape_fault(spec, port, named_sizes):
            raise InvalidError(f"{clip(name)} has shape {spec}, but {fault}", field, "shape")
        dtype = getattr(torch, port.dtype) if port.dtype else spec.dtype
        if spec.dtype != dtype and not (spec.dtype.is_floating_point and dtype.is_floating_point):
            raise DTypeError(f"{clip(name)} is {type_name(spec.dtype)}, but the network takes {port.dtype}", field)
        specs[name] = spec.typed(dtype)
    return specs


def _fixed(port: Port) -> Spec:
    return Spec(tuple(int(size or 0) for size in port.shape or ()), getattr(torch, port.dtype or "float32"))


def _shape_fault(spec: Spec, port: Port, named_sizes: dict[str, int] | None) -> str | None:
    if port.shape is None:
        return None
    pairs = list(zip(port.shape, spec.shape, strict=False))
    if spec.rank != len(port.shape) or any(isinstance(due, int) and due != size for due, size in pairs):
        return "the network takes " + shown(["any" if due is None else due for due in port.shape]).replace("'", "")
    for due, size in pairs:
        if named_sizes is not None and isinstance(due, str) and named_sizes.setdefault(due, size) != size:
            return f"its axis {clip(due)} is {named_sizes[due]} elsewhere"
    return None
