"""The command line. Commands import their work late, so that --help does not wait for torch."""

from typing import Annotated

import typer

from safepad import __version__
from safepad.cli.commands import check, explain, fix, run, show, verify

app = typer.Typer(
    help="Catch the padding and stop-token faults that make fine-tuned models talk forever.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


for command in (check.check, show.show, run.run, verify.verify, fix.fix, explain.explain):
    app.command(
        # The first word that is no option of `run` starts its command, so `--` may be left out.
        context_settings={"allow_interspersed_args": command is not run.run},
        # Left to itself, the list of commands cuts each description to fit one line.
        short_help=(command.__doc__ or "").partition("\n\n")[0],
    )(command)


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
