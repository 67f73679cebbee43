"""What the lengths of a split's rows say about how the rows were made."""

import numpy as np

from safepad.evidence.split import Split
from safepad.rows.facts import Fact


def holds_blocks(split: Split) -> bool:
    """Whether the rows are equal pieces of a long text, rather than answers that were cut."""
    longest, cut = split.count(Fact.LONGEST), split.count(Fact.OPEN_LONGEST)
    if longest.share < 0.9 or cut.share < 0.1 or split.context.task == "seq2seq":
        return False
    has_inner_stops = split.count(Fact.STOPLESS_LONGEST).share < cut.share
    prompted = split.occurrences(Fact.PROMPT_MASKED)
    starts_anywhere = has_inner_stops and len({row.token for row in prompted}) > 1
    if split.count(Fact.PROMPT_MASKED).share >= 0.95 and not starts_anywhere:
        return False
    settings = split.run.settings
    if split.longest == settings.max_length and not settings.splits_documents:
        return has_inner_stops and length_that_keeps(split, 0.99) is None
    closed = split.count(Fact.CLOSED)
    closed_shorter = closed.count - round(closed.total * (longest.share - cut.share))
    return has_inner_stops or (cut.share >= 0.5 and closed_shorter <= 1)


def length_that_keeps(split: Split, share: float) -> int | None:
    """The max_length at which this share of rows is whole, if their text is at hand."""
    lengths = split.uncut_lengths
    return int(np.quantile(lengths, share, method="higher")) if lengths else None
