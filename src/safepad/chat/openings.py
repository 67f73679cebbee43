"""How the answers of collated rows open, compared with how the model is prompted at inference."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from safepad.chat.collated_row import CollatedRow
from safepad.chat.conversations import conversations_of
from safepad.chat.reply_headers import Header, ReplyHeaders
from safepad.read.split import Split
from safepad.read.text import TELLING_TOKENS
from safepad.rows.facts import Fact, Occurrence

_OTHER_ROLE = re.compile(
    r"[\s<|]*(user|human|system|developer|tool|ipython|observation|functions)", re.IGNORECASE
)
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
    #: The row opens a user's turn as the template does, and opens no answer that way.
    NO_HEADER = auto()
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


def differing_opening(row: CollatedRow, headers: ReplyHeaders, split: Split) -> Opening | None:
    """None for a row in which an answer follows a prompt that inference gives."""
    if _lacks_generation_prompt(row, headers):
        return _opening(Difference.NO_GENERATION_PROMPT, row, headers)
    ends = row.ends_of(headers.default.ids)
    if row.trained[ends[ends < len(row.ids)]].any():
        return None  # So it is in nearly every healthy row, which is therefore never decoded.
    text = _RowText(row)
    if text.answers_after(_headers_for(row, headers, split)):
        return None
    for header in headers.switched:
        if text.answers_after([header]):
            is_whole = header.earlier_markers.issubset(row.ids.tolist())
            kind = Difference.NEEDS_OPTION if is_whole else Difference.HALF_OF_OPTION
            return _opening(kind, row, headers, header.option)
    if difference := _difference(row, text, headers, split):
        return _opening(difference, row, headers)
    if marker := _ANOTHER_FORMAT.search(_comparable(row.text(specials=False))):
        has_ours = headers.user_marker and headers.user_marker in text.whole
        return None if has_ours else Opening(Difference.OTHER_FORMAT, row.place(0), marker[0])
    return None


class _RowText:
    def __init__(self, row: CollatedRow) -> None:
        self._row = row
        self.whole = _comparable(row.text())
        self._prompt = _comparable(row.text(0, row.answer_start or 0))

    def has(self, header: Header) -> bool:
        """Whether it has `header`, and the masked prompt adds no empty reasoning after that."""
        wanted = _comparable(header.text)
        _, found, rest = self._prompt.rpartition(wanted) if wanted else ("", "", "")
        return wanted in self.whole and not (found and _EMPTY_REASONING.fullmatch(rest))

    def answers_after(self, headers: Iterable[Header]) -> bool:
        """Whether it has one of `headers`, whose last token has not merged with the answer's."""
        for header in filter(self.has, headers):
            wanted = _comparable(header.text)
            goes_on = self.whole.count(wanted) == self.whole.count(wanted + "\n")
            # The header's first token may have merged with the question's last, as at inference.
            if not (wanted.endswith("\n") and goes_on) or len(self._row.ends_of(header.ids[1:])):
                return True
        return False


def _headers_for(row: CollatedRow, headers: ReplyHeaders, split: Split) -> Iterator[Header]:
    """The headers that are right for this row, those that cost least first."""
    yield headers.default
    if row.shows(Fact.OPEN_LONGEST):  # Its last answer may have been cut off.
        yield headers.of_earlier_answer
    for conversation in conversations_of(split, [row.index]):
        yield from headers.for_answers_of(conversation)


def _lacks_generation_prompt(row: CollatedRow, headers: ReplyHeaders) -> bool:
    if headers.generation_prompt:
        return False
    written = _comparable(headers.of_last_answer.text)
    beyond = written.removeprefix(_comparable(headers.default.text))
    return bool(beyond.strip()) and written in _comparable(row.text())


def _difference(
    row: CollatedRow, text: _RowText, headers: ReplyHeaders, split: Split
) -> Difference | None:
    """None for plain text, and for a piece of a conversation that holds no whole header."""
    if text.has(headers.default):
        return Difference.MERGED
    has_header, written = _own_header(row, headers) is not None, headers.of_last_answer
    agrees = _comparable(written.text).startswith(_comparable(headers.default.text))
    if not agrees and text.has(written) and (has_header or len(written.ids) >= TELLING_TOKENS):
        return Difference.TEMPLATE_DISAGREES
    if has_header:
        return Difference.OTHER_HEADER
    if (row.ids == headers.opening_marker).any():
        return None
    if headers.user_marker is None or headers.user_marker not in text.whole:
        return None if row.answer_start is None else Difference.OTHER_FORMAT
    is_whole = row.shows(Fact.CLOSED) and not split.run.settings.splits_documents
    return Difference.NO_HEADER if is_whole else None


def _own_header(row: CollatedRow, headers: ReplyHeaders) -> int | None:
    """The position of the last marker that opens an answer, and not another role's turn."""
    positions = np.flatnonzero(row.ids == headers.opening_marker)
    # Packing and truncation may cut a header that stands at either end of the row.
    last = len(row.ids) - len(headers.generation_prompt)
    for position in positions[(positions > headers.closing_length) & (positions < last)][::-1]:
        if not _OTHER_ROLE.match(row.text(position + 1, position + 2 * _SHOWN_TOKENS)):
            return int(position)
    return None


def _opening(
    kind: Difference, row: CollatedRow, headers: ReplyHeaders, option: str | None = None
) -> Opening:
    start, end = _own_header(row, headers), row.answer_start
    if start is None:
        start = max((end or 0) - _SHOWN_TOKENS, 0)
    if end is None or not 0 < end - start <= len(headers.default.ids) + 2 * _SHOWN_TOKENS:
        end = start + len(headers.generation_prompt) + 2
    seen = row.text(max(start - headers.closing_length, 0), end)
    return Opening(kind, row.place(start), seen, option)


def _comparable(text: str) -> str:
    """Without spaces: tokenizers add and drop those around special tokens by themselves."""
    return text.replace(" ", "").replace("▁", "").lstrip()
