"""The length and the first tokens of an even sample of rows, kept in bounded memory."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from safepad.rows.facts import Marks
from safepad.rows.ragged import Ints

_KEPT = 8192
#: Multiplying by this spreads consecutive indices evenly over the 32-bit numbers.
_GOLDEN = 2_654_435_761


@dataclass(frozen=True)
class Outline:
    """The documents and the answers that share an index in the dataset are kept together."""

    #: One line for each row: its index, its number of real tokens and its first two ids.
    table: Ints = field(default_factory=lambda: np.zeros((0, 4), np.int64))

    @property
    def index(self) -> Ints:
        return self.table[:, 0]

    @property
    def lengths(self) -> Ints:
        return self.table[:, 1]

    @property
    def first_ids(self) -> Ints:
        return self.table[:, 2:]

    @staticmethod
    def of(marks: Marks) -> Outline:
        """For an encoder-decoder, the outline is that of the encoder's input."""
        marks = marks.source or marks
        if not len(marks.rows.ids):
            return Outline()
        first_ids = [marks.rows.ids.take(marks.start + step, mode="clip") for step in (0, 1)]
        return Outline(np.stack([marks.rows.index, marks.end - marks.start, *first_ids], axis=1))

    def joined(self, other: Outline) -> Outline:
        """Which rows are kept depends on their indices alone, not on how they were read."""
        table = np.concatenate([self.table, other.table])
        if len(table) <= _KEPT:
            return Outline(table)
        rank = table[:, 0] * _GOLDEN % 2**32
        return Outline(table[rank <= np.partition(rank, _KEPT - 1)[_KEPT - 1]])
