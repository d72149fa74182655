from uuid import uuid4

import pytest

from lossd.limits import Limits
from lossd.networks import Networks
from lossd.store import open_store


@pytest.fixture
def restart(tmp_path):
    """Opens the engine on this test's folder, with nothing in memory."""

    def restart(device="cpu", **limits):
        settings = Limits(**limits)
        return Networks(open_store(str(tmp_path / "store"), settings), settings, device)

    return restart


@pytest.fixture
def networks(restart, device):
    return restart(device)


@pytest.fixture
def name():
    """A network name that no other test uses on the shared server."""
    return f"net-{uuid4().hex}"
