"""Holding an answer to the errors that its test vector allows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lossd_client.errors import DTypeError, InvalidError, clip
from lossd_client.wire.dtypes import Array
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import read_tensor, values


class AnswerError(Exception):
    """The implementation gave no usable answer to one vector. The message completes "it ..."."""


class Miss(NamedTuple):
    excess: float  # the error, as a share of what is allowed
    description: str


def array_of(tensor: object) -> Array:
    return values(read_tensor(tensor, "vector"))


def candidate_of(vector: Document, answer: Document) -> Document:
    """What the vector asks for, in the vector's type: an answer may not choose the precision that it is held to."""
    candidate: Document = {}
    for section, expected in vector["expect"].items():
        given = answer.get(section) or {}
        for name, want in expected.items():
            path = f"{section}.{name}"
            if not isinstance(given, dict) or given.get(name) is None:
                raise AnswerError(f"answered without {path}; a request that is not supported must be skipped")
            try:
                array = values(read_tensor(given[name], path))
            except (DTypeError, InvalidError) as error:
                raise AnswerError(f"answered with a bad tensor: {clip(error, 200)}") from None
            like = array_of(want)
            if isinstance(given[name], list) and array.shape == (like.size,):
                array = array.reshape(like.shape)
            with np.errstate(over="ignore"):
                candidate.setdefault(section, {})[name] = array.astype(like.dtype)
    return candidate


@np.errstate(invalid="ignore", over="ignore")
def worst_miss(vector: Document, candidate: Document) -> Miss:
    """Among the elements, and their sums along an axis."""
    misses = (miss for section, named in candidate.items() for miss in _misses(vector, section, named))
    return max(misses, key=lambda miss: miss.excess, default=Miss(0, ""))


def _misses(vector: Document, section: str, named: dict[str, Array]) -> Iterator[Miss]:
    for name, array in named.items():
        path, got, want = f"{section}.{name}", _wide(array), _wide(vector["expect"][section][name])
        if got.shape != want.shape:
            yield Miss(np.inf, f"{path} has shape {list(got.shape)}, but should have {list(want.shape)}")
        elif got.size:
            errors = np.where((got == want) | (np.isnan(got) & np.isnan(want)), 0, got - want)
            yield _worst(path, errors, want, _wide(vector["allowed"][section][name]), got)
            if np.isfinite(errors).all() and (bound := vector.get("allowed_sums", {}).get(section, {}).get(name)):
                error, due = errors.sum(axis := bound["axis"]), want.sum(axis)
                yield _worst(f"the sum along axis {axis} of {path}", error, due, _wide(bound["allowed"]), due + error)


def _worst(what: str, errors: Array, want: Array, allowed: Array, got: Array) -> Miss:
    excess = np.nan_to_num(np.abs(errors) / allowed, nan=np.inf, posinf=np.inf)
    at = np.unravel_index(excess.argmax(), excess.shape)
    where = f"{what} at {[int(each) for each in at]}" if at else what
    return Miss(float(excess[at]), f"{where} is {got[at]:.9g}, want {want[at]:.9g}, allowed {allowed[at]:.2g}")


def _wide(tensor: object) -> Array:
    return array_of(tensor).astype(np.float64)
