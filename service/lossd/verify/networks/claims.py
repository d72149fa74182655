"""The candidate's tensors as claims: the type that each is held to, and the digits that it was printed with."""

from collections.abc import Mapping

import numpy as np

from lossd.networks.graph import holds_floats
from lossd.networks.passes import Pass
from lossd.spec import InputWarning
from lossd.verify import printing
from lossd.verify.networks.request import Claim, DType, Key, PortRequest, narrowest
from lossd_client.wire.dtypes import DTYPES, Array
from lossd_client.wire.tensors import UntypedTensor


def claims_of(request: PortRequest, call: Pass) -> tuple[dict[Key, Claim], list[InputWarning]]:
    """By the candidate's own names, which are yet to be matched."""
    tensors, dtype, warnings = request.tensors, _float_type(call), []
    bare = {str(key): tensor.array for key, tensor in tensors.items() if isinstance(tensor, UntypedTensor)}
    if dtype == np.float64 and not request.dtype and len(bare) == len(tensors) and printing.is_widened_float32(bare):
        message = "no dtype is declared and the candidate's numbers are all float32 values, so it is held to float32"
        dtype, warnings = DTYPES["float32"], [InputWarning("assumed-float32", message)]
    claims = {key: Claim.of(key[1], key, tensor, dtype) for key, tensor in tensors.items()}
    return claims, warnings


def with_printing(claim: Claim, request: PortRequest, guessed: Mapping[str, Array]) -> Claim:
    if request.decimals is not None and claim.got.is_floating_point():
        return claim.printed_to(printing.half_unit(np.empty(claim.got.shape), request.decimals))
    return claim.printed_to(guessed.get(claim.path))


def guess_printing(claims: list[Claim]) -> dict[str, Array]:
    """Half a last digit, by path, for the bare tensors that may be rounded prints."""
    return printing.guess_candidate({c.path: c.got.numpy() for c in claims if c.bare and c.got.is_floating_point()})


def _float_type(call: Pass) -> DType:
    graph = call.network.graph
    ports = graph.parameters.values() or (graph.inputs | graph.outputs).values()
    declared = {call.dtype or port.dtype or "float32" for port in ports if holds_floats(port)}
    return narrowest(*(DTYPES[name] for name in declared or {"float32"}))
