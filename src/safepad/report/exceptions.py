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
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        faults = [brief(one) for one in self.report.findings if one.reaches("warning")]
        return "\n".join(
            [
                "safepad stopped this run before any weight changed.",
                *faults,
                "To train anyway, pass ignore=[CODE] or fail_on=None to SafePadCallback.",
            ]
        )


class SafePadWarning(UserWarning):
    """Something harms the run, and the run goes on. A filter turns these into exceptions:

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", SafePadWarning)
    ...     warnings.warn("stop-absent: ...", SafePadWarning)
    Traceback (most recent call last):
    safepad.report.exceptions.SafePadWarning: stop-absent: ...
    """
