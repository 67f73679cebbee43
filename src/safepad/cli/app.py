"""The command line. Commands import their work late, so that --help does not wait for torch."""

import pkgutil
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from safepad import __version__

app = typer.Typer(
    help="Catch the padding and stop-token faults that make fine-tuned models talk forever.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


for found in pkgutil.iter_modules([str(Path(__file__).with_name("commands"))]):
    module = import_module(f"{__package__}.commands.{found.name}")
    name = found.name.removesuffix("_command")
    settings = getattr(module, "CONTEXT_SETTINGS", None)
    command = getattr(module, name)
    # Left to itself, the list of commands cuts each description to fit one line.
    summary = (command.__doc__ or "").partition("\n\n")[0]
    app.command(context_settings=settings, short_help=summary)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"safepad {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass
