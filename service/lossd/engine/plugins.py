"""Losses from the operator's own modules: importing them, and trying each before any request can name it."""

import os
import re
from collections.abc import Iterable
from importlib import import_module
from importlib.metadata import entry_points

from lossd.engine import coupling
from lossd.engine.call import bind
from lossd.engine.evaluation import evaluate
from lossd.engine.plan import remembered_plan
from lossd.engine.requests import request_model
from lossd.limits import Limits
from lossd.spec import Kind
from lossd.spec.declaration import Loss
from lossd_client.errors import LossdError, clip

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
        request = {"inputs": loss.example_inputs, "params": loss.example_params, "grad": True}
        example = bind(loss, request, Limits.model_construct(), "cpu")
        evaluate(example)
        if loss.coupled is None and example.layout.row_axes:
            loss.coupled = coupling.by_trial(example)
            remembered_plan.cache_clear()
    except Exception as error:
        plugin = loss.function.__module__
        raise PluginError(
            f"the example of {clip(loss.name)}, in the plug-in {plugin}, fails: {_cause(error)}"
        ) from error


def _cause(error: BaseException) -> str:
    first_line = clip(str(error).strip().partition("\n")[0], 200)
    return first_line if isinstance(error, LossdError) else f"{type(error).__name__}: {first_line}"
