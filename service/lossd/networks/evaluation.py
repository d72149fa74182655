"""`evaluate`: a network's loss on one batch, and its gradients."""

from collections.abc import Mapping
from typing import Any

from lossd.engine.task import Task
from lossd.limits import Cost
from lossd.networks.objective import Wishes, choose_objective
from lossd.networks.passes import Pass, closing, not_finite
from lossd.networks.requests import EvaluateRequest
from lossd.networks.stored import StoredNetwork
from lossd.validation import parse, read_tensors
from lossd_client.wire.json_form import Document


def evaluate(network: StoredNetwork, document: Mapping[str, Any], default_device: str) -> Task:
    request = parse(EvaluateRequest, read_tensors(document))
    objective = choose_objective(network.graph, network.structure.loss, request.loss, network.limits)
    call = Pass.of(network, request)
    plan = call.plan(objective.outputs)
    targets = {name: tensor for name, tensor in request.targets.items() if tensor is not None}
    wishes = Wishes(bool(request.grad), request.grad_outputs, request.row_totals, metrics=True)
    cost = plan.cost + objective.price(plan.outputs, targets, wishes) + Cost(reply=call.gradient_bytes())
    network.limits.admit(cost)
    device = call.place(cost, default_device)
    weights = network.weights(device)

    def run() -> Document:
        trace = call.run(plan, weights, device)
        score = objective.score(trace.result.outputs, targets, wishes)
        grads = trace.gradients(score.upstream)
        warned = any(notice.code == "not_finite" for notice in score.warnings)
        warnings = score.warnings + ([] if warned else not_finite(grads, "the gradient of "))
        return {**score.reply, "grads": grads, **closing(network.version.number, device, warnings)}

    return Task(cost, run)
