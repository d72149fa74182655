"""`verify` for a network: the request is checked and priced, and then its tensors are matched and judged."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from lossd.engine.task import Task
from lossd.limits import Cost, Limits
from lossd.networks import onnx_runtime
from lossd.networks.execution import check_inputs
from lossd.networks.execution.plan import price
from lossd.networks.graph import holds_floats
from lossd.networks.passes import Pass, Upstream, given_upstream, read_upstream
from lossd.networks.stored import StoredNetwork
from lossd.spec import InputWarning
from lossd.verify.networks import names, tolerance
from lossd.verify.networks.graph_runner import GraphRunner
from lossd.verify.networks.onnx_runner import OnnxRunner
from lossd.verify.networks.outline import Outline
from lossd.verify.networks.request import PortRequest, read
from lossd.verify.networks.runner import Runner
from lossd.verify.networks.verdict import PortCase
from lossd_client.errors import DTypeError, InvalidError, clip, suggest
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import values

# The search gets a fixed amount of work, and more for a large network.
_SEARCH_WORK, _SEARCH_PASSES, _MOST_SEARCH_WORK = 6e10, 300, 1e12
_VERDICT_PASSES = 3 * (tolerance.RUNS + 1)
_BYTES_PER_ELEMENT, _WORK_PER_ELEMENT = 5 * 8, 200  # of the candidate


def prepare(network: StoredNetwork, document: Mapping[str, Any]) -> Task:
    request = read(document)
    call, outline, graph = Pass.of(network, request), Outline.of(network), network.graph
    readings = names.of_outputs(request.candidate.outputs or {}, outline, graph)
    gradients = names.of_gradients(request.candidate.grads or {}, outline, graph)
    gradients = {
        name: found for name, found in gradients.items() if holds_floats((graph.parameters | graph.inputs)[found[0]])
    }
    size = sum(values(tensor).size for tensor in request.tensors.values())
    cost = Cost(_BYTES_PER_ELEMENT * size, _WORK_PER_ELEMENT * size)
    runner, obstacle = _on_graph(call)
    if runner is None:
        _refuse_for_onnxruntime(call, request, obstacle)
    if not (readings or gradients):
        raise _nothing_matched(request, outline, network)

    def run(make: Callable[[], Runner], work: float) -> Document:
        reply = PortCase(call, request, outline, make(), readings, gradients, work).verdict()
        return reply | {"version": network.version.number}

    if runner is None:
        wanted = list(dict.fromkeys(value for reading in readings.values() for value in reading.values))
        network.limits.admit(cost)
        cost += onnx_runtime.nominal_cost({name: values(tensor) for name, tensor in request.inputs.items()})
        return Task(cost, partial(run, partial(OnnxRunner, call, outline.nodes, wanted), 0))
    call.warnings.extend(call.check_mode(runner.plan(torch.float32)) + _unanswered(call, gradients))
    runner.upstream = _upstream(runner, request, bool(gradients))
    verdict, search = _price(runner, bool(gradients), cost, network.limits)
    return Task(verdict + Cost(work=search), partial(run, lambda: runner, search))


def _on_graph(call: Pass) -> tuple[GraphRunner | None, str]:
    """The runner, or else what keeps the graph from running this call."""
    if obstacle := call.network.structure.obstacle:
        return None, obstacle
    try:
        return GraphRunner(call), ""
    except (InvalidError, DTypeError) as error:
        if not (onnx_runtime.may_help(error) and call.network.has_onnx_model):
            raise
        return None, str(error)


def _refuse_for_onnxruntime(call: Pass, request: PortRequest, obstacle: str) -> None:
    unavailable = {
        "candidate.grads": request.candidate.grads,
        "grad": request.grad,
        "grad_outputs": request.grad_outputs,
        "training": request.training,
        "seed": request.seed is not None,
    }
    if field := next((field for field, asked in unavailable.items() if asked), None):
        raise onnx_runtime.refusal(field, obstacle, field)
    check_inputs(call.network.graph.inputs, call.inputs, call.network.limits)


def _nothing_matched(request: PortRequest, outline: Outline, network: StoredNetwork) -> InvalidError:
    (section, name), graph = next(iter(request.tensors)), network.graph
    kind, known = "output or layer", [*graph.outputs, *outline.modules]
    if section == "grads":
        kind, known = "parameter or float input", [*graph.parameters]
    problem = f"the network has no {kind} {clip(name)}"
    others = ", nor any of the candidate's other names" * (len(request.tensors) > 1)
    return InvalidError(f"{problem}{others}; {suggest(name, known)}", f"candidate.{section}.{name}", "candidate")


def _unanswered(call: Pass, gradients: Mapping[str, tuple[str, bool]]) -> list[InputWarning]:
    held = {name for name, _ in gradients.values()}
    if not (missing := [name for name in call.grad if name not in held]):
        return []
    return [
        InputWarning(
            "unchecked", f"the candidate has no gradient for {clip(', '.join(missing), 200)}, so that was not checked"
        )
    ]


def _upstream(runner: GraphRunner, request: PortRequest, differentiates: bool) -> Upstream:
    specs = {name: runner.specs[name] for name in runner.call.network.graph.outputs}
    floats = [name for name, spec in specs.items() if spec.dtype.is_floating_point]
    given = given_upstream(request.grad_outputs, differentiates or request.grad or request.candidate.grads, floats)
    upstream = [(name, read_upstream(name, each, specs[name].shape, torch.float64)) for name, each in given.items()]
    return upstream or [(name, None) for name in floats]


def _price(runner: GraphRunner, differentiates: bool, candidate: Cost, limits: Limits) -> tuple[Cost, float]:
    """The verdict's cost, and the work that is left for the search. The search holds every value of a segment."""
    plan = runner.plan(torch.float32)
    one = price(plan.steps, plan.sources.values(), differentiates, converted=True)
    # In float64, and with a noisy copy.
    verdict = candidate + Cost((4 if differentiates else 3) * one.memory, _VERDICT_PASSES * one.work)
    limits.admit(verdict)
    return verdict, min(_SEARCH_WORK + _SEARCH_PASSES * one.work, _MOST_SEARCH_WORK, limits.max_work - verdict.work)
