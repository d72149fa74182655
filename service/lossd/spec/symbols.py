"""What the letters of a formula stand for.

Unless the formula defines it or `symbols` says otherwise, x is the prediction (and so is p, if that holds
probabilities), y the target, w the weights, and a Greek letter the option of its name.
"""

import re

from lossd.spec.declaration import Loss
from lossd.spec.roles import Content

_WORDS = re.compile(r"\\(?:text|operatorname\*?|begin|end)\{[^}]*\}")
_LETTER = re.compile(r"\\[A-Za-z]+|[A-Za-z]")
_DEFINED = re.compile(r"\\quad\s+(\\?[A-Za-z]+)(?:_\w)?\s+=")
_NO_TARGETS = (Content.WEIGHTS, Content.MASK, Content.INPUT_LENGTHS, Content.TARGET_LENGTHS)


def letters(latex: str) -> list[str]:
    """Letters and commands, in order, without the words."""
    return list(dict.fromkeys(_LETTER.findall(_WORDS.sub(" ", latex))))


def legend(loss: Loss) -> dict[str, str]:
    """Meanings by symbol, which is LaTeX. `Backticks` mark an argument."""
    taken = {*_DEFINED.findall(loss.formula), *(letter for symbol in loss.symbols for letter in letters(symbol)[:1])}
    used = set(letters(loss.formula))
    meanings = {letter: text for letter, text in _usual_meanings(loss).items() if letter in used - taken}
    meanings |= {symbol: text for symbol, text in loss.symbols.items() if used.intersection(letters(symbol))}
    places = {name: place for place, name in enumerate([*loss.inputs, *loss.params])}
    ordered = sorted(meanings.items(), key=lambda item: places.get(item[1], len(places)))
    return {symbol: f"`{text}`" if text in places else text for symbol, text in ordered}


def _usual_meanings(loss: Loss) -> dict[str, str]:
    contents = {name: declared.role.content for name, declared in loss.inputs.items()}
    predicted = contents.pop(loss.prediction)
    weights = [name for name, content in contents.items() if content is Content.WEIGHTS]
    targets = [name for name, content in contents.items() if content not in _NO_TARGETS]
    usual = {
        "x": [loss.prediction],
        "p": [loss.prediction] if predicted in (Content.PROBABILITIES, Content.DISTRIBUTION) else [],
        "y": targets,
        "w": weights,
    }
    return (
        {letter: names[0] for letter, names in usual.items() if names}
        | {r"\sigma": "the sigmoid", "C": "the number of classes"}
        | {rf"\{name}": name for name in loss.params}
    )
