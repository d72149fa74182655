"""The slips of a segment, as faults for the search: each in every layer that can make it, and in each alone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, islice, takewhile

from lossd.limits import share_of_time_used
from lossd.verify.faults import FAULTS, Fault, Scope
from lossd.verify.networks.graph_runner import first_output
from lossd.verify.networks.segment import Segment
from lossd.verify.networks.slips import activations, backward, edits, layout, modes, options, wiring
from lossd.verify.networks.slips.slip import LayerSlip
from lossd.verify.variants import Variant

Family = Callable[[Segment], Iterable[LayerSlip]]

_MOST_OF_A_FAMILY, _SHARE_OF_TIME = 20_000, 0.7
# Of causes that fit equally well, the earlier here is named first.
_FIXES = {
    "training-mode": "Put both sides in one mode: call eval() on the port, or verify with training.",
    "upstream-ignored": "",
    "grad-sign-flipped": "Negate it.",
    "grad-not-scaled": "Differentiate the same thing on both sides: the sum of each output times its grad_outputs.",
    "layer-skipped": "Apply the layer, and pass its result on.",
    "layout": "Transpose or permute it to the order that the network has; a reshape does not move the numbers.",
    "other-option": "",
    "other-input": "Check what the layer is given: each value and each weight in its place.",
    "lower-precision": "Keep it in the type of the result, or verify with that narrower dtype.",
    "constant-factor": "",
    "one-edit": "Find this step in your code, and write it as the network does.",
}
_COMMON: Sequence[Family] = (
    *(modes.slips, wiring.skips, layout.slips, activations.slips, options.slips),
    *(wiring.other_inputs, wiring.other_weights, wiring.other_layers, wiring.other_values, edits.siblings),
)
_WITH_SUBTLE: Sequence[Family] = (activations.slips, options.slips)
_GENERAL: Sequence[Family] = (edits.narrowed, edits.factors, edits.in_formulas, edits.transforms)


class Hypotheses:
    def __init__(self, segment: Segment, *, only_subtle: bool = False) -> None:
        self.segment, self._only_subtle = segment, only_subtle
        self.slips: dict[Variant, Sequence[LayerSlip]] = {}  # what each variant is made of
        self._variants = cache(self._generate)

    def faults(self) -> list[Fault]:
        """A port mostly makes a slip wherever it can, and that takes far fewer runs to rule out."""
        return [
            Fault(slug, "", fix or FAULTS[slug].fix, partial(self._of, scope, slug, alone), scope=scope)
            for scope in (Scope.SPECIFIC, Scope.GENERAL)
            for alone in (False, True)
            for slug, fix in _FIXES.items()
        ]

    def _of(self, scope: Scope, slug: str, alone: bool, _: object) -> Iterator[Variant]:
        return iter(self._variants(scope).get((slug, alone), ()))

    def _generate(self, scope: Scope) -> dict[tuple[str, bool], list[Variant]]:
        kinds: dict[tuple[str, ...], dict[str, LayerSlip]] = {}
        variants: dict[tuple[str, bool], list[Variant]] = {}
        for slip in self._slips(scope):
            kind = kinds.setdefault((slip.slug, slip.detail, "" if slip.shared else slip.step.node.op), {})
            kind.setdefault(first_output(slip.step), slip)
            if not slip.shared:
                variants.setdefault((slip.slug, True), []).append(self._variant([slip]))
        for (slug, *_), kind in kinds.items():
            if len(slips := list(kind.values())) > 1 or slips[0].shared:
                variants.setdefault((slug, False), []).append(self._variant(slips))
        return variants

    def _slips(self, scope: Scope) -> Iterable[LayerSlip]:
        segment = self.segment
        if self._only_subtle:
            return (slip for slip in self._of_families(_WITH_SUBTLE) if slip.subtle)
        forward = self._of_families(_GENERAL if scope is Scope.GENERAL else _COMMON)
        if not segment.differentiates:
            return forward
        own = self._of_families(() if scope is Scope.GENERAL else (backward.of_outputs, backward.of_steps))
        return chain(own, backward.only_backward(forward))

    def _of_families(self, families: Sequence[Family]) -> list[LayerSlip]:
        """A family that cannot make sense of some node keeps what it has found, and takes nothing from the others."""
        slips: list[LayerSlip] = []
        for family in families:
            in_time = takewhile(lambda _: share_of_time_used() < _SHARE_OF_TIME, family(self.segment))
            self.segment.attempt(slips.extend, islice(in_time, _MOST_OF_A_FAMILY))
        return slips

    def _variant(self, slips: Sequence[LayerSlip]) -> Variant:
        changes = {first_output(slip.step): slip.change for slip in slips}
        variant = Variant(slips[0].detail, params=changes, rare=all(slip.rare for slip in slips))
        self.slips[variant] = slips
        return variant
