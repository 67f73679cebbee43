"""The report of a live run: printing it once, warning of what joins it, and stopping the run."""

import io
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext, redirect_stderr

from safepad.read.ranks import Ranks
from safepad.report.as_text import report_text
from safepad.report.console import say
from safepad.report.exceptions import Guard, SafePadError, SafePadWarning, brief
from safepad.report.findings import Finding, Report, Skip, merge


class Announcer:
    def __init__(self, ranks: Ranks, guard: Guard, ignore: frozenset[str]) -> None:
        self._ranks, self._guard, self._ignore = ranks, guard, ignore
        #: Users hold this object, so it is updated in place.
        self.report = Report()
        self.printed = False
        self.after_printing: Callable[[Report], None] = lambda report: None
        self._added = Report()
        self._warned: set[tuple[str, str | None, str]] = set()

    def replace(self, reports: list[Report]) -> None:
        """Make the report from this rank's, which comes first, and those of other ranks."""
        # More rows may clear a suspicion, but what was announced stays on record.
        kept = [one for one in self.report.findings if self.printed and one.reaches("warning")]
        vars(self.report).update(vars(reports[0]), findings=[], measures=self.report.measures)
        for report in (self._added, *reports, Report(kept)):
            merge(self.report, report.findings, report.skipped)

    def add(self, findings: Iterable[Finding] = (), skipped: Iterable[Skip] = ()) -> None:
        findings, skipped = [one for one in findings if one.code not in self._ignore], list(skipped)
        for report in (self._added, self.report):
            merge(report, findings, skipped)

    def announce(self) -> None:
        """Print the report if that is still to do, and warn of what is new in it."""
        merge(self.report, [], self._guard.skipped)
        # What the report has just shown still goes through the warning filters, but is not
        # printed a second time.
        quiet = nullcontext() if self.printed else redirect_stderr(io.StringIO())
        self.print_once()
        with quiet:
            for finding in self.report.findings if self._ranks.rank == 0 else ():
                key = (finding.code, finding.split, finding.severity)
                if finding.reaches("warning") and key not in self._warned:
                    self._warned.add(key)
                    warnings.warn(brief(finding), SafePadWarning, stacklevel=2)
        self._guard.warn()

    def error(self, steps: int) -> SafePadError:
        self.print_once()
        return SafePadError(self.report, steps)

    def print_once(self) -> None:
        if self.printed:
            return
        self.printed = True
        if self._ranks.rank == 0:
            with self._guard("printing the report"):
                say(report_text(self.report))
        self.after_printing(self.report)
