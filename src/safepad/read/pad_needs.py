"""Whether a run's collator fails for want of a pad token."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from safepad.read.evidence import Evidence
from safepad.read.isolation import isolated
from safepad.read.run import Source
from safepad.read.sample import Failure
from safepad.read.split import Split
from safepad.report.errors import Unavailable


def split_that_needs_pad(evidence: Evidence) -> Split | None:
    """The first split whose collator raises because the tokenizer has no pad id."""
    if evidence.tokens.pad is not None:
        return None
    for split in evidence.splits:
        if any(_blames_pad(failure.error) for failure in split.sample.failures):
            return split
        source = split.source
        trial = partial(_refuses_made_up_rows, source)
        if (
            split.live
            and source.collator is not None
            and evidence.once(("pad", source.name), trial)
        ):
            return split
    return None


def other_failures(split: Split) -> list[Failure]:
    """The rows that failed for another reason than a missing pad token."""
    has_pad = split.context.tokens.pad is not None
    return [one for one in split.sample.failures if has_pad or not _blames_pad(one.error)]


def _refuses_made_up_rows(source: Source) -> bool:
    """A stream's own rows cannot be spared, so the collator gets two rows of unequal length."""
    rows = [{"input_ids": [1] * length, "attention_mask": [1] * length} for length in (2, 3)]

    def refusals(own: Source) -> Iterator[bool]:
        assert own.collator is not None
        try:
            own.collator(rows)
        except Exception as error:
            yield _blames_pad(error)

    try:
        return any(list(isolated(replace(source, dataset=[]), refusals)))
    except Unavailable:
        return False


def _blames_pad(error: Exception) -> bool:
    text = str(error)
    return "does not have a padding token" in text or "pad token" in text or "padding_value" in text
