"""Repairing a trainer: audit, apply one cure, audit again, and keep the cure only if it helped."""

import warnings
from dataclasses import dataclass, field
from typing import Any

from transformers import Trainer, TrainerCallback

from safepad.checks.judge import Fault
from safepad.checks.remedies import SETTING_CURES, Cure
from safepad.checks.summary import report_on
from safepad.repairing.attempt import Attempt
from safepad.repairing.audits import (
    Audit,
    FaultKey,
    audit_trainer,
    has_helped,
    key_of,
    side_effects,
)
from safepad.repairing.batch_cures import correct_batches, install
from safepad.repairing.correcting import CorrectingCollator, Corrections
from safepad.repairing.edits import Change, Edits, editing
from safepad.repairing.setting_cures import (
    make_stop_work,
    pad_prompts_left,
    set_pooling_pad,
    set_special_tokens,
)
from safepad.report.exceptions import Guard, SafePadWarning
from safepad.report.findings import Report

_SETTING_EDITS = {
    Cure.SET_SPECIAL_TOKENS: set_special_tokens,
    Cure.SET_POOLING_PAD: set_pooling_pad,
    Cure.PAD_PROMPTS_LEFT: pad_prompts_left,
    Cure.MAKE_STOP_WORK: make_stop_work,
}


@dataclass(frozen=True)
class RepairResult:
    changes: list[Change]
    #: The audit of the run with every change made.
    report: Report
    #: For each finding whose cure was taken back, the codes of the faults that it brought.
    taken_back: dict[str, list[str]]


def repair_trainer(trainer: Trainer, *, dry_run: bool, ignore: frozenset[str]) -> RepairResult:
    """If this raises, or under `dry_run`, the trainer is left as it was."""
    repair = _Repair(trainer, ignore)
    with editing(dry_run) as edits:
        audit = audit_trainer(trainer, ignore)
        while fault := repair.next_of(audit.faults):
            audit = repair.try_cure(fault, audit, edits)
        report = report_on(audit.evidence, audit.evidence.run, ignore, Guard())
    if edits.changes and not dry_run and isinstance(trainer.data_collator, CorrectingCollator):
        trainer.pop_callback(LostCureCallback)
        trainer.add_callback(LostCureCallback(trainer, ignore, audit))
    left = {fault.finding.code for fault in audit.faults}
    taken_back = {code: brought for code, brought in repair.taken_back.items() if code in left}
    return RepairResult(edits.changes, report, taken_back)


@dataclass
class _Repair:
    trainer: Trainer
    ignore: frozenset[str]
    tried: set[FaultKey] = field(default_factory=set)
    taken_back: dict[str, list[str]] = field(default_factory=dict)

    def next_of(self, faults: list[Fault]) -> Fault | None:
        """Settings come first, since they decide what the batches should hold."""
        curable = [one for one in faults if one.verdict.remedy.cure is not None]
        curable.sort(key=lambda one: one.verdict.remedy.cure not in SETTING_CURES)
        return next((one for one in curable if key_of(one) not in self.tried), None)

    def try_cure(self, fault: Fault, before: Audit, edits: Edits) -> Audit:
        """Keep the cure only if it helps, and if each fault that it brings is cured as well."""
        self.tried.add(key_of(fault))
        tried, collator, cure = set(self.tried), self.trainer.data_collator, key_of(fault)[1]
        made = collator.corrections if isinstance(collator, CorrectingCollator) else Corrections()
        attempt = Attempt(self.trainer, before.evidence, fault, made)
        edits.on_undo(attempt.edits.undo)
        if cure in _SETTING_EDITS:
            _SETTING_EDITS[cure](attempt)
        elif cure is not None and cure not in made.cures:
            correct_batches(attempt, cure)
        if attempt.edits.changes:
            install(attempt)
            after = audit_trainer(self.trainer, self.ignore, before)
            if has_helped(fault, before, after):
                while brought := self.next_of(side_effects(fault, before, after)):
                    after = self.try_cure(brought, after, attempt.edits)
                codes = {one.finding.code for one in side_effects(fault, before, after)}
                if not codes:
                    edits.changes += attempt.edits.changes
                    return after
                self.taken_back[fault.finding.code] = sorted(codes)
        attempt.edits.undo()
        self.tried = tried
        return before


class LostCureCallback(TrainerCallback):
    """The new collator may be sound, or may call the old one, so only an audit can tell."""

    def __init__(self, trainer: Trainer, ignore: frozenset[str], repaired: Audit) -> None:
        self._trainer = trainer
        self._accepted = ignore | {fault.finding.code for fault in repaired.faults}

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if isinstance(self._trainer.data_collator, CorrectingCollator):
            return
        guard, codes = Guard(), []
        with guard("the collator that was set after repair"):
            faults = audit_trainer(self._trainer, self._accepted).faults
            codes = sorted({fault.finding.code for fault in faults})
        guard.warn()
        if codes:
            warnings.warn(
                "trainer.data_collator was replaced after safepad.repair(trainer), so its cure is "
                f"lost, and this run has {', '.join(codes)}. Call repair after setting the "
                "collator, just before train().",
                SafePadWarning,
                stacklevel=2,
            )
