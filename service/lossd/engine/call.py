"""From a request to a `Call`: everything is checked and priced here, on numpy arrays, before torch runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lossd.engine.inputs import as_role, check_values
from lossd.engine.plan import Form, Plan, plan
from lossd.limits import Limits
from lossd.spec import InputWarning
from lossd.spec.declaration import Loss
from lossd.validation import MAX_OPTION_VALUES, read_tensors
from lossd_client.errors import InvalidError, clip, suggest
from lossd_client.wire.dtypes import DTYPES, Array
from lossd_client.wire.tensors import UntypedTensor, WireTensor, convert, values


@dataclass
class Call(Plan):
    inputs: dict[str, Array]  # those given, each in the type that its role asks for
    grad_outputs: dict[str, Array]
    warnings: list[InputWarning]


def bind(loss: Loss, document: Mapping[str, Any], limits: Limits, default_device: str = "auto") -> Call:
    options = read_tensors(document)
    tensors = options.pop("inputs") if _names_tensors(options.get("inputs")) else {}
    forms = {name: None if tensor is None else _form(name, tensor, limits) for name, tensor in tensors.items()}
    planned = plan(loss, forms, options, default_device)
    limits.admit(planned.cost)

    inputs = {name: as_role(tensors[name], role, planned.dtype, name) for name, role in planned.roles.items()}
    warnings = check_values(loss, inputs, planned.roles, planned.params, planned.layout)
    if loss.check and (notice := loss.check(inputs, planned.params)):
        warnings.append(notice)
    return Call(**vars(planned), inputs=inputs, grad_outputs=_upstream(planned), warnings=warnings)


def _names_tensors(inputs: object) -> bool:
    """What does not is left among the options, where Pydantic refuses it."""
    return type(inputs) is dict and len(inputs) <= MAX_OPTION_VALUES


def _form(name: str, tensor: WireTensor, limits: Limits) -> Form:
    form = Form(tensor.array.shape, None) if isinstance(tensor, UntypedTensor) else Form(tensor.shape, tensor.dtype)
    if len(form.shape) > limits.max_rank:
        limits.check("max_rank", len(form.shape), f"the rank of {clip(name)}", f"inputs.{clip(name)}")
    return form


def _upstream(planned: Plan) -> dict[str, Array]:
    loss, upstream = planned.loss, {}
    for name, tensor in planned.upstream.items():
        field = f"grad_outputs.{name}"
        if name not in loss.outputs:
            raise InvalidError(f"{loss.name} has no output {clip(name)}; {suggest(name, loss.outputs)}", field, "grad")
        if tensor is not None:
            upstream[name] = convert(values(tensor), DTYPES.get(planned.params.get("dtype", ""), planned.dtype), field)
    if upstream and not planned.grad:
        message = "grad_outputs has no effect without grad; name the inputs to differentiate by"
        raise InvalidError(message, "grad", "grad")
    return upstream
