"""How far honest rounding can take each number from the exact one, given the data and the claimed type."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lossd.devices import TORCH_DTYPES, to_numpy
from lossd.engine.evaluation import evaluate
from lossd.spec import Kind, Terms
from lossd.verify.reference import RIGHT, Numbers, Precisions, Reference, Tensors, Variant, addends, divisor
from lossd_client.wire.dtypes import DTYPES

ROUNDINGS = 8
# Each shake moves every input both ways, by a normal draw of this many roundings. The largest of six such draws is
# about 1.65 standard deviations, so the gain brings the result to ROUNDINGS. Taking the largest also covers kinks.
SHAKES, _SHAKE_ROUNDINGS, _SHAKE_GAIN = 6, 4, 1.2
PASSES = 4 * SHAKES + 2  # forward and backward, for each type claimed

# These neither take the logarithm of something near 1 nor subtract from 1, so a tiny loss is owed all its digits.
_WITHOUT_FLOOR = {
    "mse_loss",
    "l1_loss",
    "huber_loss",
    "smooth_l1_loss",
    "quantile_loss",
    "nll_loss",
    "kl_div",
    "margin_ranking_loss",
}
_TRIPLETS = {"triplet_margin_loss", "triplet_margin_with_distance_loss"}
# Everybody keeps a zero vector from dividing by 0, torch by adding 1e-12 to its squared length. That is no fault.
_GUARDS = {"cosine_embedding_loss": 5e-13}
_DOT_PRODUCTS = {"npair_loss", "linear_cross_entropy"}


class Format(NamedTuple):
    roundoff: float
    largest: float
    negligible: float  # what underflow may cost


class Expected(NamedTuple):
    want: Numbers
    allowed: Numbers


@cache
def format_of(dtype: np.dtype[Any]) -> Format:
    info = torch.finfo(TORCH_DTYPES[dtype])
    # Hardware often flushes subnormal numbers to 0, except in float16, which cannot spare them.
    negligible = 4 * info.smallest_normal * (info.eps if dtype == np.float16 else 1)
    return Format(info.eps / 2, info.max, negligible)


def expected(reference: Reference) -> Expected:
    """The right numbers, and the error that each is allowed."""
    want = reference.numbers(RIGHT)
    allowed = allowances(reference, RIGHT, want, reference.precisions)
    if not reference.loss.plain and reference.call.dtype != np.float64:
        _admit_narrow_quirks(reference, want, allowed)
    return Expected(want, allowed)


def errors(got: Tensor, want: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """Absolute differences: 0 where both are NaN or the same infinity, and infinite where only one is finite."""
    gaps = (got - want).abs()
    if math.isfinite(float(gaps.sum())):
        return gaps
    overflowed = got.isinf() & (got.sign() * want >= format_of(dtype).largest * (1 - format_of(dtype).roundoff))
    alike = (got == want) | (got.isnan() & want.isnan()) | overflowed
    return gaps.nan_to_num(math.inf, math.inf).masked_fill(alike, 0)


def allowances(reference: Reference, variant: Variant, want: Numbers, precisions: Precisions) -> Numbers:
    terms = reference.terms(variant)
    # A framework that computes in float32 whatever it is given promises no more than that.
    inner = format_of(DTYPES["float32" if terms.values.dtype == torch.float32 else "float64"]).roundoff
    inner = max(inner, _GUARDS.get(reference.family, 0))
    units = {path: max(format_of(dtype).roundoff, inner) for path, dtype in precisions.items() if path in want}
    shifts = {unit: _shifts(reference, variant, want, unit) for unit in set(units.values())}
    allowed = {}
    with torch.no_grad():
        floors = _floors(reference, terms)
        for path, unit in units.items():
            section, _, name = path.partition(".")
            dtype, size = precisions[path], _finite(want[path].abs())
            wide = dtype.itemsize > 2  # narrower sums are to be made pairwise or in float32
            growth = 1 + math.sqrt(reference.call.layout.elements / max(terms.values.numel(), 1)) / 4 if wide else 1
            drift = 0.0
            if section == "grads":
                scale = growth * _gradient_scale(reference, variant, terms, floors, name, size)
            elif name != reference.main:
                scale = size
            elif terms.reduction == "none":
                scale = growth * (size + floors)
            else:
                parts, weight = _finite(addends(terms)), divisor(terms).abs()
                order = math.sqrt(parts.numel()) / 2 if wide else 0
                scale = _finite(((growth + order) * parts.abs().sum() + growth * floors.sum()) / weight)
                drift = 2 * _running_sum_error(parts, dtype) / float(weight) if wide and weight else 0.0
            allowed[path] = _finite(ROUNDINGS * unit * scale + shifts[unit][path] + drift) + format_of(dtype).negligible
    return allowed


def _finite(tensor: Tensor) -> Tensor:
    return tensor.detach().double().nan_to_num(0, 0, 0)


def _largest(tensor: Tensor) -> float:
    return float(_finite(tensor).abs().max()) if tensor.numel() else 0.0


def _shifts(reference: Reference, variant: Variant, want: Numbers, unit: float) -> Numbers:
    """How far each number moves when the inputs move by a few roundings."""
    generator = torch.Generator().manual_seed(0)
    shifts = {path: torch.zeros_like(tensor) for path, tensor in want.items()}
    for _ in range(SHAKES):
        steps = {
            name: _step(reference, name, unit, generator) for name in reference.named(Kind.PREDICTION, Kind.TARGET)
        }
        for sign in (1, -1):
            moved = reference.numbers(variant, reference.inputs | _moved(reference, steps, sign))
            for path, shift in shifts.items():
                torch.maximum(shift, _finite(moved[path] - want[path]).abs_(), out=shift)
    return {path: _SHAKE_GAIN * shift for path, shift in shifts.items()}


def _step(reference: Reference, name: str, unit: float, generator: torch.Generator) -> Tensor:
    values, role = reference.inputs[name], reference.call.roles[name]
    noise = torch.randn(values.shape, generator=generator).to(values.device)
    step = _finite(values * noise * (_SHAKE_ROUNDINGS * unit))
    # A label or a probability of 1 was never rounded, and some losses treat it specially.
    return step.masked_fill(values.abs() == 1, 0) if role.kind is Kind.TARGET or role.domain else step


def _moved(reference: Reference, steps: Tensors, sign: int) -> Tensors:
    moved = {}
    for name, step in steps.items():
        values, domain = reference.inputs[name], reference.call.roles[name].domain
        moved[name] = values.add(step, alpha=sign)
        if domain:
            outside = torch.as_tensor(domain.outside(to_numpy(moved[name])), device=values.device)
            moved[name] = torch.where(outside, values, moved[name])
    return moved


def _floors(reference: Reference, terms: Terms) -> Tensor:
    """For each term, the size of the numbers that cancel in it: distances, or 1 or its largest logit, weighted."""
    values = _finite(terms.values)
    if reference.family in _WITHOUT_FLOOR:
        return torch.zeros_like(values)
    if reference.family in _TRIPLETS:
        return _longest_distances(reference, values) / 3
    floors = (_largest_weight(reference) * (1 + _peak_logits(reference, values) / 4)).expand(values.shape)
    return floors * values if reference.family == "softmax" else floors


def _longest_distances(reference: Reference, values: Tensor) -> Tensor:
    anchor, *others = (reference.inputs[name] for name in reference.named(Kind.PREDICTION))
    order, axis = reference.params.get("p", 2), reference.class_axis(reference.prediction)
    distances = _finite(torch.maximum(*((anchor - other).norm(max(order, 1), axis) for other in others)))
    return distances if distances.shape == values.shape else torch.full_like(values, _largest(distances))


def _largest_weight(reference: Reference) -> float:
    weights = (name for name in reference.named(Kind.CONSTANT) if name.endswith("weight"))
    return math.prod(max(_largest(reference.inputs[name]), float(name == "pos_weight")) for name in weights)


def _peak_logits(reference: Reference, values: Tensor) -> Tensor:
    logits = reference.inputs[reference.prediction]
    if reference.family in _DOT_PRODUCTS:
        lengths = [_largest(reference.inputs[name].norm(dim=-1)) for name in reference.named(Kind.PREDICTION)[:2]]
        return values.new_tensor(math.prod(lengths) / 2)
    if not reference.takes_logits or not logits.numel():
        return values.new_tensor(_coldness(reference) - 1)
    if logits.ndim and (logits.shape != values.shape or reference.main == "output"):
        logits = logits.amax(reference.class_axis(reference.prediction), keepdim=True)
    peaks = _finite(logits).abs() * _coldness(reference)
    if peaks.numel() == values.numel():
        return peaks.reshape(values.shape)
    return peaks if reference.main == "output" else peaks.max()


def _coldness(reference: Reference) -> float:
    return max(1 / abs(reference.params.get("temperature") or 1), 1)


def _gradient_scale(
    reference: Reference, variant: Variant, terms: Terms, floors: Tensor, name: str, size: Tensor
) -> Tensor:
    if not size.numel():
        return size
    axis = reference.class_axis(name)
    by_row = size.ndim > 0 and (size.shape != terms.values.shape or reference.main == "output")
    if by_row:
        size = size.amax(axis, keepdim=True)
    if reference.family == "ctc_loss":
        # The gradient is an exponential of differences between sums as large as the loss.
        size = size * (1 + _largest(terms.values))
    if slope := _cancelling_slope(reference):
        floors = torch.full_like(floors, slope)
    upstream = reference.upstreams(variant, terms).get(reference.main, floors.new_zeros(()))
    floors = _finite(floors * upstream.abs() / divisor(terms).abs())
    if reference.family in _DOT_PRODUCTS:
        floors = floors * max(_largest(reference.inputs[other]) for other in reference.named(Kind.PREDICTION))
    aligned = floors.numel() == size.numel() and not reference.loss.coupling(reference.params)
    return size + _coldness(reference) * (floors.reshape(size.shape) if aligned else _largest(floors))


def _cancelling_slope(reference: Reference) -> float:
    """Some gradients are small differences of slopes, and carry the rounding of those."""
    if reference.family in ("huber_loss", "smooth_l1_loss"):  # when written as a square of min(|d|, delta) plus a line
        slope = reference.params.get("delta", 1) if reference.params.get("is_huber", True) else 1
        return float(min(abs(slope) / 4, 1) * _largest_weight(reference))
    return 0.5 if reference.family in _TRIPLETS else 0  # the anchor is pulled and pushed by unit vectors


def _running_sum_error(parts: Tensor, dtype: np.dtype[Any]) -> float:
    """Equal terms round the same way each time, so a plain loop can drift further than chance would take it."""
    if not parts.numel():
        return 0.0
    with np.errstate(all="ignore"):
        running = float(np.cumsum(to_numpy(parts.to(TORCH_DTYPES[dtype])), axis=None)[-1])
    return abs(running - float(parts.sum())) if math.isfinite(running) else 0.0


def _admit_narrow_quirks(reference: Reference, want: Numbers, allowed: Numbers) -> None:
    """Some quirks exist only in a narrow type, such as how 1 - 1e-7 rounds. There the framework's number is due."""
    result = evaluate(reference.call)
    for path, exact in want.items():
        section, _, name = path.partition(".")
        narrow = reference.widened(getattr(result, section)[name])
        gaps = errors(narrow, exact, reference.call.dtype)
        # An answer that is narrower than the claim differs by its own rounding, which is no quirk.
        coarseness = format_of(reference.call.dtype).roundoff / format_of(reference.precisions[path]).roundoff
        quirky = gaps > allowed[path] * max(coarseness, 1)
        want[path] = torch.where(quirky, narrow, exact)
        allowed[path] = allowed[path] + _finite(gaps) * quirky
