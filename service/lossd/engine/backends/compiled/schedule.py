"""Arranging a program's tasks into loops.

A nest has outer loops, usually over the rows. Inside them it makes passes along the other axes, one for each round of
reductions, so that a row is read from memory once and then stays in cache.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from lossd.engine.backends.compiled.graph import Axis, Buffer, Index, Scalar, Type, in_order, reachable
from lossd.engine.backends.compiled.program import Assignment, Guard, Program, Statement, accesses

# Along fewer elements than this, it is quicker to put several rows in a vector than a row in several vectors.
_SHORTEST_PASS, _SHORTEST_LOOP = 24, 8
# In instructions. A value that costs more is kept for the later passes that need it, unless its row is very long.
_WORTH_KEEPING, _LONGEST_KEPT = 8, 1 << 18


@dataclass(eq=False)
class LoopPass:
    axes: tuple[Axis, ...]
    reductions: list[Scalar] = field(default_factory=list)
    tasks: list[Statement] = field(default_factory=list)
    keeps: list[Scalar] = field(default_factory=list)

    def values(self) -> list[Scalar]:
        return [node.args[0] for node in self.reductions] + [task.value for task in self.tasks]


@dataclass(eq=False)
class Nest:
    outer: tuple[Axis, ...]
    lane: Axis | None  # the axis along which it works on vectors
    passes: list[LoopPass]
    stored: dict[Scalar, Assignment]  # by earlier nests, where this one loads them


def merge_axes(program: Program) -> None:
    """Make one loop of two that always run through memory together."""
    tasks = program.tasks + program.weighing
    nodes = list(reachable(task.value for task in tasks))
    groups = [task.axes for task in tasks] + [node.detail[1] for node in nodes if node.op == "reduce"]
    counted = {node.detail for node in nodes if node.op == "index"}
    strided = [dict(strides(buffer, index)) for buffer, index in accesses(tasks)]
    for outer, inner, inner_size in [(*pair, pair[1].size) for pair in pairwise(program.space.axes)]:
        first, second = program.space.index(outer), program.space.index(inner)
        if (
            not counted & {outer, inner}
            and all((outer in group) == (inner in group) for group in groups)
            and all(steps.get(first, 0) == steps.get(second, 0) * inner_size for steps in strided)
        ):
            outer.merged, inner.size, inner.per_row = True, outer.size * inner_size, outer.per_row * inner_size


def strides(buffer: Buffer, index: Index) -> list[tuple[int | Scalar, int]]:
    """An element's offset is the sum of these places, each times its stride."""
    found: dict[int | Scalar, int] = {}
    for at, place in enumerate(index):
        found[place] = found.get(place, 0) + math.prod(buffer.shape[at + 1 :])
    return list(found.items())


def nests(tasks: list[Statement], stored: dict[Scalar, Assignment]) -> list[Nest]:
    """In the order to run them. `stored` gathers the reductions that one nest works out for another."""
    if not tasks:
        return []
    outer = _outer_axes(tasks)
    own = [task for task in tasks if outer <= task.axes or isinstance(task, Guard)]
    needed = [_temporary(node) for node in _foreign([task.value for task in own], outer)]
    earlier = nests([task for task in tasks if task not in own] + needed, stored)
    known = dict(stored)
    own = [task for task in own if not (isinstance(task, Assignment) and task.temporary and task.value in known)]
    stored |= {task.value: task for task in own if isinstance(task, Assignment) and task.temporary}
    passes = _passes(own, outer, known)
    lane = _lane(in_order(outer), passes)
    _choose_what_to_keep(passes, known, lane)
    return [*earlier, Nest(in_order(outer), lane, passes, known)]


def _temporary(node: Scalar) -> Assignment:
    axes = in_order(node.axes)
    element = {Type.BOOL: "bool", Type.INT: "int64", Type.FLOAT: "float64"}[node.type]
    buffer = Buffer(element, tuple(axis.size for axis in axes))
    return Assignment(node, node.axes, buffer, tuple(map(node.graph.index, axes)), temporary=True)


def _outer_axes(tasks: list[Statement]) -> frozenset[Axis]:
    """Those that the first task's last reduction leaves, or else all that the tasks share with the first."""
    first = tasks[0]
    if isinstance(first, Assignment) and first.temporary:
        return first.axes
    left = [node.axes for node in reachable([first.value]) if node.op == "reduce" and node.axes <= first.axes]
    if not left:
        return first.axes.intersection(*(task.axes for task in tasks if not isinstance(task, Guard)))
    return max(reversed(left), key=len)


def _foreign(values: list[Scalar], outer: frozenset[Axis]) -> list[Scalar]:
    """The results of reductions that leave other axes than these, after all the arithmetic on them alone."""
    reduced: set[Scalar] = set()
    for node in reachable(values):
        if node.op == "reduce" or any(arg in reduced and arg.axes == node.axes for arg in node.args):
            reduced.add(node)
    foreign = {node for node in reduced if node.axes != outer}
    return list(dict.fromkeys(node for node in _edge(values, foreign)))


def _edge(values: list[Scalar], stop: set[Scalar]) -> Iterator[Scalar]:
    """The nodes in `stop` that the values need directly."""
    yield from (node for node in values if node in stop)
    yield from (arg for node in reachable(values, stop) for arg in node.args if arg in stop)


def _passes(tasks: list[Statement], outer: frozenset[Axis], stored: Iterable[Scalar]) -> list[LoopPass]:
    passes: dict[tuple[int, tuple[Axis, ...]], LoopPass] = {}

    def pass_at(depth: int, axes: frozenset[Axis]) -> LoopPass:
        return passes.setdefault((depth, in_order(axes)), LoopPass(in_order(axes)))

    depths = dict.fromkeys(stored, 0)  # how many rounds of reductions a value waits for
    for node in reachable((task.value for task in tasks), stored):
        depths[node] = max((depths[arg] for arg in node.args), default=0)
        if node.op == "reduce":
            pass_at(depths[node], node.detail[1]).reductions.append(node)
            depths[node] += 1
    for task in tasks:
        alike = (other for other in tasks if other.axes - outer == task.axes - outer)
        pass_at(max(depths[other.value] for other in alike), task.axes - outer).tasks.append(task)
    return [passes[key] for key in sorted(passes, key=lambda key: key[0])]


def _lane(outer: tuple[Axis, ...], passes: list[LoopPass]) -> Axis | None:
    axes = in_order({*outer, *(axis for each in passes for axis in each.axes)})
    long = [axis for axis in axes if axis.per_row or axis.size >= (_SHORTEST_LOOP if axis in outer else _SHORTEST_PASS)]
    return (long or axes)[-1] if axes else None


def _choose_what_to_keep(passes: list[LoopPass], stored: Iterable[Scalar], lane: Axis | None) -> None:
    first_pass: dict[Scalar, LoopPass] = {}
    for each in passes:
        reusable = {node for earlier in passes for node in earlier.keeps if earlier.axes == each.axes}
        costs = _costs(each, {*stored, *reusable}, lane)
        if math.prod(axis.size for axis in each.axes) <= _LONGEST_KEPT and not any(axis.per_row for axis in each.axes):
            reusable |= {
                node
                for node, cost in costs.items()
                if cost > _WORTH_KEEPING and node.type is Type.FLOAT and node.axes.issuperset(each.axes)
                if node in first_pass and first_pass[node].axes == each.axes
            }
        inside = set(costs) - reusable
        stop = {arg for node in inside for arg in node.args} - inside | (set(each.values()) - inside)
        for node in _edge(each.values(), stop):
            if node in reusable and node not in first_pass[node].keeps:
                first_pass[node].keeps.append(node)
        for node in reachable(each.values(), stop):
            first_pass.setdefault(node, each)


def _costs(within: LoopPass, free: set[Scalar], lane: Axis | None) -> dict[Scalar, int]:
    """Roughly the instructions behind each value that varies along a pass."""
    costs: dict[Scalar, int] = {}
    results = {node for node in reachable(within.values()) if node.op == "reduce"}
    for node in reachable(within.values(), free | results):
        if not node.axes.isdisjoint(within.axes):
            scattered = node.op == "load" and lane in node.axes and lane not in _last_axes(node.detail[1])
            own = _WORTH_KEEPING if scattered or node.op in ("div", "sqrt") else 0
            costs[node] = min(1 + own + sum(costs.get(arg, 0) for arg in node.args), 2 * _WORTH_KEEPING)
    return costs


def _last_axes(index: Index) -> frozenset[Axis]:
    return index[-1].axes if isinstance(index[-1], Scalar) else frozenset()
