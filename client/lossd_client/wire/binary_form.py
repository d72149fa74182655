"""Documents as safetensors files: each tensor under its dotted path, and the rest as JSON in the metadata."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lossd_client.errors import InvalidError, clip
from lossd_client.wire import json_form, safetensors
from lossd_client.wire.dtypes import Array
from lossd_client.wire.json_form import Document

# The objects of a document whose values are tensors.
SECTIONS = ("inputs", "targets", "grad_outputs", "outputs", "grads", "candidate.outputs", "candidate.grads")
_METADATA_KEY = "lossd"


def decode(buffer: bytes | memoryview, options: Document | None = None) -> Document:
    """Fields in `options` win over those in the file's metadata."""
    tensors, metadata = safetensors.decode(buffer)
    document = json_form.decode(metadata.get(_METADATA_KEY, "{}"), "the lossd metadata") | (options or {})
    for key, tensor in tensors.items():
        section = next((section for section in SECTIONS if key.startswith(section + ".")), "inputs")
        name, parent = key.removeprefix(section + "."), document
        for step in section.split("."):
            if parent.get(step) is None:
                parent[step] = {}
            parent = parent[step]
            if not isinstance(parent, dict):
                raise InvalidError(f"{section} must be an object", section)
        if name in parent:
            raise InvalidError(f"{section}.{clip(name)} is given twice", f"{section}.{name}")
        parent[name] = tensor
    return document


def encode(document: Mapping[str, Any]) -> safetensors.Parts:
    tensors: dict[str, Array] = {}

    def without_tensors(parent: Mapping[str, Any], path: str) -> Document:
        rest = {}
        for key, value in parent.items():
            if isinstance(value, np.ndarray) and path[:-1] in SECTIONS:
                tensors[path + key] = value
            else:
                rest[key] = without_tensors(value, f"{path}{key}.") if isinstance(value, dict) else value
        return rest

    rest = json_form.encode(without_tensors(document, ""))
    return safetensors.encode(tensors, {_METADATA_KEY: rest.decode()})
