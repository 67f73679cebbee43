"""Following one answer token by token, until it is known how it ends."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from safepad.model.encoding import encode
from safepad.model.templates import DIALOGUE
from safepad.model.tokens import Tokens, as_ids
from safepad.read.text import render
from safepad.verifying.generations import End, Generation
from safepad.verifying.running_on import (
    REASONING,
    STOP_NAME,
    STRAY_NAME,
    Repeats,
    opens_turn,
    says_nothing_new,
    user_labels,
)

#: Headers and stop strings are looked for in this many of the latest tokens.
_TAIL = 24


@dataclass(frozen=True)
class Signs:
    """The tokens and the text by which one model's answers are judged."""

    tokens: Tokens
    #: Generation stops at these.
    stops: frozenset[int]
    stop_strings: tuple[str, ...]
    #: These end a turn, whether or not generation stops at them.
    turn_ends: frozenset[int]
    #: What the chat template writes to open a user's turn, and the special token that it starts on.
    user_header: str | None
    header_token: int | None
    strays: frozenset[int]
    #: An encoder-decoder such as BART rightly starts its answer on BOS.
    may_start_on_bos: bool


def read_signs(
    tokens: Tokens, stops: Collection[int], stop_strings: Collection[str], is_seq2seq: bool
) -> Signs:
    names = {token: tokens.text(token) or "" for token in tokens.added - tokens.template.markers}
    turn_ends = tokens.stops | {token for token, name in names.items() if STOP_NAME.fullmatch(name)}
    strays = {token for token, name in names.items() if STRAY_NAME.fullmatch(name)}
    strays |= set(as_ids([tokens.pad, tokens.unk, tokens.bos])) & tokens.special
    header = _user_header(tokens)
    first = header[0] if header and header[0] in tokens.special else None
    # A header of plain words, such as "User:", counts only at the start of a line.
    text = tokens.tokenizer.decode(header).strip()
    return Signs(
        tokens,
        frozenset(stops),
        tuple(stop_strings),
        turn_ends | frozenset(stops),
        user_header=None if not text else text if text[0] in "<[" else f"\n{text}",
        header_token=first,
        strays=frozenset(strays - turn_ends - set(stops)),
        may_start_on_bos=is_seq2seq,
    )


def _user_header(tokens: Tokens) -> list[int]:
    """What the chat template puts between the end of an answer and the user's next words."""
    try:
        text = render(tokens, tokens.template.readable(DIALOGUE[:3]), {})
    except Exception:  # There is no template, or it refuses this conversation.
        return []
    header = encode(tokens.tokenizer, text.partition("Bravo")[2].partition("Delta")[0])
    while header and (header[0] in tokens.stops or tokens.is_blank(header[0])):
        header.pop(0)
    return header


class Answer:
    """One sample as it is written. `end` is None until it is known."""

    def __init__(self, signs: Signs, prompt: list[int], limit: int, reasoning_limit: int) -> None:
        self.end: End | None = None
        self._signs, self._limit, self._reasoning_limit = signs, limit, reasoning_limit
        self._decode = signs.tokens.decode
        self._prompt = self._decode(prompt)
        self._headers = user_labels(
            self._decode([one for one in prompt if one != signs.tokens.bos]).lstrip()
        )
        if signs.user_header and signs.user_header.strip() in self._prompt:
            self._headers = [signs.user_header]
        self._ids: list[int] = []
        self._repeats = Repeats()
        self._turn_end: int | None = None
        self._has_words = False

    def add(self, token: int) -> None:
        self._ids.append(token)
        self._repeats.add(token)
        self.end = self._judge(token)

    def _judge(self, token: int) -> End | None:
        signs, tokens = self._signs, self._signs.tokens
        if token in signs.stops:
            self._turn_end = token
            return End.STOPPED
        is_blank = tokens.is_blank(token)
        # Phi-3 writes its end-of-turn token, a newline and EOS. That has not run on.
        if self._turn_end is not None and not is_blank:
            return End.PASSED_STOP
        if token in signs.turn_ends:
            self._turn_end = token
        elif not is_blank and not tokens.is_marker(token):
            self._has_words = True
        tail = self._decode(self._ids[-_TAIL:])
        if any(string in tail for string in signs.stop_strings):
            return End.STOPPED
        at_limit = len(self._ids) >= self._limit and not self._may_reason_on()
        loops = self._repeats.is_loop(at_limit=at_limit)
        if self._turn_end is not None:
            return End.PASSED_STOP if at_limit or loops else None
        if self._opens_turn(token, tail):
            return End.NEXT_TURN
        if loops or (at_limit and says_nothing_new(self._decode(self._ids))):
            return End.LOOP
        return End.LIMIT if at_limit else None

    def _opens_turn(self, token: int, tail: str) -> bool:
        # gpt-oss closes its reasoning with a marker, and then rightly opens another message.
        is_header = token == self._signs.header_token and self._has_words
        if is_header and not self._signs.tokens.is_marker(self._ids[-2]):
            return True
        return opens_turn(tail, self._headers)

    def _may_reason_on(self) -> bool:
        """A model that reasons before it answers gets the longer limit."""
        opening = self._prompt[-len("<think>\n\n") :] + self._decode(self._ids[:_TAIL])
        return len(self._ids) < self._reasoning_limit and bool(REASONING.search(opening))

    def result(self) -> Generation:
        signs, tokens, end = self._signs, self._signs.tokens, self.end or End.LIMIT
        skips_bos = signs.may_start_on_bos and self._ids[:1] == [tokens.bos]
        written = self._ids[1:] if skips_bos else self._ids
        if end in (End.NEXT_TURN, End.PASSED_STOP):  # The next turn may rightly open on BOS.
            written = written[:-1]
        strays = dict.fromkeys(str(tokens.text(one)) for one in written if one in signs.strays)
        return Generation(
            self._prompt,
            self._decode(self._ids),
            end,
            len(self._ids),
            is_empty=end is End.STOPPED and not self._has_words and not strays,
            stop_id=self._turn_end,
            stop_text=None if self._turn_end is None else tokens.text(self._turn_end),
            stray_tokens=tuple(strays),
        )
