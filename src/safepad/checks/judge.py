"""Running the rules, so that one cause gives one finding."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from safepad.checks.registry import Reads, Rule, Verdict, rules_that_read
from safepad.core.errors import Unavailable
from safepad.core.guard import Guard
from safepad.core.run import TRAIN
from safepad.core.saved_model import CHECKPOINT
from safepad.report.findings import Finding
from safepad.report.skip import Skip
from safepad.rows.pieces import excerpt
from safepad.rows.tally import EXAMPLES

if TYPE_CHECKING:
    from safepad.evidence.evidence import Evidence
    from safepad.evidence.split import Split

_AUDIT = (Reads.RUN, Reads.ROWS, Reads.LABELS, Reads.SAVED)
_EXCERPTS = 2
_OWN_SAMPLER = " This run has a sampler of its own, which may leave those rows out."
_OWN_LOSS = " This run has a loss function of its own, which may intend that."


@dataclass(frozen=True)
class Fault:
    """A finding as users get it, beside the verdict that `repair` acts on."""

    finding: Finding
    verdict: Verdict


def judge_run(
    evidence: Evidence, guard: Guard, kinds: tuple[Reads, ...] = _AUDIT
) -> tuple[list[Fault], list[Skip]]:
    """The faults that rules of these kinds find in a run, and the rules that could not look."""
    faults, skipped = [], []
    for rule in rules_that_read(*kinds):
        for split in _subjects(rule, evidence):
            with guard(rule.code):
                try:
                    verdict = _call(rule, evidence, split)
                except Unavailable as reason:
                    skipped.append(Skip(rule.code, str(reason)))
                    continue
                if verdict is not None:
                    faults.append(Fault(_finding(rule, verdict, evidence), verdict))
    causes = [fault for fault in faults if not any(_explains(other, fault) for other in faults)]
    return causes, skipped


def judge_subject(
    reads: Reads, subject: object, guard: Guard, *, on_command_line: bool = False
) -> list[Finding]:
    """The findings in something that is no run, such as a run's history of logs."""
    found = []
    for rule in rules_that_read(reads):
        with guard(rule.code):
            if verdict := rule.function(subject):
                fix = verdict.remedy.worded(on_command_line=on_command_line)
                finding = Finding(rule.code, verdict.severity, verdict.message, fix, verdict.split)
                found.append(Fault(finding, verdict))
    return [one.finding for one in found if not any(_explains(other, one) for other in found)]


def once_each(faults: list[Fault]) -> list[Finding]:
    """A fault that several splits share has one cause, so the first finding speaks for them."""
    kept: list[Finding] = []
    for finding in (fault.finding for fault in faults):
        for place, earlier in enumerate(kept):
            if earlier.code == finding.code and earlier.reaches(finding.severity):
                if finding.split not in (None, CHECKPOINT, earlier.split):
                    also = f" The {finding.split} set shows it too."
                    kept[place] = replace(earlier, message=earlier.message + also)
                break
        else:
            kept.append(finding)
    return kept


def _explains(cause: Fault, effect: Fault) -> bool:
    return (
        cause.verdict.severity != "info"
        and effect.finding.code in cause.verdict.explains
        and cause.finding.split in (None, TRAIN, effect.finding.split)
    )


def _subjects(rule: Rule, evidence: Evidence) -> list[Split | None]:
    if rule.reads in (Reads.RUN, Reads.SAVED) or not evidence.splits:
        return [None]
    return [one for one in evidence.splits if rule.reads is Reads.ROWS or not one.holds_prompts]


def _call(rule: Rule, evidence: Evidence, split: Split | None) -> Verdict | None:
    if rule.reads is Reads.RUN:
        return rule.function(evidence)
    if rule.reads is Reads.SAVED:
        saved = evidence.run.saved
        return None if saved is None else rule.function(evidence, saved)
    if split is None:
        raise Unavailable("no data was given")
    if split.marks is None:
        raise Unavailable(f"{split.unread} ({split.source.name})")
    if rule.reads is Reads.LABELS and split.context.task is None:
        raise Unavailable(f"what the labels mean cannot be told ({split.source.name})")
    verdict = rule.function(evidence, split)
    return verdict and replace(verdict, split=split.source.name)


def _finding(rule: Rule, verdict: Verdict, evidence: Evidence) -> Finding:
    """An error stops a run, so where the fault is less than certain it becomes a warning."""
    run, severity, doubt, split = evidence.run, verdict.severity, "", verdict.split
    if severity == "error":
        uncertain = {one.source.name for one in evidence.splits if one.source.may_skip_rows}
        if rule.reads is Reads.LABELS and run.settings.own_loss:
            doubt = _OWN_LOSS
        elif split in uncertain and verdict.count is not None and verdict.count.share < 0.5:
            doubt = _OWN_SAMPLER
        if doubt or split not in (None, TRAIN):
            severity = "warning"
    if rule.reads is Reads.SAVED and not run.on_command_line:
        split = CHECKPOINT
    return Finding(
        rule.code,
        severity,
        verdict.message + doubt,
        verdict.remedy.worded(has_trainer=run.has_trainer, on_command_line=run.on_command_line),
        split,
        rows=verdict.count.examples[:EXAMPLES] if verdict.count else [],
        excerpts=[excerpt(one, evidence.tokens) for one in verdict.occurrences[:_EXCERPTS]],
    )
