"""The Pydantic model of each loss's request. Each is built on first use, which keeps start-up short."""

from functools import cache
from typing import Any

from pydantic import ConfigDict, Field, create_model

from lossd.spec.declaration import Loss
from lossd.validation import Model, TensorField
from lossd_client.wire.dtypes import FloatName


class ComputeRequest(Model):
    inputs: Any
    params: Any
    grad: bool | list[str] = Field(False, description="Inputs to differentiate by, or true for all that can be.")
    hessian: bool | list[str] = Field(False, description="Inputs whose second derivatives are wanted: the diagonal.")
    grad_outputs: dict[str, TensorField] | None = Field(None, description="Upstream gradients, by output name.")
    dtype: FloatName | None = Field(None, description="The float type of the call.")
    device: str | None = Field(None, min_length=1, description="auto, cpu, cuda or cuda:N.")
    row_totals: bool = Field(False, description="Add the outputs row_sum and row_weight: each row's part of totals.")


class _Params(Model):
    model_config = ConfigDict(allow_inf_nan=False, frozen=True)


@cache
def params_model(loss: Loss) -> type[Model]:
    fields: dict[str, Any] = {
        name: (param.annotation, ... if param.default is param.empty else param.default)
        for name, param in loss.params.items()
    }
    return create_model(f"{_title(loss)}Params", __base__=_Params, **fields)


@cache
def request_model(loss: Loss) -> type[ComputeRequest]:
    inputs: dict[str, Any] = {
        name: (TensorField, Field(... if declared.required else None, description=declared.role.description))
        for name, declared in loss.inputs.items()
    }
    params = params_model(loss)
    required = any(field.is_required() for field in params.model_fields.values())
    return create_model(
        f"{_title(loss)}Request",
        __base__=ComputeRequest,
        inputs=(create_model(f"{_title(loss)}Inputs", __base__=Model, **inputs), ...),
        # Validating the empty default names the parameter that is missing.
        params=(params, Field(default_factory=dict, validate_default=True) if required else params()),
    )


def _title(loss: Loss) -> str:
    return "".join(word[:1].upper() + word[1:] for word in loss.name.replace(".", "_").split("_"))
