"""Declaring a framework's loss: its quirks, and how a plain call is put in its terms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, Unpack

from lossd.spec import Params, loss
from lossd.spec.declaration import LOSSES, Loss, LossFunction, LossTraits
from lossd.spec.shapes import Shape

# One call's inputs and parameters, as attributes. An input that was left out is None.
Arguments: TypeAlias = SimpleNamespace
Shapes: TypeAlias = str | Sequence[str] | Callable[[Params, Mapping[str, Shape]], str | Sequence[str]]


class Quirk(NamedTuple):
    """A departure from the plain loss, and a test of whether it bears on a call to the framework."""

    text: str
    shows: Callable[[Arguments], object] = lambda _: True
    gradient_only: bool = False


class Fixed(NamedTuple):
    """The setting at which a framework's function is this plain loss."""

    value: object


class Made(NamedTuple):
    """An argument worked out from the plain call's `source`. `back` recovers that from the framework's call."""

    source: str
    how: str
    make: Callable[[Arguments], Any]
    back: Callable[[Arguments], Any] | None = None


class Need(NamedTuple):
    """Which plain calls a framework's function can take. The text completes "it needs ..."."""

    text: str
    met: Callable[[Arguments], object]


ANY_CALL = Need("nothing", lambda _: True)


class Like:
    """How to ask a framework for a plain loss.

    Each keyword is one of the framework's arguments, and says where it comes from: a plain argument's name, `Made`
    or `Fixed`. Arguments with the same name on both sides need no mention. Where no plain loss exists, another
    framework's stands in for it.
    """

    def __init__(
        self,
        plain: str,
        *,
        needs: Need = ANY_CALL,
        implies: Callable[[Arguments], Mapping[str, Any]] = lambda _: {},  # plain arguments that the framework lacks
        absorbs: Sequence[str] = (),  # arguments, of either side, that a `Made` takes into account
        **sources: str | Made | Fixed,
    ) -> None:
        self.plain, self.implies, self.absorbs, self.sources = plain, implies, absorbs, sources
        self.needed, self.when = needs


class Dialect(NamedTuple):
    loss: Loss
    likes: Sequence[Like]
    quirks: Sequence[Quirk]
    notes: Sequence[str]
    has_float64: bool


DIALECTS: dict[str, Dialect] = {}


@dataclass(frozen=True)
class Framework:
    prefix: str
    source: str
    has_float64: bool = True
    has_classes: bool = False  # its losses are classes, so their names are written LikeThis

    def loss(
        self,
        formula: str,
        shapes: Shapes,
        example: Sequence[object] | Mapping[str, object],
        *traits: Like | Quirk | str,
        name: str | None = None,
        has_float64: bool = True,
        **options: Unpack[LossTraits],
    ) -> Callable[[LossFunction], LossFunction]:
        """Declare one of the framework's functions.

        `example` holds its arguments by name, or the first in order. A trait that is a bare sentence is a note on
        calling it, which never explains a difference once the call has been translated.
        """
        likes = [trait for trait in traits if isinstance(trait, Like)]
        quirks = [trait for trait in traits if isinstance(trait, Quirk)]
        notes = [trait for trait in traits if isinstance(trait, str)]
        has_float64 = has_float64 and self.has_float64
        texts = [trait.text if isinstance(trait, Quirk) else trait for trait in traits if not isinstance(trait, Like)]
        if not has_float64:
            texts.append(f"{self.source} has no float64 here; a float64 call gets the same formula at that width.")
        options["framework"], options["source"], options["quirks"] = self.prefix, self.source, texts
        options["rows"], options["classes"] = "N", "C"  # the letters that all the frameworks' signatures use
        if likes and "." not in likes[0].plain:
            options["like"] = likes[0].plain

        def declare(function: LossFunction) -> LossFunction:
            own = function.__name__.title().replace("_", "") if self.has_classes else function.__name__
            full_name = f"{self.prefix}.{name or own}"
            arguments = (
                example if isinstance(example, Mapping) else dict(zip(function.__annotations__, example, strict=False))
            )
            loss(full_name, formula=formula, shapes=shapes, example=arguments, **options)(function)
            DIALECTS[full_name] = Dialect(LOSSES[full_name], likes, quirks, notes, has_float64)
            return function

        return declare
