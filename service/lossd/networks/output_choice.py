"""Which of a network's values a loss reads."""

from typing import NamedTuple

from lossd.networks.graph import Graph, holds_floats
from lossd.networks.loss_choice import LossChoice
from lossd.networks.stored import Structure
from lossd.spec.declaration import Loss
from lossd_client.errors import InvalidError, clip, suggest


class Fields(NamedTuple):
    """Where a loss and its targets stand in the request."""

    loss: str = "loss"
    targets: str = "targets"


def prediction_outputs(
    structure: Structure, loss: Loss, output: str | dict[str, str] | None, at: Fields
) -> dict[str, str]:
    able = [name for name, each in loss.inputs.items() if each.role.differentiable]
    chosen = (
        output
        if output and isinstance(output, dict)
        else {loss.prediction: output or _only_output(structure.graph, at)}
    )
    for name, value in chosen.items():
        if name not in able:
            problem = f"{clip(name)} is not an input of {loss.name} that a network can give; {suggest(name, able)}"
            raise InvalidError(problem, f"{at.loss}.output", "param")
        structure.check_value(str(value), f"{at.loss}.output")
    return {name: str(chosen[name]) for name in able if name in chosen}


def _only_output(graph: Graph, at: Fields) -> str:
    """A classifier's labels beside its probabilities leave no choice, as a loss needs floats."""
    floats = [name for name, port in graph.outputs.items() if holds_floats(port)] or list(graph.outputs)
    if len(floats) > 1:
        problem = f"the network has several outputs, so {at.loss}.output must name one; {suggest('', floats)}"
        raise InvalidError(problem, f"{at.loss}.output", "param")
    return floats[0]


def loss_output(structure: Structure, choice: LossChoice, at: Fields) -> str:
    scalars = [name for name, port in structure.graph.outputs.items() if port.shape == ()]
    output = choice.output or (scalars[0] if len(scalars) == 1 else None)
    if choice.params or not isinstance(output, str):
        raise InvalidError('the network has no loss; give one, as in "loss": {"name": "mse_loss"}', at.loss, "param")
    structure.check_value(output, f"{at.loss}.output")
    return output
