"""Fuzz one decoder with atheris; the flags are libFuzzer's.

python -m tests.fuzz.run json_tensors -max_total_time=300
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["lossd", "lossd_client"], exclude=["lossd.losses", "lossd.frameworks"]):
    from tests.fuzz import targets


def mutate(data, most_bytes, seed):
    """Changes of bytes nearly always break the JSON, so half the time a whole value is changed instead."""
    chance = random.Random(seed)
    header, newline, rest = data.partition(b"\n")
    try:
        root = [json.loads(header)]
    except (ValueError, RecursionError):
        root = None
    if root is None or chance.random() < 0.5:
        return atheris.Mutate(data, most_bytes)
    places = [(root, 0)]
    for parent, key in places:
        if isinstance(child := parent[key], dict | list):
            places += [(child, inner) for inner in (child if isinstance(child, dict) else range(len(child)))]
    (parent, key), (other, other_key) = chance.choice(places), chance.choice(places)
    value = chance.choice([*targets.ODD_VALUES, chance.choice(targets.WORDS), [parent[key]], other[other_key]])
    if isinstance(parent, dict) and chance.random() < 0.3:
        key = chance.choice(targets.WORDS)
    parent[key] = json.loads(json.dumps(value))
    return (json.dumps(root[0]).encode() + newline + rest)[:most_bytes]


if __name__ == "__main__":
    target = getattr(targets, sys.argv.pop(1))
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(targets.SEEDS[target]):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, "-max_len=700", corpus], target, custom_mutator=mutate)
        atheris.Fuzz()
