"""What can be true of a row, and counts of it in constant memory."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from safepad.evidence.rows import Ints, Rows, row_at

EXAMPLES = 5


class Fact(Enum):
    ROW = auto()
    LONGEST = auto()
    MALFORMED = auto()
    # Ids.
    OUT_OF_RANGE = auto()
    TOO_LONG = auto()
    TOO_WIDE = auto()
    UNKNOWN_TOKEN = auto()
    BOS_DOUBLED = auto()
    BOS_MISSING = auto()
    DECODER_START_DOUBLED = auto()
    # Padding and attention.
    PADDED_LEFT = auto()
    PADDED_RIGHT = auto()
    PADDING_ATTENDED = auto()
    REAL_TOKENS_HIDDEN = auto()
    PAD_LABELLED = auto()
    #: ... and it can be nothing but padding.
    PAD_LABELLED_SURELY = auto()
    #: ... and it looks like padding, which in a few rows may be chance.
    PAD_LABELLED_LIKELY = auto()
    # Labels.
    LABELLED = auto()
    UNLABELLED = auto()
    PROMPT_MASKED = auto()
    MASK_LOST = auto()
    LABELS_SHIFTED = auto()
    LABELS_UNRELATED = auto()
    LABELS_UNEQUAL = auto()
    # Stops. A row is open if its last span ends on none, and stopless if no other span stands in.
    CLOSED = auto()
    STOP_MASKED = auto()
    OPEN_LONGEST = auto()
    STOPLESS_LONGEST = auto()
    STOPLESS_SHORTER = auto()
    ENDS_ON_MARKER = auto()
    STOP_DOUBLED = auto()
    STOP_REPEATED = auto()
    STOP_UNCONFIGURED = auto()


_OF_THE_LONGEST = (Fact.LONGEST, Fact.OPEN_LONGEST, Fact.STOPLESS_LONGEST)


@dataclass
class Marks:
    """Rows, where their real tokens lie, and for each fact the rows and positions that show it."""

    rows: Rows
    start: Ints
    end: Ints
    found: dict[Fact, tuple[Ints, Ints]] = field(default_factory=dict)
    sums: Counter[str] = field(default_factory=Counter)
    source: Marks | None = None

    def add(self, fact: Fact, row: Ints, position: Ints) -> None:
        if fact in self.found:
            row = np.concatenate([self.found[fact][0], row])
            position = np.concatenate([self.found[fact][1], position])
        if len(row) > 1 and (row[1:] <= row[:-1]).any():
            row, first = np.unique(row, return_index=True)
            position = position[first]
        if len(row):
            self.found[fact] = (row, position)

    def add_rows(self, fact: Fact, flags: Ints, position: Ints | None = None) -> None:
        row = flags.nonzero()[0]
        if len(row):
            self.add(fact, row, self.end[row] - 1 if position is None else position[row])

    def add_positions(self, fact: Fact, position: Ints) -> None:
        self.add(fact, row_at(position, self.rows.offsets), position)

    def rows_with(self, fact: Fact) -> Ints:
        """Of either side of an encoder-decoder's rows."""
        own = self.found[fact][0] if fact in self.found else np.zeros(0, np.int64)
        return own if self.source is None else np.union1d(own, self.source.rows_with(fact))

    def flags(self, fact: Fact) -> Ints:
        flags = np.zeros(len(self.rows), bool)
        flags[self.rows_with(fact)] = True
        return flags

    def sightings(self, fact: Fact) -> list[Sighting]:
        rows, positions = self.found.get(fact, ((), ()))
        own = [Sighting(self, int(r), int(p)) for r, p in zip(rows, positions, strict=True)]
        return own + (self.source.sightings(fact) if self.source else [])


@dataclass(frozen=True)
class Sighting:
    """One place where a fact shows."""

    marks: Marks
    row: int
    position: int

    @property
    def index(self) -> int:
        return int(self.marks.rows.index[self.row])

    @property
    def token(self) -> int:
        return int(self.marks.rows.ids[self.position])

    @property
    def real_ids(self) -> list[int]:
        marks = self.marks
        return list(marks.rows.ids[marks.start[self.row] : marks.end[self.row]].tolist())


@dataclass
class Tally:
    counts: Counter[Fact] = field(default_factory=Counter)
    examples: dict[Fact, list[int]] = field(default_factory=dict)
    sums: Counter[str] = field(default_factory=Counter)
    longest: int = -1
    #: The length and the index of the shortest row.
    shortest: tuple[int, int] | None = None

    @staticmethod
    def of(marks: Marks) -> Tally:
        lengths, index = marks.end - marks.start, marks.rows.index
        tally = Tally(sums=Counter(marks.sums), longest=int(lengths.max(initial=-1)))
        if len(lengths):
            tally.shortest = (int(lengths.min()), int(index[lengths.argmin()]))
        in_order = bool((index[1:] > index[:-1]).all())
        for fact in {*marks.found, *(marks.source.found if marks.source else ())}:
            rows = marks.rows_with(fact)
            tally.counts[fact] = len(rows)
            tally.examples[fact] = _first(
                index[rows[: EXAMPLES + 1]].tolist() if in_order else index[rows].tolist()
            )
        return tally

    def absorb(self, other: Tally) -> None:
        """Add `other` to this tally, and use it up."""
        if self.longest != other.longest:
            min(self, other, key=lambda tally: tally.longest)._lose_longest()
        self.longest = max(self.longest, other.longest)
        self.shortest = min(filter(None, (self.shortest, other.shortest)), default=None)
        self.sums.update(other.sums)
        for fact, count in other.counts.items():
            self._add(fact, count, other.examples[fact])

    def _lose_longest(self) -> None:
        stopless = Fact.STOPLESS_LONGEST
        self._add(Fact.STOPLESS_SHORTER, self.counts[stopless], self.examples.get(stopless, []))
        for fact in _OF_THE_LONGEST:
            self.counts.pop(fact, None)
            self.examples.pop(fact, None)

    def _add(self, fact: Fact, count: int, examples: list[int]) -> None:
        self.counts[fact] += count
        self.examples[fact] = _first([*self.examples.get(fact, []), *examples])


def _first(indices: list[int]) -> list[int]:
    return sorted({index for index in indices if index >= 0})[:EXAMPLES]


@dataclass(frozen=True)
class Count:
    """How many of the rows that were read show a fact."""

    count: int
    total: int
    examples: list[int]
    #: The rows that were read are not all that there are.
    partial: bool = False

    def __bool__(self) -> bool:
        return self.count > 0

    def __add__(self, other: Count) -> Count:
        """Of facts that no row shows together."""
        first = self if self else other
        count = round(first.total * (self.share + other.share))
        return Count(count, first.total, _first(self.examples + other.examples), first.partial)

    def __str__(self) -> str:
        return f"{self.count:,} of {self.total:,} {'sampled ' if self.partial else ''}rows"

    @property
    def share(self) -> float:
        return self.count / max(self.total, 1)

    def at_least(self, share: float) -> bool:
        """For a sample, by the lower end of Wilson's interval: a stream shows only a few rows."""
        if not self.partial or not self or self.count == self.total > 1:
            return self.share >= share
        if self.count < 3:
            return False
        n, p = self.total, self.share
        return bool((p + 2 / n - 2 * (p * (1 - p) / n + 1 / n**2) ** 0.5) / (1 + 4 / n) >= share)
