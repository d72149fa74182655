"""Faults in the formula itself."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lossd.spec import Content, Kind, Option, Params, Terms
from lossd.verify.edits.steps import Edit, PendingStep, Step, Value, on_operand, on_result
from lossd.verify.faults.parts import coarse_sigmoids, mapped, rounded, with_inputs, with_steps
from lossd.verify.faults.registry import Scope, fault
from lossd.verify.faults.traits import (
    NORMS,
    has_input,
    has_option,
    log_likelihood_steps,
    possible_roles,
    takes_logarithms,
)
from lossd.verify.reference import Reference
from lossd.verify.tolerance import format_of
from lossd.verify.variants import RIGHT, Tensors, Variant

_USUAL_EPSILON = 1e-7
# scikit-learn clips at the machine epsilon of the probabilities' type.
_EPSILONS = (*(10.0**-power for power in range(3, 16)), *(2.0**-bits for bits in (10, 23, 52)))


@fault(
    "huber-vs-smooth-l1",
    has_option(Option.HUBER_THRESHOLD),
    fix="Mind the factor: Huber is the threshold times smooth L1.",
)
def huber_vs_smooth_l1(reference: Reference) -> Iterator[Variant]:
    """Smooth L1 was computed in place of the Huber loss, or the reverse."""
    name = reference.loss.option_names[Option.HUBER_THRESHOLD]
    if threshold := reference.params[name]:
        # A higher threshold never lowers the Huber loss, and always lowers smooth L1.
        wider = reference.terms(Variant(params={name: 2 * threshold})).values.abs().sum()
        if wider >= reference.right.values.abs().sum():
            yield Variant("smooth L1", factor=1 / threshold)
        else:
            yield Variant("Huber", factor=threshold)


@fault("half-factor", scope=Scope.BROAD, fix="Check for a factor of 1/2 in the definition; libraries disagree on it.")
def half_factor(_: Reference) -> Iterator[Variant]:
    """The result is half or twice the right one."""
    yield Variant("half", factor=0.5)
    yield Variant("twice", factor=2)


@fault(
    "smoothing-k-minus-1",
    has_option(Option.LABEL_SMOOTHING),
    has_input(Content.CLASS_IDS, Content.DISTRIBUTION),
    fix="Give every class eps / K, the true one too, on top of its 1 - eps.",
)
def smoothing_k_minus_1(reference: Reference) -> Iterator[Variant]:
    """Label smoothing was spread over the K - 1 wrong classes, not over all K."""
    name, classes = reference.loss.option_names[Option.LABEL_SMOOTHING], reference.call.layout.classes
    if reference.params[name] and classes > 1:
        yield Variant(params={name: reference.params[name] * classes / (classes - 1)})


@fault(
    "eps-clipping",
    takes_logarithms,
    has_input(
        Content.LOGITS, Content.BINARY_LOGITS, Content.PROBABILITIES, Content.LOG_DISTRIBUTION, Content.DISTRIBUTION
    ),
    rarity=1,
    fix="Drop the epsilon, and get logarithms straight from the logits (log_softmax).",
)
def eps_clipping(reference: Reference) -> Iterator[Variant]:
    """Probabilities were kept away from 0 by an epsilon before the logarithm, which caps the loss."""
    steps, names = log_likelihood_steps(reference), reference.holding(Content.LOG_DISTRIBUTION)
    logarithms = [*reference.results_of(steps), *(reference.inputs[name] for name in names)]
    smallest = min((math.exp(-float(each.abs().nan_to_num(0).max())) for each in logarithms), default=1)
    sigmoids = reference.trace.named("sigmoid") if reference.claimed.itemsize < 8 and smallest < 0.05 else ()
    for epsilon in _EPSILONS:
        guards: list[tuple[str, Callable[[bool, Tensor], Tensor]]] = []
        if smallest < epsilon:
            # In a narrow type 1 - epsilon is another number, which moves the cap on log(1 - p).
            tops = {1 - epsilon, float(rounded(torch.tensor(1 - epsilon, dtype=torch.float64), reference.claimed))}
            tops = tops if any(_takes_complement(reference, step) for step in steps) else {1 - epsilon}
            guards += [
                (f"clipped at {epsilon:.3g}", partial(_clipped, epsilon, top)) for top in sorted(tops) if top < 1
            ]
        if smallest * format_of(reference.claimed).roundoff < epsilon:
            guards.append((f"log(p + {epsilon:.3g})", partial(_raised, epsilon)))
        for detail, guard in guards:
            rare = not (math.isclose(epsilon, _USUAL_EPSILON) and smallest < epsilon and "clipped" in detail)
            of_inputs = with_inputs(names, partial(_guarded_logarithm, guard, 1)) if names else RIGHT
            of_steps = Variant(edits=tuple(_guarded_step(reference, guard, step) for step in steps))
            yield replace(of_inputs if names else of_steps, detail=detail, rare=rare)
            if names and steps:
                yield replace(of_inputs + of_steps, detail=f"{detail}, on both sides", rare=True)
            for sigmoid in coarse_sigmoids(reference.claimed) if sigmoids else ():
                yield replace(of_steps + with_steps(sigmoids, sigmoid), detail=detail, rare=True)


def _clipped(low: float, high: float, complement: bool, p: Tensor) -> Tensor:
    return p.clamp(1 - high, 1 - low) if complement else p.clamp(low, high)


def _raised(epsilon: float, _: bool, p: Tensor) -> Tensor:
    return p + epsilon


def _takes_complement(reference: Reference, step: Step) -> bool:
    source = reference.trace.source_of(step.operands[0])
    return source is not None and source.name == "sub" and source.operands[0].constant == 1


def _guarded_step(reference: Reference, guard: Any, step: Step) -> Edit:
    if step.name == "log":
        return Edit((step,), on_operand(0, partial(guard, _takes_complement(reference, step))))
    return Edit((step,), on_result(partial(_guarded_logarithm, guard, -1 if step.name == "softplus" else 1)))


def _guarded_logarithm(guard: Callable[[bool, Tensor], Tensor], sign: int, logs: Tensor) -> Tensor:
    return sign * guard(False, (sign * logs).exp()).log()


@fault(
    "pos-weight-on-both-terms",
    lambda reference: any(role.positives_only for role in possible_roles(reference)),
    fix="Multiply only the term t * log p by pos_weight.",
)
def pos_weight_on_both_terms(reference: Reference) -> Iterator[Variant]:
    """The weight of the positives scaled the whole loss of an element, which differs when targets are soft."""

    def formula(weight: str, target: str, inputs: Tensors, params: Params) -> Terms:
        terms = reference.loss.terms(inputs | {weight: torch.ones_like(inputs[weight])}, params)
        return mapped(terms, lambda values: values * (1 + (inputs[weight] - 1) * inputs[target]))

    for name, role in reference.call.roles.items():
        if role.positives_only:
            yield Variant(formula=partial(formula, name, reference.named(Kind.TARGET)[0]))


def _distances(reference: Reference) -> tuple[Step, ...]:
    """The norms of differences."""
    sources = ((step, reference.trace.source_of(step.operands[0])) for step in reference.trace.named(*NORMS))
    return tuple(step for step, source in sources if source and source.name in ("sub", "add"))


@fault("squared-distance", _distances, fix="Take the square root of each distance.")
def squared_distance(reference: Reference) -> Iterator[Variant]:
    """Squared distances were compared, not distances."""
    squared = Edit(_distances(reference), on_result(torch.square), template="_ ** 2")
    yield Variant(edits=(squared,))
    # With no root to guard, the epsilon inside it is usually dropped too.
    sources = (reference.trace.source_of(step.operands[0]) for step in squared.steps)
    if guards := tuple(step for step in sources if step and step.operands.get(1, Value()).is_number):
        yield Variant(edits=(squared, Edit(guards, _first_operand)))


def _first_operand(operation: PendingStep) -> Any:
    return operation.operands[0]


@fault("log-base-2", takes_logarithms, fix="Use the natural logarithm.")
def log_base_2(reference: Reference) -> Iterator[Variant]:
    """The loss is in bits, not in nats."""
    yield Variant(factor=1 / math.log(2))
    if steps := reference.trace.named("log_softmax"):
        yield with_steps(steps, on_result(lambda logs: logs / math.log(2)), "in the softmax's term only", rare=True)
