"""`compute`: one loss on one batch."""

from collections.abc import Mapping
from typing import Any

from lossd.engine.call import Call, bind
from lossd.engine.catalogue import find
from lossd.engine.evaluation import evaluate
from lossd.engine.hessians import hessians
from lossd.engine.non_finite import explain
from lossd.engine.task import Task
from lossd.limits import Limits
from lossd_client.wire.json_form import Document


def prepare(
    name: str, document: Mapping[str, Any], limits: Limits, device: str = "auto", *, overwrite: bool = False
) -> Task:
    """With `overwrite`, the document's arrays are ours to destroy."""
    call = bind(find(name), document, limits, device, defer=True)
    return Task(call.cost, lambda: _within_reply_limit(answer(call, overwrite=overwrite), limits))


def answer(call: Call, *, overwrite: bool = False) -> Document:
    result = evaluate(call, overwrite=overwrite and not call.hessian)
    reply: Document = {"outputs": result.outputs, "grads": result.grads}
    if call.hessian:
        reply["hessians"] = hessians(call, result.weight)
        for name, diagonal in reply["hessians"].items():
            if not result.warnings and (warning := explain(call, f"the hessian of {name}", None, diagonal)):
                result.warnings.append(warning)
    if call.loss.outputs[0] == "loss" and not (result.coupled or call.coupling):
        reply["totals"] = {"sum": result.total, "weight": result.weight}
    reply["device"] = str(call.device)
    reply["warnings"] = [warning._asdict() for warning in call.warnings + result.warnings]
    return reply


def _within_reply_limit(reply: Document, limits: Limits) -> Document:
    """A plug-in may not have declared the size of its unreduced loss."""
    tensors = (array for section in ("outputs", "grads", "hessians") for array in reply.get(section, {}).values())
    limits.check("max_reply", sum(array.nbytes for array in tensors), "the reply")
    return reply
