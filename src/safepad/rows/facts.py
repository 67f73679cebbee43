"""What can be true of a row, and where in the rows it is true."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from safepad.rows.ragged import Flags, Ints, Rows, row_at


class Fact(Enum):
    """Something that is true of a row. A check decides whether it is a fault."""

    #: True of every row, so that its count is the total.
    ROW = auto()
    #: No row that was read has more real tokens.
    LONGEST = auto()
    #: A stored cell is null, or the attention mask has another length than the ids.
    MALFORMED = auto()

    #: An id or a label has no row in the model's embedding.
    OUT_OF_RANGE = auto()
    #: The real tokens are more than the model has positions.
    TOO_LONG = auto()
    #: With its padding, the row is longer than the model has positions.
    TOO_WIDE = auto()
    #: The row holds UNK, in the loss if the model generates.
    UNKNOWN_TOKEN = auto()
    #: The row starts with BOS twice, or holds a second BOS inside its text.
    BOS_DOUBLED = auto()
    #: The row does not start with BOS, although the tokenizer or the template puts it first.
    BOS_MISSING = auto()
    #: A target starts with the token that the model puts before every target anyway.
    DECODER_START_DOUBLED = auto()

    #: There is padding before the real tokens.
    PADDED_LEFT = auto()
    #: There is padding after the real tokens.
    PADDED_RIGHT = auto()
    #: Real tokens can attend to padding.
    PADDING_ATTENDED = auto()
    #: The attention mask is 0 on real tokens.
    REAL_TOKENS_HIDDEN = auto()
    #: A position that may be padding has a label.
    PAD_LABELLED = auto()
    #: A position that can be nothing but padding has a label.
    PAD_LABELLED_SURELY = auto()
    #: A position that looks like padding has a label. In a few rows that may be chance.
    PAD_LABELLED_LIKELY = auto()

    #: At least one real token is in the loss.
    LABELLED = auto()
    #: No real token is in the loss.
    UNLABELLED = auto()
    #: The row's first tokens are left out of the loss.
    PROMPT_MASKED = auto()
    #: The stored row masks its prompt, and the collated row does not.
    MASK_LOST = auto()
    #: Each label is the next position's id.
    LABELS_SHIFTED = auto()
    #: Each label is the previous position's id, as under a loss that does not shift its targets.
    LABELS_LATE = auto()
    #: Most labels are neither their own position's id nor a neighbour's.
    LABELS_UNRELATED = auto()
    #: The row has more labels than ids, or fewer.
    LABELS_UNEQUAL = auto()
    #: A run of different tokens has one label, such as 0, where -100 was meant.
    LABELS_BLANKED = auto()
    #: A target's `decoder_input_ids` are its labels, with no shift.
    LABELS_GIVEN_TO_DECODER = auto()

    #: The row holds a token that stands in for an image, a video or a sound.
    HAS_PLACEHOLDER = auto()
    #: Such a token has a label.
    PLACEHOLDER_LABELLED = auto()
    #: Such a token is the row's last, as when truncation cuts through an image.
    ENDS_ON_PLACEHOLDER = auto()

    #: The last span ends on a stop token that is in the loss.
    CLOSED = auto()
    #: A span ends just before a stop token whose label is -100.
    STOP_MASKED = auto()
    #: One of the longest rows, whose last span ends on no stop token.
    OPEN_LONGEST = auto()
    #: A shorter row whose last span ends on no stop token, so truncation is not the cause.
    OPEN_SHORTER = auto()
    #: One of the longest rows, in which no answer at all ends on a stop token.
    STOPLESS_LONGEST = auto()
    #: A shorter row in which no answer at all ends on a stop token.
    STOPLESS_SHORTER = auto()
    #: The last span ends on a special token that nothing names as a stop token.
    ENDS_ON_MARKER = auto()
    #: A turn ends on the same stop token twice in a row.
    STOP_DOUBLED = auto()
    #: A turn ends on the same stop token twice, with whitespace between.
    STOP_REPEATED = auto()
    #: A turn ends on a stop token at which generation does not stop.
    STOP_UNCONFIGURED = auto()


@dataclass
class Marks:
    """Rows, where their real tokens lie, and for each fact the rows and positions that show it."""

    rows: Rows
    start: Ints
    end: Ints
    #: The same two as the attention mask or the dataset's row gives them, before any guess.
    given_start: Ints
    given_end: Ints
    #: Which positions have a label. None where the rows have no labels.
    supervised: Flags | None
    #: The ids, except that a stop token whose label is another stop token is that label.
    targets: Ints
    found: dict[Fact, tuple[Ints, Ints]] = field(default_factory=dict)
    #: Totals over all tokens, and under each stop token's id, how many rows end on it.
    sums: Counter[str | int] = field(default_factory=Counter)
    highest_id: int = -1
    #: The marks of an encoder-decoder's input.
    source: Marks | None = None
    _every: dict[Fact, Ints] = field(default_factory=dict)

    def add(self, fact: Fact, row: Ints, position: Ints) -> None:
        """`found` keeps only the first position at which each row shows a fact."""
        if not len(row):
            return
        self._every[fact] = np.concatenate([self._every.get(fact, position[:0]), position])
        if fact in self.found:
            row = np.concatenate([self.found[fact][0], row])
            position = np.concatenate([self.found[fact][1], position])
        if len(row) > 1 and (row[1:] <= row[:-1]).any():
            row, first = np.unique(row, return_index=True)
            position = position[first]
        self.found[fact] = (row, position)

    def add_rows(self, fact: Fact, flags: Ints, position: Ints | None = None) -> None:
        row = flags.nonzero()[0]
        if len(row):
            self.add(fact, row, self.end[row] - 1 if position is None else position[row])

    def add_positions(self, fact: Fact, position: Ints) -> None:
        self.add(fact, row_at(position, self.rows.offsets), position)

    def positions(self, fact: Fact) -> Ints:
        """Every flat position at which these rows show `fact`, in rising order."""
        return np.unique(self._every.get(fact, np.zeros(0, np.int64)))

    def rows_with(self, fact: Fact) -> Ints:
        """For an encoder-decoder, a row counts if its input or its target shows the fact."""
        own = self.found[fact][0] if fact in self.found else np.zeros(0, np.int64)
        return own if self.source is None else np.union1d(own, self.source.rows_with(fact))

    def flags(self, fact: Fact) -> Ints:
        flags = np.zeros(len(self.rows), bool)
        flags[self.rows_with(fact)] = True
        return flags

    def occurrences(self, fact: Fact) -> list[Occurrence]:
        rows, positions = self.found.get(fact, ((), ()))
        own = [Occurrence(self, int(r), int(p)) for r, p in zip(rows, positions, strict=True)]
        return own + (self.source.occurrences(fact) if self.source else [])


@dataclass(frozen=True)
class Occurrence:
    """One place where a fact shows."""

    marks: Marks
    row: int
    position: int

    @property
    def index(self) -> int:
        return int(self.marks.rows.index[self.row])

    @property
    def token(self) -> int:
        return int(self.marks.targets[self.position])

    @property
    def real_ids(self) -> list[int]:
        marks = self.marks
        return list(marks.rows.ids[marks.start[self.row] : marks.end[self.row]].tolist())
