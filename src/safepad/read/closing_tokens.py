"""Which stop tokens a split's rows end on."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from safepad.rows.facts import Fact, Marks

if TYPE_CHECKING:
    from safepad.read.split import Split


def closing_sums(marks: Marks) -> Counter[str]:
    """How many rows end on each stop token, in the form that a `Tally` adds up."""
    if Fact.CLOSED not in marks.found:
        return Counter()
    tokens, counts = np.unique(marks.rows.ids[marks.found[Fact.CLOSED][1]], return_counts=True)
    return Counter(dict(zip(map(_key, tokens.tolist()), counts.tolist(), strict=True)))


def closing_tokens(split: Split) -> list[int]:
    """The stop tokens that the rows counted as `Fact.CLOSED` end on, the commonest first."""
    assert split.marks is not None
    sums = closing_sums(split.marks)
    # Where a collator changes the last token, the stored rows say nothing about the batches.
    is_unchanged = split.stored is not None and closing_sums(split.stored) == sums
    if is_unchanged and split.scan is not None and split.tally_for(Fact.CLOSED) is split.scan:
        sums = split.scan.sums
    stops = [token for token in sorted(split.context.tokens.stops) if sums[_key(token)]]
    return sorted(stops, key=lambda token: -sums[_key(token)])


def _key(token: int) -> str:
    return f"closed by {token}"
