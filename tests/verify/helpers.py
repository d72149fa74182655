import pytest

from lossd.engine.catalogue import find, losses
from lossd.limits import Limits
from lossd.testing import _declared
from lossd.verify import diagnosis

LIMITS = Limits()


def verify(name, request, candidate):
    return diagnosis.prepare(name, request | {"candidate": candidate}, LIMITS).run()


def slugs(reply):
    return [cause["slug"] for cause in reply["causes"]]


def vectors_of(name, dtype="float32", *, strict=False):
    """By the part of the id after the loss's name. They come from the cache that `assert_loss` keeps."""
    return {vector["id"].partition("/")[2]: vector for vector in _declared(find(name), dtype, 0, strict, None)}


def every_loss(*quick):
    """All the names, of which only those given are in the quick run."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.extended) for name in losses()]
