"""A row under study, and the ways in which it can differ from what a server would send."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from safepad.chat.frame import Frame
from safepad.chat.spelling import Spelling
from safepad.rows.facts import Fact, Occurrence
from safepad.rows.schema import IGNORE


class Cause(Enum):
    """Of several in one row, the first in this order is reported."""

    # Trained as prompted.
    ANSWERING_ROLE = auto()
    NO_GENERATION_PROMPT = auto()
    TEMPLATE_DISAGREES = auto()
    HALF_OF_OPTION = auto()
    NO_HEADER = auto()
    OTHER_FRAME = auto()
    HEADER_REPEATED = auto()
    OTHER_SYSTEM_PROMPT = auto()
    OTHER_CONTENT = auto()
    OTHER_TOKENS = auto()
    MERGED_SPACE = auto()
    UNTRIMMED = auto()
    # These do no harm that was shown.
    NEEDS_OPTION = auto()
    MERGED_NEWLINE = auto()
    NO_SYSTEM_PROMPT = auto()
    ADDED_TEXT = auto()
    OTHER_HISTORY = auto()
    OTHER_FORMAT = auto()
    # Labels follow roles.
    ASKING_ROLE = auto()
    TEMPLATED_TWICE = auto()
    REPEATED_TURN = auto()
    NO_ANSWER = auto()
    EMPTY_ANSWER = auto()
    EMPTY_QUESTION = auto()
    FOREIGN_STOP = auto()
    NO_LAST_STOP = auto()
    PROMPT_TRAINED = auto()
    EARLY_COMPLETION = auto()
    ANSWER_MASKED = auto()
    OTHER_LABEL = auto()
    FIRST_TOKEN_MASKED = auto()


@dataclass(frozen=True)
class Breach:
    cause: Cause
    row: ChatRow
    #: Where it is in the row's spelling.
    place: int
    #: What a server would have from there on, if the row's tokens are at fault.
    served: str | None = None
    #: The role, the option or the text that a message names.
    detail: str = ""


class ChatRow(Spelling):
    """The real tokens of one collated row."""

    def __init__(self, row: Occurrence, frame: Frame, facts: set[Fact]) -> None:
        super().__init__(row.real_ids, frame.pieces)
        marks = row.marks
        self._row, self.index, self.facts = row, row.index, facts
        self.frame, self.tokens = frame, frame.tokens
        real = slice(marks.start[row.row], marks.end[row.row])
        self.labels = (marks.rows.ids if marks.rows.labels is None else marks.rows.labels)[real]
        self.trained = self.labels != IGNORE
        self.trained[:1] = False  # Nothing predicts the first token.

    @property
    def key(self) -> int:
        """The two answers of a pair, and the documents of a packed row, count as one row."""
        return self.index if self.index >= 0 else -1 - self._row.row

    def first_trained(self, begin: int, end: int) -> int | None:
        """The first position from `begin` up to `end` that is in the loss."""
        trained = self.trained[begin:end]
        return begin + int(np.argmax(trained)) if trained.any() else None

    def occurrence(self, place: int) -> Occurrence:
        marks, row = self._row.marks, self._row.row
        position = min(self.token_at(place), len(self.ids) - 1)
        return Occurrence(marks, row, int(marks.start[row]) + position)
