"""A primitive is a function written twice: as a textbook has it, and in a form that keeps its digits."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import update_wrapper
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Substitution: TypeAlias = Callable[["Primitive[..., Any]"], Callable[..., Any]]

_substitution: ContextVar[Substitution | None] = ContextVar("substitution", default=None)


class Primitive(Generic[Arguments, Result]):
    def __init__(self, textbook_form: Callable[Arguments, Result]) -> None:
        update_wrapper(self, textbook_form)
        self.textbook_form = self.stable_form = textbook_form

    def stable(self, form: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        """Declare the form that calls run."""
        self.stable_form = form
        return form

    def __call__(self, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        substitute = _substitution.get()
        result: Result = (substitute(self) if substitute else self.stable_form)(*arguments, **options)
        return result


def primitive(textbook_form: Callable[Arguments, Result]) -> Primitive[Arguments, Result]:
    """Declare a primitive by its textbook form, which is what people port and so what faults are sought in."""
    return Primitive(textbook_form)


@contextmanager
def substituting(substitution: Substitution | None) -> Iterator[None]:
    """Within this, a call to a primitive runs whatever `substitution` gives for it."""
    token = _substitution.set(substitution)
    try:
        yield
    finally:
        _substitution.reset(token)


def is_substituting() -> bool:
    return _substitution.get() is not None


def textbook(except_for: Collection[Primitive[..., Any]] = ()) -> AbstractContextManager[None]:
    """Within this, a loss runs as its textbook formula, in ordinary torch operations."""
    return substituting(lambda each: each.stable_form if each in except_for else each.textbook_form)
