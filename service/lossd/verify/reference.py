"""A call held in float64, which gives the right numbers and those of any variant."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from lossd.devices import CPU, to_torch
from lossd.engine.call import Call, bind
from lossd.limits import Limits, checkpoint
from lossd.numerics.backward import gradients
from lossd.numerics.hessian import hessian_diagonal
from lossd.spec import Content, Kind, Option, Params, Terms
from lossd.spec.declaration import LOSSES, Loss
from lossd.verify.edits.replaying import Memo
from lossd.verify.edits.steps import Edit, PendingStep, Step
from lossd.verify.edits.tracing import FATAL, Trace, record
from lossd.verify.printing import Printing
from lossd.verify.variants import RIGHT, Numbers, Tensors, Variant
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array

__all__ = ["RIGHT", "Numbers", "Precisions", "Reference", "Tensors", "Variant"]

Precisions: TypeAlias = Mapping[str, np.dtype[Any]]  # by dotted path
Result = TypeVar("Result")

_BACKWARD_PASSES, _HESSIAN_PASSES = 1.5, 10  # as multiples of a forward pass
_PASS_WORK, _TERM_WORK = 2e6, 30  # for a pass, beside that of its steps; and for each term that is changed


class Reference:
    """The call whose result is being judged. `precisions` names the numbers to judge, with the type each claims."""

    def __init__(self, call: Call, precisions: Precisions, limits: Limits) -> None:
        self.call, self.precisions, self.limits = call, precisions, limits
        self.loss, self.params, self.main = call.loss, call.params, call.loss.outputs[0]
        self.prediction = call.loss.prediction
        self.inputs = {name: self.widened(array) for name, array in call.inputs.items()}
        self.upstream = {name: self.widened(array) for name, array in call.grad_outputs.items()}
        self.differentiates = bool(call.grad or call.hessian)
        self.printing = Printing()
        self.built_in = call.loss in LOSSES.values() or not call.loss.plain
        self._passes, self._other_work, self._memo = 0.0, 0.0, Memo()
        self._latest: tuple[tuple[object, ...], Tensors, Terms] | None = None

    def widened(self, array: Array) -> Tensor:
        tensor = to_torch(array, self.call.device)
        return tensor.double() if tensor.is_floating_point() else tensor

    def named(self, *kinds: Kind) -> list[str]:
        """The inputs given that are of these kinds, in the order declared."""
        return [name for name, role in self.call.roles.items() if role.kind in kinds]

    def holding(self, *contents: Content) -> list[str]:
        return [name for name, role in self.call.roles.items() if role.content in contents]

    @property
    def floats(self) -> list[str]:
        return self.named(Kind.PREDICTION, Kind.TARGET, Kind.CONSTANT)

    @property
    def claimed(self) -> np.dtype[Any]:
        return next(iter(self.precisions.values()))

    @property
    def ignored_id(self) -> int | None:
        ignored: int | None = self.loss.option(Option.IGNORE_INDEX, self.params)
        return ignored

    @property
    def empty(self) -> bool:
        return not self.right.values.numel() or not all(tensor.numel() for tensor in self.inputs.values())

    @property
    def row_axes(self) -> Mapping[str, int]:
        """Of the inputs that have rows. In a user's function, those are the ones as long as the prediction."""
        if self.built_in:
            return self.call.layout.row_axes
        rows = self.inputs[self.prediction].shape[:1]
        return {name: 0 for name, tensor in self.inputs.items() if rows and tensor.shape[:1] == rows}

    def class_axis(self, name: str) -> int:
        """Where an input has its classes or features: as declared, or else last."""
        return self.call.layout.class_axes.get(name, self.inputs[name].ndim - 1)

    def scored_ids(self, name: str) -> Tensor:
        """Class ids, lined up with the positions that are scored against them."""
        ids = self.inputs[name]
        shifted = self.call.roles[name].shifted
        return torch.nn.functional.pad(ids[..., 1:], (0, 1), value=self.ignored_id) if shifted else ids

    @cached_property
    def right(self) -> Terms:
        return self.terms(RIGHT)

    @cached_property
    def trace(self) -> Trace[Terms]:
        with torch.no_grad():
            return record(self.loss.terms, self.inputs, self.params)

    @property
    def work(self) -> float:
        """Done so far, on the scale of `Cost`."""
        return self._passes * self.trace.work + self._other_work + self._memo.work

    def results_of(self, steps: tuple[Step, ...]) -> list[Tensor]:
        results: list[Tensor] = []

        def keep(operation: PendingStep) -> Tensor:
            results.append(operation.run())
            return results[-1]

        if steps:
            self.terms(Variant(edits=(Edit(steps, keep),)))
        return results

    def rebound(self, loss: Loss, inputs: Mapping[str, Array], params: Params, **rest: Any) -> Call | None:
        """Another call, or None if the engine would refuse it: torch must never see such a call."""
        document = {"inputs": dict(inputs), "params": dict(params), **rest}
        try:
            return bind(loss, document, self.limits, str(self.call.device))
        except InvalidError:
            return None

    def accepts(self, params: Params) -> bool:
        """A user's function checks its own options."""
        return not self.built_in or bool(self.rebound(self.loss, self.call.inputs, {**self.params, **params}))

    def on_other_call(self, inputs: Mapping[str, Array], params: Params) -> "Reference | None":
        call = self.rebound(self.loss, inputs, params, grad=list(self.call.grad), hessian=list(self.call.hessian))
        return Reference(call, self.precisions, self.limits) if call else None

    def on_cpu(self) -> "Reference":
        """An edited formula may index out of bounds, which on a GPU would spoil the whole process."""
        if self.call.device == CPU:
            return self
        moved = Reference(replace(self.call, device=CPU), self.precisions, self.limits)
        sections = (self.printing.candidate, self.printing.inputs)
        moved.printing = Printing(*({key: half.cpu() for key, half in each.items()} for each in sections))
        return moved

    @staticmethod
    def attempt(function: Callable[..., Result], *arguments: Any) -> Result | None:
        """None if it raises: a program with such a fault would have given no numbers."""
        try:
            return function(*arguments)
        except FATAL:
            raise
        except Exception:  # a plug-in or a user's function may raise anything
            return None

    def terms(self, variant: Variant) -> Terms:
        with torch.no_grad():
            return self._forward(variant, None)[1]

    def outputs(self, variant: Variant) -> Numbers:
        return self._judged("outputs", self._reduced(variant, self.terms(variant)))

    def numbers(self, variant: Variant, inputs: Tensors | None = None) -> Numbers:
        with torch.set_grad_enabled(bool(self.call.grad)):
            leaves, terms = self._forward(variant, inputs)
            outputs = self._reduced(variant, terms)
        grads = self._gradients(variant, leaves, terms, outputs) if self.call.grad else {}
        hessians = {name: self._hessian(variant, inputs or self.inputs, name) for name in self.call.hessian}
        return self._judged("outputs", outputs) | self._judged("grads", grads) | self._judged("hessians", hessians)

    def _forward(self, variant: Variant, inputs: Tensors | None) -> tuple[Tensors, Terms]:
        checkpoint()
        key = (*variant.forward, torch.is_grad_enabled())
        if inputs is None and self._latest and self._latest[0] == key:
            _, leaves, terms = self._latest
        else:
            leaves = self._as_leaves(inputs) if inputs else self._leaves
            terms = self._formula(variant, leaves, None if inputs else self._memo)
            if inputs is None:
                self._latest = key, leaves, terms
        return leaves, self._changed(variant, terms, leaves)

    @cached_property
    def _leaves(self) -> Tensors:
        return self._as_leaves(self.inputs)

    def _as_leaves(self, inputs: Tensors) -> Tensors:
        return inputs | {name: inputs[name].detach().requires_grad_() for name in self.call.grad}

    def _formula(self, variant: Variant, inputs: Tensors, memo: Memo | None = None) -> Terms:
        self._passes += not (variant.edits and memo)
        self._other_work += _PASS_WORK
        for change in variant.on_inputs:
            inputs = change(inputs)
        params = {**self.params, **variant.params}
        if variant.edits:
            return self.trace.replay(variant.edits, inputs, params, memo)
        return (variant.formula or self.loss.terms)(inputs, params)

    def _changed(self, variant: Variant, terms: Terms, inputs: Tensors) -> Terms:
        for change in variant.on_terms:
            self._other_work += _PASS_WORK + _TERM_WORK * terms.values.numel()
            terms = change(terms, inputs)
        return terms

    def _reduced(self, variant: Variant, terms: Terms) -> Tensors:
        main = terms.reduced()
        rescaled = main if (variant.factor, variant.offset) == (1, 0) else main * variant.factor + variant.offset
        return {self.main: rescaled, **(terms.extras or {})}

    def _with_upstreams(self, variant: Variant, terms: Terms, outputs: Tensors) -> list[tuple[Tensor, Tensor | None]]:
        given = self.upstream or {self.main: torch.ones((), dtype=torch.float64, device=self.call.device)}
        for change in variant.on_upstream:
            given = {name: change(upstream, terms) for name, upstream in given.items()}
        return [(outputs[name], upstream.expand(outputs[name].shape)) for name, upstream in given.items()]

    def _gradients(self, variant: Variant, leaves: Tensors, terms: Terms, outputs: Tensors) -> Tensors:
        self._passes += _BACKWARD_PASSES
        self._other_work += _PASS_WORK
        wanted = {name: leaves[name] for name in self.call.grad}
        grads = gradients(self._with_upstreams(variant, terms, outputs), wanted, retain_graph=True)
        for change in variant.on_grads:
            grads = change(grads)
        return grads

    def _hessian(self, variant: Variant, inputs: Tensors, name: str) -> Tensor:
        def outputs(leaf: Tensor) -> list[tuple[Tensor, Tensor | None]]:
            leaves = inputs | {name: leaf}
            terms = self._changed(variant, self._formula(variant, leaves), leaves)
            return self._with_upstreams(variant, terms, self._reduced(variant, terms))

        self._passes += _HESSIAN_PASSES
        logits = self.call.roles[name].content is Content.LOGITS
        return hessian_diagonal(outputs, inputs[name], self.call.layout.class_axes.get(name) if logits else None)

    def _judged(self, section: str, tensors: Tensors) -> Numbers:
        paths = {f"{section}.{name}": tensor for name, tensor in tensors.items()}
        return {path: tensor.detach().double() for path, tensor in paths.items() if path in self.precisions}
