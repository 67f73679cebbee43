"""How severe a fault is, going by the rows that show it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safepad.checks.registry import Verdict
from safepad.report.findings import SEVERITIES, Severity
from safepad.rows.tally import Count

if TYPE_CHECKING:
    from safepad.read.split import Split


#: From this share of rows, a pattern is no accident of the text.
SYSTEMATIC = 0.05


def is_trained_on(split: Split) -> bool:
    return split.source.name in split.run.training_splits


def by_share(count: Count, severity: Severity) -> Severity:
    """`severity` for a systematic pattern, and an info for a few rows."""
    return severity if count.at_least(SYSTEMATIC) else "info"


def by_rows(split: Split, count: Count, severity: Severity) -> Severity:
    """As `by_share`, but one row is no pattern in an evaluation set, however small that is."""
    is_lone_row = count.count == 1 and count.total > 1
    return "info" if is_lone_row and not is_trained_on(split) else by_share(count, severity)


def worst_of(verdicts: list[Verdict]) -> Verdict | None:
    """The first of the most severe."""
    return min(verdicts, key=lambda one: SEVERITIES.index(one.severity), default=None)
