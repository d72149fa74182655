"""Which of the network's values and parameters each of the candidate's names may stand for."""

from collections import Counter
from collections.abc import Collection, Container, Iterator, Sequence
from typing import NamedTuple

from lossd.networks.graph import Graph
from lossd.verify.networks.outline import Outline
from lossd_client.hooks import CALL_MARK, OUTPUT

_DEEPEST_WRAPPER, _MOST_PREFIXES = 3, 8


class Reading(NamedTuple):
    """The values that a name may stand for. Of a module that is called `calls` times, it is call number `call`."""

    values: Sequence[str]
    module: str | None = None  # None for a value's own name
    call: int = 0
    calls: int = 1
    doubtful: bool = False


def of_outputs(names: Collection[str], outline: Outline, graph: Graph) -> dict[str, Reading]:
    """Exported values are named `relu` or `linear` too, so a name is read in the way that suits most of the others."""
    values = {*graph.outputs, *graph.constants, *(name for node in outline.nodes for name in node.outputs if name)}
    calls = {name: _split_call(name) for name in names}
    counts = Counter(path for path, _ in calls.values())
    paths = _aligned(counts, outline.modules)
    given = set(paths.values())
    prefer_values = sum(name in values for name in names) >= sum(path in paths for path, _ in calls.values())
    readings = {}
    for name, (path, call) in calls.items():
        if name in graph.outputs or (name in values and counts[path] == 1 and (prefer_values or path not in paths)):
            readings[name] = Reading([name])
        elif name == OUTPUT:
            readings[name] = Reading(list(graph.outputs)[:1], doubtful=len(graph.outputs) > 1)
        elif path in paths:
            repeats = list(_repeats(paths[path], outline, given))
            modules = [outline.modules[each] for each in (paths[path], *repeats)]
            doubtful = any(module.doubtful or (bool(repeats) and module.has_children) for module in modules)
            outputs = [value for module in modules for value in module.outputs]
            readings[name] = Reading(outputs, paths[path], call, counts[path], doubtful)
    return readings


def of_gradients(names: Collection[str], outline: Outline, graph: Graph) -> dict[str, tuple[str, bool]]:
    """The parameter or input for each name, and whether the exporter has stored it transposed."""
    transposed = {
        f"{outline.owners[node.outputs[0]]}.weight": node.inputs[1]
        for node in outline.nodes
        if node.op == "MatMul" and node.outputs[0] in outline.owners and node.inputs[1] in graph.parameters
        if "." not in node.inputs[1]  # the name is the exporter's own
    }
    known = transposed | {name: name for name in (*graph.parameters, *graph.inputs) if name not in outline.folded}
    aligned = _aligned(names, known) | {name: name for name in names if name in known}
    return {name: (known[path], known[path] != path) for name, path in aligned.items()}


def _split_call(name: str) -> tuple[str, int]:
    path, _, number = name.rpartition(CALL_MARK)
    return (path, int(number) - 1) if path and number.isdecimal() and len(number) < 9 else (name, 0)


def _repeats(path: str, outline: Outline, given: Container[str]) -> Iterator[str]:
    """The older exporter calls a module's second call `relu_1`."""
    for number in range(1, len(outline.modules) if outline.exported else 0):
        if (repeat := f"{path}_{number}") not in outline.modules or repeat in given:
            return
        yield repeat


def _aligned(names: Collection[str], known: Collection[str]) -> dict[str, str]:
    """The known path for each name that has one. Either side may be wrapped in modules that the other lacks."""
    shifts = [("", ""), *((prefix, "") for prefix in _prefixes(names)), *(("", prefix) for prefix in _prefixes(known))]

    def shifted(dropped: str, added: str) -> dict[str, str]:
        paths = ((name, added + name.removeprefix(dropped)) for name in names if name.startswith(dropped))
        return {name: path for name, path in paths if path in known}

    plain, *others = [shifted(*shift) for shift in shifts]
    best, *rest = sorted(others, key=len, reverse=True) or [{}]
    # A shift that fits no better than another is a guess.
    if len(best) <= max(1, len(plain), *map(len, rest)):
        return plain
    taken = set(best.values())
    return {name: path for name, path in plain.items() if path not in taken} | best


def _prefixes(names: Collection[str]) -> list[str]:
    split = (name.split(".", _DEEPEST_WRAPPER) for name in names)
    counts = Counter(".".join(parts[:end]) + "." for parts in split for end in range(1, len(parts)))
    return [prefix for prefix, _ in counts.most_common(_MOST_PREFIXES)]
