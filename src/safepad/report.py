"""What an audit returns, raises and warns."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


@dataclass(frozen=True)
class Finding:
    """One fault: what was seen, what it does to the model, and what to type."""

    code: str
    severity: Severity
    message: str
    fix: str
    split: str | None = None
    rows: list[int] = field(default_factory=list)
    excerpts: list[str] = field(default_factory=list)

    def reaches(self, level: Severity | None) -> bool:
        """Whether this is at `level` or worse. Nothing reaches `None`."""
        return level is not None and SEVERITIES.index(self.severity) <= SEVERITIES.index(level)

    def __str__(self) -> str:
        from safepad.render.terminal import finding_text

        return finding_text(self).plain


@dataclass
class Report:
    """The findings, worst first, and what could not be checked, each as `"code: reason"`."""

    findings: list[Finding] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    summary: str = ""
    coverage: list[dict[str, Any]] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """True when there is no error."""
        return not any(finding.reaches("error") for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        return {"schema": 1, "ok": self.ok, **asdict(self)}

    def __str__(self) -> str:
        from safepad.render.terminal import report_text

        return report_text(self).plain

    def _repr_html_(self) -> str:
        from safepad.render.html import report_html

        return report_html(self)


def merge(report: Report, findings: list[Finding], skipped: list[str]) -> list[Finding]:
    """Add to `report` in place, keeping the worst of each code and split. Return what is news."""
    known = {(finding.code, finding.split): finding for finding in report.findings}
    news = {}
    for finding in findings:
        key = (finding.code, finding.split)
        if key not in known or not known[key].reaches(finding.severity):
            known[key] = news[key] = finding
    report.findings = sorted(known.values(), key=lambda one: SEVERITIES.index(one.severity))
    report.skipped = list(dict.fromkeys([*report.skipped, *skipped]))
    return list(news.values())


def brief(finding: Finding) -> str:
    """A finding on one line, for a warning or an exception."""
    from safepad.render.pieces import printable

    return printable(f"{finding.code}: {finding.message} Fix: {finding.fix}")


class SafePadError(RuntimeError):
    """The audit stopped a run. `.report` holds every finding."""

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
    """Something harms the run, and the run goes on."""
