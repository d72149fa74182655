"""The part of a network in which a cause is sought, in the form that the search takes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lossd.networks.execution.plan import PlannedNode
from lossd.verify.networks.graph_runner import Application, GraphRunner, Values, first_output
from lossd.verify.networks.outline import Outline
from lossd.verify.networks.request import Claim
from lossd.verify.networks.tolerance import Judge, LayerFinding, working_type
from lossd.verify.printing import Printing
from lossd.verify.reference import Precisions, Reference
from lossd.verify.tolerance import Expected
from lossd.verify.variants import RIGHT, Numbers, Variant

_WORST, _OTHERS = 256, 768  # elements of a tensor that the search looks at
_VARIANT_WORK = 4e6  # besides that of its steps


class Segment:
    """The steps from the given values before a wrong one up to it. A variant's `params` are changes to those steps.

    The search sees a sample of each tensor. What it finds is then held to the whole.
    """

    built_in, empty, differentiates, main = True, False, False, ""
    attempt = staticmethod(Reference.attempt)

    def __init__(
        self,
        runner: GraphRunner,
        judge: Judge,
        outline: Outline,
        findings: Sequence[LayerFinding],
        spare: Mapping[str, Tensor],
    ) -> None:
        """`spare` holds the candidate's tensors that stand for none of the network's values."""
        self.runner, self.judge, self.outline, self.spare, self.data = runner, judge, outline, spare, runner.data
        self.findings = {finding.claim.path: finding for finding in findings}
        self.target = findings[0].claim
        self.claims = [self.target]  # that a cause has to reproduce
        self.dtype, self.work = working_type(finding.precision for finding in findings), 0.0
        if findings[0].ok and findings[0].want is not None:  # so slight a fault would drown in the type's own rounding
            self.dtype = findings[0].want.dtype
        self.precisions = {path: finding.precision for path, finding in self.findings.items()}
        self._places = {path: _places(finding) for path, finding in self.findings.items()}
        claims = {path: finding.claim for path, finding in self.findings.items()}
        self.got = self._sampled({path: claim.got for path, claim in claims.items()})
        self.printing = Printing(self._sampled({path: claim.printed for path, claim in claims.items()}))
        # A tensor of another shape has no sample. To the search it is then one of another length.
        other_shape = dict.fromkeys(claims, torch.ones(0, dtype=torch.float64))
        want = other_shape | self._sampled({path: finding.want for path, finding in self.findings.items()})
        allowed = other_shape | self._sampled({path: finding.allowed for path, finding in self.findings.items()})
        self.expected = Expected(want, allowed)
        self._judged: dict[Variant, dict[Claim, LayerFinding]] = {}

    @cached_property
    def steps(self) -> list[PlannedNode]:
        return self.runner.steps_to([self.target.value], self.dtype)

    @cached_property
    def right(self) -> Values:
        """Every value in the segment, as it should be."""
        values = Values(self.runner, self.dtype)
        with torch.no_grad():
            for step in self.steps:
                results = Application(step, values).apply()
                values.update((name, tensor) for name, tensor in results.items() if self._flows(name))
        return values

    @cached_property
    def layers(self) -> list[PlannedNode]:
        """The steps that a port can get wrong by themselves."""
        return [step for step in self.steps if self._is_layer(step)]

    @property
    def pass_work(self) -> float:
        return _VARIANT_WORK + sum(step.work for step in self.steps)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.runner.specs[name].shape

    def float_operands(self, step: PlannedNode, *, data: bool) -> dict[int, str]:
        named = ((place, name) for place, name in enumerate(step.node.inputs) if name and name in step.inputs)
        floats = ((place, name) for place, name in named if self.runner.specs[name].dtype.is_floating_point)
        return {place: name for place, name in floats if (name in self.data) == data}

    def on_cpu(self) -> Self:
        return self

    def outputs(self, variant: Variant) -> Numbers:
        return self.numbers(variant)

    def numbers(self, variant: Variant) -> Numbers:
        """Only the steps after a change are run again."""
        changed = _Changed(self.right)
        try:
            with torch.no_grad():
                self._rerun(variant.params, changed)
        finally:
            self.work += _VARIANT_WORK + changed.work
        return self._sampled({self.target.path: changed[self.target.value]})

    def allowances(self, variant: Variant, numbers: Numbers, precisions: Precisions) -> Numbers:
        """All that it is off by, for a variant that reproduces the whole of every tensor, and else next to nothing."""
        share = 2.0 * self.reproduces(variant)
        return {path: ((numbers[path] - self.got[path]).abs() * share).nan_to_num(1) + 1e-300 for path in precisions}

    def reproduces(self, variant: Variant) -> bool:
        if variant not in self._judged:
            self.work += 4 * self.pass_work
            claims = [self._as_seen(claim, variant) for claim in self.claims]
            self._judged[variant] = self.attempt(self.judge.findings, claims, variant.params) or {}
        return bool(self._judged[variant]) and all(finding.ok for finding in self._judged[variant].values())

    def _is_layer(self, step: PlannedNode) -> bool:
        return first_output(step) in self.data and step.outputs[first_output(step)].dtype.is_floating_point

    def _as_seen(self, claim: Claim, variant: Variant) -> Claim:
        return replace(claim, precision=variant.precision) if variant.precision else claim

    def _rerun(self, changes: Mapping[str, Any], values: Values) -> None:
        for step in self.steps:
            change = changes.get(first_output(step))
            if change or not values.keys().isdisjoint(step.inputs):
                for name, tensor in Application(step, values).apply(change).items():
                    if self._flows(name) and not (change and _is_same(tensor, self.right[name])):
                        values[name] = tensor

    def _flows(self, name: str) -> bool:
        return name == self.target.value or name not in self.runner.forced

    def _sampled(self, tensors: Mapping[str, Tensor | None]) -> Numbers:
        return {
            path: tensor.detach().reshape(-1)[self._places[path]].double()
            for path, tensor in tensors.items()
            if tensor is not None and tensor.shape == self.findings[path].claim.got.shape
        }


class BackwardSegment(Segment):
    """The whole network, for gradients that are wrong though its values are right.

    `findings` begin with the wrong gradient that the backward pass reaches first.
    """

    differentiates = True

    @cached_property
    def steps(self) -> list[PlannedNode]:
        return self.runner.steps_to([name for name, _ in self.runner.upstream], self.dtype, from_forced=False)

    @cached_property
    def layers(self) -> list[PlannedNode]:
        """Only a step between a wrong gradient and the outputs can be at fault."""
        reached, found = {self.target.value}, []
        for step in self.steps:
            if not reached.isdisjoint(step.inputs):
                reached.update(step.outputs)
                found.append(step)
        return [step for step in found if self._is_layer(step)]

    @property
    def pass_work(self) -> float:
        return 3 * super().pass_work

    @cached_property
    def _right_numbers(self) -> Numbers:
        return self._gradients(RIGHT)

    def numbers(self, variant: Variant) -> Numbers:
        return self._gradients(variant) if variant.params else self._right_numbers

    def _gradients(self, variant: Variant) -> Numbers:
        self.work += self.pass_work
        paths = {finding.claim.key: path for path, finding in self.findings.items()}
        return self._sampled(
            {paths[key]: grad for key, grad in self.runner.run(paths, self.dtype, None, variant.params)}
        )

    def _flows(self, name: str) -> bool:
        return True


class _Changed(Values):
    """The values that a variant has changed. All others are the right ones."""

    def __init__(self, right: Values) -> None:
        super().__init__(right.runner, right.dtype)
        self._right = right

    def __missing__(self, name: str) -> Tensor:
        return self._right[name]


def _is_same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.equal(one, other)


def _places(finding: LayerFinding) -> Tensor:
    """The worst elements, and others from all over."""
    got, want, allowed = finding.claim.got, finding.want, finding.allowed
    if got.numel() <= _WORST + _OTHERS:
        return torch.arange(got.numel())
    places = np.arange(_OTHERS) * 2654435761 % got.numel()
    if want is not None and allowed is not None and want.shape == got.shape:
        excess = (got.to(want.dtype) - want).abs_().div_(allowed).reshape(-1).numpy()
        # The worst of each stretch takes one pass to find, and they are not all in one corner.
        length = len(excess) // _WORST
        worst = excess[: _WORST * length].reshape(_WORST, length).argmax(1) + length * np.arange(_WORST)
        places = np.concatenate([places, worst, [excess.argmax()]])
    return torch.from_numpy(np.unique(places))
