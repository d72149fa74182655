"""A network's definition, written a layer a line."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

from lossd_client.wire.json_form import Document

Shape: TypeAlias = Sequence[int | None]
LossChoice: TypeAlias = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]]


class NetworkBuilder:
    """Collects the definition that `Client.put_network` stores. The server checks it.

    >>> net = NetworkBuilder({"x": [3, 12, 12]}, loss="cross_entropy")
    >>> _ = net.add("conv", "conv2d", filters=4, kernel=3).add("flat", "flatten").add("dense", "dense", units=4)

    Shapes leave out the batch axis, and None stands for an axis of any length.
    """

    def __init__(
        self,
        inputs: Mapping[str, Shape | Mapping[str, Any]],
        *,
        loss: LossChoice | None = None,
        outputs: Sequence[str] | None = None,
        dtype: str | None = None,
        seed: int | None = None,
    ) -> None:
        self._inputs = {
            name: dict(given) if isinstance(given, Mapping) else {"shape": list(given)}
            for name, given in inputs.items()
        }
        self._layers: list[Document] = []
        options = {"loss": loss, "outputs": outputs, "dtype": dtype, "seed": seed}
        self._options = {name: value for name, value in options.items() if value is not None}

    def add(self, name: str, type: str, from_: str | Sequence[str] | None = None, **options: Any) -> Self:
        """Append a layer. It reads the layer before, unless `from_` names inputs or layers."""
        sources = {} if from_ is None else {"from": [from_] if isinstance(from_, str) else list(from_)}
        self._layers.append({"name": name, "type": type, **sources, **options})
        return self

    def __repr__(self) -> str:
        layers = ", ".join(f"{layer['name']}: {layer['type']}" for layer in self._layers)
        return f"<NetworkBuilder of {', '.join(self._inputs)} through [{layers}]>"

    def definition(self) -> Document:
        return {"inputs": dict(self._inputs), "layers": list(self._layers), **self._options}
