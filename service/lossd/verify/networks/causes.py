"""Why a layer or a gradient is wrong, and where."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from lossd.spec import InputWarning
from lossd.verify.hypotheses import Hypothesis
from lossd.verify.networks.graph_runner import first_output
from lossd.verify.networks.hypotheses import Hypotheses
from lossd.verify.networks.segment import Segment
from lossd.verify.networks.slips.slip import LayerSlip
from lossd.verify.rounding import format_of
from lossd.verify.search import Fit, Search
from lossd.verify.variants import RIGHT
from lossd_client.errors import clip
from lossd_client.wire.dtypes import DTYPES, NAMES
from lossd_client.wire.json_form import Document

_MOST_CONFIRMED, _MOST_NAMED = 6, 3
# To find the causes that coincide with one that fits. Among many layers, one in another layer may.
_PASSES_AFTER_A_FIT, _WORK_AFTER_A_FIT, _WORK_AMONG_LAYERS = 8, 1e8, 2e9
_PASSES_OF_PAIRS, _WORK_OF_PAIRS = 20, 4e9
_SHORT_SEGMENT = 20


@dataclass
class PortExplanation:
    causes: list[Document] = field(default_factory=list)
    warnings: list[InputWarning] = field(default_factory=list)
    slip: LayerSlip | None = None  # the earliest of the likeliest cause


def explain(segment: Segment, work: float, *, suspicious: bool = False) -> PortExplanation:
    """With `suspicious` the tensor is within tolerance, and only a cause that fits it much better counts."""
    if not suspicious and (cause := _widened(segment)):
        return PortExplanation([cause])
    hypotheses = Hypotheses(segment, only_subtle=suspicious)
    is_short = len(segment.layers) <= _SHORT_SEGMENT and segment.runner.forced.keys() - {segment.target.value}
    after = max(_PASSES_AFTER_A_FIT * segment.pass_work, _WORK_AFTER_A_FIT if is_short else _WORK_AMONG_LAYERS)
    pairs = min(max(_PASSES_OF_PAIRS * segment.pass_work, _WORK_OF_PAIRS), work / 4)
    faults = hypotheses.faults()
    search = Search(
        segment,
        segment.expected,
        segment.got,
        work - pairs,
        faults,
        allowances=type(segment).allowances,
        work_after_a_fit=after,
        work_of_pairs=pairs,
    )
    fits = search.suspicions() if suspicious else search.causes()[0]
    named = _worth_naming(segment, hypotheses, fits)
    found = PortExplanation(
        [_cause(segment, each, hypotheses.slips[each.variant]) for fit in named for each in fit.hypotheses]
    )
    if named:
        slips = [slip for each in named[0].hypotheses for slip in hypotheses.slips[each.variant]]
        found.slip = min(slips, key=lambda slip: slip.step.position)
        if len({_layers(segment, hypotheses, fit) for fit in named}) > 1:
            message = "causes in different layers fit these numbers; the values of those layers would tell them apart"
            found.warnings.append(InputWarning("ambiguous", message))
    elif (check := segment.findings[segment.target.path].check)["shape"] != check["want_shape"]:
        found.causes.append(misshapen(segment.target.name, check["shape"], check["want_shape"], None, right=False))
    elif not suspicious:
        found.causes.append(unexplained(segment.target.name, _advice(segment, search)))
        if search.cut_short:
            message = "the search for a cause was cut short at this size; give more layers' values, or a smaller input"
            found.warnings.append(InputWarning("search-cut-short", message))
    return found


def _worth_naming(segment: Segment, hypotheses: Hypotheses, fits: Sequence[Fit]) -> list[Fit]:
    """One for each slug and place. A slip in many layers is named only if no one layer accounts for the numbers."""
    named: dict[object, Fit] = {}
    ordered = sorted(fits, key=lambda fit: len(fit.variant.params) > 1 and not _is_shared(hypotheses, fit))
    for fit in ordered[:_MOST_CONFIRMED]:
        place = _layers(segment, hypotheses, fit)
        kind = tuple(each.fault.slug for each in fit.hypotheses), place
        likeliest = next(iter(named.values()), fit)
        far_fetched = fit.variant.rare > likeliest.variant.rare or len(place) > len(
            _layers(segment, hypotheses, likeliest)
        )
        if kind not in named and len(named) < _MOST_NAMED and not far_fetched and segment.reproduces(fit.variant):
            named[kind] = fit
    return list(named.values())


def _is_shared(hypotheses: Hypotheses, fit: Fit) -> bool:
    return hypotheses.slips[fit.hypotheses[0].variant][0].shared


def _layers(segment: Segment, hypotheses: Hypotheses, fit: Fit) -> frozenset[str]:
    return frozenset(map(segment.outline.layer_of, fit.variant.params))


def _cause(segment: Segment, hypothesis: Hypothesis, slips: Sequence[LayerSlip]) -> Document:
    fault, slip = hypothesis.fault, slips[0]
    layers = list(dict.fromkeys(each.layer or segment.outline.layer_of(first_output(each.step)) for each in slips))
    more = f" and {len(layers) - 1} more like it" if len(layers) > 1 and not slip.shared else ""
    words, lines = slip.words, {}
    if slip.shown:
        shown = slip.shown()
        words += f"{shown.words}. The formula has `{shown.before}`; your numbers come from `{shown.after}`"
        lines = {"detail": shown.after, "before": shown.before, "after": shown.after}
    explanation = f"In {clip(layers[0], 200)}{more}, {words}."
    cause = {"slug": fault.slug, "explanation": explanation, "fix": fault.fix, "detail": slip.detail}
    return cause | {"layer": layers[0]} | lines


def _widened(segment: Segment) -> Document | None:
    """Being close is no evidence of a narrower type. The numbers have to be of that type, and right for it."""
    got, held, layer = segment.got[segment.target.path], segment.precisions[segment.target.path], segment.target.name
    for name in ("bfloat16", "float16", "float32"):
        narrower = format_of(DTYPES[name]).roundoff > format_of(held).roundoff
        # Zeros and short numbers such as 1.5 fit every type.
        exact = torch.equal(got.to(getattr(torch, name)).double(), got) and (got.frexp().mantissa * 8).frac().any()
        if narrower and exact and segment.reproduces(replace(RIGHT, precision=DTYPES[name])):
            explanation = f"The numbers of {clip(layer, 200)} are {name} values, and are right for that type."
            fix = f'Compute in {NAMES[held]}, or verify with dtype="{name}".'
            return {
                "slug": "lower-precision",
                "explanation": explanation,
                "fix": fix,
                "detail": f"in {name}",
                "layer": layer,
            }
    return None


def _advice(segment: Segment, search: Search[Segment]) -> str:
    if search.lucky:
        return "Some change fits, but no better than luck would. Send more digits, or a larger input."
    if segment.differentiates:
        return "The backward pass reaches this gradient first of the wrong ones; check the steps just before."
    layers = list(dict.fromkeys(segment.outline.layer_of(first_output(step)) for step in segment.layers))
    if len(layers) > 1:
        narrower = "If the port uses autocast or TF32, verify with a 16-bit dtype."
        return f"Give the values of the layers from {clip(layers[0], 200)} on, to narrow it down. {narrower}"
    return "Compare this layer's weights on both sides, and then its worst element."


def unexplained(layer: str, fix: str, why: str = "No one change to the network reproduces") -> Document:
    explanation = f"{why} the numbers of {clip(layer, 200)}."
    return {"slug": "unexplained", "explanation": explanation, "fix": fix, "detail": "", "layer": layer}


def misshapen(name: str, shape: list[int], due: list[int], axes: Sequence[int] | None, right: bool) -> Document:
    explanation = f"{clip(name, 200)} has shape {shape} where {due} is due{'; its numbers are right' * right}."
    slug, fix = ("layout", f"Permute its axes by {tuple(axes)}.") if axes else ("wrong-shape", "Give it the due shape.")
    return {"slug": slug, "explanation": explanation, "fix": fix, "detail": "shape", "layer": name}
