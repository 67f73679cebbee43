"""`safepad fix`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from safepad.cli import options
from safepad.report.console import printable, say
from safepad.report.errors import BadInput

Merge = Annotated[
    bool, typer.Option("--merge", help="Merge an adapter into one self-contained model.")
]
Stop = Annotated[
    str | None,
    typer.Option(metavar="TOKEN", help="The token that ends a turn, if no chat template shows it."),
]


def fix(
    model: options.ModelName,
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
    more_data: options.MoreData = None,
    data: options.DataNames = None,
    merge: Merge = False,
    stop: Stop = None,
    split: options.SplitName = None,
    column: options.ColumnPairs = None,
    text_column: options.TextColumn = None,
    encoding: options.Encoding = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Write nothing.")] = False,
    trust_remote_code: options.Trust = False,
) -> None:
    """Write a repaired copy of a model or an adapter.

    With --data, a model that was trained not to stop learns to stop, with no retraining.
    """
    with options.working():
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise BadInput(f"{out} exists and is not an empty folder. Give --out a new one.")
        if Path(model).is_dir() and out.resolve().is_relative_to(Path(model).resolve()):
            raise BadInput(f"{out} is inside {model}, which is never edited. Give another --out.")
        names = options.all_data(data, more_data)
        if not names and (split or column or text_column or encoding):
            raise BadInput("--split, --column, --text-column and --encoding need --data.")
        from safepad.api.fixing import account_of
        from safepad.files.data.reading import read_rows
        from safepad.repairing.fixing.folder import FixRequest, write_fixed
        from safepad.repairing.fixing.teaching import MOST_ROWS

        files = options.data_files(names, split, column, text_column, encoding)
        reader = partial(read_rows, files, MOST_ROWS) if names else None
        request = FixRequest(model, out, merge, stop, reader, dry_run, trust_remote_code)
        result = write_fixed(request)
        lines = account_of(request, result)
    say("\n".join(map(printable, lines)))
    if result.refit is not None and not result.refit.stops:
        raise typer.Exit(1)
