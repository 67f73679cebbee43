"""Faults that show when the model is run on one row in two layouts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safepad.checks.registry import Reads, Topic, Verdict, check
from safepad.core.remedy import Remedy
from safepad.evidence.leaks import find_leak

if TYPE_CHECKING:
    from safepad.evidence.evidence import Evidence


@check(
    Reads.RUN,
    topic=Topic.WEIGHTS,
    level="warning",
    harm="""What the model computes for a row depends on what shares its batch, so training does
        not match inference. Left padding moves the positions of a model with a learned position
        table, and some models let packed documents attend to each other.""",
    bad='collator = SafePadCollator(tokenizer, padding_side="left")',
    good='collator = SafePadCollator(tokenizer, padding_side="right")',
)
def padding_leaks(evidence: Evidence) -> Verdict | None:
    """A row's hidden states differ between alone and padded or packed as the run does it."""
    leak = find_leak(evidence)
    if leak is None or leak.change <= leak.tolerance:
        return None
    how, fix = {
        "left": ("it is padded on the left", 'tokenizer.padding_side = "right"'),
        "right": ("it is padded on the right", "batch rows of equal length, or one at a time"),
        "packed": (
            "another document is packed before it",
            "pad instead of packing, or set model.config.use_cache = False where that is True",
        ),
    }[leak.layout]
    return Verdict(
        "warning",
        f"A row's last hidden states change by {leak.change:.1%} when {how}, as in these batches; "
        f"rounding explains up to {leak.tolerance:.1%}. The model is trained on something other "
        "than what it will compute for that row alone.",
        Remedy(fix),
        split=leak.split,
    )
