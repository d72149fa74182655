"""From a request to a `Call`: everything is checked and priced here, on numpy arrays, before torch runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lossd.engine.inputs import as_float, as_role, check_values, traceable_domains
from lossd.engine.plan import CallPlan, TensorType, plan
from lossd.limits import Limits
from lossd.spec import InputWarning
from lossd.spec.declaration import Loss
from lossd.validation import MAX_OPTION_VALUES, read_tensors
from lossd_client.errors import InvalidError, clip, suggest
from lossd_client.wire.dtypes import Array
from lossd_client.wire.tensors import UntypedTensor, WireTensor, values


@dataclass
class Call(CallPlan):
    inputs: dict[str, Array]  # those given, each in the type that its role asks for
    grad_outputs: dict[str, Array]
    warnings: list[InputWarning]
    unchecked: tuple[str, ...] = ()  # inputs whose domains are left to `evaluate`
    admit_autograd: Callable[[], None] | None = None  # refuses the call, if it was admitted at its kernel's price

    def blocks(self) -> list[slice | None]:
        """The rows to compute at a time. None stands for the whole call."""
        rows, step = self.layout.rows, self.block_rows
        return [slice(start, min(start + step, rows)) for start in range(0, rows, step)] if step else [None]

    def block(self, arrays: dict[str, Array], rows: slice | None) -> dict[str, Array]:
        """Views of those rows, of arrays that have the shapes of the inputs of their names."""
        if rows is None:
            return arrays
        axes = self.layout.row_axes
        return {
            name: each[*(slice(None),) * axes[name], rows] if name in axes else each for name, each in arrays.items()
        }


def bind(
    loss: Loss, document: Mapping[str, Any], limits: Limits, default_device: str = "auto", *, defer: bool = False
) -> Call:
    """With `defer`, what a kernel can spare a large call is left to `evaluate`: domain checks and autograd's price."""
    options = read_tensors(document)
    tensors = options.pop("inputs") if _names_tensors(options.get("inputs")) else {}
    types = {name: None if tensor is None else _type_of(name, tensor, limits) for name, tensor in tensors.items()}
    planned = plan(loss, types, options, default_device)
    admit_autograd = None
    if defer and planned.cost.memory > limits.max_memory and (cost := planned.kernel_cost):
        what = "this call's working memory, since no compiled kernel takes it (is there a NaN or an infinity?),"
        admit_autograd = partial(limits.check, "max_memory", planned.cost.memory, what)
        planned = replace(planned, cost=cost)
    limits.admit(planned.cost)

    inputs = {name: as_role(tensors[name], role, planned, name) for name, role in planned.roles.items()}
    unchecked = tuple(traceable_domains(inputs, planned.roles)) if defer and planned.block_rows else ()
    warnings = check_values(planned, inputs, unchecked)
    if loss.check and (warning := loss.check(inputs, planned.params)):
        warnings.append(warning)
    return Call(
        **vars(planned),
        inputs=inputs,
        grad_outputs=_upstream(planned),
        warnings=warnings,
        unchecked=unchecked,
        admit_autograd=admit_autograd,
    )


def _names_tensors(inputs: object) -> bool:
    """What does not is left among the options, where Pydantic refuses it."""
    return type(inputs) is dict and len(inputs) <= MAX_OPTION_VALUES


def _type_of(name: str, tensor: WireTensor, limits: Limits) -> TensorType:
    found = (
        TensorType(tensor.array.shape, None)
        if isinstance(tensor, UntypedTensor)
        else TensorType(tensor.shape, tensor.dtype)
    )
    if len(found.shape) > limits.max_rank:
        limits.check("max_rank", len(found.shape), f"the rank of {clip(name)}", f"inputs.{clip(name)}")
    return found


def _upstream(planned: CallPlan) -> dict[str, Array]:
    loss, upstream = planned.loss, {}
    for name, tensor in planned.upstream.items():
        field = f"grad_outputs.{name}"
        if name not in loss.outputs:
            raise InvalidError(f"{loss.name} has no output {clip(name)}; {suggest(name, loss.outputs)}", field, "grad")
        if tensor is not None:
            upstream[name] = as_float(values(tensor), planned.output_dtype, field, exact=not planned.rounds_inputs)
    if upstream and not (planned.grad or planned.hessian):
        message = "grad_outputs has no effect without grad; name the inputs to differentiate by"
        raise InvalidError(message, "grad", "grad")
    return upstream
