"""From the evidence about a run to its report."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from safepad.checks.judge import judge_run, once_each
from safepad.core.guard import Guard
from safepad.core.run import Run
from safepad.report.console import counted
from safepad.report.findings import Report, merge
from safepad.report.skip import Skip
from safepad.rows.facts import Fact

if TYPE_CHECKING:
    from safepad.evidence.evidence import Evidence
    from safepad.evidence.split import Split


def report_on(evidence: Evidence | None, run: Run, ignore: frozenset[str], guard: Guard) -> Report:
    report = Report(summary="nothing was checked.")
    if evidence is not None:
        with guard("all checks"):
            faults, skipped = judge_run(evidence, guard)
            findings = once_each(faults)
            merge(
                report,
                [finding for finding in findings if finding.code not in ignore],
                [skip for skip in skipped if skip.what not in ignore],
            )
            report.coverage = [_coverage(split) for split in evidence.splits]
            faulty = any(finding.reaches("warning") for finding in findings)
            report.summary = _how_much(evidence) + ("" if faulty else _good_news(evidence)) + "."
    merge(report, [], run.skipped)
    if run.tokenizer is None:
        merge(report, [], [Skip("all checks", "no tokenizer was found; pass one as tokenizer=")])
    merge(report, [], guard.skipped)
    return report


def _coverage(split: Split) -> dict[str, Any]:
    was_read = split.marks is not None
    return {
        "split": split.source.name,
        "rows": split.size,
        "scanned": split.size if was_read and split.scan is not None else 0,
        "sampled": split.sample.tried if was_read else 0,
    }


def _how_much(evidence: Evidence) -> str:
    parts = []
    for split in evidence.read_splits:
        row = "row" if split is evidence.splits[0] else f"{split.source.name} row"
        if split.size is None:
            parts.append(f"the first {split.sample.tried:,} {row}s")
        elif split.scan is not None or split.sample.tried == split.size:
            parts.append(counted(split.size, row))
        else:
            parts.append(f"{split.sample.tried:,} of {counted(split.size, row)}")
    if not parts:
        parts = ["the tokenizer"] if evidence.run.model is None else ["the tokenizer", "the model"]
    return f"{' and '.join(parts)} checked"


def _good_news(evidence: Evidence) -> str:
    if not evidence.labelled_splits or evidence.labelled_splits[0] is not evidence.splits[0]:
        return ""
    split, news = evidence.splits[0], ""
    closed = split.count(Fact.CLOSED)
    if occurrences := split.occurrences(Fact.CLOSED):
        share = "all" if closed.count == closed.total else f"{int(closed.share * 1000) / 10:g}%"
        if closed.partial and split.scan is not None:
            share += " of a sample"
        news = f", {share} end on a supervised {evidence.tokens.text(occurrences[0].token)!r}"
    is_collated = split.source.collator is not None and split.context.task is not None
    if is_collated and not split.count(Fact.PAD_LABELLED_LIKELY):
        news += "; padding is masked"
    return news
