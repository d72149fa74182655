"""What a stored network says about itself."""

from collections.abc import Mapping

from lossd.networks.graph import Port, type_of
from lossd.networks.loss_choice import dump_losses
from lossd.networks.stored import Manifest, Structure
from lossd.store import Version
from lossd_client.wire.json_form import Document


def summarize(version: Version) -> Document:
    manifest = Manifest.of(version)
    facts = ("source", "parameter_count", "made_by", "optimizer", "steps")
    heading = {"name": version.name, "version": version.number, "created": version.created}
    return heading | {fact: getattr(manifest, fact) for fact in facts}


def describe(version: Version, structure: Structure) -> Document:
    """Where `batched`, the shapes of inputs, layers and outputs leave out the batch axis, as the definition's do."""
    graph, dtype = structure.graph, Manifest.of(version).dtype
    batched = structure.definition is not None

    def ports(declared: Mapping[str, Port], first_axis: int = 0) -> Document:
        return {
            name: {
                "dtype": type_of(port, dtype),
                "shape": None if port.shape is None else list(port.shape[first_axis:]),
            }
            for name, port in declared.items()
        }

    nodes = (
        {"name": name, "type": node.op, "from": list(filter(None, node.inputs)), "shape": structure.shapes.get(name)}
        for node in graph.nodes
        if (name := next(filter(None, node.outputs)))
    )
    outputs = ports(graph.outputs, batched)
    for name, classes in structure.classes.items():
        outputs[name]["classes"] = classes
    return summarize(version) | {
        "runtime": "onnxruntime" if structure.obstacle else "graph",
        "runtime_reason": structure.obstacle,
        "batched": batched,
        "inputs": ports(graph.inputs, batched),
        "outputs": outputs,
        "parameters": ports(graph.parameters),
        "buffers": ports(graph.buffers),
        "layers": structure.layers or list(nodes),
        "loss": dump_losses(structure.loss),
        "definition": structure.definition,
    }
