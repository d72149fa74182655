"""Documents as safetensors files: each tensor under its dotted path, and the rest as JSON in the metadata."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from lossd_client.errors import InvalidError, clip
from lossd_client.wire import json_form, safetensors
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import REPLY_SECTIONS, REQUEST_SECTIONS, UntypedTensor, WireTensor, values

_SECTION = re.compile("|".join([r"targets\.\d+", *REQUEST_SECTIONS, *(rf"(candidate\.)?{s}" for s in REPLY_SECTIONS)]))
_SECTION_PREFIX = re.compile(rf"({_SECTION.pattern})\.")
_METADATA_KEY = "lossd"
# An object whose keys are the tensors that stand for bare lists, and so have no declared type.
_BARE_KEY = "lossd.bare"


def decode(buffer: bytes | memoryview, options: Document | None = None) -> Document:
    """Fields in `options` win over those in the file's metadata."""
    tensors, metadata = safetensors.decode(buffer)
    document = json_form.decode(metadata.get(_METADATA_KEY, "{}"), "the lossd metadata") | (options or {})
    bare = json_form.decode(metadata.get(_BARE_KEY, "{}"), "the lossd.bare metadata")
    for key, tensor in tensors.items():
        section = found[1] if (found := _SECTION_PREFIX.match(key)) else "inputs"
        name, parent = key.removeprefix(section + "."), document
        for step in section.split("."):
            if parent.get(step) is None:
                parent[step] = {}
            if step == "targets" != section:
                parent[step] = _numbered(parent[step])
            parent = parent[step]
            if not isinstance(parent, dict):
                raise InvalidError(f"{section} must be an object", section)
        if name in parent:
            raise InvalidError(f"{section}.{clip(name)} is given twice", f"{section}.{name}")
        parent[name] = UntypedTensor(tensor) if key in bare and tensor.dtype in (np.float64, np.bool_) else tensor
    return document


def encode(document: Mapping[str, Any]) -> safetensors.Parts:
    tensors: dict[str, WireTensor] = {}
    metadata = {_METADATA_KEY: json_form.encode(_without_tensors(document, "", tensors)).decode()}
    if bare := {key: True for key, tensor in tensors.items() if isinstance(tensor, UntypedTensor)}:
        metadata[_BARE_KEY] = json_form.encode(bare).decode()
    return safetensors.encode({key: values(tensor) for key, tensor in tensors.items()}, metadata)


def _numbered(value: Any) -> Any:
    """A list as an object keyed by position, since a dotted path can lead into that."""
    return {str(place): each for place, each in enumerate(value)} if isinstance(value, list) else value


def _without_tensors(parent: Mapping[str, Any], path: str, tensors: dict[str, WireTensor]) -> Document:
    """The tensors move to `tensors`. This is no closure, whose reference cycle would delay freeing them."""
    rest = {}
    for key, value in parent.items():
        if isinstance(value, np.ndarray | UntypedTensor) and _SECTION.fullmatch(path[:-1]):
            tensors[path + key] = value
        else:
            value = _numbered(value) if path + key == "targets" else value
            rest[key] = _without_tensors(value, f"{path}{key}.", tensors) if isinstance(value, dict) else value
    return rest
