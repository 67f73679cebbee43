"""Running the checks, so that one cause gives one finding."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from safepad.checks.registry import Check, Reads, Verdict, all_checks
from safepad.defects import Guard
from safepad.evidence.facts import EXAMPLES
from safepad.evidence.run import TRAIN, Unavailable
from safepad.render.pieces import excerpt
from safepad.report import Finding

if TYPE_CHECKING:
    from safepad.evidence.evidence import Evidence
    from safepad.evidence.history import History
    from safepad.evidence.split import Split

_EXCERPTS = 2
_OWN_SAMPLER = " This run has a sampler of its own, which may leave those rows out."
_OWN_LOSS = " This run has a loss function of its own, which may intend that."


def judge_run(evidence: Evidence, guard: Guard) -> tuple[list[Finding], list[str]]:
    """The findings, and what was skipped."""
    found: list[tuple[Finding, tuple[str, ...]]] = []
    skipped = []
    for check in all_checks().values():
        for split in _subjects(check, evidence):
            with guard(check.code):
                try:
                    verdict = _call(check, evidence, split)
                except Unavailable as reason:
                    skipped.append(f"{check.code}: {reason}")
                    continue
                if verdict is not None:
                    explains = verdict.explains if verdict.severity != "info" else ()
                    found.append((_finding(check, verdict, evidence), explains))
    causes = [
        finding
        for finding, _ in found
        if not any(
            finding.code in explains and cause.split in (None, TRAIN, finding.split)
            for cause, explains in found
        )
    ]
    return _once_each(causes), skipped


def judge_history(history: History, guard: Guard) -> list[Finding]:
    findings = []
    for check in all_checks().values():
        with guard(check.code):
            if check.reads is Reads.HISTORY and (verdict := check.function(history)):
                findings.append(Finding(check.code, verdict.severity, verdict.message, verdict.fix))
    return findings


def _subjects(check: Check, evidence: Evidence) -> list[Split | None]:
    if check.reads is Reads.HISTORY:
        return []
    if check.reads is Reads.RUN or not evidence.splits:
        return [None]
    return [s for s in evidence.splits if check.reads is Reads.ROWS or not s.holds_prompts]


def _call(check: Check, evidence: Evidence, split: Split | None) -> Verdict | None:
    if check.reads is Reads.RUN:
        return check.function(evidence)
    if split is None:
        raise Unavailable("no data was given")
    if split.marks is None:
        raise Unavailable(f"{split.unread} ({split.source.name})")
    if check.reads is Reads.LABELS and split.lens.task is None:
        raise Unavailable(f"what the labels mean cannot be told ({split.source.name})")
    verdict = check.function(evidence, split)
    return verdict and replace(verdict, split=split.source.name)


def _finding(check: Check, verdict: Verdict, evidence: Evidence) -> Finding:
    severity, message = verdict.severity, verdict.message
    if severity == "error" and check.reads is Reads.LABELS and evidence.run.settings.own_loss:
        severity, message = "warning", message + _OWN_LOSS
    uncertain = {split.source.name for split in evidence.splits if split.source.may_skip_rows}
    few = verdict.count is not None and verdict.count.share < 0.5
    if severity == "error" and few and verdict.split in uncertain:
        severity, message = "warning", message + _OWN_SAMPLER
    if severity == "error" and verdict.split not in (None, TRAIN):
        severity = "warning"
    return Finding(
        check.code,
        severity,
        message,
        verdict.fix,
        verdict.split,
        rows=verdict.count.examples[:EXAMPLES] if verdict.count else [],
        excerpts=[excerpt(sighting, evidence.tokens) for sighting in verdict.sightings[:_EXCERPTS]],
    )


def _once_each(findings: list[Finding]) -> list[Finding]:
    """A fault that several splits share has one cause, so the first finding speaks for them."""
    kept: list[Finding] = []
    for finding in findings:
        for place, earlier in enumerate(kept):
            if earlier.code == finding.code and earlier.reaches(finding.severity):
                also = f" The {finding.split} set shows it too."
                kept[place] = replace(earlier, message=earlier.message + also)
                break
        else:
            kept.append(finding)
    return kept
