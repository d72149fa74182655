"""A network's nodes, and the modules of its source that they came from, as far as the exporter has noted that."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from onnx import ModelProto, NodeProto

from lossd.networks.graph import Node
from lossd.networks.stored import StoredNetwork

# torch's default exporter lists the modules that enclose a node, and then the operation: ['', 'a', 'a.b', 'relu'].
_SCOPES_NOTE, _QUOTED = "pkg.torch.onnx.name_scopes", re.compile(r"'([^']*)'")
_DEEPEST = 32
_WEIGHT = re.compile(r"(.+)\.(?:weight|bias)")


@dataclass
class Module:
    inputs: dict[str, None] = field(default_factory=dict)  # the values that it reads from outside, in order
    outputs: list[str] = field(default_factory=list)  # those of its values that are seen outside, over all its calls
    has_children: bool = False
    # An optimiser may have moved its last step across its border.
    doubtful: bool = False


@dataclass
class Outline:
    nodes: Sequence[Node]
    modules: dict[str, Module] = field(default_factory=dict)  # by dotted path, as in `named_modules`
    owners: dict[str, str] = field(default_factory=dict)  # the innermost module of each value that has one
    # The results and the weights of convolutions that may have had the following batch norm folded into them.
    folded: set[str] = field(default_factory=set)
    exported: bool = True  # or else defined by layers
    scoped: bool = False  # the file says which module each node is in

    @classmethod
    def of(cls, network: StoredNetwork) -> "Outline":
        if outline := network.read_onnx(_of_model):
            return outline
        nodes = network.graph.nodes
        if network.structure.definition is None:  # stored before lossd kept the model's file
            return _by_weights(nodes, set(network.graph.outputs))
        modules = {node.name: Module(dict.fromkeys(node.inputs), [node.name]) for node in nodes if node.name}
        return cls(nodes, modules, {name: name for name in modules}, exported=False)

    def layer_of(self, value: str) -> str:
        return self.owners.get(value, value)

    def is_result(self, value: str) -> bool:
        """Whether a value is what a layer gives, or may be, and not one from inside a layer that is spelt out."""
        module = self.modules.get(self.owners.get(value, ""))
        return not self.scoped or not module or module.has_children or value in module.outputs


def _of_model(contents: bytes) -> Outline:
    graph = ModelProto.FromString(contents).graph
    protos = [proto for proto in graph.node if proto.op_type != "Constant"]
    nodes = [Node(proto.op_type, tuple(proto.input), tuple(proto.output), {}, proto.name) for proto in protos]
    scopes = [_scopes(proto) for proto in protos]
    if not any(scopes):
        return _by_weights(nodes, {each.name for each in graph.output})
    outline = _outlined(nodes, scopes, {each.name for each in graph.output})
    outline.scoped, computed = True, {name for node in nodes for name in node.outputs}
    for node, scope in zip(nodes, scopes, strict=True):
        if node.op == "Conv" and scope and node.inputs[1] not in computed:
            _note_folding(outline, node, scope)
    return outline


def _scopes(proto: NodeProto) -> list[str] | None:
    """The paths of the modules that enclose a node, outermost first. None if the file does not say."""
    for note in proto.metadata_props:
        if note.key == _SCOPES_NOTE:
            return list(filter(None, _QUOTED.findall(note.value)[:-1]))[:_DEEPEST]
    if not proto.name.startswith("/"):
        return None
    # The older exporter names a node /layer1/layer1.0/conv/Conv: an index repeats the name of its container.
    paths: list[str] = []
    last = ""
    for part in proto.name.split("/")[1:-1][:_DEEPEST]:
        own, last = part.removeprefix(f"{last}."), part
        paths.append(f"{paths[-1]}.{own}" if paths else own)
    return paths


def _outlined(nodes: Sequence[Node], scopes: Sequence[list[str] | None], outputs: set[str]) -> Outline:
    outline = Outline(nodes)
    within = {name: scope or [] for node, scope in zip(nodes, scopes, strict=True) for name in node.outputs if name}
    readers: dict[str, list[list[str] | None]] = defaultdict(list)
    for node, scope in zip(nodes, scopes, strict=True):
        for name in filter(None, node.inputs):
            readers[name].append(scope)
        for path in scope or ():
            module = outline.modules.setdefault(path, Module())
            module.has_children |= path != (scope or [""])[-1]
            module.inputs.update((name, None) for name in node.inputs if name and path not in within.get(name, ()))
    for name, scope in within.items():
        for path in scope:
            outline.owners[name] = path
            if name in outputs or any(path not in (reader or ()) for reader in readers[name]):
                outline.modules[path].outputs.append(name)
                outline.modules[path].doubtful |= None in readers[name]
    return outline


def _note_folding(outline: Outline, node: Node, scope: list[str]) -> None:
    """The older exporter renames a folded weight. The default one keeps its name, and moves it to the batch norm."""
    owner = node.inputs[1].rpartition(".")[0]
    if owner.endswith(scope[-1]) or (owner and scope[-1].startswith(f"{owner}_")):  # the latter: a second call
        return
    outline.folded.update(node.inputs[1:] if owner else node.outputs)
    for path in _enclosing(owner):
        if path not in scope and path in outline.modules:
            outline.modules[path].doubtful = True


def _enclosing(path: str) -> Iterator[str]:
    parts = path.split(".")[:_DEEPEST]
    return (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def _by_weights(nodes: Sequence[Node], outputs: set[str]) -> Outline:
    """With no scopes, a node belongs to the module whose weights it reads, or else goes by its own name."""
    computed = {name for node in nodes for name in node.outputs}
    weights: dict[str, str] = {}  # the module of each weight, also once it has been transposed
    scopes: list[list[str] | None] = []
    for node in nodes:
        weights |= {
            name: found[1] for name in node.inputs if name not in computed and (found := _WEIGHT.fullmatch(name))
        }
        owner = _first(weights, node.inputs)
        if owner and node.op == "Transpose":
            weights |= dict.fromkeys(node.outputs, owner)
        scopes.append([owner] if owner else [])
    outline = _outlined(nodes, scopes, outputs)
    may_be_folded = all(node.op != "BatchNormalization" for node in nodes)
    for node in nodes:
        if node.name and node.name not in outline.modules:
            outline.modules[node.name] = Module(dict.fromkeys(node.inputs), list(filter(None, node.outputs)))
        if node.op == "Conv" and may_be_folded:
            outline.folded.update(node.outputs)
    return outline


def _first(owners: Mapping[str, str], names: Sequence[str]) -> str | None:
    return next((owners[name] for name in names if name in owners), None)
