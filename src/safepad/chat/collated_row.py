"""One row of the collated sample, for the checks that search it for a passage."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from safepad.chat.conversations import SAMPLED_ROWS, whole_rows
from safepad.model.tokens import Tokens
from safepad.read.split import Split
from safepad.rows.facts import Fact, Occurrence
from safepad.rows.ragged import Flags, Ints
from safepad.rows.schema import IGNORE
from safepad.rows.tally import Count


class CollatedRow:
    """The real tokens of a row. Positions count from the first of them."""

    def __init__(self, row: Occurrence, tokens: Tokens) -> None:
        self._row, self._tokens, marks = row, tokens, row.marks
        real = slice(marks.start[row.row], marks.end[row.row])
        self.index = row.index
        self.ids: Ints = marks.rows.ids[real]
        labels = self.ids if marks.rows.labels is None else marks.rows.labels[real]
        self.trained: Flags = labels != IGNORE
        # Some trainers mask every row's first token, and that is no prompt.
        starts = np.flatnonzero(self.trained[2:] & ~self.trained[1:-1]) + 2
        #: Where the last answer starts. None where no prompt is masked.
        self.answer_start = int(starts[-1]) if len(starts) else None

    def shows(self, fact: Fact) -> bool:
        return bool(self._row.marks.flags(fact)[self._row.row])

    def ends_of(self, passage: Sequence[int]) -> Ints:
        """The position just after each place where the row has these ids."""
        starts = np.arange(len(self.ids) - len(passage) + 1)
        for step, token in enumerate(passage):
            starts = starts[self.ids[starts + step] == token]
        return starts + len(passage)

    def place(self, position: int) -> Occurrence:
        marks, row = self._row.marks, self._row.row
        return Occurrence(marks, row, int(marks.start[row] + position))

    def text(self, start: int = 0, end: int | None = None, *, specials: bool = True) -> str:
        ids = self.ids[start:end]
        if not specials:
            ids = ids[~np.isin(ids, [*self._tokens.special])]
        return self._tokens.decode(ids.tolist())


def trained_rows(split: Split) -> list[CollatedRow]:
    """Some of the sampled rows that have labels, whole ones if there are any."""
    if split.marks is None:
        return []
    labelled = split.marks.flags(Fact.LABELLED)
    rows = [row for row in whole_rows(split) if labelled[row.row]][:SAMPLED_ROWS]
    return [CollatedRow(row, split.context.tokens) for row in rows]


def empty_answers(split: Split) -> tuple[list[Occurrence], Count]:
    """The sampled rows in which the trained end of an answer follows its header at once."""
    template, rows, found = split.context.tokens.template, trained_rows(split), []
    if template.reply_header and template.end_of_turn is not None:
        for row in rows:
            ends = row.ends_of((*template.reply_header, template.end_of_turn)) - 1
            found += [row.place(end) for end in ends[row.trained[ends]][:1]]
    return found, split.count_of([place.index for place in found], len(rows))
