"""A report, its findings, and what it did not check."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple

#: The reason starts like this where the cause is an exception in safepad itself.
DEFECT = "safepad failed with"
Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")
_FIRST_ROWS = 5


class Skip(NamedTuple):
    """As text, it is one entry of `Report.skipped`.

    >>> print(Skip("too-long", "no model was given"))
    too-long: no model was given
    """

    #: A finding's code, a metric's name, or a few words for a larger part of the work.
    what: str
    reason: str

    def __str__(self) -> str:
        return f"{self.what}: {self.reason}" if self.reason else self.what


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
    #: How many rows show the fault, and how many were read for it. None if it is not in rows.
    count: int | None = None
    out_of: int | None = None
    #: The index of every row that was seen to show the fault.
    all_rows: list[int] = field(default_factory=list, repr=False)

    def in_rows(self, rows: Sequence[int], count: int | None, out_of: int | None) -> Finding:
        """This finding, about `count` of `out_of` rows. Of those, `rows` are known by index."""
        every = sorted({int(row) for row in rows})
        return replace(self, rows=every[:_FIRST_ROWS], count=count, out_of=out_of, all_rows=every)

    def reaches(self, level: Severity | None) -> bool:
        """Whether this is at `level` or worse. Nothing reaches `None`."""
        return level is not None and SEVERITIES.index(self.severity) <= SEVERITIES.index(level)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _restore(self, state)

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
    #: From `verify`: each sample's `prompt`, `text`, `end` and `tokens`.
    samples: list[dict[str, Any]] = field(default_factory=list)
    #: For each runtime, its `stop_ids`, their `stop_tokens`, and whether it `ends_turns`: whether
    #: the token that ends the model's turns is among them. That is None where no token is known.
    runtimes: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """True when there is no error."""
        return not any(finding.reaches("error") for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain values that JSON can hold."""
        # `asdict` would visit each of a million row numbers in Python.
        findings = [
            {name: copy(value) for name, value in vars(one).items()} for one in self.findings
        ]
        others = deepcopy(vars(replace(self, findings=[])))
        return {"schema": 1, "ok": self.ok, **others, "findings": findings}

    @staticmethod
    def from_dict(written: Mapping[str, Any]) -> Report:
        """The report of which `written` is the `to_dict()`, in this release or an earlier one."""
        report = Report(**_known_fields(Report, written))
        report.findings = [Finding(**_known_fields(Finding, one)) for one in written["findings"]]
        return report

    def __setstate__(self, state: dict[str, Any]) -> None:
        _restore(self, state)

    def __str__(self) -> str:
        from safepad.report.as_text import report_text

        return report_text(self, notes=bool(self.samples)).plain

    def _repr_html_(self) -> str:
        from safepad.report.as_html import report_html

        return report_html(self)


def _known_fields(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    return {one.name: values[one.name] for one in fields(kind) if one.name in values}


def _restore(target: Finding | Report, state: Mapping[str, Any]) -> None:
    """Unpickle by the constructor, which fills in the fields that an earlier release lacked."""
    vars(target).update(vars(type(target)(**_known_fields(type(target), state))))


def skips_of(report: Report) -> list[Skip]:
    return [Skip(*entry.partition(": ")[::2]) for entry in report.skipped]


def merge(report: Report, findings: list[Finding], skipped: Iterable[Skip | str]) -> list[Finding]:
    """Add to `report` in place, keeping the worst of each code and split. Return what is new."""
    known = {(finding.code, finding.split): finding for finding in report.findings}
    news = {}
    for finding in findings:
        key = (finding.code, finding.split)
        if key not in known or not known[key].reaches(finding.severity):
            known[key] = news[key] = finding
    report.findings = sorted(known.values(), key=lambda one: SEVERITIES.index(one.severity))
    report.skipped = list(dict.fromkeys([*report.skipped, *map(str, skipped)]))
    if any(skip.reason.startswith(DEFECT) for skip in skips_of(report)):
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
