"""Counts of facts over any number of rows, in constant memory."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from safepad.rows.facts import Fact, Marks
from safepad.rows.outline import Outline
from safepad.rows.ragged import Ints

EXAMPLES = 5
#: What each fact about the longest rows becomes once a longer row has been read.
_WHEN_OUTGROWN = {
    Fact.LONGEST: None,
    Fact.PAD_MASKED_LONGEST: None,
    Fact.OPEN_LONGEST: Fact.OPEN_SHORTER,
    Fact.STOPLESS_LONGEST: Fact.STOPLESS_SHORTER,
}


@dataclass
class Tally:
    """How many rows show each fact, with the indices of the first few."""

    counts: Counter[Fact] = field(default_factory=Counter)
    examples: dict[Fact, list[int]] = field(default_factory=dict)
    sums: Counter[str] = field(default_factory=Counter)
    longest: int = -1
    #: The length and the index of the shortest row.
    shortest: tuple[int, int] | None = None
    highest_id: int = -1
    outline: Outline = field(default_factory=Outline)

    @staticmethod
    def of(marks: Marks) -> Tally:
        lengths, index = marks.end - marks.start, marks.rows.index
        tally = Tally(sums=Counter(marks.sums), longest=int(lengths.max(initial=-1)))
        tally.highest_id = max(marks.highest_id, (marks.source or marks).highest_id)
        tally.outline = Outline.of(marks)
        if len(lengths):
            tally.shortest = (int(lengths.min()), int(index[lengths.argmin()]))
        for fact in {*marks.found, *(marks.source.found if marks.source else ())}:
            rows = marks.rows_with(fact)
            tally.counts[fact] = len(rows)
            tally.examples[fact] = _lowest(index[rows])
        return tally

    def absorb(self, other: Tally) -> None:
        """Add `other` to this tally. `other` is changed too, and must not be used again."""
        if self.longest != other.longest:
            min(self, other, key=lambda tally: tally.longest)._lose_longest()
        self.longest = max(self.longest, other.longest)
        self.shortest = min(filter(None, (self.shortest, other.shortest)), default=None)
        self.highest_id = max(self.highest_id, other.highest_id)
        self.outline = self.outline.joined(other.outline)
        self.sums.update(other.sums)
        for fact, count in other.counts.items():
            self._add(fact, count, other.examples[fact])

    def _lose_longest(self) -> None:
        for fact, successor in _WHEN_OUTGROWN.items():
            count, examples = self.counts.pop(fact, 0), self.examples.pop(fact, [])
            if successor is not None:
                self._add(successor, count, examples)

    def _add(self, fact: Fact, count: int, examples: list[int]) -> None:
        self.counts[fact] += count
        self.examples[fact] = _first([*self.examples.get(fact, []), *examples])


def _lowest(indices: Ints) -> list[int]:
    ordered = np.sort(indices)
    is_new = np.diff(ordered, prepend=-1) > 0  # This also leaves out -1, which is no index.
    return list(ordered[is_new][:EXAMPLES].tolist())


def _first(indices: list[int]) -> list[int]:
    return sorted({index for index in indices if index >= 0})[:EXAMPLES]


@dataclass(frozen=True)
class Count:
    """How many of the rows that were read show a fact.

    >>> print(Count(3, 1200, [4, 17, 90], partial=True))
    3 of 1,200 sampled rows
    """

    count: int
    total: int
    examples: list[int]
    #: The rows that were read are not all that there are.
    partial: bool = False

    def __bool__(self) -> bool:
        return self.count > 0

    def __add__(self, other: Count) -> Count:
        """Only for two facts that no row shows together."""
        first = self if self else other
        count = round(first.total * (self.share + other.share))
        return Count(count, first.total, _first(self.examples + other.examples), first.partial)

    def __str__(self) -> str:
        return f"{self.count:,} of {self.total:,} {'sampled ' if self.partial else ''}rows"

    @property
    def share(self) -> float:
        return self.count / max(self.total, 1)

    def at_least(self, share: float) -> bool:
        """Whether this share of all rows shows the fact.

        A sample may be only a few rows, so it is judged by the lower end of Wilson's interval.
        """
        if not self.partial or not self or self.count == self.total > 1:
            return self.share >= share
        if self.count < 3:
            return False
        n, p = self.total, self.share
        return bool((p + 2 / n - 2 * (p * (1 - p) / n + 1 / n**2) ** 0.5) / (1 + 4 / n) >= share)
