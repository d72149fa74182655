"""The same call with another value of one option."""

import inspect
import math
from collections.abc import Iterator
from itertools import combinations
from typing import Any, Literal, get_args, get_origin

from lossd.spec import Option, Reduction
from lossd.spec.declaration import Loss
from lossd.verify.edits.steps import LARGEST_EPSILON
from lossd.verify.faults.registry import Scope, fault
from lossd.verify.reference import Reference
from lossd.verify.variants import Variant


@fault("other-option", scope=Scope.GENERAL, rarity=1, fix="Use the same value, with the same meaning, on both sides.")
def other_option(reference: Reference) -> Iterator[Variant]:
    """The call was made with another value of one option."""
    loss, params = reference.loss, reference.params
    for name, param in loss.params.items():
        if name == loss.option_names.get(Option.OUTPUT_TYPE):
            continue
        value = params[name]
        tried = [value, param.empty]
        words = [(word, "", False) for word in _words_in_source(loss)] if param.annotation is str else []
        for other, how, rare in [(defaults(loss)[name], "", False), *words, *alternatives(value, param.annotation)]:
            if other not in tried and reference.accepts({name: other}):
                tried.append(other)
                shown = f"{other:.6g}" if isinstance(other, float) else repr(other)
                explanation = f"This is the result for {name}={shown}{f' ({how})' if how else ''}, not {value!r}."
                detail = f"{name}: {how or shown}"
                unguarded = other == 0 and isinstance(value, float) and abs(value) <= LARGEST_EPSILON
                yield Variant(detail, params={name: other}, explanation=explanation, rare=rare, degenerate=unguarded)
    numbers = [name for name, value in params.items() if isinstance(value, float)]
    for one, other in combinations(numbers, 2):
        # Two options that start out alike, as the smoothing of a numerator and of a denominator, are changed together.
        for value, how, rare in alternatives(params[one], float) if params[one] == params[other] else ():
            if value != params[one] and reference.accepts(both := {one: value, other: value}):
                explanation = f"This is the result with {one} and {other} both {value:.6g}, not {params[one]!r}."
                yield Variant(f"{one} and {other}: {how or value}", params=both, explanation=explanation, rare=rare)
        swapped = {one: params[other], other: params[one]}
        if params[one] != params[other] and reference.accepts(swapped):
            explanation = f"This is the result with the values of {one} and {other} swapped."
            yield Variant(f"{one} and {other} swapped", params=swapped, explanation=explanation)


def defaults(loss: Loss) -> dict[str, Any]:
    """A loss made of a user's function has the call's options as its defaults, so the function's own are looked up."""
    own = inspect.signature(_source(loss)).parameters if inspect.isfunction(_source(loss)) else {}
    return {name: own.get(name, param).default for name, param in loss.params.items()}


def _source(loss: Loss) -> Any:
    function = inspect.unwrap(loss.function)
    return getattr(type(function), "forward", function)


def _words_in_source(loss: Loss) -> list[str]:
    """What a string option of no declared choices may be compared with."""
    constants = _source(loss).__code__.co_consts if inspect.isfunction(_source(loss)) else ()
    flat = (part for each in constants for part in (each if isinstance(each, tuple | frozenset) else [each]))
    return sorted(each for each in flat if isinstance(each, str) and each.isidentifier())


def alternatives(value: Any, annotation: Any) -> Iterator[tuple[Any, str, bool]]:
    """Each with how it follows from the value, and whether it is rare."""
    choices = list(_choices(annotation))
    if not choices and value in (reductions := list(_choices(Reduction))):
        choices = reductions
    yield from ((choice, "", False) for choice in choices)
    if isinstance(value, bool):
        yield not value, "", False
    elif isinstance(value, float) or (isinstance(value, int) and float in _types(annotation)):
        yield from ((other, "", False) for other in (0.0, 1.0))
        if abs(value) <= LARGEST_EPSILON:
            yield from ((10.0**-power, "", value == 0) for power in range(1, 16))
        elif math.isfinite(value):
            yield from ((1 - value, "1 less it", False), (1 / value, "its inverse", False))
            yield from ((value * value, "its square", False), (math.sqrt(abs(value)), "its square root", True))
            yield from ((-value, "its negative", True), (2 * value, "twice it", True), (value / 2, "half it", True))
        yield from ((other, "", True) for other in (2.0, 0.5, 0.25, 0.2, 0.1, 0.07, 0.05, 0.01))
    elif isinstance(value, int):
        yield from ((other, "", False) for other in (0, 1, -1, 2, value - 1, value + 1))


def _choices(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    elif annotation is type(None):
        yield None
    else:
        for part in get_args(annotation):
            yield from _choices(part)


def _types(annotation: Any) -> list[Any]:
    return [annotation, *(each for part in get_args(annotation) for each in _types(part))]
