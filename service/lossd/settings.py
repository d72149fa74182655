"""A server's settings. Each is a `LOSSD_*` variable, and the common ones are flags of `lossd serve` too."""

import ipaddress
import os
from pathlib import Path

from pydantic import ByteSize, Field, NonNegativeInt, PositiveFloat, PositiveInt, SecretStr

from lossd.limits import GIB, Limits
from lossd.store import DEFAULT_LOCATION

_MOST_DEFAULT_WORKERS = 4


class Settings(Limits):
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on.")
    workers: PositiveInt | None = Field(None, description="Server processes.")
    threads: PositiveInt | None = Field(None, description="torch's threads for one large call.")
    device: str = Field("auto", description="The device for requests that name none.")
    store: str = Field(str(DEFAULT_LOCATION), description="A folder, or s3://BUCKET/PREFIX.")
    token: SecretStr | None = Field(None, description="The bearer token that requests must carry.")
    no_auth: bool = Field(False, description="Allow listening beyond loopback with no token.")
    allowed_hosts: str | None = Field(None, description="Host names that requests may use, with commas between.")
    access_log: bool = Field(False, description="Log every request, not only failures of the server's own.")

    max_in_flight: ByteSize = Field(ByteSize(2 * GIB), description="Request and reply bytes that a worker holds.")
    max_queue: NonNegativeInt = Field(32, description="Calls waiting for a worker's compute threads.")
    upload_timeout: PositiveFloat = Field(20, description="Seconds that an upload or download may stall.")
    compute_timeout: PositiveFloat = Field(300, description="Seconds that a call may wait and run.")
    shutdown_timeout: PositiveInt = Field(20, description="Seconds that running calls get after SIGTERM.")

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def worker_count(self) -> int:
        return self.workers or min(cpu_quota(), _MOST_DEFAULT_WORKERS)


def cpu_quota(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may use, rounded down. torch counts the host's, and ignores a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, then v1
        if (cgroup / files[0]).exists():
            quota, period = " ".join((cgroup / name).read_text() for name in files).split()
            return min(cores, max(int(quota) // int(period), 1)) if quota.isdigit() else cores
    return cores
