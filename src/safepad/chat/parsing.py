"""Recovering the turns of a row from its tokens, by the seams that its template writes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from safepad.chat.frame import Frame, Role, Seam, any_of
from safepad.chat.spelling import shared_length
from safepad.model.tokens import as_ids

_ANSWERING = (Role.ANSWER, Role.REASONING)
_LONGEST_SEAM = 400
#: A pattern that matches nowhere.
_NOTHING = "(?!)"


@dataclass
class Turn:
    """Places in a row's spelling."""

    role: Role
    #: Where the seam before it starts. None if the row starts inside this turn.
    opening: int | None
    #: Its content.
    begin: int
    end: int
    #: Where the seam after it ends. None if the row ends inside this turn.
    closing: int | None = None
    #: It ends a conversation. A packed row holds several.
    is_last: bool = False


@dataclass
class Parse:
    turns: list[Turn] = field(default_factory=list)
    #: The first place at which the row has a marker where the template writes none, or lacks one.
    #: With it come the role of the turn that it is in, and what the template writes from there.
    difference: tuple[int, Role, str] | None = None
    #: The row has tools, media or a difference, so some of its turns may have been missed.
    is_partial: bool = False
    #: It starts on the question, where the template puts a system prompt first.
    lacks_system_prompt: bool = False

    @property
    def answers(self) -> list[Turn]:
        return [turn for turn in self.turns if turn.role is Role.ANSWER]


class Parser:
    """A row is sound if each of the template's markers in it is part of a seam."""

    def __init__(self, frame: Frame, *, any_first_bos: bool) -> None:
        """With `any_first_bos`, a conversation may start on any number of BOS."""
        self._frame, self._any_first_bos, tokens = frame, any_first_bos, frame.tokens
        self._bos = "".join(frame.pieces[token] for token in as_ids(tokens.bos))
        self._stop = any_of(frame.pieces[token] for token in tokens.stops)
        self._filler = any_of(frame.pieces[one] for one in as_ids([tokens.pad, *tokens.stops]))
        #: The ways in which a conversation starts, each with the role that follows.
        self._starts = _roles_after(one for one in frame.seams if one.before is Role.EDGE)
        inner = self._inner_seams()
        self._within_answer = {one.text for one in inner if one.before is Role.REASONING}
        #: The seams that may follow an answer (True) or another turn (False).
        self._seams = {
            in_answer: _roles_after(one for one in inner if (one.before in _ANSWERING) is in_answer)
            for in_answer in (False, True)
        }
        self._any_seam = any_of([*self._seams[False], *self._seams[True]])
        self._compile_starts()
        self._compile_endings()

    def _inner_seams(self) -> list[Seam]:
        frame = self._frame
        inner = [one for one in frame.seams if one.before is not Role.EDGE and one.text.strip()]
        inner += [self._stem(one) for one in inner if one.after in _ANSWERING]
        # A seam that leaves the reasoning may read the same as one between two answers.
        inner.sort(key=lambda seam: seam.before is not Role.REASONING)
        return inner + frame.tool_seams

    def _compile_starts(self) -> None:
        frame, bos = self._frame, f"(?:{re.escape(self._bos)})"
        #: Without their BOS, which a tokenizer may add and which other checks judge.
        self._bare_starts = {
            text.removeprefix(self._bos): role for text, role in self._starts.items()
        }
        start = f"(?P<seam>{any_of(self._bare_starts).pattern})"
        usual = bos if frame.opening.startswith(self._bos) else f"{bos}?" * frame.tokens.adds_bos
        self._start = re.compile(usual + start)
        self._start_after_any_bos = re.compile(f"(?:{bos} ?)*{start}")
        question = frame.next_question.removeprefix(self._through_marker(frame.next_question))
        question = question.lstrip() or frame.next_question
        has_default_system_prompt = frame.opening not in self._starts
        self._start_on_question = re.compile(
            f"{bos}?{re.escape(question)}" if has_default_system_prompt else _NOTHING
        )
        of_any_text = re.compile(f"{self._filler.pattern}|{re.escape(self._bos) or _NOTHING}")
        signs = [frame.opener.strip(), question.strip(), *frame.markers]
        self._sign = any_of(one for one in signs if of_any_text.sub("", one).strip())
        # Decoding with skip_special_tokens leaves only the names of the roles.
        words = [frame.marker.sub("", one) for one in (frame.opening, frame.opener)]
        self._stripped = words if all(one.strip() for one in words) else None

    def _compile_endings(self) -> None:
        frame, filler = self._frame, f"(?:{self._filler.pattern})"
        closers = [frame.ending, *map(self._through_marker, (frame.ending, frame.next_question))]
        self._closing = re.compile(
            f"(?:{any_of(map(frame.from_first_marker, closers)).pattern}){filler}*"
        )
        starts = [*filter(str.strip, self._starts), *[self._bos] * frame.tokens.adds_bos]
        # After a conversation comes padding, or the next conversation of a packed row.
        after = rf"(?:\s|{filler})*\Z|{filler}*(?={any_of(starts).pattern})"
        ending = f"(?P<ending>(?:{any_of(closers).pattern}|{self._stop.pattern})(?:{after}))"
        self._ending = re.compile(ending)
        #: What may come next in an answer (True) or another turn (False), or else a stray marker.
        self._finders = {
            in_answer: re.compile(
                f"(?P<seam>{any_of(seams).pattern})|{ending if in_answer else _NOTHING}"
                f"|{frame.marker.pattern}"
            )
            for in_answer, seams in self._seams.items()
        }

    def is_templated(self, text: str) -> bool:
        """Whether `text` has more of the template than the BOS and EOS of any plain text."""
        if self._stripped is not None:
            opening, header = self._stripped
            if text.removeprefix(self._bos).startswith(opening) and f"\n{header}" in text:
                return True
        return self._sign.search(text) is not None

    def parse(self, text: str, *, may_continue: bool, any_bos: bool, has_media: bool) -> Parse:
        """`may_continue` lets the row start anywhere, and `any_bos` leaves its BOS unjudged."""
        frame = self._frame
        parse = Parse(is_partial=has_media or frame.extra.search(text) is not None)
        turn = self._first_turn(parse, text, 0, may_continue, any_bos)
        place = turn.begin
        while found := self._finders[turn.role is Role.ANSWER].search(text, place):
            if turn.role is Role.ANSWER and found[0] == frame.ending:  # It may be a seam as well.
                found = self._ending.match(text, found.start()) or found
            start, place = found.span()
            if found.lastgroup == "seam":
                if turn.role is Role.ANSWER and found[0] in self._within_answer:
                    continue
                role = self._seams[turn.role is Role.ANSWER][found[0]]
                parse.is_partial |= role is Role.RESULT
                turn.end, turn.closing = start, place
                parse.turns.append(turn := Turn(role, start, place, len(text)))
            elif found.lastgroup == "ending":
                turn.end, turn.closing, turn.is_last = start, place, True
                if place == len(text):
                    break
                turn = self._first_turn(parse, text, place, False, any_bos)
                place = turn.begin
            elif self._is_cut_seam(text, start, turn):
                turn.end = start
                turn.closing = len(text)
                break
            elif not parse.is_partial and not (any_bos and found[0] == self._bos):
                self._differs(parse, text, found.start(), found[0], turn.role)
        return parse

    def _first_turn(
        self, parse: Parse, text: str, place: int, may_continue: bool, any_bos: bool
    ) -> Turn:
        turn = Turn(Role.SYSTEM, place, place, len(text))
        parse.turns.append(turn)
        start = self._start_after_any_bos if any_bos or self._any_first_bos else self._start
        found = start.match(text, place)
        if self._is_cut_start(text[place:]):
            turn.begin = len(text)
        elif found and (found["seam"].strip() or not may_continue):
            turn.role, turn.begin = self._bare_starts[found["seam"]], found.end()
        elif found := self._start_on_question.match(text, place):
            turn.role, turn.begin = Role.USER, found.end()
            parse.lacks_system_prompt = not text.startswith(self._frame.opening, place)
        elif may_continue:
            found = self._any_seam.search(text)
            is_answer = found is None or found[0] in self._seams[True]
            turn.role, turn.opening = Role.ANSWER if is_answer else Role.USER, None
            turn.begin = found.start() if found else len(text)
        elif not parse.is_partial:
            parse.difference, parse.is_partial = (place, Role.EDGE, self._frame.opening), True
        return turn

    def _is_cut_seam(self, text: str, place: int, turn: Turn) -> bool:
        """Whether the row ends inside a seam whose first marker stands at `place`."""
        seams = self._seams[turn.role is Role.ANSWER]
        rest = text[place : place + _LONGEST_SEAM]
        if any(self._frame.from_first_marker(seam).startswith(rest) for seam in seams):
            return True
        closing = self._closing.match(rest) if turn.role is Role.ANSWER else None
        return closing is not None and self._is_cut_start(rest[closing.end() :])

    def _is_cut_start(self, rest: str) -> bool:
        return any(start.startswith(rest) for start in self._starts)

    def _differs(self, parse: Parse, text: str, place: int, marker: str, role: Role) -> None:
        """Line the usual seam up with the marker, to show what should stand there."""
        frame = self._frame
        served = frame.next_question if role is Role.ANSWER else frame.generation_prompt
        if role is Role.SYSTEM:
            seams = (one for one in frame.seams if (one.before, one.after) == (role, Role.USER))
            served = next((one.text for one in seams if one.text.strip()), served)
        lead = served[: max(served.find(marker), 0)]
        shared = shared_length(lead[::-1], text[max(place - len(lead), 0) : place][::-1])
        parse.difference, parse.is_partial = (place - shared, role, served), True

    def _stem(self, seam: Seam) -> Seam:
        """The seam up to the end of what every answer's header has."""
        before, opener, _ = seam.text.rpartition(self._frame.opener or seam.text)
        return Seam(seam.before, before + opener or seam.text, seam.after)

    def _through_marker(self, text: str) -> str:
        found = self._stop.search(text) or self._frame.marker.search(text)
        return text[: found.end()] if found else text


def _roles_after(seams: Iterable[Seam]) -> dict[str, Role]:
    """The first seam with a text says what follows it."""
    roles: dict[str, Role] = {}
    for seam in seams:
        roles.setdefault(seam.text, Role.ANSWER if seam.after in _ANSWERING else seam.after)
    return roles
