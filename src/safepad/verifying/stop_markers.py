"""What each token of a model's vocabulary means for the end of an answer."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from safepad.chat.conversations import Renderer
from safepad.model.encoding import encode
from safepad.model.tokens import Tokens, as_ids
from safepad.verifying.endings import STOP_NAME, STRAY_NAME, USER_LABEL, Answer, Kind, Token


class StopMarkers:
    """Generation stops at the ids in `stops`, and at the texts in `stop_strings`."""

    def __init__(
        self, tokens: Tokens, stops: Collection[int], stop_strings: Collection[str] = ()
    ) -> None:
        self._tokens, self._stop_strings = tokens, stop_strings
        names = {one: tokens.text(one) or "" for one in tokens.added - tokens.template.markers}
        turn_ends = tokens.stops | {one for one, name in names.items() if STOP_NAME.fullmatch(name)}
        strays = {one for one, name in names.items() if STRAY_NAME.fullmatch(name)}
        strays |= set(as_ids([tokens.pad, tokens.unk, tokens.bos])) & tokens.special
        self._strays = strays - turn_ends - set(stops)
        header = _user_header(tokens)
        self._kinds = dict.fromkeys(tokens.special.intersection(header[:1]), Kind.HEADER)
        self._kinds |= dict.fromkeys(turn_ends, Kind.TURN_END) | dict.fromkeys(stops, Kind.STOP)
        self._header = tokens.decode(header).strip()

    def answer_to(self, prompt: list[int]) -> Answer:
        tokens, header = self._tokens, self._header
        text = tokens.decode(prompt)
        if header and header in text:
            # A header of plain words, such as "User:", counts only at the start of a line.
            headers = [header if header[0] in "<[" else f"\n{header}"]
        else:
            words = tokens.decode(one for one in prompt if one != tokens.bos)
            headers = USER_LABEL.findall(words.lstrip())
        return Answer(text, headers, self._decode, self._stop_strings)

    def token(self, id_: int, may_be_bos: bool = False) -> Token:
        tokens = self._tokens
        plain = Kind.MARKER if tokens.is_marker(id_) else Kind.WORD
        kind = self._kinds.get(id_) or (Kind.BLANK if tokens.is_blank(id_) else plain)
        is_stray = id_ in self._strays and not (may_be_bos and id_ == tokens.bos)
        return Token(kind, tokens.text(id_) or "", id_, is_stray)

    def _decode(self, written: Sequence[Token]) -> str:
        return self._tokens.decode(as_ids(token.id for token in written))


def _user_header(tokens: Tokens) -> list[int]:
    """What the chat template puts between the end of an answer and the user's next words."""
    text = Renderer(tokens, tokens.template_source).second_prompt()
    header = encode(tokens.tokenizer, text.partition("Bravo")[2].partition("Delta")[0])
    while header and (header[0] in tokens.stops or tokens.is_blank(header[0])):
        header.pop(0)
    return header
