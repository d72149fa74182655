"""The command line. Exit status: 0 fine, 1 a verification failed, 2 bad input or usage."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer
from pydantic import ValidationError

from lossd.cli import losses, network, score, serve, verify
from lossd_client import LossdError

app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (serve, losses, score, verify):
    app.add_typer(module.commands)
app.add_typer(network.commands, name="network")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"lossd {version('lossd')}")
        raise typer.Exit


@app.callback()
def _about(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Loss functions and network evaluation. Commands run in process unless --url or LOSSD_URL names a server.

    \b
    Example:
      lossd compute mse_loss 'input=[1, 2]' 'target=[0, 0]'
    """


def main() -> None:
    try:
        app(prog_name="lossd")
    except LossdError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except ValidationError as error:
        problem = error.errors()[0]
        _fail(f"the setting LOSSD_{str(problem['loc'][0]).upper()}: {problem['msg']}")


def _fail(message: str) -> None:
    print(f"lossd: {message}", file=sys.stderr)
    sys.exit(2)
