"""What calls give back, and the merging of batches' results."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import REPLY_SECTIONS, read_tensor, values

_MOST_ELEMENTS_SHOWN = 6


class _ShortRepr:
    """Leaves out empty fields, and shows a large array by its type and shape."""

    def __repr__(self: Any) -> str:
        shown = {each.name: _short(getattr(self, each.name)) for each in fields(self)}
        listed = ", ".join(f"{name}={text}" for name, text in shown.items() if text not in ("{}", "[]", "None"))
        return f"{type(self).__name__}({listed})"


def _short(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name!r}: {_short(each)}" for name, each in value.items()) + "}"
    if isinstance(value, np.ndarray):
        small = value.size <= _MOST_ELEMENTS_SHOWN and value.ndim < 2
        return f"{value.dtype}({value!s})" if small else f"<{value.dtype} array of shape {value.shape}>"
    return repr(value)


class _NoLossError(InvalidError, AttributeError):
    """Also an AttributeError, so that `hasattr` and debuggers pass over it."""


@dataclass(frozen=True, repr=False)
class Result(_ShortRepr):
    outputs: dict[str, Array]
    grads: dict[str, Array]
    totals: dict[str, float] | None  # `sum` and `weight`; None where rows interact
    warnings: list[dict[str, str]]  # each has a `code` and a `message`
    device: str
    hessians: dict[str, Array] = field(default_factory=dict, kw_only=True)  # diagonals, in their inputs' shapes

    @property
    def main_output(self) -> str:
        return next(name for name in ("loss", "output", *self.outputs) if name in self.outputs)

    @property
    def loss(self) -> Any:
        """The main output: a numpy scalar if it was reduced, else an array."""
        return self.outputs[self.main_output][()]

    @classmethod
    def _of(cls, reply: Document, **more: Any) -> Self:
        outputs, grads, hessians = (
            {name: np.asarray(values(read_tensor(tensor, name))) for name, tensor in reply.get(section, {}).items()}
            for section in REPLY_SECTIONS
        )
        return cls(
            outputs, grads, _totals(reply), reply.get("warnings", []), reply["device"], hessians=hessians, **more
        )


@dataclass(frozen=True)
class Term:
    """One entry in a network's list of losses."""

    name: str
    output: str
    weight: float
    loss: float  # before it is weighted
    totals: dict[str, float] | None
    metrics: dict[str, float]


@dataclass(frozen=True, repr=False)
class NetworkResult(Result):
    version: int
    metrics: dict[str, float]  # `accuracy`, from `evaluate` with class labels
    terms: list[Term] = field(default_factory=list)
    runtime: str = "graph"  # or `onnxruntime`

    @property
    def loss(self) -> Any:
        if "loss" not in self.outputs:
            raise _NoLossError("a forward pass has no loss; read its outputs, or call evaluate", "loss")
        return self.outputs["loss"][()]

    @classmethod
    def _of(cls, reply: Document, **more: Any) -> Self:
        terms = [
            Term(each["name"], each["output"], each["weight"], float(each["loss"]), _totals(each), each["metrics"])
            for each in reply.get("terms", ())
        ]
        more |= {"metrics": reply.get("metrics", {}), "runtime": reply.get("runtime", "graph")}
        return super()._of(reply, version=reply["version"], terms=terms, **more)


def _totals(reply: Document) -> dict[str, float] | None:
    if (totals := reply.get("totals")) is None:
        return None
    return {name: total if name in ("correct", "counted") else float(total) for name, total in totals.items()}


@dataclass(frozen=True, repr=False)
class Trained(_ShortRepr):
    version: int
    losses: Array  # one for each step, before its update
    warnings: list[dict[str, str]]
    device: str


@dataclass(frozen=True, repr=False)
class Merged(_ShortRepr):
    """The results of several batches, as of one."""

    mean_loss: float  # whatever the batches' reduction; for a list of losses, the weighted sum of their means
    totals: dict[str, float] | None  # None for a list of losses, whose terms have their own
    metrics: dict[str, float]
    terms: list["Merged"] = field(default_factory=list)


def merge(results: Iterable[Result]) -> Merged:
    """The mean loss and the accuracy over all the rows of several `compute` or `evaluate` calls.

    A mean of the batches' own means is wrong wherever they differ in size, weights or ignored rows.
    """
    kinds, batches = set(), []
    for result in results:  # only the totals are kept, so a generator's gradients are freed as it goes
        terms: list[Term] = getattr(result, "terms", [])
        kinds.add((getattr(result, "version", None), tuple((each.name, each.output, each.weight) for each in terms)))
        batches.append([each.totals for each in terms] or [result.totals])
    if not kinds:
        raise InvalidError("there are no results to merge")
    if len(kinds) > 1:
        raise InvalidError("the results come from different losses, or from different versions of a network")
    [(_, declared)] = kinds
    merged = [_merge_totals(totals) for totals in zip(*batches, strict=True)]
    if not declared:
        return merged[0]
    weighted = [weight * each.mean_loss for (_, _, weight), each in zip(declared, merged, strict=True) if weight]
    return Merged(_exact_sum(weighted), None, {}, merged)


def _merge_totals(batches: Sequence[Mapping[str, float] | None]) -> Merged:
    known = [totals for totals in batches if totals and "sum" in totals]
    if len(known) < len(batches):
        raise InvalidError("a result has no totals: it has no loss, or its loss's rows interact", code="coupled")
    totals = {name: _exact_sum([each[name] for each in known]) for name in ("sum", "weight")}
    if all("counted" in each for each in known):
        totals |= {name: sum(each[name] for each in known) for name in ("correct", "counted")}
    metrics = {"accuracy": totals["correct"] / totals["counted"]} if totals.get("counted") else {}
    return Merged(totals["sum"] / totals["weight"] if totals["weight"] else math.nan, totals, metrics)


def _exact_sum(numbers: list[float]) -> float:
    try:
        return math.fsum(numbers)
    except (OverflowError, ValueError):  # fsum raises where float addition gives infinity or NaN
        return sum(numbers)
