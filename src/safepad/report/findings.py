"""A report and its findings."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from safepad.report.skip import Defect

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


@dataclass(frozen=True)
class Finding:
    """One fault: what was seen, what it does to the model, and what to type.

    >>> finding = Finding("stop-absent", "warning", "No row ends on EOS.", "append EOS")
    >>> finding.reaches("warning"), finding.reaches("error")
    (True, False)
    """

    code: str
    severity: Severity
    message: str
    fix: str
    #: "train", "eval", "eval_NAME" or "checkpoint". None if the fault is in no data.
    split: str | None = None
    #: The indices of the first few rows that show the fault.
    rows: list[int] = field(default_factory=list)
    #: The tokens around the fault, as text.
    excerpts: list[str] = field(default_factory=list)

    def reaches(self, level: Severity | None) -> bool:
        """Whether this is at `level` or worse. Nothing reaches `None`."""
        return level is not None and SEVERITIES.index(self.severity) <= SEVERITIES.index(level)

    def __str__(self) -> str:
        from safepad.report.as_text import finding_text

        return finding_text(self).plain


@dataclass
class Report:
    """What an audit found, and what it could not check.

    >>> report = Report(summary="32 rows checked.")
    >>> report.ok, report.complete
    (True, True)
    >>> print(report)
    safepad: 32 rows checked.
    """

    #: The worst come first.
    findings: list[Finding] = field(default_factory=list)
    #: What was not checked, each as "code: reason".
    skipped: list[str] = field(default_factory=list)
    summary: str = ""
    #: For each split, how many rows it has and how many of them were read.
    coverage: list[dict[str, Any]] = field(default_factory=list)
    #: False if data was given and no training row was read, or if safepad itself failed.
    complete: bool = True
    #: Numbers such as `stop_rate` and `stop_prob`, where they were measured.
    measures: dict[str, float] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """True when there is no error."""
        return not any(finding.reaches("error") for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain values that JSON can hold."""
        return {"schema": 1, "ok": self.ok, **asdict(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A report that 0.1.0 pickled has no measures."""
        vars(self).update({"measures": {}, **state})

    def __str__(self) -> str:
        from safepad.report.as_text import report_text

        return report_text(self).plain

    def _repr_html_(self) -> str:
        from safepad.report.as_html import report_html

        return report_html(self)


def skips_of(report: Report) -> list[str]:
    """`report.skipped`, with each entry that safepad added as the `Skip` that it was made from.

    The list itself holds plain strings, since serialisers such as YAML's refuse a subclass.
    """
    known = vars(report).get("_skips", {})
    return [known.get(entry, entry) for entry in report.skipped]


def merge(report: Report, findings: list[Finding], skipped: Iterable[str]) -> list[Finding]:
    """Add to `report` in place, keeping the worst of each code and split. Return what is new."""
    known = {(finding.code, finding.split): finding for finding in report.findings}
    news = {}
    for finding in findings:
        key = (finding.code, finding.split)
        if key not in known or not known[key].reaches(finding.severity):
            known[key] = news[key] = finding
    report.findings = sorted(known.values(), key=lambda one: SEVERITIES.index(one.severity))
    skips = {str(entry): entry for entry in (*skips_of(report), *skipped)}
    report.skipped, vars(report)["_skips"] = list(skips), skips
    if any(isinstance(entry, Defect) for entry in skips.values()):
        mark_incomplete(report, "safepad itself failed")
    return list(news.values())


def mark_incomplete(report: Report, reason: str) -> None:
    """Open the summary with the first reason why the report is not complete.

    >>> report = Report(summary="the tokenizer checked.")
    >>> mark_incomplete(report, "the training set was not read")
    >>> print(report)
    safepad: incomplete, because the training set was not read; the tokenizer checked.
    """
    if report.complete:
        report.complete = False
        report.summary = f"incomplete, because {reason}; {report.summary}"
