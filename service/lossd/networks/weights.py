"""Checking uploaded weights against a network: all of them fit, or none is taken."""

from collections.abc import Mapping

from lossd.networks.graph import Port, holds_floats, type_of
from lossd.networks.layers import widest
from lossd.networks.stored import StoredNetwork
from lossd_client.errors import DTypeError, InvalidError, clip, suggest
from lossd_client.wire.dtypes import DTYPES, FLOATS, NAMES, Array
from lossd_client.wire.tensors import UntypedTensor, WireTensor, convert, values


def fit_weights(network: StoredNetwork, given: Mapping[str, WireTensor | None]) -> tuple[dict[str, Array], str | None]:
    """The weights to store, and their one float type unless they have the types that the graph declares.

    No declared float is ever rounded: the network takes on the type of its weights.
    """
    tensors = {name: tensor for name, tensor in given.items() if tensor is not None}
    ports = network.ports
    if ports.keys().isdisjoint(tensors):  # a binary body may key each tensor by its path in the JSON form
        tensors = {name.removeprefix("weights."): tensor for name, tensor in tensors.items()}
    _check_names(ports, tensors)
    declared = {}
    for name, port in ports.items():
        array, field = values(tensors[name]), f"weights.{name}"
        if array.shape != port.shape:
            transposed = array.ndim == 2 and array.shape[::-1] == port.shape
            hint = "; transpose it: a dense weight is (out, in)" if transposed else ""
            problem = f"{clip(name)} has shape {list(array.shape)}, but the network's is {list(port.shape or ())}"
            raise InvalidError(problem + hint, field, "shape")
        if holds_floats(port):
            if array.dtype not in FLOATS:
                raise DTypeError(f"{clip(name)} is {NAMES[array.dtype]}, but must be of a float type", field)
            if not isinstance(tensors[name], UntypedTensor):
                declared[name] = NAMES[array.dtype]

    dtype = network.manifest.dtype
    if declared:
        dtype = None if all(ports[name].dtype == declared[name] for name in declared) else widest(declared.values())
    types = {name: DTYPES[type_of(port, dtype)] for name, port in ports.items()}
    return {name: convert(values(tensors[name]), types[name], f"weights.{name}") for name in ports}, dtype


def _check_names(ports: Mapping[str, Port], given: Mapping[str, WireTensor]) -> None:
    missing = [name for name in ports if name not in given]
    for name in given:
        # A state_dict has these counts, and an ONNX model has no use for them.
        if name not in ports and name.replace("num_batches_tracked", "running_mean") not in ports:
            hint = suggest(name, missing or ports)
            raise InvalidError(f"the network has no weight {clip(name)}; {hint}", f"weights.{name}", "input")
    if missing:
        others = f" and {len(missing) - 1} more are" if missing[1:] else " is"
        problem = f"{clip(missing[0])}{others} missing; weights are set all at once, buffers included"
        raise InvalidError(problem, f"weights.{missing[0]}", "input")
