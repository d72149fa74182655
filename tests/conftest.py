import asyncio
import os
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
from hypothesis import HealthCheck, settings

from lossd import devices
from lossd_client import AsyncClient, Client
from tests.servers import serving
from tests.stand_in_gpu import stand_in_gpu

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for variable in [name for name in os.environ if name.startswith("LOSSD_")]:
    del os.environ[variable]
os.environ["LOSSD_KERNEL_CACHE"] = str(Path(__file__).parents[1] / ".pytest_cache/kernels")
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "ORT_DISABLE_TELEMETRY": "1"}


def pytest_terminal_summary(terminalreporter, config):
    """With `--durations=N`, also the N slowest files, whose time may be spread over many quick tests."""
    if config.option.durations is None:
        return
    seconds = Counter()
    for reports in terminalreporter.stats.values():
        for report in reports:
            if isinstance(report, pytest.TestReport):
                seconds[report.fspath] += report.duration
    terminalreporter.section(f"slowest files, of {seconds.total():.0f}s in all")
    for file, spent in seconds.most_common(config.option.durations or None):
        terminalreporter.line(f"{spent:7.1f}s {file}")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server with default settings, shared by every test; networks need names of their own."""
    with serving(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(scope="session")
def http(server):
    with httpx.Client(base_url=server.url, timeout=120) as session:
        yield session


@pytest.fixture(scope="session")
def client(server):
    with Client(server.url) as session:
        yield session


class Awaited:
    """An AsyncClient with the face of a Client."""

    def __init__(self, client, runner):
        self._client, self._runner = client, runner

    def __getattr__(self, name):
        return lambda *args, **kwargs: self._runner.run(getattr(self._client, name)(*args, **kwargs))


@pytest.fixture(scope="session")
def async_client(server):
    with asyncio.Runner() as runner:
        awaited = Awaited(AsyncClient(server.url), runner)
        yield awaited
        awaited.aclose()


@pytest.fixture(scope="session", params=["client", "async_client"])
def either_client(request):
    return request.getfixturevalue(request.param)


def pytest_generate_tests(metafunc):
    """`device` is each one of this machine and, for a quick test that needs no server, a stand-in for a GPU."""
    if "device" in metafunc.fixturenames:
        names = [name for name in devices.present() if name != "cuda"]
        if "server" not in metafunc.fixturenames and not metafunc.definition.get_closest_marker("extended"):
            names.append(pytest.param("stand-in", marks=pytest.mark.extended))
        metafunc.parametrize("device", names, indirect=True)


@pytest.fixture
def device(request):
    if request.param in devices.present():
        yield request.param
    else:
        with stand_in_gpu() as name:
            yield name


@dataclass
class Ran:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs `lossd ARGUMENTS` in this process, with a store of its own."""
    from lossd.cli import main

    monkeypatch.setenv("LOSSD_STORE", str(tmp_path / "store"))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lossd", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return Ran(exit.value.code or 0, *capsys.readouterr())

    return run
