"""`safepad check`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from safepad.cli import options
from safepad.cli.options import Level, checked_codes, data_files, finish, working
from safepad.report.errors import BadInput
from safepad.report.page import report_page

SaveRows = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Write the training rows, as they were read, as Parquet."),
]


def check(
    model: options.ModelName,
    more_data: options.MoreData = None,
    data: options.DataNames = None,
    trainer: options.TrainerChoice = None,
    config: options.ConfigPath = None,
    chat_template: options.ChatTemplate = None,
    max_length: options.MaxLength = None,
    split: options.SplitName = None,
    column: options.ColumnPairs = None,
    text_column: options.TextColumn = None,
    encoding: options.Encoding = None,
    as_json: options.AsJson = False,
    page: options.Page = None,
    save_rows: SaveRows = None,
    fail_on: options.FailOn = Level.error,
    ignore: options.Ignore = None,
    trust_remote_code: options.Trust = False,
) -> None:
    """Audit a model, and data as TRL's trainer prepares it, without loading the weights."""
    with working(as_json):
        codes = checked_codes(ignore or [])
        options.require_output_path(page, "--html")
        names = options.all_data(data, more_data)
        if save_rows is not None and (save_rows.exists() or not (names or config)):
            raise BadInput("--save-rows needs --data, and a file name that is not taken.")
        from safepad.api.checking import checked
        from safepad.files.jobs.job import Job

        files = data_files(names, split, column, text_column, encoding)
        name = None if trainer is None else trainer.value
        job = Job(model, files, config, name, chat_template, max_length, trust_remote_code)
        report, preparation = checked(replace(job, save_rows=save_rows), codes)
        if page is not None:
            title = f"{model} on {', '.join(names)}" if names else model
            html = report_page(title, report, preparation.lengths, preparation.max_length)
            options.write_page(page, html)
    finish(report, as_json, fail_on)
