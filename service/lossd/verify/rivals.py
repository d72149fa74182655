"""Whether the causes that fit are one mistake in different words and, if not, a small input that tells them apart."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lossd.devices import to_numpy
from lossd.spec import Content, Kind, Params
from lossd.verify.faults import Fault
from lossd.verify.reference import Reference
from lossd.verify.search import Fit
from lossd.verify.variants import RIGHT, Numbers, Tensors, Variant
from lossd_client.wire.json_form import Document

_LONGEST_AXIS, _SHORTENED_AXIS, _MOST_ELEMENTS = 6, 5, 400
_APART = 1e-3  # of the larger result


class Trial(NamedTuple):
    """A small call, and what each of the fits would give on it."""

    reference: Reference
    results: dict[int, Numbers]  # by the position of the fit; one that cannot be computed here is absent

    def separates(self, one: int, other: int) -> bool:
        if one not in self.results or other not in self.results:
            return False
        pairs = ((tensor, self.results[other][path]) for path, tensor in self.results[one].items())
        return any(a.shape != b.shape or not _are_close(a, b) for a, b in pairs)

    def request(self) -> Document:
        call = self.reference.call
        params = {name: value for name, value in call.params.items() if value != call.loss.params[name].default}
        request = {"inputs": {name: array.tolist() for name, array in call.inputs.items()}, "params": params}
        return (
            request
            | ({"grad": list(call.grad)} if call.grad else {})
            | ({"hessian": list(call.hessian)} if call.hessian else {})
        )


def sort_out(reference: Reference, fits: Sequence[Fit]) -> tuple[list[list[int]], list[Trial]]:
    """The positions of the fits, grouped by mistake, and the small calls that were tried."""
    if len(fits) < 2:
        return [[position] for position in range(len(fits))], []
    trials = [trial for small in _small_calls(reference) if (trial := _trial(small, fits))]
    groups: list[list[int]] = []
    for position in range(len(fits)):
        alike = (group for group in groups if not any(trial.separates(group[0], position) for trial in trials))
        if group := next(alike, None):
            group.append(position)
        else:
            groups.append([position])
    return groups, trials


def _are_close(one: Tensor, other: Tensor) -> bool:
    scale = float(one.abs().nan_to_num(0, 0).max()) if one.numel() else 0
    return torch.allclose(one, other, rtol=0, atol=_APART * scale, equal_nan=True)


def _trial(small: Reference, fits: Sequence[Fit]) -> Trial | None:
    @cache
    def variants(fault: Fault) -> dict[object, Variant]:
        found = small.attempt(lambda: list(fault.variants(small))) or []
        return {variant.identity: variant for variant in reversed(found)}

    if not small.attempt(small.numbers, RIGHT):
        return None
    results = {}
    for position, fit in enumerate(fits):
        # A variant may hold this input's sizes or options, so the same one is sought among those of the small call.
        fault, variant = fit.hypotheses[0]
        again = variants(fault).get(variant.identity)
        if again and not again.symptom and (numbers := small.attempt(small.numbers, again)):
            results[position] = {path: numbers[path] for path in fit.paths}
    return Trial(small, results)


def _small_calls(reference: Reference) -> Iterator[Reference]:
    """Causes coincide by a size, by an option's value or by tame numbers, so each of those is changed in turn."""
    generator = torch.Generator().manual_seed(0)
    cut = _cut(reference)
    other_options = {
        name: 0.7 * value if isinstance(value, float) else value for name, value in reference.params.items()
    }
    calls: list[tuple[Tensors, Params, float]] = [(cut, reference.params, 1), (cut, other_options, 1)]
    calls += [(reference.inputs, reference.params, 1), (cut, reference.params, 8)]
    for inputs, params, spread in calls:
        if sum(tensor.numel() for tensor in inputs.values()) <= _MOST_ELEMENTS:
            arrays = {name: _redrawn(reference, name, tensor, spread, generator) for name, tensor in inputs.items()}
            if small := reference.on_other_call(arrays, params):
                yield small


def _cut(reference: Reference) -> Tensors:
    """The inputs with another number of rows, and no long axis."""
    layout, cut = reference.call.layout, {}
    for name, tensor in reference.inputs.items():
        for axis, size in enumerate(tensor.shape):
            if axis == reference.row_axes.get(name):
                tensor = tensor.index_select(axis, torch.arange(5 if size == 3 else 3) % size)
            elif size > _LONGEST_AXIS:
                tensor = tensor.narrow(axis, 0, _SHORTENED_AXIS)
        ids = reference.holding(Content.CLASS_IDS) if reference.built_in else reference.named(Kind.INTEGER)
        if name in ids and (layout.classes > _LONGEST_AXIS or int(tensor.max()) >= _SHORTENED_AXIS):
            tensor = tensor.where((tensor < 0) | (tensor == reference.ignored_id), tensor % _SHORTENED_AXIS)
        cut[name] = tensor
    return cut


def _redrawn(reference: Reference, name: str, tensor: Tensor, spread: float, generator: torch.Generator) -> Any:
    """Other numbers of the same kind, short enough to type."""
    role = reference.call.roles[name]
    if not tensor.is_floating_point() or role.kind is Kind.KEY or role.content in (Content.SIGNS, Content.MASK):
        return to_numpy(tensor.contiguous())
    shape = (*tensor.shape[:-1], 1) if role.content is Content.BOXES else tensor.shape
    tensor = tensor.nan_to_num(0, 30, -30) * (0.5 + torch.rand(shape, generator=generator) / 2)
    if role.kind is Kind.PREDICTION and not role.domain:
        tensor = tensor * spread
    if role.content is Content.DISTRIBUTION:
        tensor = tensor / tensor.sum(reference.class_axis(name), keepdim=True)
    elif role.content is Content.LOG_DISTRIBUTION:
        tensor = tensor.log_softmax(reference.class_axis(name))
    return np.asarray(np.round(to_numpy(tensor.nan_to_num(0).contiguous()), 3))
