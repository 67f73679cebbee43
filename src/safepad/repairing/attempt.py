"""A trainer while one cure is applied to it."""

from dataclasses import dataclass, field
from typing import Any

from transformers import Trainer

from safepad.checks.judge import Fault
from safepad.read.evidence import Evidence
from safepad.repairing.correcting import CorrectingCollator, Corrections
from safepad.repairing.edits import Edits


@dataclass
class Attempt:
    """What a cure works on. It edits the trainer through `edits`, and leaves in `corrections` what
    is to be done to each batch.
    """

    trainer: Trainer
    evidence: Evidence
    fault: Fault
    corrections: Corrections
    edits: Edits = field(default_factory=Edits)

    @property
    def user_collator(self) -> Any:
        collator = self.trainer.data_collator
        return collator.data_collator if isinstance(collator, CorrectingCollator) else collator
