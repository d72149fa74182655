"""lossd as users get it: in a new environment, outside the checkout, with only what it declares."""

import subprocess
import sys
import textwrap
import venv
import zipfile
from pathlib import Path

import httpx
import pytest

from tests.programs import program
from tests.servers import serving

pytestmark = pytest.mark.extended

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


def run(*command):
    return subprocess.check_output(command, text=True)


def environment(folder):
    venv.create(folder, symlinks=True)
    return folder / "bin"


def pip(programs, *arguments):
    run(sys.executable, "-m", "pip", "--python", programs / "python", "--quiet", *arguments)


def install(programs, requirement):
    pip(programs, "install", "--no-compile", "--constraint", REPOSITORY / "constraints.txt", requirement)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, REPOSITORY)
    return next(folder.glob("*.whl"))


@pytest.fixture
def git_url():
    """Of the newest commit."""
    if not (REPOSITORY / ".git").exists():
        pytest.skip("this copy is not a git checkout")
    program("git")
    return f"git+{REPOSITORY.as_uri()}"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """Shared, so that torch is unpacked only once."""
    return environment(tmp_path_factory.mktemp("environment"))


def test_the_wheel_holds_every_file_of_both_packages_and_no_other(wheel):
    sources = {
        path.relative_to(package.parent).as_posix()
        for package in (REPOSITORY / "service/lossd", REPOSITORY / "client/lossd_client")
        for path in package.rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == sources


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_an_installed_lossd_serves(request, programs, tmp_path, source):
    pip(programs, "uninstall", "--yes", "lossd")
    install(programs, request.getfixturevalue(source))
    with (
        serving(tmp_path, lossd=[programs / "lossd"]) as server,
        httpx.Client(base_url=server.url, timeout=120) as http,
    ):
        for path in ("/", "/docs", "/openapi.json", "/metrics", "/v1/networks"):
            assert http.get(path).status_code == 200, path
        Path("prices.csv").write_text("guess,price\n1,0\n3,0\n")
        columns = ["input=prices.csv:guess", "target=prices.csv:price"]
        assert run(programs / "lossd", "compute", "mse_loss", *columns, "--url", server.url) == "loss: 5.0\n"


def test_the_client_installs_alone_without_torch(server, git_url, tmp_path):
    programs = environment(tmp_path / "environment")
    install(programs, f"{git_url}#subdirectory=client")
    script = textwrap.dedent(f"""
        from importlib.util import find_spec
        from lossd_client import Client

        result = Client("{server.url}").compute("mse_loss", dict(input=[3] * 999, target=[1] * 999))
        print(result.loss, find_spec("torch"), find_spec("lossd"))
    """)
    assert run(programs / "python", "-c", script) == "4.0 None None\n"
