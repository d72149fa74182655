"""The servers under test: installing, starting and weighing them."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_UVICORN = "-m uvicorn --host 127.0.0.1 --port {port} --log-level warning --timeout-keep-alive 600 --lifespan off "
_ONE_THREAD = {"OMP_NUM_THREADS": "1"}
_KEPT_HEAP = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2 << 30),
    "MALLOC_ARENA_MAX": "1",
}


@dataclass(frozen=True)
class Target:
    kind: str
    command: str  # arguments to python
    requirements: str = ""  # for a peer with an environment of its own
    variables: dict[str, str] = field(default_factory=dict)

    def tuned(self) -> "Target":
        """One torch thread, and a glibc that keeps its heap, for the server and its client."""
        return replace(self, variables=_ONE_THREAD | _KEPT_HEAP)

    def python(self) -> str:
        if not self.requirements:
            return sys.executable
        folder = ROOT / ".peers" / self.kind
        if not (folder / "installed").exists():
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            packages = ["numpy", "packaging", "safetensors", *self.requirements.split()]
            for wanted in (["pip>=25.1"], ["torch==2.13.0"], packages):  # an older pip cannot resolve MLServer
                subprocess.run([folder / "bin/pip", "install", "-q", *wanted], check=True)
            (folder / "installed").touch()
        return str(folder / "bin/python")


LOSSD = Target("lossd", "-m lossd serve --port {port} --store {scratch}")
FASTAPI = Target("fastapi", _UVICORN + "benchmarks.peers.plain_fastapi:app")
FLOORS = {
    "bare ASGI": Target("asgi", _UVICORN + "benchmarks.peers.floors:bare_asgi", variables=_KEPT_HEAP),
    "raw TCP": Target("tcp", "-m benchmarks.peers.floors"),
}
_MOSEC = "-m benchmarks.peers.with_mosec --address 127.0.0.1 --port {port} --timeout 60000 --log-level error"
_PEERS = {
    "Triton": Target("triton", "-m benchmarks.peers.with_triton", "nvidia-pytriton==0.7.0"),
    "mosec": Target("mosec", _MOSEC + " --max-request-size 200000000", "mosec==0.9.8 orjson httpx"),
    "MLServer": Target("mlserver", "-m benchmarks.peers.with_mlserver", "mlserver==1.7.1 uvloop==0.21.0 httptools"),
}
PEERS = {name: peer.tuned() for name, peer in _PEERS.items()}


@dataclass
class Running:
    target: Target
    port: int
    pid: int
    variables: dict[str, str]
    log: Path

    def megabytes(self, key: str = "VmRSS") -> float:
        return sum(megabytes(pid, key) for pid in _family(self.pid))

    def reset_peak(self) -> None:
        for pid in _family(self.pid):
            Path(f"/proc/{pid}/clear_refs").write_text("5")


def megabytes(pid: int, key: str) -> float:
    """`VmRSS` is what a process holds, and `VmHWM` the most that it has held."""
    return sum(map(int, re.findall(rf"{key}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()))) * 1024 / 1e6


@contextmanager
def running(target: Target) -> Iterator[Running]:
    """Listening on loopback, though perhaps not yet answering."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as scratch:
        ours = {"PORT": str(port), "SCRATCH": scratch, "DO_NOT_TRACK": "1", "OTEL_SDK_DISABLED": "true"}
        variables = os.environ | ours | dict.fromkeys(["MLSERVER_METRICS_DIR", "MLSERVER_ENVIRONMENTS_DIR"], scratch)
        variables |= target.variables
        command = [target.python(), *target.command.format(port=port, scratch=scratch).split()]
        log = Path(scratch, "log")
        with log.open("w") as output:
            process = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=output, stderr=output)
        try:
            while not _listens(port):
                if process.poll() is not None:
                    raise RuntimeError(f"{target.kind} did not start:\n{log.read_text()}")
                time.sleep(0.02)
            yield Running(target, port, process.pid, variables, log)
        finally:
            _stop(process)


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _family(pid: int) -> list[int]:
    children = [
        child for listing in Path(f"/proc/{pid}/task").glob("*/children") for child in listing.read_text().split()
    ]
    return [pid, *(descendant for child in children for descendant in _family(int(child)))]


def _stop(process: "subprocess.Popen[bytes]") -> None:
    family = _family(process.pid)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(8)
    for pid in family:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
