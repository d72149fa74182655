"""One way to get one step wrong."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from lossd.networks.execution.plan import PlannedNode
from lossd.verify.edits.source import Shown
from lossd.verify.networks.graph_runner import Application, Change


class LayerSlip(NamedTuple):
    slug: str
    step: PlannedNode
    detail: str  # the same for the same slip in another layer
    words: str  # completes "In LAYER, ..."
    change: Change
    rare: bool = False
    # It is made in every step that has a slip with this detail, or in none: several steps may read one input.
    shared: bool = False
    layer: str = ""  # the candidate's name for it, where the network has no such layer
    subtle: bool = False  # it often stays within tolerance
    shown: Callable[[], Shown] | None = None  # for an edit to a formula, which then has no words of its own


def on_operand(position: int, function: Callable[[Tensor], Tensor]) -> Change:
    return lambda applied: applied.results({position: function(applied.operand(position))})


def on_result(function: Callable[[Tensor], Tensor]) -> Change:
    def change(applied: Application) -> list[Tensor]:
        first, *rest = applied.results()
        return [function(first), *rest]

    return change


def of_value(name: str, function: Callable[[Tensor], Tensor] = lambda x: x) -> Change:
    """In place of the step, a function of an earlier value."""
    return lambda applied: function(applied.values[name])


def as_node(step: PlannedNode, op: str = "", /, **attributes: Any) -> Change:
    """With other attributes, or as another operator with the same ones."""
    node = replace(step.node, op=op or step.node.op, attributes=step.node.attributes | attributes)
    return lambda applied: applied.results(node=node)
