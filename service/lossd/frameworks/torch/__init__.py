"""`torch.nn.functional`. The numbers come from torch's own kernels, once nothing is left that could crash them."""

from collections.abc import Callable, Mapping
from typing import Unpack

from lossd.frameworks.declaration import Framework, Like, Made, Quirk, Shapes
from lossd.spec.declaration import LOSSES, LossFunction, LossTraits

pytorch = Framework("torch", "torch 2.13.0")


def mirrors(
    plain: Callable[..., object],
    *traits: Quirk | str,
    shapes: Shapes | None = None,
    sources: Mapping[str, Made] | None = None,
    **options: Unpack[LossTraits],
) -> Callable[[LossFunction], LossFunction]:
    """Declare the function whose name, arguments, formula and example a plain loss shares."""
    twin = LOSSES[plain.__name__]
    like = Like(twin.name)
    like.sources.update(sources or {})
    options["outputs"] = twin.outputs
    return pytorch.loss(twin.formula, shapes or twin.shapes, twin.example, like, *traits, **options)
