import pytest

from lossd.verify import diagnosis
from lossd.verify.causes import Explanation


@pytest.fixture
def no_search(monkeypatch):
    """For tests of the verdict alone, since the search for a cause takes most of the time."""
    monkeypatch.setattr(diagnosis, "_explain", lambda *_: Explanation())
