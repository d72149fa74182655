"""`torch.nn.functional`. The numbers come from torch's own kernels, after checks for what would crash them."""

from collections.abc import Callable, Mapping
from typing import Unpack

from lossd.frameworks.declaration import ArgumentMapping, Derived, Framework, Quirk
from lossd.spec.declaration import LOSSES, LossFunction, LossTraits, Signatures

pytorch = Framework("torch", "PyTorch", "torch 2.13.0")


def torch_loss(
    plain: Callable[..., object],
    *traits: Quirk | str,
    shapes: Signatures | None = None,
    sources: Mapping[str, Derived] | None = None,
    **options: Unpack[LossTraits],
) -> Callable[[LossFunction], LossFunction]:
    """Declare torch's function of the same name as a plain loss, whose formula, shapes and example it takes."""
    declared = LOSSES[plain.__name__]
    mapping = ArgumentMapping(declared.name)
    mapping.sources.update(sources or {})
    options["outputs"], options["symbols"] = declared.outputs, declared.symbols
    return pytorch.loss(declared.formula, shapes or declared.shapes, declared.example, mapping, *traits, **options)
