"""From a run to its report."""

from collections.abc import Iterable
from typing import Any

from safepad.checks.registry import known_codes
from safepad.checks.summary import report_on
from safepad.core.guard import Guard
from safepad.core.ranks import Ranks
from safepad.evidence.gather import gather
from safepad.report.findings import Report
from safepad.sources.trainer import read_run


def audit(
    trainer: Any = None,
    *,
    tokenizer: Any = None,
    model: Any = None,
    dataset: Any = None,
    collator: Any = None,
    ignore: Iterable[str] = (),
) -> Report:
    """Audit a run without training it. Nothing is changed, and no finding is raised.

        print(audit(trainer))
        print(audit(tokenizer=tokenizer, model=model, dataset=dataset, collator=collator))

    Any part may be left out, and one given beside a trainer replaces the trainer's own.
    """
    codes, guard = known_codes(ignore), Guard()
    run = read_run(trainer, tokenizer=tokenizer, model=model, dataset=dataset, collator=collator)
    report = report_on(gather(run, Ranks(), guard), run, codes, guard)
    guard.warn()
    return report
