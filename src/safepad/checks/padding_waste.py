"""Batches that are largely padding."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from safepad.checks.levels import is_trained_on
from safepad.checks.registry import Reads, Topic, Verdict, check
from safepad.model.objective import Objective
from safepad.report.remedy import Remedy

if TYPE_CHECKING:
    from safepad.read.evidence import Evidence
    from safepad.read.split import Split

_WASTEFUL = 0.3
_GROUP = (
    'batch rows of like length, with train_sampling_strategy="group_by_length" '
    "(group_by_length=True in older transformers)"
)


@check(
    Reads.LABELS,
    topic=Topic.BATCHES,
    level="info from 30% of the positions",
    harm="""Nothing is wrong with the model, but a padded position costs as much time and memory as
        a real one. At 50% the run takes about twice as long as it needs to.""",
    bad="""
        rows = [tokenizer(text + tokenizer.eos_token) for text in texts]
        collator = SafePadCollator(tokenizer, pad_to_multiple_of=64)""",
    good="""
        rows = [tokenizer(text + tokenizer.eos_token) for text in texts]
        collator = SafePadCollator(tokenizer)""",
    known_problems="""The share is that of the sampled batches, so the run's may differ a little. It
        is not given for a sampler of your own. The padding of audio is not counted.""",
)
def padding_waste(evidence: Evidence, split: Split) -> Verdict | None:
    """Much of each training batch will be padding."""
    source, settings, marks = split.source, evidence.run.settings, split.marks
    batches = [batch for batch in split.sample.batches if "input_ids" in batch.collated]
    if marks is None or not batches or source.collator is None or not is_trained_on(split):
        return None
    if source.may_skip_rows and not split.live:
        return None
    marks = marks.source or marks
    lengths, widths = (
        marks.end - marks.start,
        [one.collated["input_ids"].lengths for one in batches],
    )
    # The first batch was given the longest and the shortest row on purpose.
    if split.scan is not None and split.sample.tried != split.size and len(batches) > 1:
        lengths, widths = lengths[~np.isin(marks.rows.index, batches[0].index)], widths[1:]
    share = 1 - lengths.sum() / max(np.concatenate(widths).sum(), 1)
    is_fixed = len({int(one.max()) for one in widths}) == 1
    # The sample's batches are not grouped, so they say nothing of a run whose widths vary.
    if share < _WASTEFUL or (settings.groups_by_length and not is_fixed and not split.live):
        return None
    fixes = ["pad each batch only to its longest row"] if is_fixed else []
    if not settings.groups_by_length:
        fixes.append(_GROUP)
    can_pack = split.context.task == "causal" and settings.objective is Objective.LABELS
    if can_pack and not evidence.limits.multimodal and "seq_lengths" not in split.stored_names:
        fixes.append("pack the rows, as SFTConfig(packing=True) does")
    message = f"About {share:.0%} of the positions in the batches will be padding."
    return Verdict("info", message, Remedy("; or ".join(fixes) or "use smaller batches"))
