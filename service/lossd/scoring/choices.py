"""From the options of `lossd score` to the one or two models that they describe."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from lossd.files.cells import meaning
from lossd.scoring.declared_loss import DeclaredLoss
from lossd.scoring.model import ScoredModel
from lossd.scoring.network import ScoredNetwork, own_loss
from lossd_client.client import Methods
from lossd_client.errors import InvalidError, clip
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import WireTensor


def find_loss(engine: Methods, name: str | None, params: Mapping[str, Any], network: Document | None) -> DeclaredLoss:
    """The loss named, or else the network's own, whose parameters `params` then amend."""
    own = own_loss(network)
    if not (name := name or own.get("name")):
        lack = "a sum of several losses" if network and network["loss"] else "no loss of its own"
        reason = f"the network has {lack}, so " if network else ""
        raise InvalidError(f"{reason}name a loss first, as in: lossd score mse_loss FILE input=COLUMN target=COLUMN")
    entry = engine.describe(name)
    if params.get(reduction := entry["options"].get("reduction")) == "none":
        raise InvalidError(f"{reduction}=none has no effect on a score; --out writes the loss of each row")
    return DeclaredLoss(entry, {**(own["params"] if own.get("name") == name else {}), **params})


def check_classes_last(loss: DeclaredLoss) -> None:
    axis = loss.class_axis(loss.prediction)
    if axis is None or axis == -1:
        reason = "has no class axis" if axis is None else "has its classes last already"
        raise InvalidError(f"--classes-last has no effect, as {loss.prediction} of {loss.name} {reason}; leave it out")


def with_networks_classes(models: list[ScoredModel], labels: str | None) -> list[ScoredModel]:
    """Labels are read as the names that a network gives its classes. `labels` is their columns, if any."""
    first, listed = models[0], models[0].classes
    declared = [model.network.classes for model in models if model.network and model.network.classes]
    if not declared or not first.loss.chooses_a_class:
        return models
    for classes in declared:
        if list(map(meaning, classes)) != list(map(meaning, listed or declared[0])) and (
            not listed or _overlap(listed, classes)
        ):
            problem = f"a network's classes are {clip(','.join(classes))}, not {clip(','.join(listed or declared[0]))}"
            raise InvalidError(f"{problem}; {'leave out --classes' if listed else 'the two cannot be compared'}")
    are_places = declared[0] == tuple(map(str, range(len(declared[0]))))
    if listed or are_places or labels is None or "," in labels or "*" in labels:
        return models
    return [replace(model, classes=declared[0]) for model in models]


def _overlap(one: Collection[str], other: Collection[str]) -> bool:
    return bool(set(map(meaning, one)) & set(map(meaning, other)))


def baseline_of(
    model: ScoredModel, specs: Collection[str], constants: Mapping[str, WireTensor], network: ScoredNetwork | None
) -> ScoredModel:
    """The second model is the first, but for the inputs and the network that it is given."""
    if network is None and model.network and not {*specs, *constants} & model.network.outputs.keys():
        network = model.network
    baseline = replace(model, network=network)
    shared = {name: each for name, each in model.constants.items() if name in baseline.inputs and name not in specs}
    return replace(baseline, constants=shared | dict(constants))
