"""Running the rules, so that one cause gives one finding."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

from safepad.checks.reach import is_within_reach, may_miss_batches
from safepad.checks.registry import Reads, Rule, Verdict, rules_that_read
from safepad.read.evidence import Evidence
from safepad.read.split import Split
from safepad.report.errors import Unavailable
from safepad.report.exceptions import Guard
from safepad.report.findings import Finding, Skip
from safepad.rows.pieces import excerpt
from safepad.saved.runtimes import CHECKPOINT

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
    evidence: Evidence,
    guard: Guard,
    kinds: tuple[Reads, ...] = _AUDIT,
    only_codes: Collection[str] | None = None,
) -> tuple[list[Fault], list[Skip]]:
    """The faults that rules of these kinds find in a run, and the rules that could not look."""
    rules = [one for one in rules_that_read(*kinds) if only_codes is None or one.code in only_codes]
    faults, skipped = [], []
    for rule in rules:
        for split in _subjects(rule, evidence):
            with guard(rule.code):
                try:
                    if verdict := _call(rule, evidence, split):
                        verdict = _without_unreachable_cure(rule, verdict, evidence)
                        faults.append(Fault(_finding(rule, verdict, evidence), verdict))
                except Unavailable as reason:
                    skipped.append(Skip(rule.code, str(reason)))
    return _causes(faults, evidence.run.training_splits), skipped


def judge_subject(
    reads: Reads, subject: object, guard: Guard, *, on_command_line: bool = False
) -> list[Finding]:
    """The findings in something that is no run, such as a run's history of logs."""
    faults = []
    for rule in rules_that_read(reads):
        with guard(rule.code), suppress(Unavailable):
            if verdict := rule.function(subject):
                fix = verdict.remedy.worded(on_command_line=on_command_line)
                finding = Finding(rule.code, verdict.severity, verdict.message, fix, verdict.split)
                faults.append(Fault(finding, verdict))
    return [fault.finding for fault in _causes(faults, [])]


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


def _causes(faults: list[Fault], trained: list[str]) -> list[Fault]:
    """The faults that follow from no other. Of two that explain each other, the first is kept."""

    def hides(cause: int, effect: int) -> bool:
        if cause >= effect and _explains(faults[effect], faults[cause], trained):
            return False
        return _explains(faults[cause], faults[effect], trained)

    places = range(len(faults))
    return [faults[one] for one in places if not any(hides(other, one) for other in places)]


def _explains(cause: Fault, effect: Fault, trained: list[str]) -> bool:
    if effect.finding.code not in cause.verdict.explains or cause.finding.severity == "info":
        return False
    if not cause.finding.reaches(effect.finding.severity):
        return False
    if cause.finding.split not in (None, effect.finding.split):
        # A fault in the training set also explains a fault of the model, but none in other rows.
        return cause.finding.split in trained and effect.verdict.count is None
    return _covers(cause.verdict, effect.verdict)


def _covers(cause: Verdict, effect: Verdict) -> bool:
    """Whether each row that shows `effect` also shows `cause`, as far as rows are known."""
    if cause.count is None or effect.count is None or cause.count.share >= 1:
        return True
    if effect.count.total == cause.count.total and effect.count.count > cause.count.count:
        return False
    return _known_rows(effect) <= _known_rows(cause)


def _known_rows(verdict: Verdict) -> set[int]:
    """Indices into the dataset. A row that has none is told by its place in the sample."""
    rows = {one.index if one.index >= 0 else -1 - one.row for one in verdict.occurrences}
    return rows.union(verdict.count.rows if verdict.count else ())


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


def _without_unreachable_cure(rule: Rule, verdict: Verdict, evidence: Evidence) -> Verdict:
    cure = verdict.remedy.cure
    if cure is None or is_within_reach(cure, rule.code, verdict.split, evidence):
        return verdict
    return replace(verdict, remedy=replace(verdict.remedy, cure=None))


def _finding(rule: Rule, verdict: Verdict, evidence: Evidence) -> Finding:
    """An error stops a run, so where the fault is less than certain it becomes a warning."""
    run, severity, doubt, split = evidence.run, verdict.severity, "", verdict.split
    if severity == "error":
        uncertain = {one.source.name for one in evidence.splits if one.source.may_skip_rows}
        if _loss_may_correct(rule, split, evidence):
            doubt = _OWN_LOSS
        elif split in uncertain and verdict.count is not None and verdict.count.share < 0.5:
            doubt = _OWN_SAMPLER
        if doubt or split not in (None, *run.training_splits):
            severity = "warning"
    if rule.reads is Reads.SAVED and not run.on_command_line:
        split = CHECKPOINT
    is_repaired = run.has_trainer and severity != "info"  # `repair` leaves an info alone.
    is_repaired &= not may_miss_batches(verdict.remedy.cure, split, run)
    finding = Finding(
        rule.code,
        severity,
        verdict.message + doubt,
        verdict.remedy.worded(has_trainer=is_repaired, on_command_line=run.on_command_line),
        split,
        excerpts=list(verdict.excerpts)
        or [excerpt(one, evidence.tokens) for one in verdict.occurrences[:_EXCERPTS]],
    )
    count = verdict.count
    return finding.in_rows([*count.rows], *count.in_dataset) if count else finding


def _loss_may_correct(rule: Rule, split: str | None, evidence: Evidence) -> bool:
    if evidence.doubted is not None:
        return rule.code in evidence.doubted and split is not None
    return rule.reads is Reads.LABELS and evidence.run.settings.own_loss
