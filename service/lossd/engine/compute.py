"""`compute`: one loss on one batch."""

from collections.abc import Mapping
from typing import Any

from lossd.engine.call import Call, bind
from lossd.engine.catalogue import find
from lossd.engine.evaluation import evaluate
from lossd.engine.task import Task
from lossd.limits import Limits
from lossd_client.wire.json_form import Document


def prepare(
    name: str, document: Mapping[str, Any], limits: Limits, device: str = "auto", *, overwrite: bool = False
) -> Task:
    """With `overwrite`, the document's arrays are ours to destroy."""
    call = bind(find(name), document, limits, device)
    return Task(call.cost, lambda: answer(call, overwrite=overwrite))


def answer(call: Call, *, overwrite: bool = False) -> Document:
    result = evaluate(call, overwrite=overwrite)
    reply: Document = {"outputs": result.outputs, "grads": result.grads}
    if call.loss.outputs[0] == "loss" and not (result.coupled or call.coupling):
        reply["totals"] = {"sum": result.total, "weight": result.weight}
    reply["device"] = str(call.device)
    reply["warnings"] = [notice._asdict() for notice in call.warnings + result.warnings]
    return reply
