"""`verify`: whether a candidate's numbers are right, and if not, why."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lossd.engine.call import Call
from lossd.engine.catalogue import find
from lossd.engine.compute import answer
from lossd.engine.task import Task
from lossd.limits import STEP_WORK, Cost, Limits
from lossd.spec import elementwise_cost
from lossd.spec.declaration import Loss
from lossd.verify import causes, preview, tolerance
from lossd.verify.candidate import Assessment, Candidate, assess, read
from lossd.verify.causes import Explanation
from lossd.verify.checks import check
from lossd.verify.search import WORK_OF_PAIRS, Search
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import UntypedTensor, WireTensor, values

# The search gets a fixed amount of work, and more for a large input: at least enough for the known faults.
_SEARCH_WORK, _MOST_SEARCH_WORK, _SEARCH_PASSES, _FEWEST_SEARCH_PASSES = 2e10, 4e10, 200, 100
_PASS_OVERHEAD = 40 * STEP_WORK
_BYTES_PER_ELEMENT = 24 * 8  # the candidate, the reference and the allowance, beside a variant and its errors


def prepare(loss: Loss | str, document: Mapping[str, Any], limits: Limits, device: str = "auto") -> Task:
    candidate = read(find(loss) if isinstance(loss, str) else loss, document, limits, device)
    call, size = candidate.call, sum(values(tensor).size for tensor in candidate.tensors.values())
    verdict = price(call, tolerance.PASSES) + Cost(memory=8 * size, work=WORK_OF_PAIRS)
    wanted = min(_SEARCH_WORK + _SEARCH_PASSES * call.cost.work, _MOST_SEARCH_WORK, limits.max_work - verdict.work)
    work = max(wanted, price(call, _FEWEST_SEARCH_PASSES).work)
    cost = verdict + Cost(work=work)
    limits.admit(cost)
    return Task(cost, lambda: _diagnose(candidate, limits, work))


def price(call: Call, passes: int) -> Cost:
    """The engine's price counts a forward and a backward pass, and a block of rows; a reference is held whole."""
    whole = (call.loss.cost(call.layout) if call.loss.cost else elementwise_cost(call.layout.elements)).memory
    # The textbook formula holds a score for every row and class, even where the inputs do not.
    memory = 2 * whole + _BYTES_PER_ELEMENT * max(call.layout.elements, call.layout.rows * call.layout.classes)
    return Cost(memory, passes * (call.cost.work + _PASS_OVERHEAD))


def _diagnose(candidate: Candidate, limits: Limits, work: float) -> Document:
    # The engine's own run refuses upstream gradients of the wrong shape, and has the warnings about the result.
    computed = answer(candidate.call)
    assessment = reference, expected, got, warnings, doubtful = assess(candidate, limits)
    checks = {path: check(expected, path, tensor, reference.precisions[path]) for path, tensor in got.items()}
    undetectable = []
    if all(each["ok"] for each in checks.values()):
        search = Search(reference, expected, got, work)
        explanation = causes.describe(search.reference, search.suspicions())
        verdict = "suspect" if explanation.causes or doubtful else "pass"
        undetectable = search.undetectable() if verdict == "pass" else []
    else:
        verdict, explanation = "fail", _explain(candidate, assessment, limits, work)
    return {
        "verdict": verdict,
        "checks": checks,
        "causes": explanation.causes,
        **({"tiebreak": explanation.tiebreak} if explanation.tiebreak else {}),
        "undetectable": undetectable,
        "device": computed["device"],
        "warnings": computed["warnings"] + [each._asdict() for each in (*warnings, *explanation.warnings)],
    }


def _explain(candidate: Candidate, assessment: Assessment, limits: Limits, work: float) -> Explanation:
    """A tensor with as many numbers as are due is put in the due shape first, so that its numbers can be judged."""
    shapes = {
        path: (list(got.shape), list(assessment.expected.want[path].shape)) for path, got in assessment.got.items()
    }
    misshapen = {
        path: (shape, due)
        for path, (shape, due) in shapes.items()
        if shape != due and assessment.got[path].numel() == assessment.expected.want[path].numel()
    }
    if misshapen:
        reshaped = {path: _reshaped(candidate.tensors[path], due) for path, (_, due) in misshapen.items()}
        assessment = assess(replace(candidate, tensors={**candidate.tensors, **reshaped}), limits)
    wrong = assessment.wrong()
    found = causes.of_failure(Search(*assessment[:3], work, preview=preview.of)) if wrong else Explanation()
    of_shapes = [causes.wrong_shape(path, *pair, numbers_right=path not in wrong) for path, pair in misshapen.items()]
    return replace(found, causes=found.causes + of_shapes)


def _reshaped(tensor: WireTensor, shape: list[int]) -> WireTensor:
    array = values(tensor)
    array = array.T.copy() if list(array.shape) == shape[::-1] else array.reshape(shape)
    return UntypedTensor(array) if isinstance(tensor, UntypedTensor) else array
