"""Running torch code, backward pass included, on tensors that have shapes and formulas but no values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from lossd.engine.backends.compiled import operators
from lossd.engine.backends.compiled.formulas import Formula, Space
from lossd.engine.backends.compiled.graph import Buffer, Index, Scalar, Type, UnsupportedError

_MOST_OPERATIONS = 5000
# These say where and how a tensor is stored, not what it holds.
_STORAGE_OPTIONS = {"device", "layout", "memory_format", "pin_memory", "non_blocking", "requires_grad", "implicit"}


@dataclass
class _Memory:
    """What a tensor shares with its views."""

    writes: int = 0


class Symbol(Tensor):
    """Only the tensor that was written to in place has the new formula, so its views can no longer be read."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl
    _formula: Formula
    _memory: _Memory
    _writes_seen: int
    _writable: bool

    @staticmethod
    def of(formula: Formula, view_of: "Symbol | None" = None, *, writable: bool = True) -> "Symbol":
        symbol = Symbol._make_wrapper_subclass(Symbol, formula.shape, dtype=formula.dtype)
        torch._C._set_throw_on_mutable_data_ptr(symbol)  # or an extension in C would follow a null pointer
        symbol._formula, symbol._memory = formula, _Memory() if view_of is None else view_of._memory
        symbol._writes_seen, symbol._writable = symbol._memory.writes, writable
        return symbol

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise UnsupportedError("a traced tensor that is used after its trace")

    @property
    def formula(self) -> Formula:
        if self._writes_seen != self._memory.writes:
            raise UnsupportedError("reading a view of a tensor that was written to in place")
        return self._formula

    def write(self, formula: Formula) -> "Symbol":
        if formula.shape != self.shape or not self._writable:
            raise UnsupportedError("writing to a view in place")
        self._memory.writes += 1
        self._formula, self._writes_seen = formula.derive(self.shape, formula.at, self.dtype), self._memory.writes
        return self


class SymbolicTracer(TorchDispatchMode):
    """Within this, torch's operators give symbols.

    `if marks.any()` is taken to be false, and `if marks.all()` true. `exceptions` gathers where that would be wrong.
    """

    def __init__(self, space: Space) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.space = space
        self.exceptions: list[Formula] = []
        self.refusal: Exception | None = None  # kept, since the traced code may catch it and carry on another way
        self._operations = 0

    def __enter__(self) -> "SymbolicTracer":
        _push_mode(self)  # torch's own also sets flags of the whole process, which other threads would see
        return self

    def __exit__(self, *_: object) -> None:
        _pop_mode()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import torch's compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._run(func, args, kwargs or {})
        except Exception as error:
            self.refusal = error
            raise

    def formula(self, tensor: Tensor) -> Formula:
        if isinstance(tensor, Symbol):
            if tensor.formula.space is not self.space:
                raise UnsupportedError("a tensor that was kept from an earlier call")
            return tensor.formula
        wide = torch.float64 if tensor.is_floating_point() else torch.promote_types(tensor.dtype, torch.int64)
        with torch._C._DisableTorchDispatch():
            values = tensor.detach().to(wide, memory_format=torch.contiguous_format, copy=True).numpy()
        buffer = Buffer(values.dtype.name, values.shape)

        def element(index: Index) -> Scalar:
            if len(fixed := [place for place in index if isinstance(place, int)]) == len(index):
                return self.space.number(values.item(*fixed))
            self.space.constants[buffer] = values
            return self.space.load(buffer, index)

        return Formula(self.space, buffer.shape, tensor.dtype, element)

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._operations += 1
        if self._operations > _MOST_OPERATIONS:
            raise UnsupportedError(f"over {_MOST_OPERATIONS} operations")
        name = func.overloadpacket.__name__ if func.namespace in ("aten", "prims") else ""
        in_place = name.endswith("_")
        name = name.removesuffix("_")
        options = {key: value for key, value in kwargs.items() if key not in _STORAGE_OPTIONS}
        if name == "_local_scalar_dense":
            return self._assume(self.formula(args[0]))
        if name in operators.POINTWISE:
            result = self._pointwise(func, operators.POINTWISE[name], args, options)
        elif name in operators.FACTORIES:
            result = operators.FACTORIES[name](self.space, *args, **options)
        elif lowering := operators.VIEWS.get(name) or operators.OTHERS.get(name):
            result = lowering(*_mapped(self.formula, args, Tensor), **options)
        else:
            with self:
                result = func.decompose(*args, **kwargs) if func._can_decompose() else NotImplemented
                if result is NotImplemented and func in decomposition_table:
                    result = decomposition_table[func](*args, **kwargs)
            if result is NotImplemented:
                raise UnsupportedError(f"the operator {func}")
            return result
        if in_place:
            return args[0].write(result)
        if name in operators.VIEWS:
            # torch copies some views that a symbol does not, after which a write would reach another tensor.
            writable = name == "detach" and getattr(args[0], "_writable", False)
            base = args[0] if isinstance(args[0], Symbol) else None
            return _mapped(lambda formula: Symbol.of(formula, base, writable=writable), result, Formula)
        return _mapped(Symbol.of, result, Formula)

    def _pointwise(self, func: Any, apply: Callable[..., Scalar], args: Any, options: dict[str, Any]) -> Formula:
        # torch itself says which type the result has, from tensors of one element.
        stand_ins = _mapped(_stand_in, args, Tensor)
        dtype = func(*stand_ins, **options).dtype
        operands = _mapped(self.formula, args, Tensor)
        formulas = [each for each in operands if isinstance(each, Formula)]
        shape = operators.broadcast_shape(*(each.shape for each in formulas))
        # What it computes in, which for a comparison is not the result's type.
        common = torch.result_type(*stand_ins) if dtype is torch.bool and len(args) == 2 else dtype

        def element(index: Index) -> Scalar:
            def node(operand: Formula | float | None) -> Scalar | None:
                if operand is None:
                    return None
                found = operand.at(index) if isinstance(operand, Formula) else self.space.number(operand)
                found = found.to(Type.FLOAT) if common.is_floating_point else found
                return found.apply("to_float32") if common is torch.float32 else found

            return apply(*map(node, operands), **{key: node(value) for key, value in options.items()})

        return Formula(self.space, shape, dtype, element)

    def _assume(self, formula: Formula) -> bool:
        if formula.assumption is None:
            raise UnsupportedError("Python code that reads a tensor's value")
        exceptions, usual = formula.assumption
        self.exceptions.append(exceptions)
        return usual


def _stand_in(tensor: Tensor) -> Tensor:
    return torch.ones((1,) if tensor.ndim else (), dtype=tensor.dtype)


def _mapped(function: Callable[[Any], Any], value: Any, kind: type) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_mapped(function, each, kind) for each in value)
    return function(value) if isinstance(value, kind) else value
