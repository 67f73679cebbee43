"""`safepad check`."""

from typing import Annotated

import typer

from safepad.cli.options import (
    DATA_HELP,
    AsJson,
    FailOn,
    Ignore,
    Level,
    MaxLength,
    ModelName,
    Page,
    TextColumn,
    Trust,
    checked_codes,
    finish,
    require_page_path,
    working,
    write_page,
)
from safepad.render.page import report_page


def check(
    model: ModelName,
    data: Annotated[str | None, typer.Option(help=DATA_HELP)] = None,
    max_length: MaxLength = 1024,
    text_column: TextColumn = None,
    as_json: AsJson = False,
    page: Page = None,
    fail_on: FailOn = Level.error,
    ignore: Ignore = None,
    trust_remote_code: Trust = False,
) -> None:
    """Audit a model, and data as SFTTrainer would prepare it, without loading the weights."""
    with working():
        codes = checked_codes(ignore or [])
        require_page_path(page)
        from safepad.cli.checking import checked, opened

        with opened(model, data, max_length, text_column, trust_remote_code) as run:
            report, lengths = checked(run, codes)
        if page is not None:
            title = f"{model} on {data}" if data else model
            write_page(page, report_page(title, report, lengths, max_length))
    finish(report, as_json, fail_on)
