"""The length and the first tokens of an even sample of rows, kept in bounded memory."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from safepad.rows.facts import Marks
from safepad.rows.ragged import Ints

_MAX_ROWS = 16_384
#: Multiplying by this spreads consecutive indices evenly over the 32-bit numbers.
_GOLDEN = 2_654_435_761


@dataclass(frozen=True)
class Outline:
    """The documents and the answers that share an index in the dataset are kept together."""

    #: One line for each row: its index, its number of real tokens and its first two ids.
    table: Ints = field(default_factory=lambda: np.zeros((0, 4), np.int64))
    #: Only the rows whose scrambled index is below this were kept.
    bound: int = 2**32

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
        """Which rows are kept depends on their indices alone, not on how they were read.

        >>> rows = np.arange(40_000).repeat(4).reshape(-1, 4)
        >>> one, other = (Outline().joined(Outline(rows[::step])) for step in (1, -1))
        >>> round(len(one.index), -2), set(one.index) == set(other.index)
        (10000, True)
        """
        bound = min(self.bound, other.bound)
        outline = Outline(np.concatenate([self._below(bound), other._below(bound)]), bound)
        while len(outline.table) > _MAX_ROWS and outline.bound > 1:
            outline = Outline(outline._below(outline.bound // 2), outline.bound // 2)
        return outline

    def _below(self, bound: int) -> Ints:
        return (
            self.table if bound == self.bound else self.table[self.index * _GOLDEN % 2**32 < bound]
        )
