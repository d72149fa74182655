"""From an ONNX model to a checked graph and its weights."""

from collections.abc import Iterable

from onnx import ModelProto, ValueInfoProto

from lossd.limits import Limits
from lossd.networks.execution import Executor
from lossd.networks.graph import Graph, Port
from lossd.networks.onnx_import.nodes import read_nodes
from lossd.networks.onnx_import.protos import read_name, read_port, read_tensor
from lossd.networks.onnx_import.weights import Kind, sort_tensors, untie_copies
from lossd.networks.operators.spec import require
from lossd_client.errors import clip
from lossd_client.wire.dtypes import NAMES, Array


def import_model(model: ModelProto, limits: Limits) -> tuple[Graph, dict[str, Array]]:
    """The graph, and its parameters and buffers under the file's own names."""
    nodes, literals = read_nodes(model, limits)
    require(not model.graph.sparse_initializer, "sparse initializers are not supported", "unsupported")
    limits.check("max_nodes", len(model.graph.initializer), "the number of initializers")
    tensors: dict[str, Array] = {}
    for tensor in model.graph.initializer:
        name = read_name(tensor.name)
        require(name not in tensors and name not in literals, f"two values are named {clip(name)}", "graph")
        tensors[name] = read_tensor(tensor, name, limits)
    nodes = untie_copies(model, nodes, tensors)
    in_nodes = {name for proto in model.graph.node if proto.op_type == "Constant" for name in proto.output[:1]}
    tensors |= {name: literals.pop(name) for name in list(literals) if name in in_nodes}
    limits.check("max_memory", sum(array.nbytes for array in tensors.values()), "the model's weights")
    kinds = sort_tensors(model, nodes, tensors, in_nodes)

    def of_kind(kind: Kind) -> dict[str, Array]:
        return {name: array for name, array in tensors.items() if kinds[name] == kind}

    parameters, buffers = of_kind("parameter"), of_kind("buffer")
    graph = Graph(
        # Older files list their weights among the inputs too.
        inputs=_ports(each for each in model.graph.input if each.name not in tensors),
        outputs=_ports(model.graph.output),
        nodes=tuple(nodes),
        parameters=_declared(parameters),
        buffers=_declared(buffers),
        constants=literals | of_kind("constant"),
    )
    for name, port in graph.inputs.items():
        require(port.dtype, f"the input {clip(name)} has no element type", "graph")
    for node in nodes:
        switched = node.op == "Dropout" and len(node.inputs) > 2 and node.inputs[2] in graph.inputs
        require(not switched, f"{node} takes its mode from an input; use the request's `training`", "unsupported")
    graph.check(limits)
    Executor(graph, limits).dry_run()
    return graph, parameters | buffers


def _ports(values: Iterable[ValueInfoProto]) -> dict[str, Port]:
    return {read_name(value.name): read_port(value) for value in values}


def _declared(arrays: dict[str, Array]) -> dict[str, Port]:
    return {name: Port(NAMES[array.dtype], array.shape) for name, array in arrays.items()}
