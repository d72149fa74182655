"""The shapes of a model's inner values, for its description. Most files leave them out."""

from itertools import count

from lossd.limits import Limits
from lossd.networks.execution import Executor
from lossd.networks.graph import Graph

Axes = list[int | str | None]

# Each trial has a number of rows, and the first length of other open axes; every further name is longer.
_TRIALS = ((3, 224), (5, 96))
_LENGTH_STEP = 32  # what convolutional networks want their sizes to be multiples of


def inner_shapes(graph: Graph, limits: Limits) -> dict[str, Axes]:
    """Plans the graph at two sizes of its open axes. An axis that follows a named one takes its name."""
    if any(port.shape is None for port in graph.inputs.values()):
        return {}
    executor = Executor(graph, limits)
    (inputs, names), (other_inputs, other_names) = (_trial(graph, *trial) for trial in _TRIALS)
    first = executor.shapes(inputs)
    second = first if inputs == other_inputs else executor.shapes(other_inputs)
    named = {(size, other_names[name]): name for name, size in reversed(names.items())}
    return {
        name: [a if a == b else named.get((a, b)) for a, b in zip(first[name], second[name], strict=True)]
        for node in graph.nodes
        for name in node.outputs
        if name in first and name in second and len(first[name]) == len(second[name])
    }


def _trial(graph: Graph, rows: int, length: int) -> tuple[dict[str, tuple[int, ...]], dict[str, int]]:
    """A shape for each input, and the size of each named axis."""
    named: dict[str, int] = {}
    lengths = count(length, _LENGTH_STEP)

    def size(place: int, axis: int | str | None) -> int:
        if isinstance(axis, str):
            if axis not in named:
                named[axis] = next(lengths) if place else rows
            return named[axis]
        # Unnamed axes get a size that no name has.
        return axis if axis is not None else length - _LENGTH_STEP if place else rows

    shapes = {name: tuple(size(*each) for each in enumerate(port.shape or ())) for name, port in graph.inputs.items()}
    return shapes, named
