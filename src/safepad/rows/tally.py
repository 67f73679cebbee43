"""Counts of facts over any number of rows, and which rows show them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from safepad.rows.facts import Fact, Marks
from safepad.rows.ragged import Ints

EXAMPLES = 5
#: What each fact about the longest rows becomes once a longer row has been read.
_WHEN_OUTGROWN = {
    Fact.LONGEST: None,
    Fact.OPEN_LONGEST: Fact.OPEN_SHORTER,
    Fact.STOPLESS_LONGEST: Fact.STOPLESS_SHORTER,
}
_ROWS_WITH_FIRST_IDS = 16_384
#: Multiplying by this spreads consecutive indices evenly over the 32-bit numbers.
_SCRAMBLE = 2_654_435_761


class RowSet:
    """Indices into a dataset, at one bit a row. They come out in rising order.

    >>> rows = RowSet()
    >>> rows.add(np.array([9, 2, -1, 9]))
    >>> list(rows)
    [2, 9]
    """

    def __init__(self) -> None:
        self._bits = np.zeros(0, np.uint8)

    def add(self, index: Ints) -> None:
        """-1 stands for a row that has no index, and is left out."""
        index = index[index >= 0]
        self._reserve(index.max(initial=0) // 8 + 1)
        np.bitwise_or.at(self._bits, index >> 3, (1 << (index & 7)).astype(np.uint8))

    def update(self, other: RowSet) -> None:
        self._reserve(len(other._bits))
        self._bits[: len(other._bits)] |= other._bits

    def __iter__(self) -> Iterator[int]:
        # A block at a time, since most callers want only the first few.
        for first in range(0, len(self._bits), 1024):
            flags = np.unpackbits(self._bits[first : first + 1024], bitorder="little")
            yield from (np.flatnonzero(flags) + 8 * first).tolist()

    def _reserve(self, size: int) -> None:
        if size > len(self._bits):
            self._bits = np.pad(self._bits, (0, 2 * size - len(self._bits)))


class Tally:
    """How many rows show each fact, and which. `size` is about how many rows it will be given."""

    def __init__(self, size: int = 0) -> None:
        self.counts: Counter[Fact] = Counter()
        self.rows: defaultdict[Fact, RowSet] = defaultdict(RowSet)
        self.sums: Counter[str | int] = Counter()
        self.longest = self.highest_id = -1
        #: The length and the index of the shortest row.
        self.shortest: tuple[int, int] | None = None
        #: The first two ids of each row, or of an even sample where there are many.
        self.first_ids: Ints = np.zeros((0, 2), np.int64)
        self._kept_below = 2**32 * _ROWS_WITH_FIRST_IDS // max(size, 1)

    @staticmethod
    def of(marks: Marks) -> Tally:
        tally = Tally()
        tally.add(marks)
        return tally

    def examples(self, fact: Fact) -> list[int]:
        return list(islice(self.rows.get(fact, ()), EXAMPLES))

    def add(self, marks: Marks) -> None:
        """The order in which rows are added changes no count."""
        lengths, index = marks.end - marks.start, marks.rows.index
        if not len(lengths):
            return
        shortest = int(lengths.min()), int(index[lengths.argmin()])
        highest_id = max(marks.highest_id, (marks.source or marks).highest_id)
        renamed = self._widen(int(lengths.max()), shortest, highest_id)
        self.sums.update(marks.sums)
        for fact in [*marks.found | (marks.source or marks).found]:
            if name := renamed.get(fact, fact):
                rows = marks.rows_with(fact)
                self.counts[name] += len(rows)
                self.rows[name].add(index[rows])
        if len(marks.rows.ids):
            starts = marks.start[index * _SCRAMBLE % 2**32 < self._kept_below]
            first_ids = marks.rows.ids.take(starts[:, None] + [0, 1], mode="clip")
            self.first_ids = np.concatenate([self.first_ids, first_ids])

    def absorb(self, other: Tally) -> None:
        """Add the rows that another process has tallied."""
        if other.shortest is None:
            return
        renamed = self._widen(other.longest, other.shortest, other.highest_id)
        self.sums.update(other.sums)
        self.first_ids = np.concatenate([self.first_ids, other.first_ids])
        for fact, rows in other.rows.items():
            self._merge(renamed.get(fact, fact), other.counts[fact], rows)

    def _widen(
        self, longest: int, shortest: tuple[int, int], highest_id: int
    ) -> dict[Fact, Fact | None]:
        """Take in the extremes of new rows. Returns how their facts must be renamed."""
        if longest > self.longest:
            for fact, successor in _WHEN_OUTGROWN.items():
                if fact in self.rows:
                    self._merge(successor, self.counts.pop(fact), self.rows.pop(fact))
        self.longest, self.highest_id = max(self.longest, longest), max(self.highest_id, highest_id)
        self.shortest = min(self.shortest or shortest, shortest)
        return _WHEN_OUTGROWN if longest < self.longest else {}

    def _merge(self, fact: Fact | None, count: int, rows: RowSet) -> None:
        if fact is not None:
            self.counts[fact] += count
            self.rows[fact].update(rows)


@dataclass(frozen=True)
class Count:
    """How many of the rows that were read show a fact.

    >>> print(Count(3, 1200, [4, 17, 90], partial=True))
    3 of 1,200 sampled rows
    """

    count: int
    total: int
    #: The index of every such row that has one, in rising order. There may be millions.
    rows: Iterable[int]
    #: The rows that were read are not all that there are.
    partial: bool = False
    #: `count` and `total` are of answers, and each row of the dataset holds two.
    of_pairs: bool = False

    def __bool__(self) -> bool:
        return self.count > 0

    def __add__(self, other: Count) -> Count:
        """Only for two facts that no row shows together."""
        first, rows = self if self else other, RowSet()
        for part in (self.rows, other.rows):
            rows.add(np.fromiter(part, np.int64))
        count = round(first.total * (self.share + other.share))
        return Count(count, first.total, rows, first.partial, first.of_pairs)

    def __str__(self) -> str:
        count, total = self.in_dataset
        return f"{count:,} of {total:,} {'sampled ' if self.partial else ''}rows"

    @property
    def in_dataset(self) -> tuple[int, int]:
        """The count and the total as users know their rows, where a preference pair is one."""
        if self.of_pairs:
            return sum(1 for _ in self.rows) or self.count, self.total // 2
        return self.count, self.total

    @property
    def examples(self) -> list[int]:
        """The first few of `rows`."""
        return list(islice(self.rows, EXAMPLES))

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
