"""Noticing that the collator, and with it the cure, was replaced between `repair` and `train`."""

import warnings
from typing import Any

from transformers import Trainer, TrainerCallback

from safepad.repairing.audits import Audit, audit_trainer
from safepad.repairing.correcting import CorrectingCollator
from safepad.report.exceptions import SafePadWarning
from safepad.report.guard import Guard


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
