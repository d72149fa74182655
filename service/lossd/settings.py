"""A server's settings. Each is a `LOSSD_*` variable, and the common ones are flags of `lossd serve` too."""

import ipaddress
import os
import re
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationInfo,
    field_validator,
)

from lossd.cpu_quota import cpu_quota
from lossd.limits import GIB, Limits, Size
from lossd.store import DEFAULT_LOCATION

_READ_ELSEWHERE = ("url", "kernel_cache", "plugins", "s3_cloud_identity")
_MOST_DEFAULT_WORKERS = 4
_DEFAULT_PORT = 8000
# Kubernetes describes each Service to a pod in variables named after it, LOSSD_PORT=tcp://10.0.0.1:8000 among them.
_SERVICE_LINK = re.compile(r"\w+_SERVICE_(HOST|PORT\w*)=.*|\w+_PORT_\d+_(TCP|UDP|SCTP)\w*=.*|\w+_PORT=(tcp|udp)://.*")
_ORIGIN = re.compile(r"https?://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:\d+)?")


class Settings(Limits):
    host: str = Field("127.0.0.1", pattern=r"^\S+$", description="The address to listen on.")
    port: int = Field(_DEFAULT_PORT, ge=0, le=65535, description="The port to listen on.")
    workers: PositiveInt | None = Field(None, description="Server processes.")
    threads: PositiveInt | None = Field(None, description="torch's threads for one large call.")
    device: str = Field("auto", description="The device for requests that name none.")
    store: str = Field(str(DEFAULT_LOCATION), pattern=r"\S", description="A folder, or s3://BUCKET/PREFIX.")
    no_auth: bool = Field(False, description="Allow listening beyond loopback with no token.")
    token: SecretStr | None = Field(None, description="The bearer token that requests must carry.")
    allowed_hosts: str | None = Field(None, pattern=r"\S", description="Host names that requests may use.")
    allowed_origins: str | None = Field(None, description="Web origins whose pages may call the server.")
    access_log: bool = Field(False, description="Log every request, not only failures of the server's own.")
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)] = "info"

    max_in_flight: Size = Field(ByteSize(2 * GIB), description="Request and reply bytes that a worker holds.")
    max_queue: NonNegativeInt = Field(32, description="Calls waiting for a worker's compute threads.")
    max_connections: PositiveInt = Field(4096, description="Connections that a worker keeps open.")
    upload_timeout: PositiveFloat = Field(20, description="Seconds that an upload or download may stall.")
    compute_timeout: PositiveFloat = Field(300, description="Seconds that a call may wait and run.")
    shutdown_timeout: PositiveInt = Field(20, description="Seconds that running calls get after SIGTERM.")

    @property
    def on_loopback(self) -> bool:
        return _is_loopback(self.host)

    @property
    def worker_count(self) -> int:
        return self.workers or min(cpu_quota(), _MOST_DEFAULT_WORKERS)

    @classmethod
    def misspelt_variables(cls) -> Iterator[str]:
        known = [f"LOSSD_{name.upper()}" for name in (*cls.model_fields, *_READ_ELSEWHERE)]
        for name, value in sorted(os.environ.items()):
            unknown = name.upper() not in known and not _SERVICE_LINK.fullmatch(f"{name}={value}")
            if unknown and (meant := _near_misses(name.strip().upper().replace("-", "_"), known)):
                yield f"{name} is not a setting (did you mean {' or '.join(meant)}?)"

    @field_validator("port", mode="before")
    @classmethod
    def _pass_over_service_link(cls, port: object) -> object:
        return _DEFAULT_PORT if _SERVICE_LINK.fullmatch(f"LOSSD_PORT={port}") else port

    @field_validator("device")
    @classmethod
    def _check_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
            raise ValueError("should be auto, cpu, cuda or cuda:N")
        return device

    @field_validator("allowed_hosts")
    @classmethod
    def _check_hosts(cls, hosts: str | None) -> str | None:
        if hosts and not all(re.fullmatch(r"\*|[\w.:\[\]-]+", host.strip()) for host in hosts.split(",")):
            raise ValueError("should be * or whole host names such as lossd.example.com, with commas between")
        return hosts

    @field_validator("allowed_origins")
    @classmethod
    def _spell_origins_as_browsers_do(cls, origins: str | None) -> str | None:
        if origins is None:
            return None
        each = [origin.strip().lower().removesuffix("/") for origin in origins.split(",")]
        if not all(map(_ORIGIN.fullmatch, each)):
            raise ValueError("should name each origin in full, as in https://app.example.com, with commas between")
        return ",".join(origin.removesuffix(":443" if origin.startswith("https") else ":80") for origin in each)


class ListeningSettings(Settings):
    """For `lossd serve`. A command that runs in process has no use for a token."""

    @field_validator("token")
    @classmethod
    def _check_token(cls, token: SecretStr | None, others: ValidationInfo) -> SecretStr | None:
        if token is not None and token.get_secret_value().strip():
            return token
        if others.data.get("no_auth"):
            return None
        if token is not None:
            raise ValueError("is empty")
        if not _is_loopback(host := others.data.get("host", "localhost")):
            raise ValueError(f"must be set to listen on {host}, unless you pass --no-auth")
        return None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _near_misses(name: str, known: list[str]) -> list[str]:
    """The settings that `name` misspells, or has with words added (LOSSD_API_TOKEN) or left out (LOSSD_MEMORY)."""
    if not name.startswith("LOSSD_"):
        return get_close_matches(name, known, 1, 0.9)
    rest, by_rest = name.removeprefix("LOSSD_"), {each.removeprefix("LOSSD_"): each for each in known}
    if close := get_close_matches(rest, by_rest, 1, 0.75):
        return [by_rest[close[0]]]
    return [
        full
        for each, full in by_rest.items()
        if f"_{each}_" in f"_{rest}_" or f"_{rest}_" in f"_{each}_" or sorted(each) == sorted(rest)
    ][:3]
