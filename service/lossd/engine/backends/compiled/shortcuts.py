"""Work that a pass can leave out or begin early. None of this changes a result."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import takewhile
from math import prod
from typing import TypeAlias

from lossd.engine.backends.compiled.graph import Buffer, Index, Scalar, axes_of, in_order, reachable
from lossd.engine.backends.compiled.program import Assignment
from lossd.engine.backends.compiled.schedule import LoopPass, Nest, strides

Branch: TypeAlias = tuple[Scalar, bool]  # a select, and the side of it

# In instructions: what a branch must cost to be worth a jump that may be mispredicted, and one that is not.
_WORTH_A_JUMP, _WORTH_A_STEADY_JUMP = 16, 4
_LONGEST_PREFETCHED = 1 << 15


@dataclass
class Shortcuts:
    skippable: dict[Branch, list[Scalar]]  # each with the values that it shares with the rest of the pass
    matches: dict[Scalar, Scalar]  # conditions that hold at one place along the lane axis, and that place
    prefetches: list[tuple[Buffer, Index, int]] = field(default_factory=list)


def find(nest: Nest) -> dict[LoopPass, Shortcuts]:
    bodies = {each: _body(nest, each) for each in nest.passes}
    found = {each: Shortcuts(_skippable(each, body), _matches(nest, each, body)) for each, body in bodies.items()}
    if nest.outer and (loops := [each for each in nest.passes if each.axes]):
        # Memory is idle while the costliest pass computes, so that one fetches for the others.
        costliest = max(loops, key=lambda each: len(bodies[each]))
        found[costliest].prefetches = _prefetches(nest, costliest, bodies)
    return found


def _body(nest: Nest, within: LoopPass) -> list[Scalar]:
    """What its innermost loop computes, each node after its arguments."""
    earlier = nest.passes[: nest.passes.index(within)]
    known = {node for each in earlier for node in each.reductions}
    known |= {node for each in earlier if each.axes == within.axes for node in each.keeps}
    loops = nest.outer + within.axes
    return [node for node in reachable(within.values(), {*known, *nest.stored}) if loops and loops[-1] in node.axes]


def _skippable(within: LoopPass, body: list[Scalar]) -> dict[Branch, list[Scalar]]:
    # For each node, the branches that every use of it lies in, the outermost first. Uses in a rare one do not count.
    paths: dict[Scalar, tuple[Branch, ...]] = dict.fromkeys(within.values() + within.keeps, ())
    rare = []
    for node in (node for node in reversed(body) if node in paths):
        for at, arg in enumerate(node.args):
            if node.op == "select" and at == 1 and node.detail:
                rare.append(node)
                continue
            path = (*paths[node], (node, at == 1)) if node.op == "select" and at and not node.detail else paths[node]
            pairs = zip(path, paths.get(arg, path), strict=False)
            paths[arg] = tuple(branch for branch, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    costs = Counter(branch for node in body for branch in paths.get(node, ()))
    varying = set(body)
    shared: dict[Branch, list[Scalar]] = {
        (node, side): []
        for (node, side), cost in costs.items()
        if cost >= (_WORTH_A_JUMP if node.args[0] in varying else _WORTH_A_STEADY_JUMP)
    }
    for node in body:
        for branch in filter(shared.__contains__, paths.get(node, ())):
            shared[branch] += [arg for arg in node.args if arg in paths and branch not in paths[arg]]
    return shared | {(node, True): [] for node in rare}


def _matches(nest: Nest, within: LoopPass, body: list[Scalar]) -> dict[Scalar, Scalar]:
    if not within.axes or within.axes[-1] is not nest.lane:
        return {}
    pairs = ((node, *args) for node in body if node.op == "eq" for args in (node.args, node.args[::-1]))
    return {
        node: other
        for node, place, other in pairs
        if place.op == "index" and place.detail is nest.lane and other.axes.isdisjoint(within.axes)
    }


def _prefetches(nest: Nest, within: LoopPass, bodies: dict[LoopPass, list[Scalar]]) -> list[tuple[Buffer, Index, int]]:
    """What the next turn of the outer loops reads, and what this one has yet to write."""
    if prod(axis.size for axis in within.axes) > _LONGEST_PREFETCHED:
        return []
    reads = [node.detail for body in bodies.values() for node in body if node.op == "load" and not node.args]
    writes = {(task.buffer, task.index): each for each in bodies for task in each.tasks if isinstance(task, Assignment)}
    found = []
    for buffer, index in dict.fromkeys([*reads, *writes]):
        steps = {at.detail: step for at, step in strides(buffer, index) if isinstance(at, Scalar) and at.op == "index"}
        if steps.get(nest.lane) == 1 and in_order(axes_of(index)) == in_order(steps) == in_order(
            nest.outer + within.axes
        ):
            found.append((buffer, index, steps[nest.outer[-1]] if writes.get((buffer, index), within) is within else 0))
    return found
