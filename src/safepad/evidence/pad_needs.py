"""Whether a run's collator fails for want of a pad token."""

from safepad.evidence.evidence import Evidence
from safepad.evidence.sample import Failure, blames_pad, needs_pad
from safepad.evidence.split import Split


def split_that_needs_pad(evidence: Evidence) -> Split | None:
    """The first split whose collator raises because the tokenizer has no pad id."""
    if evidence.tokens.pad is not None:
        return None
    for split in evidence.splits:
        if any(blames_pad(failure.error) for failure in split.sample.failures):
            return split
        if split.live and split.source.collator is not None and needs_pad(split.source):
            return split
    return None


def other_failures(split: Split) -> list[Failure]:
    """The rows that failed for another reason than a missing pad token."""
    has_pad = split.context.tokens.pad is not None
    return [one for one in split.sample.failures if has_pad or not blames_pad(one.error)]
