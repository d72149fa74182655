"""What a network is evaluated and trained on: one loss, or the weighted sum of several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from lossd.limits import Cost, Limits, checkpoint
from lossd.networks.loss_choice import LossChoice, Losses, WeightedLoss
from lossd.networks.operators import Spec
from lossd.networks.output_choice import Fields
from lossd.networks.stored import Structure
from lossd.networks.terms import LossOptions, LossResult, ObjectiveTerm, Targets, make_term, set_loss
from lossd.spec import InputWarning
from lossd_client.errors import InvalidError


@dataclass(frozen=True)
class Objective:
    terms: Sequence[ObjectiveTerm]
    weights: Sequence[float] | None  # None for a single loss that was not given as a list

    @classmethod
    def of(cls, structure: Structure, asked: Losses | None, limits: Limits) -> "Objective":
        """From the network's own loss and the request's, which replaces it or, having no name, amends it."""
        own = structure.loss
        if isinstance(own, list) and not isinstance(asked, list):
            if asked and not asked.name:
                problem = "the network's loss is a list, so amend it with a list of the same length, or name a loss"
                raise InvalidError(problem, "loss", "param")
            asked, own = asked or own, None
        if not isinstance(asked, list):
            assert not isinstance(own, list)
            return cls([make_term(structure, _amended(own, asked or LossChoice()), Fields(), limits)], None)

        terms, weights = [], []
        for place, entry in enumerate(asked):
            base = (own[place] if len(own) == len(asked) else None) if isinstance(own, list) else own
            at = Fields(f"loss.{place}", f"targets.{place}")
            terms.append(make_term(structure, _amended(base, entry), at, limits))
            if terms[-1].unreduced:
                raise InvalidError(f"{at.loss} is added to others, so use mean or sum", f"{at.loss}.params", "param")
            inherits = not entry.name and "weight" not in entry.model_fields_set
            weights.append(base.weight if inherits and isinstance(base, WeightedLoss) else entry.weight)
        return cls(terms, weights)

    @property
    def outputs(self) -> list[str]:
        """The values of the network that it reads."""
        return list(dict.fromkeys(name for term in self.terms for name in term.outputs))

    def targets_by_term(self, given: Targets | Sequence[Targets]) -> list[Targets]:
        listed, count = not isinstance(given, Mapping), len(self.terms)
        entries = [given] if isinstance(given, Mapping) else list(given)
        complete = len(entries) <= count and all(term.name is None for term in self.terms[len(entries) :])
        if given and (listed != (self.weights is not None) or not complete):
            due = "an object, as there is one loss" if self.weights is None else f"a list of {count}, one for each loss"
            raise InvalidError(f"targets should be {due}", "targets", "input")
        entries += [{}] * (count - len(entries))
        return [{name: tensor for name, tensor in each.items() if tensor is not None} for each in entries]

    def price(self, outputs: Mapping[str, Spec], targets: Sequence[Targets], options: LossOptions) -> Cost:
        parts = zip(self.terms, targets, self._options_by_term(options), strict=True)
        return sum((term.price(outputs, given, own_options) for term, given, own_options in parts), Cost())

    def compute(self, outputs: Mapping[str, Tensor], targets: Sequence[Targets], options: LossOptions) -> LossResult:
        results = []
        for term, own_targets, own_options in zip(self.terms, targets, self._options_by_term(options), strict=True):
            checkpoint()
            results.append(term.compute(outputs, own_targets, own_options))
        return results[0] if self.weights is None else self._sum(results, self.weights)

    def _options_by_term(self, options: LossOptions) -> list[LossOptions]:
        """A term's weight is its upstream gradient."""
        if self.weights is None:
            return [options]
        if options.row_totals:
            raise InvalidError("row_totals needs a single loss, not a list", "row_totals", "param")
        upstream = options.scalar_upstream()
        factors = [upstream * weight if options.grad else 1 for weight in self.weights]
        return [replace(options, grad_outputs=None if each == 1 else {"loss": np.array(each)}) for each in factors]

    def _sum(self, results: Sequence[LossResult], weights: Sequence[float]) -> LossResult:
        total = LossResult({"outputs": {}, "metrics": {}, "terms": []}, [])
        for place, (term, result, weight) in enumerate(zip(self.terms, results, weights, strict=True)):
            loss = result.reply["outputs"]["loss"]
            if loss.size != 1:
                raise InvalidError(
                    f"loss.{place} gives {loss.size} values, but a sum needs one", f"loss.{place}", "param"
                )
            entry = {"name": term.name, "output": term.outputs[0], "weight": weight, "loss": float(loss.ravel()[0])}
            total.reply["terms"].append(
                entry | {key: result.reply[key] for key in ("totals", "metrics") if key in result.reply}
            )
            total.upstream = [*total.upstream, *result.upstream]
            total.warnings += [InputWarning(each.code, f"loss.{place}: {each.message}") for each in result.warnings]
        value = sum(entry["weight"] * entry["loss"] for entry in total.reply["terms"])
        set_loss(
            total,
            np.array(value),
            max((each.reply["outputs"]["loss"].dtype for each in results), key=lambda dtype: dtype.itemsize),
        )
        return total


def _amended(own: LossChoice | None, asked: LossChoice) -> LossChoice:
    own = own or LossChoice()
    name = asked.name or own.name
    output = asked.output or (own.output if isinstance(own.output, str) or name == own.name else None)
    return LossChoice(name=name, output=output, params=asked.params if asked.name else own.params | asked.params)
