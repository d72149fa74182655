"""Faults in the formula itself."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lossd.spec import Kind, Params, Terms
from lossd.verify.faults.parts import claimed, fed, mapped, rounded, scaled, with_binary_logs, with_log_probabilities
from lossd.verify.faults.registry import BCE, BCEL, CE, KL, NLL, NPAIR, SOFT_MARGIN, TRIPLET, fault, has_option
from lossd.verify.reference import Reference, Tensors, Variant
from lossd.verify.tolerance import format_of

_USUAL_EPSILON = 1e-7


@fault("huber_loss", "smooth_l1_loss", fix="Mind the factor: Huber is the threshold times smooth L1.")
def huber_vs_smooth_l1(reference: Reference) -> Iterator[Variant]:
    """Smooth L1 was computed in place of the Huber loss, or the reverse."""
    if threshold := reference.params.get("delta", reference.params.get("beta")):
        huber = reference.params.get("is_huber", reference.family == "huber_loss")
        yield scaled(1 / threshold, "smooth L1") if huber else scaled(threshold, "Huber")


@fault(fix="Check for a factor of 1/2 in the definition; libraries disagree on it.")
def half_factor(_: Reference) -> Iterator[Variant]:
    """The result is half or twice the right one."""
    yield scaled(0.5, "half")
    yield scaled(2, "twice")


@fault(
    CE,
    needs=has_option("label_smoothing", "label_smooth"),
    fix="Give every class eps / K, the true one too, on top of its 1 - eps.",
)
def smoothing_k_minus_1(reference: Reference) -> Iterator[Variant]:
    """Label smoothing was spread over the K - 1 wrong classes, not over all K."""
    name, classes = (
        "label_smooth" if "label_smooth" in reference.params else "label_smoothing",
        reference.call.layout["C"],
    )
    if reference.params[name] and classes > 1:
        yield Variant(params={name: reference.params[name] * classes / (classes - 1)})


@fault(CE, NLL, KL, BCE, BCEL, fix="Drop the epsilon, and get logarithms straight from the logits (log_softmax).")
def eps_clipping(reference: Reference) -> Iterator[Variant]:
    """Probabilities were kept away from 0 by an epsilon before the logarithm, which caps the loss."""
    smallest, roundoff = _smallest_probability(reference), format_of(claimed(reference)).roundoff
    for epsilon in (10.0**-power for power in range(3, 16)):
        rare = not math.isclose(epsilon, _USUAL_EPSILON)
        if smallest < epsilon:
            # In a narrow type 1 - epsilon is another number, which moves the cap on log(1 - p).
            tops = {1 - epsilon, float(rounded(torch.tensor(1 - epsilon, dtype=torch.float64), claimed(reference)))}
            for top in sorted(tops) if reference.family in (BCE, BCEL) else [1 - epsilon]:
                yield from _guarded(reference, _Clip(epsilon, top), f"clipped at {epsilon:g}", rare)
        if smallest * roundoff < epsilon:
            yield from _guarded(reference, _Add(epsilon), f"log(p + {epsilon:g})", True)


class _Add:
    def __init__(self, epsilon: float) -> None:
        self.epsilon = epsilon

    def log(self, p: Tensor) -> Tensor:
        return (p + self.epsilon).log()

    def log_rest(self, rest: Tensor) -> Tensor:
        return self.log(rest)


class _Clip:
    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high

    def log(self, p: Tensor) -> Tensor:
        return p.clamp(self.low, self.high).log()

    def log_rest(self, rest: Tensor) -> Tensor:
        return rest.clamp(1 - self.high, 1 - self.low).log()


def _smallest_probability(reference: Reference) -> float:
    x = reference.inputs[reference.prediction]
    if reference.family == CE:
        x = x.log_softmax(reference.class_axis(reference.prediction))
    if reference.family in (BCE, BCEL):
        p = torch.minimum(x, 1 - x) if reference.family == BCE else torch.sigmoid(-x.abs())
    else:
        p = (
            torch.minimum(x.exp().min(), reference.inputs[reference.target or ""].min())
            if reference.family == KL
            else x.exp()
        )
    return float(p.nan_to_num(1).min())


def _guarded(reference: Reference, guard: _Add | _Clip, detail: str, rare: bool) -> Iterator[Variant]:
    if reference.family == CE:
        formula = with_log_probabilities(reference, lambda logits, axis: guard.log(logits.softmax(axis)))
        yield Variant(detail, formula=formula, rare=rare)
    elif reference.family == BCE:
        formula = with_binary_logs(reference, lambda p: (guard.log(p), guard.log_rest(1 - p)))
        yield Variant(detail, formula=formula, rare=rare)
    elif reference.family == BCEL:
        dtype = claimed(reference)
        formula = with_binary_logs(reference, lambda x: (guard.log(x.sigmoid()), guard.log_rest((-x).sigmoid())))
        yield Variant(detail, formula=formula, rare=rare)
        if float(reference.inputs[reference.prediction].max()) > 3 and dtype.itemsize < 8:
            yield Variant(
                detail, formula=with_binary_logs(reference, partial(_coarse_logs, reference, guard)), rare=True
            )
    else:
        variant = fed(reference.prediction, lambda logs: guard.log(logs.exp()), detail, rare=rare)
        yield variant
        if reference.family == KL and not reference.params.get("log_target"):
            yield replace(variant, formula=partial(_both_guarded, reference, guard), rare=True)


def _coarse_logs(reference: Reference, guard: _Add | _Clip, logits: Tensor) -> tuple[Tensor, Tensor]:
    """As the claimed type has them, in which 1 - p keeps few digits."""
    p = logits.sigmoid()
    coarse = rounded(1 / rounded(1 + (-logits).exp(), claimed(reference)), claimed(reference))
    rest = guard.log_rest(1 - p)
    return guard.log(p), rest + (guard.log_rest(1 - coarse) - rest).detach()


def _both_guarded(reference: Reference, guard: _Add | _Clip, inputs: Tensors, params: Params) -> Terms:
    """t (log t - x) with the target's logarithm guarded too, which is the same as moving x."""
    target = inputs[reference.target or ""]
    moved = (target.log() - guard.log(target)).masked_fill(target == 0, 0)
    return reference.formula(inputs | {reference.prediction: inputs[reference.prediction] + moved}, params)


@fault(BCEL, needs=has_option("pos_weight"), fix="Multiply only the term t * log p by pos_weight.")
def pos_weight_on_both_terms(reference: Reference) -> Iterator[Variant]:
    """`pos_weight` scaled the whole loss of an element, which differs when targets are soft."""

    def formula(inputs: Tensors, params: Params) -> Terms:
        terms = reference.formula({name: tensor for name, tensor in inputs.items() if name != "pos_weight"}, params)
        factor = 1 + (inputs.get("pos_weight", 1) - 1) * inputs[reference.target or ""]
        return mapped(terms, lambda values: values * factor)

    if "pos_weight" in reference.inputs:
        yield Variant(formula=formula)


@fault(TRIPLET, "triplet_margin_with_distance_loss", fix="Take the square root of each distance.")
def squared_distance(reference: Reference) -> Iterator[Variant]:
    """Squared distances were compared, not distances."""

    def formula(epsilon: float, inputs: Tensors, params: Params) -> Terms:
        anchor, positive, negative = (inputs[name] for name in reference.named(Kind.PREDICTION))

        def squared(one: Tensor, other: Tensor) -> Tensor:
            return torch.square((one - other + epsilon).norm(params.get("p", 2), params.get("axis", -1)))

        far = squared(anchor, negative)
        if params.get("swap"):
            far = torch.minimum(far, squared(positive, negative))
        values = (squared(anchor, positive) - far + params["margin"]).relu()
        return replace(reference.formula(inputs, params), values=values)

    for epsilon in {0.0, reference.params.get("eps", reference.params.get("epsilon", 1e-6))}:
        yield Variant(formula=partial(formula, epsilon))


@fault(CE, NLL, KL, BCE, BCEL, NPAIR, SOFT_MARGIN, "log_softmax", fix="Use the natural logarithm.")
def log_base_2(reference: Reference) -> Iterator[Variant]:
    """The loss is in bits, not in nats."""
    yield scaled(1 / math.log(2))
    if reference.family == NPAIR:
        in_bits = with_log_probabilities(reference, lambda logits, axis: logits.log_softmax(axis) / math.log(2))
        yield Variant("all but the penalty", formula=in_bits)
