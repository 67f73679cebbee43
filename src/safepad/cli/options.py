"""The arguments and exit statuses that several commands share."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from safepad.checks.registry import known_codes
from safepad.report.as_text import report_text
from safepad.report.console import printable, say
from safepad.report.errors import BadInput, blamed_on
from safepad.report.findings import Report

if TYPE_CHECKING:
    from safepad.files.data.reading import DataFiles


class Level(str, Enum):
    error = "error"
    warning = "warning"
    none = "none"


class TrlTrainer(str, Enum):
    sft = "sft"
    dpo = "dpo"
    kto = "kto"
    reward = "reward"
    grpo = "grpo"


ModelName = Annotated[
    str, typer.Argument(help="A hub id, a saved folder or a LoRA adapter folder.")
]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")]

DATA_HELP = (
    "JSON Lines, JSON, CSV, Parquet or text; a folder or a glob of them; a save_to_disk folder; or "
    "a hub name. It may be given several times."
)
DataNames = Annotated[list[str] | None, typer.Option("--data", metavar="FILE", help=DATA_HELP)]
#: A shell turns `--data *.jsonl` into one file for the option and the others as arguments.
MoreData = Annotated[list[str] | None, typer.Argument(hidden=True)]
SplitName = Annotated[
    str | None, typer.Option("--split", metavar="NAME", help="The split to read, if not train.")
]
ColumnPairs = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="NEW=OLD", help="Read a column under TRL's name for it."),
]
TextColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="Read only this column, of text or of turns.")
]
Encoding = Annotated[
    str | None, typer.Option("--encoding", metavar="NAME", help="The encoding, if not UTF-8.")
]

TrainerChoice = Annotated[
    TrlTrainer | None, typer.Option("--trainer", help="By default it follows from the columns.")
]
ConfigPath = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="The YAML file that TRL's own command takes."),
]
ChatTemplate = Annotated[
    str | None,
    typer.Option(metavar="FILE|MODEL", help="A Jinja file, or a model whose template to use."),
]
MaxLength = Annotated[
    int | None,
    typer.Option(min=1, help="Where rows are cut. By default the config's, or TRL's 1024."),
]


def all_data(data: list[str] | None, more_data: list[str] | None) -> list[str]:
    if more_data and not data:
        raise BadInput(f"Only one model is taken. If {more_data[0]} is data, put --data before it.")
    return [*(data or ()), *(more_data or ())]


def data_files(
    data: list[str] | None,
    split: str | None,
    columns: list[str] | None,
    text_column: str | None,
    encoding: str | None,
) -> "DataFiles":
    """This imports datasets, which takes a second."""
    from safepad.files.data.reading import DataFiles

    renamed = {}
    for pair in columns or ():
        new, _, old = pair.partition("=")
        if not new or not old or new in renamed:
            raise BadInput(
                f"Cannot use --column {pair}. Give each new name once, as in --column "
                "prompt=question."
            )
        renamed[new] = old
    if renamed and text_column is not None:
        raise BadInput("--text-column reads one column only, so --column has no use. Drop one.")
    return DataFiles(tuple(data or ()), split, renamed, text_column, encoding)


def checked_codes(codes: list[str]) -> frozenset[str]:
    try:
        return known_codes(codes)
    except ValueError as error:
        raise BadInput(str(error)) from None


@contextmanager
def working(as_json: bool = False) -> Iterator[None]:
    """Keeps what libraries print off standard output, and turns bad input into status 2."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except BadInput as error:
        say(printable(f"safepad: {error}"), to_errors=True)
        if as_json:
            rows = sorted(error.rows)
            cause = {"message": str(error), "count": len(rows) or None, "all_rows": rows}
            report = Report(summary="nothing was checked.", complete=False)
            print(json.dumps({**report.to_dict(), "ok": False, "error": cause}, indent=2))
        raise typer.Exit(2) from None


AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Page = Annotated[Path | None, typer.Option("--html", help="Write the report as a page.")]
FailOn = Annotated[Level, typer.Option(help="Exit with 1 at this level.")]
Ignore = Annotated[list[str] | None, typer.Option(help="A code to leave out.")]


def require_output_path(path: Path | None, option: str) -> None:
    """Refuse a bad file for `--html` or `--json` before any work is done."""
    if path is None:
        return
    suffix = option.replace("--", ".")
    if path.is_dir() or not path.parent.is_dir():
        raise BadInput(f"Cannot write {path}. Give {option} a file in a folder that exists.")
    if path.is_file() and path.suffix.lower() not in (suffix, suffix.removesuffix("l")):
        raise BadInput(
            f"{option} would overwrite {path}, which is no report. Give it a {suffix} file."
        )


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
