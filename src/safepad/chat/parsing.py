"""Recovering the turns of a row from its tokens, by the seams that its template writes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from os.path import commonprefix

from safepad.chat.frame import Frame, Role, Seam, any_of
from safepad.model.tokens import as_ids

_ANSWERING = (Role.ANSWER, Role.REASONING)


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

    def __init__(self, frame: Frame) -> None:
        self._frame, tokens = frame, frame.tokens
        self._bos = "".join(frame.pieces[token] for token in as_ids(tokens.bos))
        self._starts = _roles_after(one for one in frame.seams if one.before is Role.EDGE)
        inner = [one for one in frame.seams if one.before is not Role.EDGE and one.text.strip()]
        inner += [self._stem(one) for one in inner if one.after in _ANSWERING]
        # A seam that leaves the reasoning may read the same as one between two answers.
        inner.sort(key=lambda seam: seam.before is not Role.REASONING)
        self._within_answer = {one.text for one in inner if one.before is Role.REASONING}
        #: By whether an answer is open.
        self._seams = {
            state: _roles_after(
                one for one in inner + frame.tool_seams if (one.before in _ANSWERING) is state
            )
            for state in (False, True)
        }
        stop = any_of(frame.pieces[token] for token in tokens.stops).pattern
        filler = any_of(frame.pieces[one] for one in as_ids([tokens.pad, *tokens.stops])).pattern
        closers = [frame.ending, *map(self._through_marker, (frame.ending, frame.next_question))]
        restart = any_of(text for text in self._starts if frame.marker.match(text)).pattern
        if tokens.adds_bos:
            restart += f"|{re.escape(self._bos)}"
        ending = (
            rf"(?:{any_of(closers).pattern}|{stop})"
            rf"(?:(?:\s|{filler})*\Z|(?:{filler})*(?={restart}))"
        )
        self._finders = {
            state: re.compile(
                f"(?P<seam>{any_of(seams).pattern})|(?P<ending>{ending if state else '(?!)'})"
                f"|{frame.marker.pattern}"
            )
            for state, seams in self._seams.items()
        }
        self._start = any_of(self._starts)
        self._any_seam = any_of([*self._seams[False], *self._seams[True]])
        self._user_header = frame.next_question[len(self._through_marker(frame.next_question)) :]
        self._user_header = self._user_header.strip() or frame.next_question.strip()
        plain_texts_markers = re.compile(f"{filler}|{re.escape(self._bos) or '(?!)'}")
        signs = [frame.opener.strip(), self._user_header, *frame.markers]
        self._sign = any_of(one for one in signs if plain_texts_markers.sub("", one).strip())

    def is_templated(self, text: str) -> bool:
        """Whether `text` has more of the template than the BOS and EOS of any plain text."""
        return self._sign.search(text) is not None

    def parse(self, text: str, *, may_continue: bool, any_bos: bool, has_media: bool) -> Parse:
        """`may_continue` lets the row start anywhere, and `any_bos` leaves its BOS unjudged."""
        frame = self._frame
        parse = Parse(is_partial=has_media or frame.extra.search(text) is not None)
        turn = self._first_turn(parse, text, 0, may_continue, any_bos)
        place = turn.begin
        while found := self._finders[turn.role is Role.ANSWER].search(text, place):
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
            elif self._is_cut_seam(text, found):
                turn.end = start
                turn.closing = len(text)
                break
            elif not parse.is_partial and not (any_bos and found[0] == self._bos):
                self._differs(parse, text, found.start(), found[0], turn.role)
        return parse

    def _first_turn(
        self, parse: Parse, text: str, place: int, may_continue: bool, any_bos: bool
    ) -> Turn:
        bos, turn = self._bos, Turn(Role.USER, place, place, len(text))
        after_bos = place
        while bos and text.startswith(bos, after_bos):
            after_bos += len(bos)
        head = text[after_bos : after_bos + 2000]
        forms = [text[place : place + 2000]]
        if any_bos or (self._frame.tokens.adds_bos and after_bos - place == len(bos)):
            forms += [bos + head, head, head.lstrip(" ")]
        matches = [(found, len(form)) for form in forms if (found := self._start.match(form))]
        if matches and (matches[0][0][0].removeprefix(bos) or not may_continue):
            found, length = matches[0]
            turn.role = self._starts[found[0]]
            turn.begin = max(place, after_bos + len(head) - length + found.end())
            if length == len(forms[0]) and found.string is forms[0]:
                turn.begin = place + found.end()
        elif may_continue:
            found_seam = self._any_seam.search(text)
            is_answer = found_seam is None or found_seam[0] in self._seams[True]
            turn.role, turn.opening = Role.ANSWER if is_answer else Role.USER, None
            turn.begin = found_seam.start() if found_seam else len(text)
        elif self._lacks_only_system_prompt(text, place, after_bos):
            parse.lacks_system_prompt = True
            turn.begin = text.index(self._user_header, place) + len(self._user_header)
            turn.role = Role.SYSTEM  # Whitespace may be left of the header, so it is not judged.
        elif not parse.is_partial and not self._frame.opening.startswith(text[place:]):
            parse.difference = parse.difference or (place, Role.EDGE, self._frame.opening)
            parse.is_partial = True
        parse.turns.append(turn)
        return turn

    def _lacks_only_system_prompt(self, text: str, place: int, after_bos: int) -> bool:
        header = self._user_header
        has_default = not any(self._frame.opening == one for one in self._starts)
        if self._frame.opening.startswith(self._bos) and not header.startswith(self._bos):
            place = after_bos if after_bos > place or not self._bos else len(text)
        whole = self._frame.next_question[self._frame.next_question.rindex(header) :]
        return has_default and text.startswith(whole, place)

    def _is_cut_seam(self, text: str, marker: re.Match[str]) -> bool:
        rest = text[marker.start() :]
        return len(rest) < 400 and any(
            rest in seam for seams in self._seams.values() for seam in seams
        )

    def _differs(self, parse: Parse, text: str, place: int, marker: str, role: Role) -> None:
        """Line the usual seam up with the marker, to show what should stand there."""
        frame = self._frame
        served = frame.next_question if role is Role.ANSWER else frame.closer + frame.headers[0].text
        if role is Role.SYSTEM:
            seams = (one for one in frame.seams if (one.before, one.after) == (role, Role.USER))
            served = next((one.text for one in seams if one.text.strip()), served)
        lead = served[: max(served.find(marker), 0)]
        shared = commonprefix([lead[::-1], text[max(place - len(lead), 0) : place][::-1]])
        parse.difference, parse.is_partial = (place - len(shared), role, served), True

    def _stem(self, seam: Seam) -> Seam:
        """The seam up to the end of what every answer's header has."""
        before, opener, _ = seam.text.rpartition(self._frame.opener or seam.text)
        return Seam(seam.before, before + opener or seam.text, seam.after)

    def _through_marker(self, text: str) -> str:
        stops = any_of(self._frame.pieces[token] for token in self._frame.tokens.stops)
        found = stops.search(text) or self._frame.marker.search(text)
        return text[: found.end()] if found else text


def _roles_after(seams: Iterable[Seam]) -> dict[str, Role]:
    """The first seam with a text says what follows it."""
    roles: dict[str, Role] = {}
    for seam in seams:
        roles.setdefault(seam.text, Role.ANSWER if seam.after in _ANSWERING else seam.after)
    return roles
