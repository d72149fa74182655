"""Finding losses by what people type: `nn.CrossEntropyLoss`, `mae`, `huber tensorflow`."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from functools import cache

from lossd.frameworks.declaration import FRAMEWORKS
from lossd.spec.declaration import Loss

_LONGEST_QUERY = 200
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W_A-Z]+")  # BCEWithLogitsLoss has four
_LIKENESS = 0.75  # of a misspelling to its name


def search(query: str, losses: Collection[Loss]) -> list[Loss]:
    """Best first: by name; failing that by summary and source; failing that by a name that is spelt much alike."""
    modules, words = _read(query[:_LONGEST_QUERY])
    names = _names(losses)

    def having(loss: Loss, texts: Iterable[str]) -> bool:
        texts = [*texts, *_framework_names(loss)]
        return all(any(_holds(text, word) for text in texts) for word in words)

    def rank(loss: Loss) -> tuple[bool, ...]:
        framework = {_key(name) for name in _framework_names(loss)}
        typed = "".join(word for word in words if word not in framework)
        exact = [typed in map(_key, each) for each in (names[loss], _own_names(loss))]
        return not exact[0], not framework & modules, not exact[1], not having(loss, _own_names(loss))

    found = [loss for loss in losses if having(loss, names[loss])]
    found = found or [loss for loss in losses if having(loss, [*names[loss], loss.summary, loss.source or ""])]
    return sorted(found, key=rank) or _misspelt("".join(words), losses)


def _read(query: str) -> tuple[set[str], list[str]]:
    """The modules in front of a dotted name, which only say whose loss comes first, and the words to find."""
    paths = [part.split(".") for part in query.partition("(")[0].split()]
    modules = [_key(module) for path in paths for module in path[:-1]]
    words = [_key(word) for path in paths for word in re.split("[-_]", path[-1])]
    return set(modules), list(filter(None, words)) or modules[:1]


def _names(losses: Collection[Loss]) -> dict[Loss, list[str]]:
    """A plain loss and a framework's that is like it are each found by the other's names too."""
    names = {loss: _own_names(loss) for loss in losses}
    by_name = {loss.name: loss for loss in losses}
    for loss in losses:
        if plain := by_name.get(loss.like or ""):
            names[plain] += _own_names(loss)
            names[loss] += _own_names(plain)
    return names


def _own_names(loss: Loss) -> list[str]:
    return [loss.name.rpartition(".")[2], *loss.aliases]


def _framework_names(loss: Loss) -> list[str]:
    prefix = loss.name.rpartition(".")[0]
    framework = FRAMEWORKS.get(prefix)
    return [prefix, framework.title, *framework.aliases] if framework else [prefix] if prefix else []


def _misspelt(typed: str, losses: Collection[Loss]) -> list[Loss]:
    keys = {loss: {_key(name) for name in _own_names(loss)} for loss in losses}
    near = get_close_matches(typed, set().union(*keys.values()), cutoff=_LIKENESS)
    return list(dict.fromkeys(loss for key in near for loss in losses if key in keys[loss]))


def _key(name: str) -> str:
    """Without what differs between two spellings of one name."""
    return re.sub(r"[\W_]", "", name.lower()).removesuffix("loss")


def _holds(text: str, word: str) -> bool:
    return any(tail.startswith(word) for tail in _tails(text))


@cache
def _tails(text: str) -> list[str]:
    """The text from each of its words on, run together, so that `crossentropy` is found in `binary_cross_entropy`."""
    words = [word.lower() for word in _WORD.findall(text)]
    return ["".join(words[start:]) for start in range(len(words))]
