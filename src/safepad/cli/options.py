"""The arguments and exit statuses that several commands share."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from enum import Enum
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from safepad.checks.registry import known_codes
from safepad.core.errors import BadInput, blamed_on
from safepad.report.as_text import report_text
from safepad.report.console import printable, say
from safepad.report.findings import Report


class Level(str, Enum):
    error = "error"
    warning = "warning"
    none = "none"


DATA_HELP = "JSON Lines, JSON, CSV, Parquet or text; a save_to_disk folder; or a hub name."
ModelName = Annotated[
    str, typer.Argument(help="A hub id, a saved folder or a LoRA adapter folder.")
]
MaxLength = Annotated[int, typer.Option(min=1, help="Where SFTTrainer will cut rows.")]
TextColumn = Annotated[str | None, typer.Option(help="The column of text or of conversations.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")]


def checked_codes(codes: list[str]) -> frozenset[str]:
    try:
        return known_codes(codes)
    except ValueError as error:
        raise BadInput(str(error)) from None


@contextmanager
def working() -> Iterator[None]:
    """Keeps what libraries print off standard output, and turns bad input into status 2."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except BadInput as error:
        say(printable(f"safepad: {error}"), to_errors=True)
        raise typer.Exit(2) from None


AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Page = Annotated[Path | None, typer.Option("--html", help="Write the report as a page.")]
FailOn = Annotated[Level, typer.Option(help="Exit with 1 at this level.")]
Ignore = Annotated[list[str] | None, typer.Option(help="A code to leave out.")]


def require_page_path(page: Path | None) -> None:
    """Refuse a bad `--html` before any work is done."""
    if page is not None and (page.is_dir() or not page.parent.is_dir()):
        raise BadInput(f"Cannot write {page}. Give --html a file in a folder that exists.")
    if page is not None and page.is_file() and not page.suffix.lower().startswith(".htm"):
        raise BadInput(f"--html would overwrite {page}, which is no page. Give it a .html file.")


def write_page(page: Path, html: str) -> None:
    with blamed_on(f"Cannot write {page}", "Give --html another file."):
        page.write_text(html, encoding="utf-8")


def exit_status(report: Report, fail_on: Level) -> int:
    """1 for a finding at `fail_on` or worse, else 3 for a report that is not complete, else 0."""
    level = None if fail_on is Level.none else fail_on.value
    if any(finding.reaches(level) for finding in report.findings):
        return 1
    return 0 if report.complete else 3


def finish(report: Report, as_json: bool, fail_on: Level) -> NoReturn:
    """Print the report, and exit with its status."""
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        say(report_text(report, notes=True))
    raise typer.Exit(exit_status(report, fail_on))
