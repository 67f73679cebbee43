"""How safepad stops a run, and how it warns of one that goes on."""

from __future__ import annotations

from safepad.report.console import printable
from safepad.report.findings import Finding, Report


def brief(finding: Finding) -> str:
    """A finding on one line, for a warning or an exception."""
    return printable(f"{finding.code}: {finding.message} Fix: {finding.fix}")


class SafePadError(RuntimeError):
    """The audit stopped a run before any weight changed. `.report` holds every finding.

    >>> error = SafePadError(Report([Finding("no-labels", "error", "Nothing is trained.", "...")]))
    >>> error.report.findings[0].code
    'no-labels'
    """

    def __init__(self, report: Report) -> None:
        lines = [
            "safepad stopped this run before any weight changed.",
            *(brief(one) for one in report.findings if one.reaches("warning")),
            "To train anyway, pass ignore=[CODE] or fail_on=None to SafePadCallback or watch.",
        ]
        # The argument must be text, since `auto_find_batch_size` searches it for "out of memory".
        super().__init__("\n".join(lines))
        self.report = report

    def __reduce__(self) -> tuple[type[SafePadError], tuple[Report]]:
        return type(self), (self.report,)


class SafePadWarning(UserWarning):
    """Something harms the run, and the run goes on. A filter turns these into exceptions:

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", SafePadWarning)
    ...     warnings.warn("stop-absent: ...", SafePadWarning)
    Traceback (most recent call last):
    safepad.report.exceptions.SafePadWarning: stop-absent: ...
    """
