"""The causes in a reply: which of the fits are worth naming, and in what words."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations

from lossd.spec import InputWarning
from lossd.verify import rivals
from lossd.verify.edits import source
from lossd.verify.edits.steps import Edit
from lossd.verify.faults import Scope
from lossd.verify.hypotheses import Hypothesis
from lossd.verify.reference import Reference
from lossd.verify.search import Fit, Search
from lossd.verify.variants import Variant
from lossd_client.wire.json_form import Document

_MOST_FITS_COMPARED, _MOST_MISTAKES = 16, 4
_MORE_EVIDENCE = "Send more digits, or the unreduced losses or a gradient, which say much more than one number."


@dataclass
class Explanation:
    causes: list[Document] = field(default_factory=list)
    warnings: list[InputWarning] = field(default_factory=list)
    tiebreak: Document | None = None  # a small request, and what each of several causes would give on it


def of_failure(search: Search[Reference]) -> Explanation:
    parts = search.causes()
    explained = [describe(search.reference, fits) for fits in parts]
    # The best cause of each part comes before the runners-up of any.
    causes = [cause for each in explained for cause in each.causes[:1]]
    causes += [cause for each in explained for cause in each.causes[1:]]
    warnings = [warning for each in explained for warning in each.warnings][:1]
    if search.cut_short:
        message = "the search for a cause was cut short; it gets further on fewer rows, or on the loss alone"
        warnings.append(InputWarning("search-cut-short", message))
    tiebreak = next((each.tiebreak for each in explained if each.tiebreak), None)
    return Explanation(causes + ([] if all(parts) else [_unexplained(search)]), warnings, tiebreak)


def describe(reference: Reference, fits: Sequence[Fit]) -> Explanation:
    fits = fits[:_MOST_FITS_COMPARED]
    groups, trials = rivals.sort_out(reference, fits)
    mistakes: list[list[int]] = []
    for group in groups:
        kept = _worth_naming(fits, group)
        if len(mistakes) < _MOST_MISTAKES and all(_is_a_rival(fits[kept[0]], fits[each[0]]) for each in mistakes):
            mistakes.append(kept)
    # Two views of the likeliest mistake, and only one of each other.
    named = sorted({*mistakes[0], *(each[0] for each in mistakes)}) if mistakes else []
    leaders = [each[0] for each in mistakes]
    causes = [
        _cause(reference, fits[at], each, restated=at not in leaders)
        for at in named
        for each in _in_order(fits[at].hypotheses)
    ]
    if len(leaders) < 2:
        return Explanation(causes)
    trial = max(trials, key=lambda trial: sum(trial.separates(*pair) for pair in combinations(leaders, 2)))
    results = [
        {"cause": named.index(at), "slug": fits[at].hypotheses[0].fault.slug}
        | {path: tensor.tolist() for path, tensor in trial.results[at].items()}
        for at in leaders
        if at in trial.results
    ]
    message = "several different causes fit these numbers; run the request in tiebreak, on which they differ"
    return Explanation(causes, [InputWarning("ambiguous", message)], {"request": trial.request(), "results": results})


def _worth_naming(fits: Sequence[Fit], group: list[int]) -> list[int]:
    """Each known fault once; of the general causes the plainest, and the edit, which shows the line."""
    first_of_each = sorted({fits[at].hypotheses[0].fault: at for at in reversed(group)}.values())
    known = [at for at in first_of_each if fits[at].scope < Scope.GENERAL]
    general = [at for at in first_of_each if at not in known and not (known and fits[at].variant.rare)]
    with_line = [at for at in (*known, *general) if _shown_edit(fits[at].hypotheses[0])][:1]
    return sorted({*known, *general[:1], *with_line})


def _is_a_rival(fit: Fit, likelier: Fit) -> bool:
    """A sweep's next member, such as another epsilon, is no other mistake; nor is a far-fetched coincidence."""
    if fit.scope < Scope.GENERAL:
        return fit.hypotheses[0].fault is not likelier.hypotheses[0].fault
    if likelier.scope is Scope.SPECIFIC and fit.variant.only_rescales:
        return False
    return not fit.variant.rare or likelier.variant.rare


def _in_order(hypotheses: Sequence[Hypothesis]) -> list[Hypothesis]:
    return sorted(hypotheses, key=lambda each: each.fault.scope)


def _shown_edit(hypothesis: Hypothesis) -> Edit | None:
    edits = hypothesis.variant.edits
    return next((edit for edit in edits if edit.has_source), None)


def _cause(reference: Reference, fit: Fit, hypothesis: Hypothesis, *, restated: bool) -> Document:
    fault, variant = hypothesis
    cause = {"slug": fault.slug, "explanation": variant.explanation or fault.explanation, "fix": fault.fix}
    cause["detail"] = variant.detail
    if edit := _shown_edit(hypothesis):
        shown = source.show(reference.trace, edit)
        words = f"{shown.words[:1].upper()}{shown.words[1:]}." if shown.words else cause["explanation"]
        where = f"Inside `{shown.within}` at {shown.location}" if shown.within else f"At {shown.location}"
        lines = f"{where} the formula has `{shown.before}`; your numbers come from `{shown.after}`."
        if shown.elsewhere:
            lines += f" The same change is made at {' and '.join(shown.elsewhere)}."
        cause |= {"explanation": f"{words} {lines}", "detail": variant.detail or shown.location}
        cause |= {"location": shown.location, "before": shown.before, "after": shown.after}
    elif use := _first_use(reference, variant):
        cause["explanation"] += f" That first matters at {use[0]}, in `{use[1]}`."
        cause["location"] = use[0]
    if not fit.match.whole and not fault.gradient_only and not variant.symptom:
        cause["explanation"] += f" This holds for {' and '.join(fit.paths)} only."
    if not fit.exact:
        left = f"{fit.match.misfit:.1g}".replace("e-0", "e-")
        cause["explanation"] += f" That leaves {left} of the difference, as another epsilon or a narrower type would."
    if len(fit.hypotheses) > 1:
        cause["explanation"] += " This is one of two causes at once."
    if restated and fault.scope is Scope.GENERAL:
        cause["explanation"] = f"Put another way: {cause['explanation'][:1].lower()}{cause['explanation'][1:]}"
    return cause


def _first_use(reference: Reference, variant: Variant) -> tuple[str, str] | None:
    """Where a plug-in's or a user's function first reads what the variant changes."""
    inputs = reference.inputs
    for change in variant.on_inputs:
        inputs = change(inputs)
    changed = [*(name for name, tensor in reference.inputs.items() if inputs.get(name) is not tensor), *variant.params]
    uses = (source.first_use(reference.trace, name) for name in changed)
    return next(filter(None, uses), None)


def _unexplained(search: Search[Reference]) -> Document:
    if search.lucky:
        explanation = "Some change to the call or its formula fits, but with so few digits luck could do as well."
        for fit in search.hints[:1]:
            guess = _cause(search.reference, fit, fit.hypotheses[0], restated=False)["explanation"]
            explanation += f" A guess, which luck would give about 1 time in {1 / fit.odds:.0f}: {guess}"
        return {"slug": "unexplained", "explanation": explanation, "fix": _MORE_EVIDENCE, "detail": "too few digits"}
    explanation = "No known fault reproduces these numbers, nor does any change to the call or formula that was tried."
    if factor := search.evidence.common_factor():
        explanation += f" Each wrong number is {factor:.6g} times the right one, so look at what scales the result."
    return {
        "slug": "unexplained",
        "explanation": explanation,
        "fix": "Compare unreduced losses on a few rows, starting from the worst element, and add one option at a time.",
        "detail": "",
    }


def wrong_shape(path: str, shape: list[int], due: list[int], *, numbers_right: bool) -> Document:
    explanation = f"{path} has shape {shape} where {due} is due{'; its numbers are right' if numbers_right else ''}."
    fix = "Reshape it: an extra axis of size 1 makes a later operation broadcast to all pairs."
    return {"slug": "wrong-shape", "explanation": explanation, "fix": fix, "detail": path}
