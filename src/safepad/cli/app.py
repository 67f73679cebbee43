"""The command line. Commands import their work late, so that --help does not wait for torch."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from safepad.checks.registry import all_checks, known_codes
from safepad.cli.errors import BadInput, blamed_on
from safepad.render import html, reference
from safepad.render.pieces import printable
from safepad.render.terminal import report_text, rows_text, say

app = typer.Typer(
    help="Catch the padding and stop-token faults that make fine-tuned models talk forever.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Level(str, Enum):
    error = "error"
    warning = "warning"
    none = "none"


_DATA = "JSON Lines, JSON, CSV, Parquet or text; a save_to_disk folder; or a hub name."
Model = Annotated[str, typer.Argument(help="A hub id, a saved folder or a LoRA adapter folder.")]
MaxLength = Annotated[int, typer.Option(min=1, help="Where SFTTrainer will cut rows.")]
TextColumn = Annotated[str | None, typer.Option(help="The column of text or of conversations.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")]


@app.command()
def check(
    model: Model,
    data: Annotated[str | None, typer.Option(help=_DATA)] = None,
    max_length: MaxLength = 1024,
    text_column: TextColumn = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    page: Annotated[Path | None, typer.Option("--html", help="Write the report as a page.")] = None,
    fail_on: Annotated[Level, typer.Option(help="Exit with 1 at this level.")] = Level.error,
    ignore: Annotated[list[str] | None, typer.Option(help="A code to leave out.")] = None,
    trust_remote_code: Trust = False,
) -> None:
    """Audit a model, and data as SFTTrainer would prepare it, without loading the weights."""
    with _working():
        codes = _codes(ignore or [])
        if page is not None and (page.is_dir() or not page.parent.is_dir()):
            raise BadInput(f"Cannot write {page}. Give --html a file in a folder that exists.")
        if page is not None and page.is_file() and not page.suffix.lower().startswith(".htm"):
            raise BadInput(
                f"--html would overwrite {page}, which is no page. Give it a .html file."
            )
        from safepad.cli.checking import checked, opened

        with opened(model, data, max_length, text_column, trust_remote_code) as run:
            report, lengths = checked(run, model, codes)
        if page is not None:
            title = f"{model} on {data}" if data else model
            with blamed_on(f"Cannot write {page}", "Give --html another file."):
                page.write_text(html.page(title, report, lengths, max_length), encoding="utf-8")
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        say(report_text(report, notes=True))
    level = None if fail_on is Level.none else fail_on.value
    raise typer.Exit(int(any(finding.reaches(level) for finding in report.findings)))


@app.command()
def show(
    model: Model,
    data: Annotated[str, typer.Option(help=_DATA)],
    rows: Annotated[int, typer.Option(min=1, help="How many rows to print.")] = 3,
    max_length: MaxLength = 1024,
    text_column: TextColumn = None,
    trust_remote_code: Trust = False,
) -> None:
    """Print rows token by token, as the model would be trained on them."""
    with _working():
        from safepad.cli.checking import opened
        from safepad.showing import collated_rows

        with opened(model, data, max_length, text_column, trust_remote_code, rows) as run:
            titled = collated_rows(run, rows)
    say(rows_text(titled))


@app.command()
def fix(
    model: Model,
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Write nothing.")] = False,
    trust_remote_code: Trust = False,
) -> None:
    """Write a repaired copy of a model or an adapter."""
    with _working():
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise BadInput(f"{out} exists and is not an empty folder. Give --out a new one.")
        if Path(model).is_dir() and out.resolve().is_relative_to(Path(model).resolve()):
            raise BadInput(f"{out} is inside {model}, which is never edited. Give another --out.")
        from safepad.cli.fixing import write_repaired

        changes = write_repaired(model, out, dry_run, trust_remote_code)
    lines = [*map(str, changes)] or ["Nothing needs repair."]
    lines.append("Nothing was written (--dry-run)." if dry_run else f"Wrote {out}.")
    say("\n".join(map(printable, lines)))


@app.command()
def explain(code: Annotated[str | None, typer.Argument(help="A finding's code.")] = None) -> None:
    """Explain a finding, or list them all."""
    with _working():
        _codes([] if code is None else [code])
    say(reference.listing() if code is None else reference.explanation(all_checks()[code]))


def _codes(codes: list[str]) -> frozenset[str]:
    try:
        return known_codes(codes)
    except ValueError as error:
        raise BadInput(str(error)) from None


@contextmanager
def _working() -> Iterator[None]:
    """Keeps what libraries print off standard output, and turns bad input into status 2."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except BadInput as error:
        say(printable(f"safepad: {error}"), to_errors=True)
        raise typer.Exit(2) from None
