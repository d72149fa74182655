"""A call held in float64, and the variants of it that faults describe."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from lossd.devices import to_torch
from lossd.engine.call import Call, bind
from lossd.limits import Limits, checkpoint
from lossd.numerics.hessian import hessian_diagonal
from lossd.spec import Content, Kind, Option, Params, Role, Terms
from lossd.spec.declaration import Loss
from lossd.verify.printing import Printing
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array

Tensors: TypeAlias = dict[str, Tensor]
Numbers: TypeAlias = dict[str, Tensor]  # float64, by dotted path: `outputs.loss`, `grads.input`
Precisions: TypeAlias = Mapping[str, np.dtype[Any]]  # by dotted path
Formula: TypeAlias = Callable[[Tensors, Params], Terms]

_LOGIT_FAMILIES = {
    "cross_entropy",
    "binary_cross_entropy_with_logits",
    "soft_margin_loss",
    "softmax",
    "log_softmax",
}
# The options by which frameworks say that the prediction holds logits rather than probabilities.
LOGIT_SWITCHES = ("from_logits", "with_logits", "use_softmax")


@dataclass(frozen=True)
class Variant:
    """A change to how a loss is computed. The fields are its stages, in order; adding two applies both."""

    detail: str = ""
    feeds: tuple[Callable[[Tensors], Tensors], ...] = ()
    params: Params = field(default_factory=dict)
    formula: Formula | None = None
    edits: tuple[Callable[[Terms, Tensors], Terms], ...] = ()
    upstreams: tuple[Callable[[Tensor, Terms], Tensor], ...] = ()
    regrades: tuple[Callable[[Tensors], Tensors], ...] = ()
    # One of the less usual members of a sweep. It needs more evidence, and has no say in what is undetectable.
    rare: bool = False
    # The type that its results are accurate to, where that is not the claimed one.
    precision: np.dtype[Any] | None = None
    # For a fault that cannot be reproduced digit by digit: whether the candidate and the right numbers bear its mark.
    telltale: Callable[[Numbers, Numbers], bool] | None = None

    def __add__(self, other: "Variant") -> "Variant":
        return Variant(
            feeds=self.feeds + other.feeds,
            params={**self.params, **other.params},
            formula=self.formula or other.formula,
            edits=self.edits + other.edits,
            upstreams=self.upstreams + other.upstreams,
            regrades=self.regrades + other.regrades,
            rare=self.rare or other.rare,
            precision=self.precision or other.precision,
        )

    @property
    def front(self) -> tuple[object, ...]:
        """What decides the formula's result. Variants with equal fronts share one forward pass."""
        return self.feeds, self.params, self.formula


RIGHT = Variant()


class Reference:
    """The call whose result is being judged. `precisions` names the numbers to judge, with the type each claims."""

    def __init__(self, call: Call, precisions: Precisions, limits: Limits) -> None:
        self.call, self.precisions, self.limits = call, precisions, limits
        self.loss, self.params, self.main = call.loss, call.params, call.loss.outputs[0]
        self.inputs = {name: self.widened(array) for name, array in call.inputs.items()}
        self.upstream = {name: self.widened(array) for name, array in call.grad_outputs.items()}
        self.printing = Printing()
        self.passes = 0  # forward and backward, so far
        self._latest: tuple[tuple[object, ...], Tensors, Terms] | None = None

    def widened(self, array: Array) -> Tensor:
        tensor = to_torch(array, self.call.device)
        return tensor.double() if tensor.is_floating_point() else tensor

    @cached_property
    def family(self) -> str:
        """The plain name of what this call computes."""
        family = family_of(self.loss)
        logits = next((self.params[name] for name in LOGIT_SWITCHES if name in self.params), None)
        if logits is not None and family.startswith("binary_cross_entropy"):
            return "binary_cross_entropy_with_logits" if logits else "binary_cross_entropy"
        return "cross_entropy_of_probabilities" if family == "cross_entropy" and logits is False else family

    @cached_property
    def takes_logits(self) -> bool:
        return means_logits(self.family, self.call.roles[self.prediction])

    def named(self, *kinds: Kind) -> list[str]:
        """The inputs given that are of these kinds, in the order declared."""
        return [name for name, role in self.call.roles.items() if role.kind in kinds]

    @cached_property
    def prediction(self) -> str:
        return self.named(Kind.PREDICTION)[0]

    @cached_property
    def target(self) -> str | None:
        return next(iter(self.named(Kind.TARGET, Kind.INTEGER) + self.named(Kind.CONSTANT)), None)

    def class_axis(self, name: str) -> int:
        """Where an input has its classes or features: as declared, or else last."""
        axes = self.call.layout.axes[name]
        return axes.index("C") if "C" in axes else len(axes) - 1

    @cached_property
    def ignored_id(self) -> int | None:
        return self.loss.option(Option.IGNORE_INDEX, self.params)

    @cached_property
    def right(self) -> Terms:
        return self.terms(RIGHT)

    def formula(self, inputs: Tensors, params: Params) -> Terms:
        return terms_of(self.loss, inputs, params)

    def rebound(self, loss: Loss, inputs: Mapping[str, Array], params: Params) -> Call | None:
        """Another call on this data, or None if the engine would refuse it: torch must never see such a call."""
        try:
            return bind(loss, {"inputs": dict(inputs), "params": dict(params)}, self.limits, str(self.call.device))
        except InvalidError:
            return None

    def terms(self, variant: Variant, inputs: Tensors | None = None) -> Terms:
        return self._forward(variant, inputs)[1]

    def outputs(self, variant: Variant) -> Numbers:
        return self._judged("outputs", self._reduced(self.terms(variant)))

    def numbers(self, variant: Variant, inputs: Tensors | None = None) -> Numbers:
        leaves, terms = self._forward(variant, inputs)
        outputs = self._reduced(terms)
        grads = self._backward(variant, leaves, terms, outputs) if self.call.grad else {}
        hessians = {name: self._hessian(variant, inputs or self.inputs, name) for name in self.call.hessian}
        return self._judged("outputs", outputs) | self._judged("grads", grads) | self._judged("hessians", hessians)

    def upstreams(self, variant: Variant, terms: Terms) -> Tensors:
        given = self.upstream or {self.main: torch.ones((), dtype=torch.float64, device=self.call.device)}
        for change in variant.upstreams:
            given = {name: change(upstream, terms) for name, upstream in given.items()}
        return given

    def _forward(self, variant: Variant, inputs: Tensors | None) -> tuple[Tensors, Terms]:
        checkpoint()
        with torch.set_grad_enabled(bool(self.call.grad)):
            if inputs is None and self._latest and self._latest[0] == variant.front:
                _, leaves, terms = self._latest
            else:
                self.passes += 1
                given = inputs or self.inputs
                leaves = given | {name: given[name].detach().requires_grad_() for name in self.call.grad}
                terms = self._unedited(variant, leaves)
                if inputs is None:
                    self._latest = variant.front, leaves, terms
            for edit in variant.edits:
                terms = edit(terms, leaves)
        return leaves, terms

    def _unedited(self, variant: Variant, inputs: Tensors) -> Terms:
        for feed in variant.feeds:
            inputs = feed(inputs)
        return (variant.formula or self.formula)(inputs, {**self.params, **variant.params})

    def _hessian(self, variant: Variant, inputs: Tensors, name: str) -> Tensor:
        def outputs(leaf: Tensor) -> list[tuple[Tensor, Tensor | None]]:
            terms = self._unedited(variant, inputs | {name: leaf})
            for edit in variant.edits:
                terms = edit(terms, inputs | {name: leaf})
            reduced = self._reduced(terms)
            return [(reduced[output], upstream) for output, upstream in self.upstreams(variant, terms).items()]

        logits = self.call.roles[name].content is Content.LOGITS
        return hessian_diagonal(outputs, inputs[name], self.call.layout.class_axes.get(name) if logits else None)

    def _reduced(self, terms: Terms) -> Tensors:
        with torch.enable_grad():
            return {self.main: reduce(terms), **(terms.extras or {})}

    def _backward(self, variant: Variant, leaves: Tensors, terms: Terms, outputs: Tensors) -> Tensors:
        self.passes += 1
        wanted = [leaves[name] for name in self.call.grad]
        upstreams = {name: up for name, up in self.upstreams(variant, terms).items() if outputs[name].requires_grad}
        if upstreams:
            with torch.enable_grad():  # handing autograd the upstream tensors instead would make it import sympy
                totals = [(outputs[name] * up.expand(outputs[name].shape)).sum() for name, up in upstreams.items()]
            found = torch.autograd.grad(totals, wanted, retain_graph=True, materialize_grads=True)
        else:
            found = tuple(torch.zeros_like(leaf) for leaf in wanted)
        grads = dict(zip(self.call.grad, found, strict=True))
        for regrade in variant.regrades:
            grads = regrade(grads)
        return grads

    def _judged(self, section: str, tensors: Tensors) -> Numbers:
        paths = {f"{section}.{name}": tensor for name, tensor in tensors.items()}
        return {path: tensor.detach().double() for path, tensor in paths.items() if path in self.precisions}


def family_of(loss: Loss) -> str:
    """A loss that mines its own pairs from labelled embeddings has little in common with its plain namesake."""
    return loss.like if loss.like and "embeddings" not in loss.inputs else loss.name


def means_logits(family: str, role: Role) -> bool:
    return family in _LOGIT_FAMILIES or any(word in role.description.lower() for word in ("score", "logit"))


def terms_of(loss: Loss, inputs: Tensors, params: Params) -> Terms:
    result = loss.function(**inputs, **params)
    return result if isinstance(result, Terms) else Terms(result)


def addends(terms: Terms) -> Tensor:
    """What the reduction adds up."""
    return terms.summands if terms.reduction == "mean" and terms.summands is not None else terms.values


def divisor(terms: Terms) -> Tensor:
    """What the reduction divides by."""
    if terms.reduction == "mean" and terms.weights is not None:
        return terms.weights.sum(dtype=torch.float64)
    count = terms.values.numel() if terms.reduction == "mean" else 1
    return torch.tensor(count, dtype=torch.float64, device=terms.values.device)


def reduce(terms: Terms) -> Tensor:
    if terms.reduction == "none":
        return terms.values
    weight = divisor(terms)
    return addends(terms).sum(dtype=torch.float64) / weight if weight else weight.new_tensor(terms.empty_mean)
