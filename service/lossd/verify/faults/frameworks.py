"""Numbers that are right for another framework's function of the same name."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossd.devices import to_numpy
from lossd.engine.call import Call
from lossd.frameworks.declaration import FRAMEWORK_LOSSES, ArgumentMapping, Arguments, FrameworkLoss
from lossd.frameworks.translation import Translation, arguments_of, counterparts, to_framework, to_plain
from lossd.spec import Params, Terms
from lossd.spec.declaration import LOSSES, Loss
from lossd.verify.faults.registry import Scope, fault
from lossd.verify.reference import Reference
from lossd.verify.variants import Tensors, Variant
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import FLOATS


def _has_counterpart(reference: Reference) -> bool:
    loss = reference.loss
    plain = LOSSES[loss.like] if loss.like else loss
    return plain in LOSSES.values() and any(other.loss is not loss for other, _ in counterparts(plain))


@fault(
    "framework",
    _has_counterpart,
    scope=Scope.BROAD,
    rarity=1,
    standalone=True,
    fix="Decide whose convention you want; `lossd compare` says how they differ on this input.",
)
def framework(reference: Reference) -> Iterator[Variant]:
    """This is exactly what another framework returns for its function of the same name."""
    try:
        plain, arguments = _as_plain(reference.loss, {**reference.inputs, **reference.params})
    except InvalidError:
        return
    for theirs, mapping in counterparts(plain):
        tried: list[Params] = [reference.params] if theirs.loss is reference.loss else []
        for compensate in (True, False) if mapping.precondition.holds(arguments) else ():
            try:
                translation = to_framework(theirs, mapping, arguments, compensate=compensate)
            except InvalidError:
                continue
            call = _checked(reference, theirs.loss, translation)
            if call and call.params not in tried:
                tried.append(call.params)
                yield Variant(
                    theirs.loss.name, formula=partial(_their_terms, reference, theirs, mapping, compensate, call)
                )


def _as_plain(loss: Loss, given: dict[str, Any]) -> tuple[Loss, Arguments]:
    if not loss.plain:
        loss, given = to_plain(FRAMEWORK_LOSSES[loss.name], arguments_of(loss, given))
    return loss, arguments_of(loss, given)


def _checked(reference: Reference, loss: Loss, translation: Translation) -> Call | None:
    inputs = {name: value for name, value in translation.arguments.items() if name in loss.inputs}
    params = {name: value for name, value in translation.arguments.items() if name not in inputs}
    return reference.rebound(loss, {name: to_numpy(tensor) for name, tensor in inputs.items()}, params)


def _their_terms(
    reference: Reference,
    theirs: FrameworkLoss,
    mapping: ArgumentMapping,
    compensate: bool,
    call: Call,
    inputs: Tensors,
    params: Params,
) -> Terms:
    translation = to_framework(
        theirs, mapping, _as_plain(reference.loss, {**inputs, **params})[1], compensate=compensate
    )
    # Some quirks, such as how 1 - 1e-7 rounds, exist only in float32.
    width = torch.float64 if reference.call.dtype == np.float64 else torch.float32

    def typed(name: str) -> Tensor:
        floats = call.inputs[name].dtype in FLOATS
        return translation.arguments[name].to(width) if floats else reference.widened(call.inputs[name])

    terms = theirs.loss.terms({name: typed(name) for name in call.inputs}, call.params)
    if translation.then == "batchmean":
        return replace(terms, reduction="mean", weights=terms.values.new_tensor(reference.call.layout.rows))
    return replace(terms, reduction="sum" if translation.then == "sum" else "mean") if translation.then else terms
