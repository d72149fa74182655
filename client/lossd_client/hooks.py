"""Collecting the values of a torch module's layers, under names that `verify_network` matches."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

OUTPUT = "<output>"  # stands for the network's first output, whatever that is called
CALL_MARK = "#"  # `relu#2` is the second call of `relu`


def layer_values(module: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Call `module(*args, **kwargs)`, and give a copy of each submodule's result, by its name in `named_modules`.

    A second call of a submodule is `NAME#2`. Of several tensors the first is kept. The module's own result is under
    `<output>`, and under its keys too if it is a mapping.
    """
    values: dict[str, Any] = {}
    calls: Counter[str] = Counter()
    latest: list[Any] = []

    def copy(tensor: Any) -> Any:
        """A container returns what its last child did, and one copy serves both."""
        tensor = tensor.detach()
        if not (latest and _is_same(tensor, *latest)):
            latest[:] = tensor.data_ptr(), tensor.clone()  # the next operation may work in place
        return latest[1]

    def keep(name: str, _module: Any, _args: Any, result: Any) -> None:
        calls[name] += 1
        if (tensor := first_tensor(result)) is not None:
            values[name if calls[name] == 1 else f"{name}{CALL_MARK}{calls[name]}"] = copy(tensor)

    with ExitStack() as hooks:
        for name, child in module.named_modules():
            if name:
                hooks.enter_context(child.register_forward_hook(partial(keep, name)))
        result = module(*args, **kwargs)
    named = {name: each for name, each in result.items() if _is_tensor(each)} if isinstance(result, Mapping) else {}
    if (first := first_tensor(result)) is not None:
        named[OUTPUT] = first
    return values | {name: copy(tensor) for name, tensor in named.items() if name not in values}


def first_tensor(result: Any) -> Any:
    """None if there is none."""
    if _is_tensor(result):
        return result
    parts = result.values() if isinstance(result, Mapping) else result if isinstance(result, list | tuple) else ()
    return next((tensor for part in parts if (tensor := first_tensor(part)) is not None), None)


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "detach") and not getattr(value, "is_nested", False)


def _is_same(tensor: Any, address: int, copied: Any) -> bool:
    return bool(tensor.data_ptr() == address and tensor.dtype == copied.dtype and tensor.equal(copied))
