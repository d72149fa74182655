"""A Python caller's arguments as a request: tensors as arrays, and options as JSON's own types."""

import sys
from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import Any

from lossd_client.errors import InvalidError, clip
from lossd_client.wire.dtypes import name_of
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import REPLY_SECTIONS, REQUEST_SECTIONS, read_tensor, short

_OFF_BY_DEFAULT = ("params", "grad", "hessian", "row_totals", "shuffle")


def request_of(**arguments: Any) -> Document:
    """Arguments that are None are left out, as are those that only repeat a default by being false or empty."""
    tensors: dict[str, Any] = {}
    request: Document = {}
    for name, value in arguments.items():
        if value is None:
            continue
        if name == "targets" and isinstance(value, list | tuple):  # one dict for each loss in a list
            request[name] = [_section(f"{name}.{place}", each, tensors) for place, each in enumerate(value)]
        elif name in REQUEST_SECTIONS:
            request[name] = _section(name, value, tensors)
        elif name == "candidate":
            request[name] = _candidate(value, tensors)
        elif name == "params" and not _has_names(value):
            raise InvalidError("params must map names to values", name, "param")
        else:
            request[name] = str(value) if name == "device" else option(value)
    if "weights" not in request:
        _check_pandas_labels(tensors)
    return {name: value for name, value in request.items() if value or name not in _OFF_BY_DEFAULT}


def option(value: Any) -> Any:
    """With numpy's and torch's numbers as Python's, dtypes by name, and any collection as a list."""
    if value is None or type(value) in (str, bool, int, float):
        return value
    if isinstance(value, Mapping):
        return {name: option(each) for name, each in value.items()}
    if (name := name_of(value)) or isinstance(value, type):
        return name or value.__name__
    if hasattr(type(value), "tolist"):
        return value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [option(each) for each in value]
    return value


def _has_names(given: object) -> bool:
    return isinstance(given, Mapping) and all(isinstance(name, str) for name in given)


def _section(section: str, given: Any, tensors: dict[str, Any]) -> Document | None:
    """The arrays of one section. The caller's own objects are added to `tensors`, by their dotted paths."""
    if given is None:
        return None
    if not _has_names(given):
        raise InvalidError(f"{section} must map names to tensors", section, "input")
    tensors.update((f"{section}.{name}", value) for name, value in given.items())
    return {name: None if value is None else read_tensor(value, f"{section}.{name}") for name, value in given.items()}


def _candidate(candidate: object, tensors: dict[str, Any]) -> Document:
    if not isinstance(candidate, Mapping) or not candidate.keys() <= set(REPLY_SECTIONS):
        message = 'candidate must be a dict of outputs, grads and hessians, such as {"outputs": {"loss": 1.5}}'
        raise InvalidError(message, "candidate", "candidate")
    return {section: _section(f"candidate.{section}", given, tensors) for section, given in candidate.items()}


def _check_pandas_labels(tensors: Mapping[str, Any]) -> None:
    """Tensors pair by position and pandas pairs by label, so where the two disagree either might be meant."""
    # Another thread may be in the middle of importing pandas, and then no tensor is one of its objects.
    kinds: Any = tuple(getattr(sys.modules.get("pandas"), name, None) for name in ("Series", "DataFrame"))
    if None in kinds:
        return
    labelled = [(path, each.axes) for path, each in tensors.items() if isinstance(each, kinds)]
    for (one, axes), (other, other_axes) in combinations(labelled, 2):
        pairs = list(zip(axes, other_axes, strict=False))
        if len(axes) != len(other_axes) and not axes[0].equals(other_axes[0]):
            pairs.append((axes[-1], other_axes[-1]))  # a Series may hold a value for each column, as class weights do
        if any(_is_reordered(*pair) for pair in pairs):
            fix = "align them with .reindex, or pair them by position with .to_numpy()"
            message = f"{short(other)} has the pandas labels of {short(one)} in another order; {fix}"
            raise InvalidError(message, clip(other, 200), "misaligned")


def _is_reordered(labels: Any, others: Any) -> bool:
    if len(labels) != len(others) or labels.nlevels != others.nlevels or labels.equals(others):
        return False
    # `equals` also tells types apart, such as int64 from Int64.
    return bool(labels.isin(others).all() and others.isin(labels).all() and labels.tolist() != others.tolist())
