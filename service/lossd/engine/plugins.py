"""Losses from the operator's own modules: importing them, and trying each before any request can name it."""

import os
import re
from collections.abc import Iterable, Iterator
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any, Literal, get_args, get_origin

import numpy as np

from lossd.engine.call import Call, bind
from lossd.engine.evaluation import evaluate
from lossd.engine.plan import remembered_plan
from lossd.engine.requests import params_model, request_model
from lossd.limits import Limits
from lossd.spec import Kind, Params
from lossd.spec.declaration import Loss
from lossd_client.errors import LossdError, clip
from lossd_client.wire.dtypes import Array

ENTRY_POINT_GROUP = "lossd.losses"
# A name is part of a URL and a Python attribute. Open Inference keeps the prefix `network.` for networks.
_NAME = re.compile(r"(?!network\.)[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", re.ASCII)


class PluginError(LossdError):
    code = "plugin"


def configured() -> list[str]:
    """The modules that the environment names, or that installed packages offer."""
    named = [name.strip() for name in os.environ.get("LOSSD_PLUGINS", "").split(",") if name.strip()]
    return [point.module for point in entry_points(group=ENTRY_POINT_GROUP)] + named


def import_plugins(modules: Iterable[str]) -> None:
    for module in modules:
        try:
            import_module(module)
        except (Exception, SystemExit) as error:
            raise PluginError(f"the plug-in {clip(module)} failed to import: {_cause(error)}") from error


def vet(loss: Loss) -> None:
    """Refuse a loss that cannot run. Find out whether its rows interact, unless it says so itself."""
    try:
        if not _NAME.fullmatch(loss.name):
            raise ValueError("a name is made of Python identifiers with dots between, and does not start with network.")
        if not any(declared.role.kind is Kind.PREDICTION for declared in loss.inputs.values()):
            raise TypeError("none of its inputs is a prediction")
        request_model(loss).model_json_schema()
        example = _bind(loss, loss.example_inputs, loss.example_params, grad=True)
        evaluate(example)
        if loss.coupled is None and example.layout.row_axes:
            _find_coupling(example)
    except Exception as error:
        plugin = loss.function.__module__
        raise PluginError(
            f"the example of {clip(loss.name)}, in the plug-in {plugin}, fails: {_cause(error)}"
        ) from error


def _find_coupling(example: Call) -> None:
    """A large call is split into blocks of rows, which would silently change a loss that looks across them."""
    loss = example.loss
    if _rows_interact(example, {}):
        loss.coupled = "its rows interact"
    elif culprits := [(name, value) for name, value in _choices(loss) if _rows_interact(example, {name: value})]:
        loss.coupled = lambda params: next(
            (f"its rows interact when {name} is {value}" for name, value in culprits if params[name] == value), None
        )
    remembered_plan.cache_clear()


def _choices(loss: Loss) -> Iterator[tuple[str, Any]]:
    for name, field in params_model(loss).model_fields.items():
        values = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        yield from ((name, value) for value in ((False, True) if field.annotation is bool else values))


def _rows_interact(example: Call, changes: Params) -> bool:
    """Whether the example's losses or totals change when other rows stand beside its own."""
    loss, axes = example.loss, example.layout.row_axes
    params = {**loss.example_params, **changes}
    others = example.inputs | {name: example.inputs[name] / 3 for name in axes if name == loss.prediction}
    both = example.inputs | {name: np.concatenate([example.inputs[name], others[name]], axes[name]) for name in axes}
    try:
        first, second, whole = (evaluate(_bind(loss, inputs, params)) for inputs in (example.inputs, others, both))
    except LossdError:
        return not changes  # these options do not go with the example, or nothing is known
    main = whole.outputs[loss.outputs[0]]
    if main.ndim:
        apart = [each.outputs[loss.outputs[0]] for each in (first, second)]
        return len(main) != 2 * example.layout.rows or not _close(np.concatenate(apart), main)
    return not _close(np.array([first.total + second.total, first.weight + second.weight]), [whole.total, whole.weight])


def _close(apart: Array, together: Any) -> bool:
    return apart.shape == np.shape(together) and np.allclose(apart, together, 1e-9, 0, equal_nan=True)


def _bind(loss: Loss, inputs: Params, params: Params, *, grad: bool = False) -> Call:
    document = {"inputs": dict(inputs), "params": dict(params), "grad": grad}
    return bind(loss, document, Limits.model_construct(), "cpu")


def _cause(error: BaseException) -> str:
    first_line = clip(str(error).strip().partition("\n")[0], 200)
    return first_line if isinstance(error, LossdError) else f"{type(error).__name__}: {first_line}"
