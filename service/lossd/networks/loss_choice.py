"""How a definition or a request names its loss, or a weighted list of losses."""

from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

from pydantic import Field, FiniteFloat

from lossd.validation import Model, parse
from lossd_client.errors import InvalidError, LimitError
from lossd_client.wire.json_form import Document

MOST_TERMS = 256


class LossChoice(Model):
    """The loss on a network's output. A string is short for its name."""

    name: str | None = Field(None, min_length=1, description="Leave it out if the output is a loss already.")
    params: dict[str, Any] = Field(default_factory=dict)
    output: str | dict[str, str] | None = Field(
        None, description="The output that is the prediction; or several, by the names of the loss's inputs."
    )


class WeightedLoss(LossChoice):
    """One entry of a list of losses."""

    weight: FiniteFloat = Field(1.0, description="Its factor in the sum.")


Losses: TypeAlias = LossChoice | list[WeightedLoss]
Choice = TypeVar("Choice", bound=LossChoice)


def read_losses(document: Mapping[str, Any]) -> Document:
    """A copy with its `loss` validated. Pydantic would report a fault once for each branch of the union."""
    given = document.get("loss")
    if isinstance(given, list | tuple):
        if len(given) > MOST_TERMS:
            raise LimitError(f"loss lists {len(given)} losses; the most is {MOST_TERMS}", "loss")
        entries = [_read(WeightedLoss, each, f"loss.{place}") for place, each in enumerate(given)]
        return {**document, "loss": entries or None}
    return (
        {**document, "loss": _read(LossChoice, given, "loss") if given else None}
        if "loss" in document
        else {**document}
    )


def dump_losses(losses: Losses | None) -> Document | list[Document] | None:
    if isinstance(losses, list):
        return [each.model_dump() for each in losses]
    return losses.model_dump() if losses else None


def _read(model: type[Choice], given: Any, at: str) -> Choice:
    if not isinstance(given, str | Mapping):
        raise InvalidError(f'{at} should be a name, or an object such as {{"name": "mse_loss"}}', at, "param")
    return parse(model, {"name": given} if isinstance(given, str) else given, at)
