"""How safepad stops a run, warns of one that goes on, and keeps its own defects from ending one."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from safepad.report.console import printable
from safepad.report.findings import DEFECT, Finding, Report, Skip


def brief(finding: Finding) -> str:
    """A finding on one line, for a warning or an exception."""
    return printable(f"{finding.code}: {finding.message} Fix: {finding.fix}")


class SafePadError(RuntimeError):
    """The audit stopped a run, as a rule before any weight changed. `.report` has every finding.

    >>> error = SafePadError(Report([Finding("no-labels", "error", "Nothing is trained.", "...")]))
    >>> error.report.findings[0].code
    'no-labels'
    """

    def __init__(self, report: Report, steps: int = 0) -> None:
        when = f"after step {steps}" if steps else "before any weight changed"
        lines = [
            f"safepad stopped this run {when}.",
            *(brief(one) for one in report.findings if one.reaches("warning")),
            "To train anyway, pass ignore=[CODE] or fail_on=None to SafePadCallback or watch.",
        ]
        # The argument must be text, since `auto_find_batch_size` searches it for "out of memory".
        super().__init__("\n".join(lines))
        self.report, self._steps = report, steps

    def __reduce__(self) -> tuple[type[SafePadError], tuple[Report, int]]:
        return type(self), (self.report, self._steps)


class SafePadWarning(UserWarning):
    """Something harms the run, and the run goes on. A filter turns these into exceptions:

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", SafePadWarning)
    ...     warnings.warn("stop-absent: ...", SafePadWarning)
    Traceback (most recent call last):
    safepad.report.exceptions.SafePadWarning: stop-absent: ...
    """


class Guard:
    """Turns what goes wrong in its blocks into skips, and the first of them into a warning."""

    def __init__(self) -> None:
        self.skipped: list[Skip] = []
        self._warned = False

    @contextmanager
    def __call__(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            entry = Skip(what, f"{DEFECT} {error!r:.300}")
            if entry not in self.skipped:
                self.skipped.append(entry)

    def warn(self) -> None:
        """Call this outside the guard, which would swallow the warning under `-W error`."""
        if self.skipped and not self._warned:
            self._warned = True
            warnings.warn(
                f"{self.skipped[0]}. That is skipped, and the run goes on unchanged. "
                "Please report this as a defect in safepad.",
                SafePadWarning,
                stacklevel=2,
            )
