"""`verify`: whether a candidate's numbers are right, and if not, why."""

from collections.abc import Mapping
from typing import Any

from lossd.engine.call import Call
from lossd.engine.catalogue import find
from lossd.engine.compute import answer
from lossd.engine.task import Task
from lossd.limits import STEP_WORK, Cost, Limits
from lossd.spec import elementwise_cost
from lossd.spec.declaration import Loss
from lossd.verify.candidate import Candidate, assess, read
from lossd.verify.checks import check
from lossd.verify.search import Search, Suspect
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import values

UNEXPLAINED = {
    "slug": "unexplained",
    "explanation": "No known fault reproduces these numbers.",
    "fix": "Compare unreduced losses on a few rows, starting from the worst element, and add one option at a time.",
    "detail": "",
}

# Passes, forward or backward: about this many try every single cause. Pairs get a fixed amount of work on top.
_SINGLE_PASSES, _FEWEST_PAIR_PASSES, _PAIR_WORK = 180, 30, 6e9
_PASS_OVERHEAD = 40 * STEP_WORK
_BYTES_PER_ELEMENT = 24 * 8  # the candidate, the reference and the allowance, beside a variant and its errors


def prepare(loss: Loss | str, document: Mapping[str, Any], limits: Limits, device: str = "auto") -> Task:
    candidate = read(find(loss) if isinstance(loss, str) else loss, document, limits, device)
    call, size = candidate.call, sum(values(tensor).size for tensor in candidate.tensors.values())
    passes = max(int(_PAIR_WORK / (call.cost.work + _PASS_OVERHEAD)), _FEWEST_PAIR_PASSES)
    cost = price(call, _SINGLE_PASSES + passes) + Cost(memory=8 * size)
    limits.admit(cost)
    return Task(cost, lambda: _diagnose(candidate, limits, passes))


def price(call: Call, passes: int) -> Cost:
    """The engine's price counts a forward and a backward pass, and a block of rows; a reference is held whole."""
    whole = (call.loss.cost(call.layout) if call.loss.cost else elementwise_cost(call.layout.elements)).memory
    # The textbook formula holds a score for every row and class, even where the inputs do not.
    memory = 2 * whole + _BYTES_PER_ELEMENT * max(call.layout.elements, call.layout.rows * call.layout.classes)
    return Cost(memory, passes * (call.cost.work + _PASS_OVERHEAD))


def _diagnose(candidate: Candidate, limits: Limits, passes: int) -> Document:
    # The engine's own run refuses upstream gradients of the wrong shape, and has the warnings about the result.
    computed = answer(candidate.call)
    reference, expected, got, warnings, doubtful = assess(candidate, limits)
    search = Search(reference, expected, got, passes)
    checks = {path: check(expected, path, tensor, reference.precisions[path]) for path, tensor in got.items()}
    failed = not all(each["ok"] for each in checks.values())
    suspects, explained = search.causes() if failed else (search.suspicions(), True)
    verdict = "fail" if failed else "suspect" if suspects or doubtful else "pass"
    return {
        "verdict": verdict,
        "checks": checks,
        "causes": [_cause(suspect) for suspect in suspects] + ([] if explained else [dict(UNEXPLAINED)]),
        "undetectable": search.undetectable() if verdict == "pass" else [],
        "device": computed["device"],
        "warnings": computed["warnings"] + [warning._asdict() for warning in warnings],
    }


def _cause(suspect: Suspect) -> Document:
    fault = suspect.fault
    return {"slug": fault.slug, "explanation": fault.explanation, "fix": fault.fix, "detail": suspect.variant.detail}
