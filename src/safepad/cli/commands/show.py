"""`safepad show`."""

from typing import Annotated

import typer

from safepad.cli.options import DATA_HELP, MaxLength, ModelName, TextColumn, Trust, working
from safepad.render.row_text import rows_text
from safepad.report.console import say


def show(
    model: ModelName,
    data: Annotated[str, typer.Option(help=DATA_HELP)],
    rows: Annotated[int, typer.Option(min=1, help="How many rows to print.")] = 3,
    max_length: MaxLength = 1024,
    text_column: TextColumn = None,
    trust_remote_code: Trust = False,
) -> None:
    """Print rows token by token, as the model would be trained on them."""
    with working():
        from safepad.cli.checking import opened
        from safepad.render.collated import collated_rows

        with opened(model, data, max_length, text_column, trust_remote_code, rows) as run:
            titled = collated_rows(run, rows)
    say(rows_text(titled))
