"""From the evidence about a run to its report."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from safepad.checks.judge import Fault, judge_run, once_each
from safepad.read.evidence import Evidence
from safepad.read.preparation import Preparation
from safepad.read.run import Run
from safepad.read.split import Split
from safepad.report.console import counted
from safepad.report.exceptions import Guard
from safepad.report.findings import Report, Skip, mark_incomplete, merge
from safepad.rows.facts import Fact


def report_on(evidence: Evidence | None, run: Run, ignore: frozenset[str], guard: Guard) -> Report:
    report = Report(summary="nothing was checked.")
    if evidence is not None:
        with guard("all checks"):
            faults, skipped = judge_run(evidence, guard)
            findings = once_each([with_file_numbers(one, run.preparation) for one in faults])
            merge(
                report,
                [finding for finding in findings if finding.code not in ignore],
                [skip for skip in skipped if skip.what not in ignore],
            )
            report.coverage = [_coverage(split) for split in evidence.splits]
            faulty = any(finding.reaches("warning") for finding in findings)
            report.summary = _how_much(evidence) + ("" if faulty else _good_news(evidence)) + "."
            for split in evidence.splits:
                if why := split.sample.interrupted:
                    merge(report, [], [Skip(f"the rest of the {split.source.name} sample", why)])
    merge(report, [], run.skipped)
    if run.tokenizer is None:
        merge(report, [], [Skip("all checks", "no tokenizer was found; pass one as tokenizer=")])
    merge(report, [], guard.skipped)
    if reason := _why_unread(evidence, run):
        mark_incomplete(report, reason)
    return report


def _why_unread(evidence: Evidence | None, run: Run) -> str | None:
    """Why no row of a training set was read, although data was given."""
    trained = run.training_splits
    if run.lost_training_set:
        return "the training set could not be opened"
    if not trained:
        return "there is no training set" if run.sources else None
    read = {split.source.name for split in evidence.read_splits} if evidence else set()
    return "the training set was not read" if read.isdisjoint(trained) else None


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
        name = split.source.name
        row = "row" if [name] == evidence.run.training_splits else f"{name} row"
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
    if stops := split.closing_tokens:
        share = "all" if closed.count == closed.total else f"{int(closed.share * 1000) / 10:g}%"
        if closed.partial and split.scan is not None:
            share += " of a sample"
        names = " or ".join(repr(evidence.tokens.text(stop)) for stop in stops)
        news = f", {share} end on a supervised {names}"
    is_collated = split.source.collator is not None and split.context.task is not None
    if is_collated and not split.count(Fact.PAD_LABELLED_LIKELY):
        news += "; padding is masked"
    return news


def with_file_numbers(fault: Fault, preparation: Preparation) -> Fault:
    finding, numbering = fault.finding, fault.verdict.numbering
    split = preparation.splits.get(finding.split or "")
    if split is None or numbering == "file":
        return fault
    if split.is_packed and numbering == "prepared":
        # A packed row is no row of the file, and a script must not drop one.
        return replace(fault, finding=replace(finding, all_rows=[]))
    lines = (finding.message, *finding.excerpts)
    message, *excerpts = (renumbered(line, split.numbers) for line in lines)
    rows = [split.numbers[row] for row in finding.all_rows]
    finding = replace(finding, message=message, excerpts=excerpts)
    return replace(fault, finding=finding.in_rows(rows, finding.count, finding.out_of))


def renumbered(line: str, numbers: Sequence[int]) -> str:
    """A finding names a row at the start of an excerpt, or as "in row 3" in its message."""

    def in_file(found: re.Match[str]) -> str:
        row = int(found[2])
        return f"{found[1]}{numbers[row] if row < len(numbers) else row}"

    return re.sub(r"(^row |\b[Ii]n row )(\d+)", in_file, line)
