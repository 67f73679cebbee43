"""The report of a live run: printing it once, and warning of what joins it."""

import io
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext, redirect_stderr

from safepad.checks.judge import judge_subject
from safepad.checks.registry import Reads
from safepad.report.as_text import report_text
from safepad.report.console import say
from safepad.report.exceptions import Guard, SafePadWarning, brief
from safepad.report.findings import Finding, Report, Skip, merge


class Announcer:
    def __init__(self, rank: int, guard: Guard, ignore: frozenset[str]) -> None:
        self._rank, self.guard, self._ignore = rank, guard, ignore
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

    def skip(self, what: str, reason: str) -> None:
        self.add(skipped=[Skip(what, reason)])

    def judge(self, reads: Reads, subject: object) -> list[Finding]:
        """Add the findings in a run's history or in its rollouts, and return them."""
        findings = judge_subject(reads, subject, self.guard)
        self.add(findings)
        return findings

    def announce(self) -> None:
        """Print the report if that is still to do, and warn of what is new in it."""
        merge(self.report, [], self.guard.skipped)
        # What the report has just shown still goes through the warning filters, but is not
        # printed a second time.
        quiet = nullcontext() if self.printed else redirect_stderr(io.StringIO())
        self.print_once()
        with quiet:
            for finding in self.report.findings if self._rank == 0 else ():
                key = (finding.code, finding.split, finding.severity)
                if finding.reaches("warning") and key not in self._warned:
                    self._warned.add(key)
                    warnings.warn(brief(finding), SafePadWarning, stacklevel=2)
        self.guard.warn()

    def print_once(self) -> None:
        if self.printed:
            return
        self.printed = True
        if self._rank == 0:
            with self.guard("printing the report"):
                say(report_text(self.report))
        self.after_printing(self.report)
