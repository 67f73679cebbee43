"""Printing real collated rows."""

import sys
from typing import Any

from safepad.model.protocols import Collator, Model
from safepad.read.trainer import read_run
from safepad.report.console import say
from safepad.showing.collated import collated_rows
from safepad.showing.row_html import rows_html
from safepad.showing.row_text import rows_text


def show(
    trainer: Any = None,
    rows: int = 3,
    *,
    tokenizer: Any = None,
    model: Model | None = None,
    dataset: Any = None,
    collator: Collator | None = None,
    full: bool = False,
) -> None:
    """Print the first `rows` rows as the run's collator makes them. Nothing is changed.

    The middle of a long run of ignored tokens is left out, unless `full` is set. The other
    arguments stand in for a trainer, as in `audit`.

    >>> from tokenizers import Tokenizer, models
    >>> from transformers import PreTrainedTokenizerFast
    >>> words = Tokenizer(models.WordLevel({"</s>": 0, "Hi": 1, "there": 2}, "</s>"))
    >>> tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    >>> show(tokenizer=tokenizer, dataset=[{"input_ids": [1, 2, 0], "labels": [-100, 2, 0]}])
    trained   ‹ignored›   ⟦trained stop⟧   ⟨ignored stop⟩   ░ padding   ▓ padding in the loss
    <BLANKLINE>
    row 0: 3 tokens, 2 trained, 0 padding
    ‹Hi› there ⟦</s>⟧
    """  # noqa: RUF002
    run = read_run(trainer, tokenizer=tokenizer, model=model, dataset=dataset, collator=collator)
    titled = collated_rows(run, rows, full)
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        ipython.display.display({"text/html": rows_html(titled)}, raw=True)
    else:
        say(rows_text(titled))
