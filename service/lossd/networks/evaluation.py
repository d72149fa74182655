"""`forward` and `evaluate`: a network's outputs or its loss on one batch, and their gradients."""

from collections.abc import Mapping
from typing import Any

from lossd.devices import to_numpy
from lossd.engine.task import Task
from lossd.limits import Cost
from lossd.networks.objective import Objective
from lossd.networks.operators import Spec
from lossd.networks.passes import ForwardPass, Pass, Upstream, given_upstream, not_finite, read_upstream
from lossd.networks.requests import EvaluateRequest, ForwardRequest, read_loss_request
from lossd.networks.stored import StoredNetwork
from lossd.networks.terms import LossOptions
from lossd.spec import InputWarning
from lossd.validation import parse, read_tensors
from lossd_client.wire.json_form import Document


def forward(network: StoredNetwork, document: Mapping[str, Any], default_device: str) -> Task:
    request = parse(ForwardRequest, read_tensors(document))
    for name in request.outputs or ():
        network.structure.check_value(name, "outputs")

    def price(outputs: Mapping[str, Spec]) -> Cost:
        _upstream(outputs, request)
        return Cost(reply=sum(spec.nbytes for spec in outputs.values()))

    def finish(trace: ForwardPass) -> Document:
        outputs = {name: to_numpy(tensor) for name, tensor in trace.result.outputs.items()}
        specs = {name: Spec.of(tensor) for name, tensor in trace.result.outputs.items()}
        return {"outputs": outputs, **_gradients(trace, _upstream(specs, request), not_finite(outputs))}

    return Pass.of(network, request).task(request.outputs, price, finish, default_device)


def evaluate(network: StoredNetwork, document: Mapping[str, Any], default_device: str) -> Task:
    request = read_loss_request(EvaluateRequest, document)
    objective = Objective.of(network.structure, request.loss, network.limits)
    targets = objective.targets_by_term(request.targets)
    options = LossOptions(bool(request.grad), request.grad_outputs, request.dtype, request.row_totals, metrics=True)

    def price(outputs: Mapping[str, Spec]) -> Cost:
        return objective.price(outputs, targets, options)

    def finish(trace: ForwardPass) -> Document:
        result = objective.compute(trace.result.outputs, targets, options)
        return {**result.reply, **_gradients(trace, result.upstream, result.warnings)}

    return Pass.of(network, request).task(objective.outputs, price, finish, default_device)


def _gradients(trace: ForwardPass, upstream: Upstream, warnings: list[InputWarning]) -> Document:
    grads = {name: to_numpy(grad.contiguous()) for name, grad in trace.gradients(upstream).items()}
    if not any(warning.code == "not_finite" for warning in warnings):
        warnings = warnings + not_finite(grads, "the gradient of ")
    return {"grads": grads, "warnings": [warning._asdict() for warning in warnings]}


def _upstream(outputs: Mapping[str, Spec], request: ForwardRequest) -> Upstream:
    specs = {name: spec for name, spec in outputs.items() if spec.dtype.is_floating_point}
    if given := given_upstream(request.grad_outputs, request.grad, list(specs)):
        return [(name, read_upstream(name, each, specs[name].shape, specs[name].dtype)) for name, each in given.items()]
    return [(name, None) for name in specs]
