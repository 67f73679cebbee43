"""Batches that are largely padding."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safepad.checks.levels import is_trained_on
from safepad.checks.registry import Reads, Topic, Verdict, check
from safepad.model.objective import Objective
from safepad.read.padding_share import padding_share
from safepad.report.remedy import Remedy

if TYPE_CHECKING:
    from safepad.read.evidence import Evidence
    from safepad.read.split import Split

_WASTEFUL = 0.3
#: A remedy is named only if it saves this share of the positions.
_WORTH_IT = 0.05
_GROUP = 'train_sampling_strategy="group_by_length" (group_by_length=True in older transformers)'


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
    known_problems="""The forecast assumes that the rows are shuffled, and is not made for a sampler
        of your own. Where the lengths of all rows cannot be read, it rests on the sample and can
        be further off. The padding of audio is not counted.""",
)
def padding_waste(evidence: Evidence, split: Split) -> Verdict | None:
    """Much of each training batch will be padding."""
    share = padding_share(split) if is_trained_on(split) else None
    if share is None or share.expected < _WASTEFUL:
        return None
    message = f"About {share.expected:.0%} of the positions in the batches will be padding."
    settings, fixes = evidence.run.settings, []
    if share.at_longest is None or share.grouped is None:
        fixes.append("pad each batch only to its longest row, and batch rows of like length")
    else:
        if share.at_longest <= share.expected - _WORTH_IT:
            message += f" Padding only to a batch's longest row would leave {share.at_longest:.0%}."
            fixes.append("pad each batch only to its longest row")
        if share.grouped <= share.at_longest - _WORTH_IT:
            also = " as well" if fixes else ""
            message += f" Grouping rows by length{also} would leave {share.grouped:.0%}."
            fixes.append(_GROUP)
    fix = ", and set ".join(fixes) or "use smaller batches with more gradient accumulation"
    can_pack = split.context.task == "causal" and settings.objective is Objective.LABELS
    if can_pack and not evidence.limits.multimodal and "seq_lengths" not in split.stored_names:
        message += " Packing would leave almost none."
        fix += "; or pack the rows, as SFTConfig(packing=True) does"
    return Verdict("info", message, Remedy(fix))
