"""`lossd serve`."""

from typing import Annotated, Any

import typer

commands = typer.Typer()


@commands.command()
def serve(
    host: Annotated[str | None, typer.Option(help="The address to listen on; 127.0.0.1 by default.")] = None,
    port: Annotated[int | None, typer.Option(help="8000 by default.")] = None,
    workers: Annotated[int | None, typer.Option(help="Server processes; by default one a CPU, up to 4.")] = None,
    device: Annotated[str | None, typer.Option(help="For requests that name none: auto, cpu, cuda or cuda:N.")] = None,
    store: Annotated[str | None, typer.Option(help="Where networks are kept: a folder or s3://BUCKET/PREFIX.")] = None,
    allowed_hosts: Annotated[list[str] | None, typer.Option(help="Host names to accept, with commas between.")] = None,
    allowed_origins: Annotated[
        list[str] | None, typer.Option(help="Web origins whose pages may call, such as https://app.example.com.")
    ] = None,
    log_level: Annotated[str | None, typer.Option(help="debug, info (the default), warning or error.")] = None,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Listen beyond loopback without LOSSD_TOKEN.")] = False,
    access_log: Annotated[bool, typer.Option("--access-log", help="Log every request.")] = False,
) -> None:
    """Run the server. Every flag is also a LOSSD_* variable, as are the limits.

    \b
    Example:
      lossd serve --port 8080 --store ./networks
    """
    from lossd.server import launch
    from lossd.settings import ListeningSettings

    flags: dict[str, Any] = {
        "host": host,
        "port": port,
        "workers": workers,
        "device": device,
        "store": store,
        "allowed_hosts": ",".join(allowed_hosts) if allowed_hosts else None,
        "allowed_origins": ",".join(allowed_origins) if allowed_origins else None,
        "log_level": log_level,
        "no_auth": no_auth or None,
        "access_log": access_log or None,
    }
    launch.serve(ListeningSettings(**{name: value for name, value in flags.items() if value is not None}))
