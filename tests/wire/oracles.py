"""Second opinions on our decoders, for any bytes at all. The property tests and the fuzzers share them."""

import numpy as np
import safetensors as library

from lossd.server.transport import bulk_json
from lossd.validation import read_tensors
from lossd_client.errors import LossdError
from lossd_client.wire import json_form, safetensors
from lossd_client.wire.dtypes import SAFETENSORS_CODES
from lossd_client.wire.tensors import UntypedTensor

# What the library takes and we refuse on purpose.
_STRICTER = ("appears twice", "has dtype", "axes", "other than 0 and 1", "not a size")


def assert_bulk_json_is_strict(body):
    """Gives the tensors that both readers found, or None if both refused."""
    bulk, strict = (_tensors(decode, body) for decode in (bulk_json.decode, json_form.decode))
    assert bulk == strict
    return strict


def assert_safetensors_is_the_librarys(file):
    """Gives whether we read the file."""
    try:
        theirs = {
            name: (entry["dtype"], tuple(entry["shape"]), bytes(entry["data"]))
            for name, entry in library.deserialize(file)
        }
    except library.SafetensorError as error:
        theirs = str(error)
    try:
        tensors, _ = safetensors.decode(file)
    except LossdError as error:
        assert isinstance(theirs, str) or any(reason in str(error) for reason in _STRICTER), error
        return False
    assert all(array.flags.aligned for array in tensors.values())
    if isinstance(theirs, str):
        assert "JSON" in theirs, theirs  # Python's JSON also has NaN, -0, lone surrogates and a byte order mark
    else:
        assert {name: (SAFETENSORS_CODES[a.dtype], a.shape, a.tobytes()) for name, a in tensors.items()} == theirs
    return True


def _tensors(decode, body):
    try:
        document = read_tensors(decode(body))
    except LossdError:
        return None
    inputs = document.get("inputs")
    return {name: _exactly(tensor) for name, tensor in inputs.items()} if isinstance(inputs, dict) else {}


def _exactly(tensor):
    if isinstance(tensor, UntypedTensor):
        return "bare", _exactly(tensor.array)
    return (tensor.dtype, tensor.shape, tensor.tobytes()) if isinstance(tensor, np.ndarray) else tensor
