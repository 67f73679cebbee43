"""Repairing a trainer: audit, apply one cure, audit again, and keep the cure only if it worked."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import islice

from transformers import Trainer

from safepad.checks.judge import Fault, judge_run
from safepad.checks.summary import report_on
from safepad.collate.collator import SafePadCollator, stop_watch_of
from safepad.model.objective import Objective
from safepad.read.child import call_in_child
from safepad.read.evidence import Evidence
from safepad.read.gather import gather, unread_evidence
from safepad.read.isolation import is_stream
from safepad.read.ranks import Ranks
from safepad.read.run import Source
from safepad.read.trainer import read_run
from safepad.read.upstream.copies import forget_dataloaders, keeping_columns
from safepad.repairing.change import Change
from safepad.repairing.correcting import BATCH_CURES, CorrectingCollator, Corrections
from safepad.repairing.edits import Edits
from safepad.repairing.stop_cure import make_stop_work
from safepad.repairing.token_cures import pad_prompts_left, set_pooling_pad, set_special_tokens
from safepad.repairing.treatment import Treatment
from safepad.repairing.whole_rows import whole_rows_of
from safepad.report.findings import Report
from safepad.report.guard import Guard
from safepad.report.remedy import SETTING_CURES, Cure
from safepad.rows.schema import LOSS_MASKS

_SETTING_EDITS = {
    Cure.SET_SPECIAL_TOKENS: set_special_tokens,
    Cure.SET_POOLING_PAD: set_pooling_pad,
    Cure.PAD_PROMPTS_LEFT: pad_prompts_left,
    Cure.MAKE_STOP_WORK: make_stop_work,
}
_STREAM_ROWS = 256


@dataclass(frozen=True)
class Outcome:
    changes: list[Change]
    #: The audit of the run with every change made.
    report: Report


@dataclass(frozen=True)
class _Audit:
    evidence: Evidence
    #: The warnings and errors, and those that were so before another cure made them an info.
    faults: list[Fault]


def repair_trainer(trainer: Trainer, *, dry_run: bool) -> Outcome:
    """If this raises, or under `dry_run`, the trainer is left as it was."""
    edits, tried = Edits(), set()
    try:
        audit = _audit(trainer)
        while fault := next((one for one in _curable(audit) if _key(one) not in tried), None):
            tried.add(_key(fault))
            audit = _try_cure(trainer, audit, fault, edits)
        report = report_on(audit.evidence, audit.evidence.run, frozenset(), Guard())
    except BaseException:
        edits.undo()
        raise
    if dry_run:
        edits.undo()
    return Outcome(edits.changes, report)


def _audit(trainer: Trainer, earlier: Collection[Fault] = ()) -> _Audit:
    run = read_run(trainer, tokenizer=None, model=None, dataset=None, collator=None)
    if run.tokenizer is None:
        raise ValueError(
            "The trainer has no tokenizer, so repair cannot tell pad from EOS. Pass "
            "processing_class=tokenizer to the trainer."
        )
    # What is left after a repair must not be told to call repair again.
    run = replace(run, sources=tuple(map(_readable, run.sources)), has_trainer=False)
    guard = Guard()
    evidence = gather(run, Ranks(), guard)
    if evidence is None:
        raise RuntimeError(f"The run could not be audited, so nothing was changed: {guard.skipped}")
    faults, _ = judge_run(evidence, guard)
    known = set(map(_key, earlier))
    serious = [one for one in faults if one.finding.reaches("warning") or _key(one) in known]
    return _Audit(evidence, serious)


def _readable(source: Source) -> Source:
    """A stream's first rows stand in for it. A child process reads them, so none is used up."""
    if not is_stream(source.dataset) or source.fetches_batches:
        return source
    try:
        head = call_in_child(lambda: list(islice(iter(source.dataset), _STREAM_ROWS)))
    except Exception:  # The report then says that the stream was not read.
        return source
    return replace(source, dataset=head, original=None)


def _curable(audit: _Audit) -> list[Fault]:
    """Settings come first, since they decide what the batches should hold."""
    faults = [fault for fault in audit.faults if fault.verdict.remedy.cure is not None]
    return sorted(faults, key=lambda fault: fault.verdict.remedy.cure not in SETTING_CURES)


def _key(fault: Fault) -> tuple[str, Cure | None, str | None]:
    return fault.finding.code, fault.verdict.remedy.cure, fault.finding.split


def _try_cure(trainer: Trainer, audit: _Audit, fault: Fault, edits: Edits) -> _Audit:
    collator = trainer.data_collator
    before = collator.corrections if isinstance(collator, CorrectingCollator) else Corrections()
    treatment, cure = Treatment(trainer, audit.evidence, fault, before), fault.verdict.remedy.cure
    edits.on_undo(treatment.edits.undo)
    if cure in _SETTING_EDITS:
        _SETTING_EDITS[cure](treatment)
    elif cure is not None and cure not in before.cures:
        _correct_batches(treatment, cure)
    if treatment.edits.changes:
        _install(treatment)
        after = _audit(trainer, audit.faults)
        if _is_better(audit, after, fault):
            edits.changes += treatment.edits.changes
            return after
    treatment.edits.undo()
    return audit


def _correct_batches(treatment: Treatment, cure: Cure) -> None:
    trainer, corrections, evidence = treatment.trainer, treatment.corrections, treatment.evidence
    corrections = replace(
        corrections,
        cures=corrections.cures | {cure},
        ignores_completion_mask=evidence.run.settings.ignores_completion_mask,
    )
    before, after, note = BATCH_CURES[cure]
    if cure is Cure.APPEND_STOP:
        if (whole := whole_rows_of(evidence)) is None:
            return
        corrections = replace(corrections, whole_rows=whole)
        note += f" Rows of {whole.below_length:,} tokens or more may have been cut, and get none."
    if cure is Cure.RESTORE_PROMPT_MASK:
        dropped, keeping = keeping_columns(trainer, LOSS_MASKS)
        treatment.edits.set(*keeping)
        corrections = replace(corrections, extra_columns=dropped)
    treatment.corrections = corrections
    treatment.edits.changes.append(Change("batches", before, after, note))


def _install(treatment: Treatment) -> None:
    """Put the corrections around the user's collator, with the tokenizer as it is now."""
    trainer, evidence, edits = treatment.trainer, treatment.evidence, treatment.edits
    rolls_out = evidence.run.settings.objective is Objective.ONLINE_RL
    if treatment.corrections != Corrections() and evidence.splits and not rolls_out:
        context = replace(unread_evidence(evidence.run).splits[0].context, task=evidence.task)
        collator = CorrectingCollator(treatment.user_collator, treatment.corrections, context)
        edits.set(trainer, "data_collator", collator)
        if isinstance(collator.data_collator, SafePadCollator):
            # It would warn that no stop token is trained, of batches that are yet to be corrected.
            edits.set(stop_watch_of(collator.data_collator), "done", True)
    forget_dataloaders(trainer)
    edits.on_undo(lambda: forget_dataloaders(trainer))


def _is_better(before: _Audit, after: _Audit, fault: Fault) -> bool:
    """Whether the fault is gone, rarer or now an info, and every split can still be read."""
    if len(after.evidence.read_splits) < len(before.evidence.read_splits):
        return False
    was_broken, is_broken = (
        any(one.finding.code == "rows-unreadable" for one in audit.faults)
        for audit in (before, after)
    )
    left = [one for one in after.faults if _key(one) == _key(fault)]
    is_milder = (
        not left
        or _share(left[0]) < _share(fault)
        or (fault.finding.reaches("warning") and not left[0].finding.reaches("warning"))
    )
    return is_milder and (was_broken or not is_broken)


def _share(fault: Fault) -> float:
    return 1.0 if fault.verdict.count is None else fault.verdict.count.share
