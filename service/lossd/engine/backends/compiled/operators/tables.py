"""The operators that are not pointwise, by name."""

from collections.abc import Callable
from typing import Any, TypeVar

from lossd.engine.backends.compiled.formulas import Formula
from lossd.engine.backends.compiled.graph import UnsupportedError

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

# These take formulas. The first table's results share their argument's memory.
VIEWS: dict[str, Callable[..., Any]] = {}
OTHERS: dict[str, Callable[..., Any]] = {}
# These take a space first, then what the operator does.
FACTORIES: dict[str, Callable[..., Formula]] = {}


def named(table: dict[str, Callable[..., Any]], *names: str) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        table.update(dict.fromkeys(names, function))
        return function

    return register


def refuse(what: str) -> Any:
    raise UnsupportedError(what)
