"""Weights in files: safetensors, or a pickled dict of numpy arrays, which may be Apache SINGA's."""

import math
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lossd_client._pickled import read_arrays
from lossd_client.errors import InvalidError, UnreadableError, clip
from lossd_client.output_files import FilePath, output_file
from lossd_client.wire import safetensors
from lossd_client.wire.dtypes import Array

_PICKLE_SUFFIXES = (".pickle", ".pkl")
_OTHER_SUFFIXES = (".pt", ".pth", ".npz", ".npy", ".json", ".onnx")
# These mark a file as ours to replace. transformers wants a `format` wherever there is metadata.
_METADATA = {"format": "pt", "written_by": "lossd network save"}
_PICKLE_HEADER = pickle.PROTO + b"\x04" + pickle.UNICODE + b"lossd network save\n" + pickle.POP
_SINGA_VERSION = "SINGA_VERSION"
_SINGA_NAMES = {"gamma": "weight", "beta": "bias", "mean": "running_mean", "var": "running_var"}


def write_weights(weights: Mapping[str, Array], path: FilePath, force: bool = False) -> None:
    """Write a pickle if the name ends in .pickle or .pkl, else safetensors."""
    suffix = Path(path).suffix.lower()
    if suffix in _OTHER_SUFFIXES:
        raise InvalidError(f"weights are not saved as {suffix}; name the file .safetensors or .pickle")
    with output_file(path, is_ours=_is_saved_weights, force=force) as draft, draft.open("wb") as file:
        if suffix in _PICKLE_SUFFIXES:
            file.write(_PICKLE_HEADER)
            pickle.dump(dict(weights), file, protocol=4)
        else:
            file.writelines(safetensors.encode(weights, _METADATA))


def _is_saved_weights(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_PICKLE_HEADER)) == _PICKLE_HEADER or safetensors.read_metadata(path) == _METADATA


def read_weights(path: FilePath) -> dict[str, Array]:
    """The arrays of a safetensors file or a pickle, under the file's own names."""
    content = Path(path).read_bytes()
    if content[8:9] == b"{" and int.from_bytes(content[:8], "little") < len(content):
        return safetensors.decode(content)[0]
    if content.startswith(b"PK"):
        fix = "save the state_dict with safetensors.torch.save_file"
        raise UnreadableError(f"{clip(Path(path).name)} is a zip archive, as torch.save and np.savez write; {fix}")
    if content.startswith((b"\x80", b"(", b"}", b"c")):  # how a dict begins, in each protocol
        return read_arrays(content)
    raise UnreadableError(f"{clip(Path(path).name)} is neither safetensors nor a pickle")


def is_singa(weights: Mapping[str, Array]) -> bool:
    return _SINGA_VERSION in weights


def from_singa(weights: Mapping[str, Array], network: Mapping[str, Any]) -> dict[str, Array]:
    """Give SINGA's parameters torch's names and layouts, for the network that `network` describes."""
    wanted = {name: tuple(each["shape"]) for name, each in (network["parameters"] | network["buffers"]).items()}
    layer_types = {layer["name"]: layer["type"] for layer in network["layers"]}
    # SINGA's batch norm has no such buffer.
    converted: dict[str, Array] = {
        name: np.array(0, np.int64) for name in wanted if name.endswith(".num_batches_tracked")
    }
    for old_name, array in weights.items():
        if old_name == _SINGA_VERSION:
            continue
        layer, _, role = old_name.rpartition("/")
        name = f"{layer}.{_SINGA_NAMES.get(role, role)}"
        if name in wanted:
            converted[name] = _in_layout(array, wanted[name], layer_types.get(layer), old_name)
        else:
            converted[old_name] = array  # for the server to refuse, with the nearest name
    return converted


def _in_layout(array: Array, shape: tuple[int, ...], layer_type: str | None, name: str) -> Array:
    singa_shape: tuple[int, ...]
    if layer_type == "dense" and len(shape) == 2:
        singa_shape = shape[::-1]
        if array.shape == singa_shape:
            return array.T
    elif layer_type == "conv2d" and len(shape) == 4:
        singa_shape = (shape[0], math.prod(shape[1:]))
    else:
        singa_shape = shape
    if array.shape not in (singa_shape, shape, (1, *shape)):  # `shape` is also a dense layer's with W_transpose
        raise InvalidError(f"{clip(name)} has shape {list(array.shape)}, not {list(singa_shape)}", name, "shape")
    return array.reshape(shape)
