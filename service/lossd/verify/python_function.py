"""Somebody's Python function, asked to answer test vectors in torch, numpy or JAX."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossd.devices import to_torch
from lossd.spec import Params
from lossd.spec.declaration import Loss
from lossd.verify.grading import AnswerError
from lossd_client.errors import clip
from lossd_client.wire.dtypes import Array
from lossd_client.wire.json_form import Document

_OTHER_ARRAYS = '; for a function of other arrays, pass arrays="numpy" or arrays="jax"'


def _sliced(tensor: Tensor) -> Tensor:
    return torch.cat([tensor, tensor], -1)[..., : tensor.shape[-1]] if tensor.ndim else tensor.clone()


def _transposed(tensor: Tensor) -> Tensor:
    if tensor.ndim < 2:
        return torch.stack([tensor, tensor], -1)[..., 0]
    return tensor.transpose(0, 1).clone(memory_format=torch.contiguous_format).transpose(0, 1)


# The same numbers, laid out as the views that models pass on are.
STRIDED = {"slices of wider tensors": _sliced, "transposed views": _transposed}


class _UnsupportedError(Exception):
    pass


@dataclass
class PythonFunction:
    function: Callable[..., Any]
    loss: Loss
    arrays: str
    device: str = "cpu"
    constants: Params = field(default_factory=dict)  # keywords for every call
    needs_gradients: bool = False  # otherwise a numpy function may return none
    # Copies each torch input, since fused kernels often write the gradient over it.
    layout: Callable[[Tensor], Tensor] = torch.clone
    first_error: Exception | None = None

    def answer(self, vector: Document) -> Document | None:
        method = {"torch": self._with_torch, "numpy": self._with_numpy, "jax": self._with_jax}[self.arrays]
        try:
            return method(vector["request"])
        except (_UnsupportedError, NotImplementedError):
            return None
        except AnswerError:
            raise
        except Exception as error:
            self.first_error = self.first_error or error
            mistaken = self.arrays == "torch" and (isinstance(error, TypeError) or "numpy" in str(error))
            raise AnswerError(f"raised {type(error).__name__}: {clip(error, 200)}{_OTHER_ARRAYS * mistaken}") from None

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        # A module's own signature takes any keyword, whatever its forward does.
        signed = self.function.forward if isinstance(self.function, torch.nn.Module) else self.function
        try:
            return inspect.signature(signed).parameters
        except ValueError:  # written in C
            return {"": inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD)}

    def _call(self, inputs: Mapping[str, Any], keywords: Params) -> tuple[Any, ...]:
        loss, takes = self.loss, self._parameters
        required = [inputs[name] for name, declared in loss.inputs.items() if declared.required]
        keywords = {**keywords, **self.constants} | {
            name: inputs[name] for name in inputs if not loss.inputs[name].required
        }
        if not (keywords.keys() <= takes.keys() or any(each.kind is each.VAR_KEYWORD for each in takes.values())):
            raise _UnsupportedError
        # Where the function has a default of its own, that is under test too.
        defaults = {name: None for name, declared in loss.inputs.items() if not declared.required}
        defaults |= {name: param.default for name, param in loss.params.items()}
        unset = [each.name for each in list(takes.values())[len(required) :] if each.default is each.empty]
        result = self.function(*required, **{name: defaults[name] for name in unset if name in defaults} | keywords)
        if result is NotImplemented:
            raise _UnsupportedError
        parts = result if isinstance(result, tuple) else (result,)
        if len(parts) > len(loss.outputs) + 1:
            raise AnswerError(f"returned {len(parts)} values, but only {self._due} are due")
        return parts

    @property
    def _due(self) -> str:
        return f"{' and '.join(self.loss.outputs)}, and optionally the gradient,"

    def _own_gradients(self, parts: tuple[Any, ...], request: Document) -> dict[str, Any] | None:
        """What the function returned after its outputs: the gradient by the first prediction, or a dict of several."""
        extra = parts[len(self.loss.outputs)] if len(parts) > len(self.loss.outputs) else None
        if extra is None or isinstance(extra, dict):
            return extra
        name = self.loss.prediction
        if (
            tuple(getattr(extra, "shape", np.shape(extra) if isinstance(extra, list) else ()))
            != request["inputs"][name].shape
        ):
            raise AnswerError(f"returned a further value that is not the gradient by {name}; only {self._due} are due")
        return {name: extra}

    def _answer(self, parts: tuple[Any, ...], grads: Mapping[str, Any] | None = None) -> Document:
        return {"outputs": dict(zip(self.loss.outputs, parts, strict=False)), "grads": dict(grads or {})}

    def _upstream(self, request: Document) -> Array | None:
        upstream: Array | None = request.get("grad_outputs", {}).get(self.loss.outputs[0])
        return upstream

    def _with_numpy(self, request: Document) -> Document:
        upstream = {} if self._upstream(request) is None else {"grad_outputs": self._upstream(request)}
        parts = self._call(
            {name: array.copy() for name, array in request["inputs"].items()}, request["params"] | upstream
        )
        grads = self._own_gradients(parts, request)
        if request["grad"] and not grads and not self.needs_gradients:
            raise _UnsupportedError
        return self._answer(parts, grads)

    def _with_torch(self, request: Document) -> Document:
        inputs = {name: to_torch(array.copy()).to(self.device) for name, array in request["inputs"].items()}
        leaves = {name: inputs[name].requires_grad_() for name in request["grad"]}
        with torch.enable_grad():
            parts = self._call({name: self.layout(tensor) for name, tensor in inputs.items()}, request["params"])
        main, own, upstream = parts[0], self._own_gradients(parts, request), self._upstream(request)
        if not isinstance(main, Tensor):
            raise AnswerError(f"returned a {type(main).__name__}, not a torch tensor{_OTHER_ARRAYS}")
        if not leaves or (own and upstream is None):
            return self._answer(parts, own)
        if own and not main.requires_grad:
            raise _UnsupportedError
        if not main.requires_grad:
            raise AnswerError("returned a loss that autograd cannot differentiate; grad=False checks values alone")
        # An output of the wrong size will be reported as such.
        fits = upstream is not None and upstream.size == main.numel()
        given = to_torch(upstream).to(main).reshape(main.shape) if upstream is not None and fits else None
        with torch.enable_grad():
            root = main.sum() if given is None else (main * given).sum()
        grads = torch.autograd.grad(root, list(leaves.values()), allow_unused=True)
        pairs = zip(leaves.items(), grads, strict=True)
        return self._answer(
            parts, {name: torch.zeros_like(leaf) if grad is None else grad for (name, leaf), grad in pairs}
        )

    def _with_jax(self, request: Document) -> Document:
        import jax

        wide = any(array.dtype == np.float64 for array in request["inputs"].values())
        with jax.enable_x64(wide or jax.config.jax_enable_x64):
            inputs = {name: jax.numpy.asarray(array) for name, array in request["inputs"].items()}

            def main_and_all(leaves: Mapping[str, Any]) -> tuple[Any, tuple[Any, ...]]:
                parts = self._call(inputs | dict(leaves), request["params"])
                return parts[0], parts

            if request["grad"]:
                leaves = {name: inputs[name] for name in request["grad"]}
                main, backward, parts = jax.vjp(main_and_all, leaves, has_aux=True)
            else:
                main, parts = main_and_all({})
            own, upstream = self._own_gradients(parts, request), self._upstream(request)
            if not request["grad"] or (own and upstream is None):
                return self._answer(parts, own)
            if upstream is None or upstream.size != main.size:
                upstream = np.ones(main.shape)
            return self._answer(parts, backward(jax.numpy.asarray(upstream.reshape(main.shape), main.dtype))[0])
