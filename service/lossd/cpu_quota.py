"""The cores that this process may use. torch counts the host's, and ignores a container's quota."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def cpu_quota(root: Path = Path("/")) -> int:
    """Rounded down, and at least one."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in _quota_files(root):
        with suppress(OSError):
            quota, period = " ".join(file.read_text() for file in files).split()
            if quota.isdigit():
                cores = min(cores, max(int(quota) // int(period), 1))
    return cores


def _quota_files(root: Path) -> Iterator[list[Path]]:
    """A quota may be set on the process's own cgroup, or on any above it."""
    mount, groups = root / "sys/fs/cgroup", {"/"}
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups |= {path, *map(str, PurePosixPath(path).parents)}
    for group in groups:
        yield [mount / f".{group}/cpu.max"]  # cgroup v2
        yield [mount / f"cpu{group}/cpu.cfs_{name}_us" for name in ("quota", "period")]  # v1
