"""Every declared loss: finding one by name, and describing it."""

import pkgutil
from functools import cache
from importlib import import_module
from typing import Any

import lossd.dialects
import lossd.losses
from lossd.engine.requests import params_model
from lossd.losses.registry import LOSSES, Loss
from lossd.losses.roles import Kind
from lossd_client.errors import NotFoundError, clip, suggest
from lossd_client.wire.json_form import Document


@cache
def losses() -> dict[str, Loss]:
    """Plain names first. A module declares its losses just by standing in `losses/` or `dialects/`."""
    for package in (lossd.losses, lossd.dialects):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            import_module(module.name)
    return dict(sorted(LOSSES.items(), key=lambda item: (not item[1].plain, item[0].lower())))


def find(name: str) -> Loss:
    if found := losses().get(name):
        return found
    raise NotFoundError(f"no loss is named {clip(name)}; {suggest(name, losses())}")


def listing() -> Document:
    return {"losses": [_heading(loss) for loss in losses().values()]}


def describe(loss: Loss) -> Document:
    schema = params_model(loss).model_json_schema()
    family = loss.like or loss.name
    return _heading(loss) | {
        "description": loss.description,
        "formula": loss.formula,
        "source": loss.source,
        "quirks": list(loss.quirks),
        "related": [
            other.name for other in losses().values() if other is not loss and family in (other.like, other.name)
        ],
        "inputs": {
            name: {
                "description": declared.role.description,
                "kind": declared.role.kind.value,
                "domain": declared.role.domain and declared.role.domain.description,
                "required": declared.required,
                "differentiable": declared.role.kind in (Kind.PREDICTION, Kind.TARGET) or bool(declared.role.dense),
            }
            for name, declared in loss.inputs.items()
        },
        "shapes": [loss.shapes] if isinstance(loss.shapes, str) else [] if callable(loss.shapes) else list(loss.shapes),
        "params": {name: _untitled(param) for name, param in schema["properties"].items()},
        "defaults": {name: param.default for name, param in loss.params.items() if param.default is not param.empty},
        "outputs": list(loss.outputs),
        "example": example(loss),
    }


def example(loss: Loss) -> Document:
    """A request that works."""
    return {
        "inputs": {name: value for name, value in loss.example.items() if name in loss.inputs},
        "params": {name: value for name, value in loss.example.items() if name not in loss.inputs},
        "grad": [next(name for name, declared in loss.inputs.items() if declared.role.kind is Kind.PREDICTION)],
    }


def _heading(loss: Loss) -> Document:
    framework = None if loss.plain else loss.name.partition(".")[0]
    return {"name": loss.name, "summary": loss.summary, "framework": framework, "like": loss.like}


def _untitled(schema: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key != "title"}
