"""The optimizers: torch.optim's options and arithmetic, over state that is plain named tensors and so can be stored."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from lossd.validation import Model, parse
from lossd_client.errors import InvalidError, clip, suggest

# Keyed `SLOT/PARAMETER`, with torch's names for the slots.
State: TypeAlias = dict[str, Tensor]

_Rate = Annotated[float, Field(ge=0, le=1e30)]
_Decay = Annotated[float, Field(ge=0, lt=1)]


class _Optimizer(Model):
    lr: _Rate = 1e-3
    weight_decay: _Rate = 0
    maximize: bool = False


class SGD(_Optimizer):
    """Stochastic gradient descent, as `torch.optim.SGD`."""

    name: Literal["sgd"]
    momentum: _Rate = 0
    dampening: Annotated[float, Field(ge=0, le=1)] = 0
    nesterov: bool = False

    copies: ClassVar[int] = 1  # of the parameters, held as state

    @model_validator(mode="after")
    def _has_momentum_if_needed(self) -> Self:
        if self.nesterov and (not self.momentum or self.dampening):
            raise ValueError("nesterov needs a momentum above 0 and no dampening")
        if self.dampening and not self.momentum:
            raise ValueError("dampening has no effect without a momentum above 0")
        return self

    def step(self, parameters: Mapping[str, Tensor], grads: Mapping[str, Tensor], state: State) -> None:
        """Change, in place, the parameters that have a gradient, and the state."""
        keys = [f"momentum_buffer/{name}" for name in grads]
        buffers = [state.get(key) for key in keys]
        with torch.no_grad():
            options = self.model_dump(exclude={"name"})
            sgd([parameters[name] for name in grads], list(grads.values()), buffers, foreach=False, **options)
        state.update({key: buffer for key, buffer in zip(keys, buffers, strict=True) if buffer is not None})


class _Adam(_Optimizer):
    betas: Annotated[list[_Decay], Field(min_length=2, max_length=2)] = Field([0.9, 0.999])
    eps: _Rate = 1e-8
    amsgrad: bool = False

    copies: ClassVar[int] = 3
    decoupled: ClassVar[bool] = False

    def step(self, parameters: Mapping[str, Tensor], grads: Mapping[str, Tensor], state: State) -> None:
        """Change, in place, the parameters that have a gradient, and the state."""

        def slot(title: str) -> list[Tensor]:
            for name, grad in grads.items():
                if f"{title}/{name}" not in state:
                    start = torch.zeros((), dtype=torch.float64) if title == "step" else torch.zeros_like(grad)
                    state[f"{title}/{name}"] = start
            return [state[f"{title}/{name}"] for name in grads]

        with torch.no_grad():
            adam(
                [parameters[name] for name in grads],
                list(grads.values()),
                slot("exp_avg"),
                slot("exp_avg_sq"),
                slot("max_exp_avg_sq") if self.amsgrad else [],
                slot("step"),
                foreach=False,
                decoupled_weight_decay=self.decoupled,
                beta1=self.betas[0],
                beta2=self.betas[1],
                **self.model_dump(exclude={"name", "betas"}),
            )


class Adam(_Adam):
    """As `torch.optim.Adam`: weight decay is added to the gradient."""

    name: Literal["adam"]


class AdamW(_Adam):
    """As `torch.optim.AdamW`: weight decay shrinks the parameters directly."""

    name: Literal["adamw"]
    weight_decay: _Rate = 0.01

    decoupled: ClassVar[bool] = True


Optimizer: TypeAlias = SGD | Adam | AdamW
_BY_NAME: dict[str, type[Optimizer]] = {"sgd": SGD, "adam": Adam, "adamw": AdamW}


def read_optimizer(given: Any) -> Optimizer:
    """Read `{"name", "lr", ...}`. The name may be in any case, as torch's `AdamW` is."""
    if isinstance(given, str):
        given = {"name": given}
    if not isinstance(given, Mapping) or not isinstance(given.get("name"), str):
        raise InvalidError('optimizer should be an object such as {"name": "adam", "lr": 0.001}', "optimizer", "param")
    name = given["name"].lower()
    if name not in _BY_NAME:
        message = f"the optimizer {clip(name)} is unknown; {suggest(name, _BY_NAME)}"
        raise InvalidError(message, "optimizer.name", "param")
    try:
        return parse(_BY_NAME[name], {**given, "name": name}, "optimizer")
    except InvalidError as error:
        raise InvalidError(str(error), error.field, "param") from None
