from functools import cache

import pytest

from lossd.engine.catalogue import losses
from lossd.limits import Limits
from lossd.verify import diagnosis, vectors

LIMITS = Limits()


def verify(name, request, candidate):
    return diagnosis.prepare(name, request | {"candidate": candidate}, LIMITS).run()


def slugs(reply):
    return [cause["slug"] for cause in reply["causes"]]


@cache
def vectors_of(name, dtype="float32", *, strict=False):
    """By the part of the id after the loss's name."""
    made = vectors.prepare(name, dtype, 0, LIMITS, strict=strict).run()["vectors"]
    return {vector["id"].partition("/")[2]: vector for vector in made}


def every_loss(*quick):
    """All the names, of which only those given are in the quick run."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.extended) for name in losses()]
