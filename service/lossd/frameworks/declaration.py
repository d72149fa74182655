"""Declaring a framework's loss: its quirks, and how its arguments map to a plain loss's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, Unpack

from lossd.spec import loss
from lossd.spec.declaration import LOSSES, Loss, LossFunction, LossTraits, Signatures

# One call's inputs and parameters, as attributes. An input that was left out is None.
Arguments: TypeAlias = SimpleNamespace


class Quirk(NamedTuple):
    """A difference from the plain loss, and a test of whether it affects a given call to the framework."""

    text: str
    applies: Callable[[Arguments], object] = lambda _: True
    gradient_only: bool = False


class Fixed(NamedTuple):
    """The value that an option must have for the framework's function to be the plain loss."""

    value: object


class Derived(NamedTuple):
    """A framework's argument that is computed from the plain argument named `source`."""

    source: str
    conversion: str  # for people, such as "classes last"
    to_framework: Callable[[Arguments], Any]  # takes the plain call
    to_plain: Callable[[Arguments], Any] | None = None  # takes the framework's call, and gives `source`


class Precondition(NamedTuple):
    """Which plain calls a framework's function can take. The text completes "it needs ..."."""

    text: str
    holds: Callable[[Arguments], object]


_ANY_CALL = Precondition("nothing", lambda _: True)


class ArgumentMapping:
    """How a framework's arguments correspond to those of `counterpart`, the plain form of the same loss.

    Each other keyword is one of the framework's arguments, and says where it comes from: a plain argument's name,
    `Derived` or `Fixed`. Arguments with the same name on both sides need no mention. Where no plain loss exists,
    the counterpart is another framework's, and `is_plain` is false.
    """

    def __init__(
        self,
        counterpart: str,
        *,
        is_plain: bool = True,
        precondition: Precondition = _ANY_CALL,
        adds: Callable[[Arguments], Mapping[str, Any]] = lambda _: {},  # plain arguments that the framework lacks
        accounts_for: Sequence[str] = (),  # arguments, of either side, that a `Derived` already reads
        **sources: str | Derived | Fixed,
    ) -> None:
        self.counterpart, self.is_plain, self.precondition = counterpart, is_plain, precondition
        self.adds, self.accounts_for, self.sources = adds, accounts_for, sources


class FrameworkLoss(NamedTuple):
    loss: Loss
    mappings: Sequence[ArgumentMapping]
    quirks: Sequence[Quirk]
    notes: Sequence[str]
    has_float64: bool
    is_class: bool  # its options go to a constructor, and its inputs to the instance


FRAMEWORK_LOSSES: dict[str, FrameworkLoss] = {}
FRAMEWORKS: dict[str, "Framework"] = {}  # by prefix


@dataclass(frozen=True)
class Framework:
    prefix: str
    title: str
    source: str
    aliases: Sequence[str] = ()  # other names that people search for
    has_float64: bool = True
    losses_are_classes: bool = False  # and so are named in CamelCase

    def __post_init__(self) -> None:
        FRAMEWORKS[self.prefix] = self

    def loss(
        self,
        formula: str,
        shapes: Signatures,
        example: Sequence[object] | Mapping[str, object],
        *traits: ArgumentMapping | Quirk | str,
        name: str | None = None,
        has_float64: bool = True,
        **options: Unpack[LossTraits],
    ) -> Callable[[LossFunction], LossFunction]:
        """Declare one of the framework's functions.

        `example` holds its arguments by name or by position. A trait that is a string is a note on how to call the
        function. Unlike a `Quirk`, it is never given as the reason for a difference.
        """
        mappings = [trait for trait in traits if isinstance(trait, ArgumentMapping)]
        quirks = [trait for trait in traits if isinstance(trait, Quirk)]
        notes = [trait for trait in traits if isinstance(trait, str)]
        has_float64 = has_float64 and self.has_float64
        texts = [
            trait.text if isinstance(trait, Quirk) else trait
            for trait in traits
            if not isinstance(trait, ArgumentMapping)
        ]
        if not has_float64:
            texts.append(f"{self.source} has no float64 here; a float64 call gets the same formula at that width.")
        options["framework"], options["source"], options["quirks"] = self.prefix, self.source, texts
        options["rows"], options["classes"] = "N", "C"  # the letters that all the frameworks' signatures use
        if mappings and mappings[0].is_plain:
            options["like"] = mappings[0].counterpart

        def declare(function: LossFunction) -> LossFunction:
            own = function.__name__.title().replace("_", "") if self.losses_are_classes else function.__name__
            full_name = f"{self.prefix}.{name or own}"
            arguments = (
                example if isinstance(example, Mapping) else dict(zip(function.__annotations__, example, strict=False))
            )
            loss(full_name, formula=formula, shapes=shapes, example=arguments, **options)(function)
            FRAMEWORK_LOSSES[full_name] = FrameworkLoss(
                LOSSES[full_name], mappings, quirks, notes, has_float64, self.losses_are_classes
            )
            return function

        return declare
