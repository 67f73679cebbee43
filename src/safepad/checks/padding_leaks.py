"""Faults that show when the model is run on one row in two layouts."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from safepad.checks.registry import Reads, Topic, Verdict, check
from safepad.experiments.leaks import Leak, find_leak
from safepad.report.remedy import Remedy
from safepad.rows.facts import Fact

if TYPE_CHECKING:
    from safepad.read.evidence import Evidence

_HOW = {
    "left": "it is padded on the left",
    "right": "it is padded on the right",
    "packed": "another document is packed before it",
}


@check(
    Reads.RUN,
    topic=Topic.WEIGHTS,
    level="warning",
    harm="""What the model computes for a row depends on what shares its batch, so training does
        not match inference. Left padding moves the positions of a model with a learned position
        table, and some models let packed documents attend to each other.""",
    bad='collator = SafePadCollator(tokenizer, padding_side="left")',
    good='collator = SafePadCollator(tokenizer, padding_side="right")',
    known_problems="""One row of 12 tokens is measured. In half precision a change of under 10% is
        taken for rounding, and so is missed.""",
)
def padding_leaks(evidence: Evidence) -> Verdict | None:
    """A row's hidden states differ between alone and padded or packed as the run does it."""
    leak = find_leak(evidence)
    if leak is None or leak.change <= leak.tolerance:
        return None
    how = f"when {_HOW[leak.layout]}, as in these batches"
    if math.isinf(leak.change):
        seen = f"become NaN or infinite {how}"
    else:
        seen = f"change by {leak.change:.1%} {how}; rounding explains up to {leak.tolerance:.1%}"
    return Verdict(
        "warning",
        f"A row's last hidden states {seen}. The model is trained on something other than what it "
        "will compute for that row alone.",
        Remedy(_remedy(evidence, leak)),
        split=leak.split,
    )


def _remedy(evidence: Evidence, leak: Leak) -> str:
    if leak.layout == "packed":
        return "pad instead of packing, or set model.config.use_cache = False where that is True"
    if leak.layout == "right":
        return "batch rows of equal length, or one at a time"
    split = next(one for one in evidence.splits if one.source.name == leak.split)
    if split.is_stored(Fact.PADDED_LEFT):
        return "the rows are stored with that padding: make them again, padded on the right"
    # safepad's collator has a setting of its own, which outranks the tokenizer's.
    if getattr(split.source.own_collator, "padding_side", None) == "left":
        return f'give {split.source.collator_name} padding_side="right"'
    if evidence.tokens.tokenizer.padding_side == "left":
        return 'tokenizer.padding_side = "right"'
    return f"make {split.source.collator_name} pad on the right"
