"""The remedies that several checks share."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from safepad.core.remedy import Cure, Remedy
from safepad.core.run import Run
from safepad.core.saved_model import SavedModel

if TYPE_CHECKING:
    from safepad.evidence.split import Split


def use_safepad_collator(split: Split) -> str:
    """The line that puts `SafePadCollator` in the place of this split's collator."""
    model = "" if split.context.task in (None, "causal") else ", model"
    return f"data_collator=SafePadCollator(tokenizer{model})"


def repair_pair(
    run: Run | None, note: str = "", cure: Cure | None = Cure.SET_SPECIAL_TOKENS
) -> Remedy:
    """Repair the tokenizer and the model: in memory, or by writing a copy of a saved model."""
    comment = f"  # {note}" if note else ""
    command = fix_command(run.saved if run else None)
    return Remedy(f"safepad.repair(tokenizer, model){comment}", command and command + comment, cure)


def fix_command(saved: SavedModel | None) -> str | None:
    """None for a model that has not been saved."""
    if saved is None or saved.name is None:
        return None
    return f"safepad fix {shlex.quote(saved.name)} --out fixed"
