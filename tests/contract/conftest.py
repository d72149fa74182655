from functools import partial

import pytest

import lossd
from tests.contract import raw


@pytest.fixture
def doors(http, client, async_client):
    return {
        "json": partial(raw.as_json, http),
        "binary": partial(raw.as_binary, http),
        "client": client.compute,
        "async": async_client.compute,
        "in-process": lossd.compute,
    }


@pytest.fixture(params=["json", "binary", "client", "async", "in-process"])
def compute(request, doors, device):
    """Each way to ask for a loss, on each device."""
    return partial(doors[request.param], device=device)


@pytest.fixture(params=["client", "async", "in-process"])
def from_python(request, doors):
    return doors[request.param]
