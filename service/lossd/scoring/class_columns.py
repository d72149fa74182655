"""Whether the prediction's columns are the classes that the labels mean."""

import re
from collections import Counter
from collections.abc import Sequence

from lossd.files.cells import meaning
from lossd.files.columns import distinguishing_parts, numbers_of
from lossd.scoring.model import ScoredModel
from lossd_client.errors import InvalidError, clip


def class_count(model: ScoredModel, shape: tuple[int, ...] | None) -> int | None:
    """From the shape of one row of the prediction, if that has a number for each class."""
    if not model.loss.chooses_a_class or not shape or shape == (1,):
        return None
    axis = -1 if model.classes_last else model.loss.class_axis(model.loss.prediction) or -1
    return shape[axis - 1 if 0 < axis <= len(shape) else -1]


def check_classes(model: ScoredModel, names: Sequence[str], count: int | None) -> None:
    """`names` are the prediction's columns, and `count` its classes. A slip shifts or swaps the classes."""
    classes, loss = model.classes, model.loss
    if count and len(set(names)) < len(names):
        [(doubled, _)] = Counter(names).most_common(1)
        raise InvalidError(f"the column {clip(doubled)} is listed for two classes", code="column")
    if not classes or loss.labels is None:
        return
    if count:
        if count != len(classes):
            problem = f"--classes names {len(classes)} classes, but the prediction has {count}"
            raise InvalidError(f"{problem}; list them all, in its order", code="shape")
    elif loss.content(loss.labels) in ("signs", "probabilities") and len(classes) != 2:
        raise InvalidError(f"{loss.name} has two classes; give --classes the negative one and then the positive one")
    if len(names) == len(classes):
        _check_order(names, classes)
    elif len(names) == 1 and len(classes) == 2 and _named_class(names[0], classes) == 0:
        problem = f"the column {clip(names[0])} is named after the first class, but is taken for the second"
        raise InvalidError(f"{problem}; give --classes {clip(','.join(reversed(classes)))}, or rename the column")


def _check_order(names: Sequence[str], classes: Sequence[str]) -> None:
    places = {meaning(name): place for place, name in enumerate(classes)}
    named = [places.get(meaning(part)) for part in distinguishing_parts(names)]
    if None in named and (numbers := numbers_of(names)):
        if numbers == list(range(min(numbers[0], 1), numbers[-1] + 1)):
            return  # the numbers are places, not names
        problem = f"the columns {clip(', '.join(names))} neither count up in ones nor are named after the classes"
        raise InvalidError(f"{problem}; list one for each of --classes, in its order, and rename them", code="column")
    if None in named:
        named = [_named_class(name, classes) for name in names]
    wrong = [place for place, found in enumerate(named) if found not in (None, place)]
    if wrong and len(set(named) - {None}) > 1:
        column, found = clip(names[wrong[0]]), clip(classes[wrong[0]])
        problem = f"the columns are in the order {clip(', '.join(names))}, so --classes would take {column} for {found}"
        raise InvalidError(f"{problem}; give the classes in the columns' order", code="column")


def _named_class(column: str, classes: Sequence[str]) -> int | None:
    """The class whose name, unless that is a number, stands in the column's as whole words. The longest wins."""
    words = _words(column)
    found = (place for place, name in enumerate(classes) if any(map(str.isalpha, name)) and _words(name) in words)
    return max(found, key=lambda place: len(classes[place]), default=None)


def _words(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    return " " + " ".join(re.findall(r"[^\W_]+", spaced) or [name]) + " "
