"""`audit` and `show`, which read a run and change nothing."""

import sys
from collections.abc import Iterable
from typing import Any

from safepad.checks.registry import known_codes
from safepad.checks.summary import report_on
from safepad.model.protocols import Collator, Model
from safepad.read.gather import gather
from safepad.read.ranks import Ranks
from safepad.read.trainer import read_run
from safepad.report.console import say
from safepad.report.exceptions import Guard
from safepad.report.findings import Report
from safepad.showing.collated import collated_rows
from safepad.showing.drawing import rows_html, rows_text


def audit(
    trainer: Any = None,
    *,
    tokenizer: Any = None,
    model: Model | None = None,
    dataset: Any = None,
    collator: Collator | None = None,
    ignore: Iterable[str] = (),
) -> Report:
    """Audit a run without training it. Nothing is changed, and no finding is raised.

    Give a trainer, or any of its parts. A part that is given beside a trainer replaces the
    trainer's own. `dataset` may be rows, a `DataLoader`, or a mapping of split names to either.

    >>> rows = [tokenizer(text) for text in ("The sky is blue.", "The door", "red")]
    >>> [finding.code for finding in audit(tokenizer=tokenizer, dataset=rows).findings]
    ['stop-absent']
    """
    codes, guard = known_codes(ignore), Guard()
    run = read_run(trainer, tokenizer=tokenizer, model=model, dataset=dataset, collator=collator)
    report = report_on(gather(run, Ranks(), guard), run, codes, guard)
    guard.warn()
    return report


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

    >>> row = tokenizer("The sky is red.</s>")
    >>> row["labels"] = [-100, -100, -100, *row["input_ids"][3:]]
    >>> show(tokenizer=tokenizer, dataset=[row])
    trained   ‹ignored›   ⟦trained stop⟧   ⟨ignored stop⟩   ░ padding   ▓ padding in the loss
    <BLANKLINE>
    row 0: 6 tokens, 3 trained, 0 padding
    ‹<s> The sky› is red. ⟦</s>⟧
    """  # noqa: RUF002
    run = read_run(trainer, tokenizer=tokenizer, model=model, dataset=dataset, collator=collator)
    titled = collated_rows(run, rows, full)
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        ipython.display.display({"text/html": rows_html(titled)}, raw=True)
    else:
        say(rows_text(titled))
