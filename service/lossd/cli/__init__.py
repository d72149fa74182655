"""The command line. Exit status: 0 fine, 1 a verification failed, 2 bad input or usage."""

import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from lossd.cli import losses, network, ports, score, serve, verify
from lossd_client import InvalidError, LossdError, __version__


class _StrictCommand(TyperCommand):
    """Refuses an empty value, which is often an unset variable, and a flag whose first value would be dropped."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, given = self.make_parser(ctx).parse_args(list(args))
        for parameter in given:
            value = values.get(parameter.name or "")
            name = parameter.opts[0] if parameter.opts[0].startswith("-") else parameter.opts[0].upper()
            texts = value if isinstance(value, list | tuple) else [value]
            if parameter.nargs < 0:
                texts = texts[:1]  # the rest may be another program's arguments
            if any(isinstance(text, str) and not text.strip() for text in texts):
                raise InvalidError(f"{name} is empty")
            if isinstance(value, str) and given.count(parameter) > 1:
                raise InvalidError(f"{name} is given twice")
        return super().parse_args(ctx, args)


app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (serve, losses, score, verify):
    app.add_typer(module.commands)
network.commands.add_typer(ports.commands)
app.add_typer(network.commands, name="network")
for module in (serve, losses, score, verify, network, ports):
    for command in module.commands.registered_commands:
        command.cls = _StrictCommand


def _print_version(asked: bool) -> None:
    if asked:
        print(f"lossd {__version__}")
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


def _fail(message: str) -> None:
    print(f"lossd: {message}", file=sys.stderr)
    sys.exit(2)
