"""Printing real collated rows."""

import sys
from typing import Any

from safepad.render.collated import collated_rows
from safepad.render.row_html import rows_html
from safepad.render.row_text import rows_text
from safepad.report.console import say
from safepad.sources.trainer import read_run


def show(
    trainer: Any = None,
    rows: int = 3,
    *,
    tokenizer: Any = None,
    model: Any = None,
    dataset: Any = None,
    collator: Any = None,
) -> None:
    """Print the first `rows` rows as the run's collator makes them. Nothing is changed.

        show(trainer)

    The other arguments stand in for a trainer, as in `audit`.
    """
    run = read_run(trainer, tokenizer=tokenizer, model=model, dataset=dataset, collator=collator)
    titled = collated_rows(run, rows)
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        ipython.display.display({"text/html": rows_html(titled)}, raw=True)
    else:
        say(rows_text(titled))
