"""Outside programs, run on loopback for the length of a test."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest

TOOLS = Path(__file__).parents[1] / ".tools/bin"
BUCKET = "lossd-tests"
ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-key"


def program(name):
    """A missing program skips the test, except in CI, which installs them all."""
    if path := shutil.which(name, path=os.pathsep.join([os.environ["PATH"], str(TOOLS), "/usr/sbin"])):
        return path
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    return give_up(f"{name} is not installed; .ci/run shows where to get it")


def free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def running(command, log, ready_url):
    """A process group, from the moment that it answers at `ready_url`."""
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + 180
        while not _answers(ready_url):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-2000:]
            time.sleep(0.2)
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def nginx(config, folder, ready_url):
    """`config` goes in the `http` block."""
    scratch = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/nginx.pid; events {{}}\n"
        f"http {{ access_log off; {scratch}\n{config}}}"
    )
    return running([program("nginx"), "-e", "stderr", "-c", folder / "nginx.conf"], folder / "nginx.log", ready_url)


def _answers(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


def s3_environment(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "NO_PROXY": "127.0.0.1",
    }


def use_only(monkeypatch, environment):
    """Keep the developer's own AWS account and endpoints out of the tests."""
    for name in [name for name in os.environ if name.upper().startswith(("AWS_", "LOSSD_S3_"))]:
        monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


@contextmanager
def seaweedfs(folder):
    """A real S3 server with one empty bucket. Gives the variables that reach it."""
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    keys = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
    identities = folder / "identities.json"
    identities.write_text(json.dumps({"identities": [{"name": "tests", "credentials": [keys], "actions": ["Admin"]}]}))
    command = [program("weed"), "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.minFreeSpace=0"]
    command += ["-s3", f"-s3.config={identities}", "-s3.port.iceberg=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with running(command, folder / "weed.log", f"http://127.0.0.1:{ports['s3.port']}/healthz"):
        # Storing a file through the filer creates the bucket, and waits for a writable volume.
        url = f"http://127.0.0.1:{ports['filer.port']}/buckets/{BUCKET}/ready"
        httpx.put(url, content=b"ready", timeout=60, trust_env=False).raise_for_status()
        yield s3_environment(ports["s3.port"])
