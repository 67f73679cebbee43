"""`safepad show`."""

from typing import Annotated

import typer

from safepad.cli import options
from safepad.cli.options import data_files, working
from safepad.report.console import printable, say
from safepad.report.errors import BadInput
from safepad.showing.drawing import rows_text


def show(
    model: options.ModelName,
    more_data: options.MoreData = None,
    data: options.DataNames = None,
    rows: Annotated[int, typer.Option(min=1, help="How many rows to print.")] = 3,
    full: Annotated[bool, typer.Option("--full", help="Print every ignored token too.")] = False,
    trainer: options.TrainerChoice = None,
    config: options.ConfigPath = None,
    chat_template: options.ChatTemplate = None,
    max_length: options.MaxLength = None,
    split: options.SplitName = None,
    column: options.ColumnPairs = None,
    text_column: options.TextColumn = None,
    encoding: options.Encoding = None,
    trust_remote_code: options.Trust = False,
) -> None:
    """Print rows token by token, as the model would be trained on them."""
    with working():
        names = options.all_data(data, more_data)
        if not names and config is None:
            raise BadInput("There are no rows to show. Pass --data, or a --config that names some.")
        from safepad.api.checking import shown
        from safepad.files.jobs.job import Job

        files = data_files(names, split, column, text_column, encoding)
        name = None if trainer is None else trainer.value
        job = Job(model, files, config, name, chat_template, max_length, trust_remote_code, rows)
        titled, note = shown(job, full)
    say(rows_text(titled))
    say(printable(note), to_errors=True)
