"""A compute call over plain HTTP, written from the contract with none of lossd's own wire code."""

import json
from types import SimpleNamespace

import numpy as np
import safetensors.numpy

BINARY = "application/x-safetensors"


def array(tensor):
    """A `{dtype, shape, data}` object. numpy reads the strings that stand for non-finite numbers."""
    return np.array(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])


def as_json(http, name, inputs, params=None, **fields):
    request = {"inputs": inputs, "params": params or {}, **fields}
    reply = _accepted(http.post(f"/v1/losses/{name}", content=json.dumps(request, default=_tensor_object)))
    document = json.loads(reply.text, parse_constant=_refuse_bare_token)
    for section in document.keys() & {"outputs", "grads", "hessians"}:
        assert all(np.shape(each["data"]) == (np.prod(each["shape"]),) for each in document[section].values())
        document[section] = {key: array(tensor) for key, tensor in document[section].items()}
    return SimpleNamespace(**document)


def as_binary(http, name, inputs, params=None, **fields):
    """Arrays go in the file, and all else in its metadata."""
    tensors = {f"inputs.{key}": value.copy() for key, value in inputs.items() if isinstance(value, np.ndarray)}
    others = {key: value for key, value in inputs.items() if not isinstance(value, np.ndarray)}
    rest = json.dumps({"inputs": others, "params": params or {}, **fields}, default=_tensor_object)
    file = safetensors.numpy.save(tensors, {"lossd": rest})
    reply = _accepted(http.post(f"/v1/losses/{name}", content=file, headers={"Content-Type": BINARY}))
    assert reply.headers["content-type"] == BINARY
    header = json.loads(reply.content[8 : 8 + int.from_bytes(reply.content[:8], "little")])
    document = json.loads(header["__metadata__"]["lossd"]) | {"outputs": {}, "grads": {}, "hessians": {}}
    for path, tensor in safetensors.numpy.load(reply.content).items():
        section, key = path.split(".", 1)
        document[section][key] = tensor
    return SimpleNamespace(**document)


def _accepted(reply):
    """Raises what the contract has a Python client raise."""
    if reply.status_code == 422:
        error = reply.json()
        raise (TypeError if error["code"] == "dtype" else ValueError)(error["error"])
    assert reply.status_code == 200, reply.text
    return reply


def _tensor_object(value):
    return {"dtype": value.dtype.name, "shape": value.shape, "data": value.ravel().tolist()}


def _refuse_bare_token(token):
    raise AssertionError(f"the reply holds a bare {token}, which is not JSON")
