"""How the answers of collated rows open, compared with how the model is prompted at inference."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from safepad.core.schema import IGNORE
from safepad.evidence.conversations import SAMPLED_ROWS, conversations_of, whole_rows
from safepad.evidence.reply_headers import Header, ReplyHeaders
from safepad.evidence.split import Split
from safepad.model.tokens import Tokens
from safepad.rows.facts import Fact, Occurrence
from safepad.rows.ragged import Flags, Ints
from safepad.rows.tally import Count

_OTHER_ROLE = re.compile(r"\s*(user|human|system|developer|tool|ipython|observation|functions)")
_EMPTY_REASONING = re.compile(r"\s*<think>\s*(</think>\s*)?")
_ANOTHER_FORMAT = re.compile(
    r"<[|｜][^<>\s]+[|｜]>|\[/INST\]|<start_of_turn>|###(Response|Assistant)"
)
_SHOWN_TOKENS = 6


class Difference(Enum):
    """How a row's answer opens otherwise than the generation prompt does. The worst is first."""

    #: The template writes a header before answers, and none when it is asked for a prompt.
    NO_GENERATION_PROMPT = auto()
    #: The template itself writes one header before answers and another in a prompt.
    TEMPLATE_DISAGREES = auto()
    #: The header is the one that an option gives, but the rest of the prompt is not.
    HALF_OF_OPTION = auto()
    #: The row has the template's markers, and a header that the template does not write.
    OTHER_HEADER = auto()
    #: The header is the one that an option gives, such as `enable_thinking=False`.
    NEEDS_OPTION = auto()
    #: The text agrees, but the prompt's last newline and the answer's first are one token.
    MERGED = auto()
    #: The row has none of the template's markers.
    OTHER_FORMAT = auto()


@dataclass(frozen=True)
class Opening:
    difference: Difference
    #: Where the row's own header is.
    place: Occurrence
    #: The text that the row has from the end of the question to the start of the answer.
    seen: str
    option: str | None = None


def differing_openings(split: Split, headers: ReplyHeaders) -> tuple[list[Opening], int]:
    """The sampled rows whose answers open otherwise, and how many rows were compared."""
    assert split.marks is not None
    labelled = split.marks.flags(Fact.LABELLED)
    rows = [row for row in whole_rows(split) if labelled[row.row]][:SAMPLED_ROWS]
    found = [_Row(row, split.context.tokens).opening(split, headers) for row in rows]
    return [opening for opening in found if opening is not None], len(rows)


def empty_answers(split: Split) -> tuple[list[Occurrence], Count]:
    """The sampled rows in which the trained end of an answer follows its header at once."""
    tokens, found = split.context.tokens, []
    header, end_of_turn = tokens.template.reply_header, tokens.template.end_of_turn
    rows = whole_rows(split)[:SAMPLED_ROWS]
    if header and end_of_turn is not None:
        for row in (_Row(occurrence, tokens) for occurrence in rows):
            ends = row.ends_of((*header, end_of_turn)) - 1
            found += [row.place(end) for end in ends[row.trained[ends]][:1]]
    return found, count_of(found, len(rows), split)


def count_of(places: list[Occurrence], compared: int, split: Split) -> Count:
    rows = sorted({place.index for place in places if place.index >= 0})
    return Count(len(places), compared, rows, partial=compared != split.size)


class _Row:
    """The real tokens of one collated row. Positions count from the first of them."""

    def __init__(self, row: Occurrence, tokens: Tokens) -> None:
        self._row, self._tokens = row, tokens
        marks = row.marks
        real = slice(marks.start[row.row], marks.end[row.row])
        self.ids: Ints = marks.rows.ids[real]
        labels = self.ids if marks.rows.labels is None else marks.rows.labels[real]
        self.trained: Flags = labels != IGNORE
        starts = np.flatnonzero(self.trained[2:] & ~self.trained[1:-1]) + 2
        #: Where the last answer starts. None if no prompt is masked, so that nothing tells.
        self._answer = int(starts[-1]) if len(starts) else None

    def ends_of(self, passage: Sequence[int]) -> Ints:
        """The position just after each place where the row has these ids."""
        starts = np.arange(len(self.ids) - len(passage) + 1)
        for step, token in enumerate(passage):
            starts = starts[self.ids[starts + step] == token]
        return starts + len(passage)

    def place(self, position: int) -> Occurrence:
        marks, row = self._row.marks, self._row.row
        return Occurrence(marks, row, int(marks.start[row] + position))

    def opening(self, split: Split, headers: ReplyHeaders) -> Opening | None:
        if self._lacks_generation_prompt(headers):
            return self._differs(Difference.NO_GENERATION_PROMPT, headers)
        ends = self.ends_of(headers.default.ids)
        if self.trained[ends[ends < len(self.ids)]].any():
            return None  # As in nearly every healthy row, which is thus never decoded.
        text = _comparable(self._text(0, len(self.ids)))
        prompt = _comparable(self._text(0, self._answer or 0))
        given = [headers.default]
        if self._row.marks.flags(Fact.OPEN_LONGEST)[self._row.row]:  # Its last turn may be cut off.
            given.append(headers.of_earlier_answer)
        if self._follows(given, text, prompt):
            return None
        for conversation in conversations_of(split, [self._row.index]):
            if self._follows(headers.for_answers_of(conversation), text, prompt):
                return None
        for header in headers.switched:
            if self._follows([header], text, prompt):
                is_whole = header.earlier_markers.issubset(self.ids.tolist())
                kind = Difference.NEEDS_OPTION if is_whole else Difference.HALF_OF_OPTION
                return self._differs(kind, headers, header.option)
        return self._unprompted(headers, text, prompt)

    def _lacks_generation_prompt(self, headers: ReplyHeaders) -> bool:
        if headers.generation_prompt:
            return False
        written = _comparable(headers.of_last_answer.text)
        beyond = written.removeprefix(_comparable(headers.default.text))
        return bool(beyond.strip()) and written in _comparable(self._text(0, len(self.ids)))

    def _follows(self, headers: Iterable[Header], text: str, prompt: str) -> bool:
        """Whether an answer comes straight after one of `headers`, starting a token of its own."""
        for header in headers:
            wanted = _comparable(header.text)
            if wanted not in text or _adds_scaffold(prompt, wanted):
                continue
            merges = wanted.endswith("\n") and text.count(wanted) == text.count(wanted + "\n")
            if not merges or len(self.ends_of(header.ids[-2:])):
                return True
        return False

    def _unprompted(self, headers: ReplyHeaders, text: str, prompt: str) -> Opening | None:
        """Name the difference of a row whose answer follows no prompt that inference gives."""
        wanted = _comparable(headers.default.text)
        if wanted in text and not _adds_scaffold(prompt, wanted):
            return self._differs(Difference.MERGED, headers)
        if self._own_header(headers) is not None:
            written = _comparable(headers.of_last_answer.text)
            if written in text and not written.startswith(wanted):
                return self._differs(Difference.TEMPLATE_DISAGREES, headers)
            return self._differs(Difference.OTHER_HEADER, headers)
        if (self.ids == headers.opening_marker).any():
            return None  # It is a piece of a conversation, and holds no whole header.
        has_markers = (self.ids == headers.user_marker).any()
        if self._answer is not None:
            kind = Difference.OTHER_HEADER if has_markers else Difference.OTHER_FORMAT
            return self._differs(kind, headers)
        if not has_markers and (marker := _ANOTHER_FORMAT.search(_comparable(self._words()))):
            return Opening(Difference.OTHER_FORMAT, self.place(0), marker[0])
        return None

    def _own_header(self, headers: ReplyHeaders) -> int | None:
        """The position of the last marker that opens an answer, and not another role's turn."""
        positions = np.flatnonzero(self.ids == headers.opening_marker)
        # Packing and truncation may cut a header that stands at either end of the row.
        is_whole = (positions > headers.closing_length) & (
            positions + len(headers.generation_prompt) < len(self.ids)
        )
        for position in reversed(positions[is_whole].tolist()):
            if not _OTHER_ROLE.match(self._text(position + 1, position + _SHOWN_TOKENS * 2)):
                return int(position)
        return None

    def _differs(
        self, kind: Difference, headers: ReplyHeaders, option: str | None = None
    ) -> Opening:
        start, end = self._own_header(headers), self._answer
        if start is None:
            start = max((end or 0) - _SHOWN_TOKENS, 0)
        longest = start + len(headers.default.ids) + 2 * _SHOWN_TOKENS
        if end is None or not start < end <= longest:
            end = start + len(headers.generation_prompt) + 2
        seen = self._text(max(start - headers.closing_length, 0), end)
        return Opening(kind, self.place(start), seen, option)

    def _text(self, start: int, end: int) -> str:
        ids = self.ids[start:end]
        return self._tokens.tokenizer.decode(ids[(ids >= 0) & (ids < self._tokens.size)].tolist())

    def _words(self) -> str:
        """The row without the tokens that the tokenizer itself has as special."""
        ordinary = (self.ids >= 0) & (self.ids < self._tokens.size)
        ordinary &= ~np.isin(self.ids, [*self._tokens.special])
        return self._tokens.tokenizer.decode(self.ids[ordinary].tolist())


def _adds_scaffold(prompt: str, header: str) -> bool:
    """Whether the masked `prompt` goes on after `header` with an empty block of reasoning."""
    return header in prompt and bool(_EMPTY_REASONING.fullmatch(prompt.rpartition(header)[2]))


def _comparable(text: str) -> str:
    """Without spaces: tokenizers add and drop those around special tokens by themselves."""
    return text.replace(" ", "").replace("▁", "").lstrip()
