"""Every declared loss: finding one by name, and describing it."""

import pkgutil
from functools import cache
from importlib import import_module
from typing import Any

import lossd.frameworks
import lossd.losses
from lossd.engine import plugins
from lossd.engine.abscissas import abscissa_of, describe_curve
from lossd.engine.requests import params_model
from lossd.engine.search import search
from lossd.frameworks.declaration import FRAMEWORKS
from lossd.spec import Role
from lossd.spec.declaration import LOSSES, Loss
from lossd.spec.symbols import legend
from lossd_client.errors import NotFoundError, clip, suggest
from lossd_client.wire.json_form import Document

_catalogue: dict[str, Loss] = {}


def losses() -> dict[str, Loss]:
    """Plain names first. A loss that the caller's own code declares later joins them."""
    global _catalogue
    _import_losses()
    if _catalogue != LOSSES:
        for loss in [each for name, each in LOSSES.items() if _catalogue.get(name) is not each]:
            if not loss.built_in:
                plugins.vet(loss)
        _catalogue = dict(sorted(LOSSES.items(), key=lambda item: (not item[1].plain, item[0].lower())))
    return _catalogue


@cache
def _import_losses() -> None:
    """A module declares its losses just by standing in `losses/` or `frameworks/`."""
    for package in (lossd.losses, lossd.frameworks):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            import_module(module.name)
    plugins.import_plugins(plugins.configured())


def find(name: str) -> Loss:
    if found := losses().get(name):
        return found
    near = [loss.name for loss in search(str(name), losses().values())]
    advice = f"did you mean {' or '.join(near[:3])}?" if 0 < len(near) < len(losses()) else suggest(name, losses())
    raise NotFoundError(f"no loss is named {clip(name)}; {advice}")


def listing(query: str | None = None) -> Document:
    chosen = search(query, losses().values()) if query else losses().values()
    return {"losses": [_heading(loss) for loss in chosen]}


def describe(loss: Loss) -> Document:
    schema = params_model(loss).model_json_schema()
    family = loss.like or loss.name
    plain = losses().get(family, loss)
    return _heading(loss) | {
        "description": loss.description,
        "formula": loss.formula,
        "symbols": legend(loss),
        "source": loss.source,
        "quirks": list(loss.quirks),
        "related": [
            other.name for other in losses().values() if other is not loss and family in (other.like, other.name)
        ],
        "inputs": {
            name: _describe_role(declared.role) | {"required": declared.required}
            for name, declared in loss.inputs.items()
        },
        "shapes": [loss.shapes] if isinstance(loss.shapes, str) else [] if callable(loss.shapes) else list(loss.shapes),
        "params": {name: _untitled(param) for name, param in schema["properties"].items()},
        "defaults": {name: param.default for name, param in loss.params.items() if param.default is not param.empty},
        "axes": {"rows": loss.rows, "classes": loss.class_axis, "option": loss.axis},
        "options": {option.value: name for option, name in loss.option_names.items()},
        "signed": loss.signed or plain.signed,
        "log_likelihood": loss.log_likelihood or plain.log_likelihood,
        "outputs": list(loss.outputs),
        "curve": describe_curve(loss),
        "example": example(loss),
    }


def example(loss: Loss) -> Document:
    """A request that works."""
    return {
        "inputs": loss.example_inputs,
        "params": loss.example_params,
        "grad": [loss.prediction],
    }


def _describe_role(role: Role) -> Document:
    return {
        "description": role.description,
        "kind": role.kind.value,
        "content": role.content.value,
        "domain": role.domain and role.domain.description,
        "differentiable": role.differentiable or bool(role.dense),
        "frozen": role.frozen,
        "shifted": role.shifted,
        "dense": role.dense and role.dense.content.value,
        "when": [
            {"option": case.option, "value": case.value, "content": case.role.content.value} for case in role.when
        ],
    }


def _heading(loss: Loss) -> Document:
    return {
        "name": loss.name,
        "summary": loss.summary,
        "framework": loss.framework,
        "framework_title": FRAMEWORKS[loss.framework].title if loss.framework in FRAMEWORKS else loss.framework,
        "like": loss.like,
        "aliases": list(loss.aliases),
        "plotted_against": (abscissa := abscissa_of(loss)) and abscissa.label,
    }


def _untitled(schema: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key != "title"}
