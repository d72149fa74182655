"""The steps of a recorded function, and an edit to some of them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

Key: TypeAlias = int | str  # an operand's position or keyword
Shape: TypeAlias = tuple[int, ...]

LARGEST_EPSILON = 1e-3
OPERATION = -1  # the position at which an edit borrows the calls that made a step's operands, by their keys


class Origin(NamedTuple):
    """Which result of which step a value is. The function's arguments are the results of step -1."""

    step: int
    position: int = 0


class Value(NamedTuple):
    """What is kept of an operand or a result: of a tensor only its shape, so that a trace takes little memory."""

    origin: Origin | None = None
    shape: Shape | None = None
    floating: bool = False
    boolean: bool = False
    constant: Any = None  # whatever is not a tensor

    @property
    def is_number(self) -> bool:
        return type(self.constant) in (int, float)

    @property
    def is_epsilon(self) -> bool:
        return self.is_number and 0 < abs(self.constant) <= LARGEST_EPSILON


class Place(NamedTuple):
    code: CodeType
    instruction: int
    line: int


@dataclass(eq=False)
class Step:
    """One call to torch or to a primitive, or one piece of arithmetic on an option."""

    index: int
    name: str
    function: Callable[..., Any]
    operands: dict[Key, Value]
    place: Place
    variables: dict[str, Value]  # those in scope that hold an argument or the result of a step
    parent: "Step | None"  # the fused operation or primitive whose textbook form this step belongs to
    results: list[Value] = field(default_factory=list)
    inner: int = 0  # how many of the following steps make up its own textbook form, and then its other form
    other_form: range = range(0)  # the indices of the latter
    in_other_form: bool = False
    work: float = 0
    is_remembered: bool = False  # a replay may keep its result for the next, since the results so far are small

    @property
    def result(self) -> Value:
        return self.results[0] if self.results else Value()

    def ancestors(self) -> Iterator["Step"]:
        step = self.parent
        while step:
            yield step
            step = step.parent


class PendingStep(NamedTuple):
    """A step that is about to run, with its real operands."""

    function: Callable[..., Any]
    operands: dict[Key, Any]
    borrowed: Any = None  # the earlier value that the edit asked for

    def run(self, changed: Mapping[Key, Any] | None = None) -> Any:
        operands = self.operands | dict(changed or {})
        positional = [value for key, value in operands.items() if isinstance(key, int)]
        return self.function(*positional, **{key: value for key, value in operands.items() if isinstance(key, str)})


Change: TypeAlias = Callable[[PendingStep], Any]


@dataclass(frozen=True, eq=False)
class Edit:
    """The same change to each of some steps. The remaining fields say how it reads in the source of the first."""

    steps: tuple[Step, ...]
    change: Change
    words: str = ""  # may name `{old}` and `{new}`, the expression before and after, and operands as `{_0}`
    # An expression that takes the place of the step, or of its `operand`. In it `_` is what stood there, `_0` and
    # `_1` are the step's operands, and `_borrowed` is the earlier value.
    template: str = ""
    operand: Key | None = None
    renamed: str = ""  # the function to call instead, where there is no template
    swapped: tuple[Key, ...] = ()  # or the two operands that change places
    # Or the step is applied before the borrowed call, to these operands of that call in place of its own `operand`.
    # With no `operand`, it is applied to those of the calls that made its first two.
    moved_into: tuple[Key, ...] = ()
    borrows: Mapping[int, Origin] = field(default_factory=dict)  # by the index of the step

    @property
    def has_source(self) -> bool:
        return bool(self.template or self.renamed or self.swapped or self.moved_into)

    @property
    def identity(self) -> tuple[object, ...]:
        """The same for the same edit in a trace of another input."""
        step = self.steps[0]
        borrowed = self.borrows.get(step.index)
        distance = borrowed and (borrowed.position, step.index - borrowed.step if borrowed.step >= 0 else -1)
        places = tuple(each.place for each in (step, *step.ancestors()))
        return (
            places,
            len(self.steps) > 1,
            self.words,
            self.template,
            self.operand,
            self.renamed,
            self.swapped,
            self.moved_into,
            distance,
        )


class Slip(NamedTuple):
    edit: Edit
    rare: bool = False
    # It takes away a guard or a gradient, so that a result of nothing but NaN or 0 is no accident.
    degenerate: bool = False


def on_result(function: Callable[[Any], Any]) -> Change:
    return lambda operation: function(operation.run())


def on_operand(key: Key, function: Callable[[Any], Any]) -> Change:
    return lambda operation: operation.run({key: function(operation.operands[key])})


def axis_operand(step: Step) -> Key:
    """Where a reduction or a softmax takes its axis, whether or not this call gives one."""
    position = 2 if step.name in ("norm", "vector_norm", "normalize") else 1
    return next((key for key in ("axis", position) if key in step.operands), "dim")
