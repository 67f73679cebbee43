"""What a chat template writes around the contents of turns, learnt by rendering tracers."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum

from safepad.chat.conversations import Conversation, Renderer
from safepad.chat.spelling import TAG, Pieces, Spelling, shared_length
from safepad.chat.tracers import REASONING_KEYS
from safepad.model.templates import Message
from safepad.model.tokens import Tokens, as_ids


class Role(Enum):
    """What stands on one side of a seam. The values name them in `_CONVERSATIONS`."""

    SYSTEM = "s"
    USER = "u"
    ANSWER = "a"
    REASONING = "r"
    CALL = "c"
    RESULT = "t"
    #: The start or the end of a conversation.
    EDGE = "e"

    @property
    def tracer(self) -> str:
        return f"Zq{self.value}x"


@dataclass(frozen=True)
class Seam:
    """The template's text between two contents."""

    before: Role
    text: str
    after: Role


@dataclass(frozen=True)
class Header:
    """The text on which a prompt ends, from the end of the user's turn."""

    text: str
    #: The argument of `apply_chat_template` that gives it, where it takes one.
    option: str | None = None
    #: The tags that this option also puts before the question, as Gemma 4's does.
    earlier_tags: frozenset[str] = frozenset()


ATOM = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
#: Each order of roles that a row may have. A template may refuse some.
_CONVERSATIONS = ("uaua", "uau", "sua", "ssua", "uua", "uaa", "aua", "saua", "uasua", "usa", "ur")
#: The options by which templates turn reasoning on and off.
_SWITCHES = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "thinking_mode": ("chat", "thinking"),
}
_TRACER = re.compile(r"Zq([suarct])x", re.IGNORECASE)
_FUNCTION = {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}}}
_CALL = {"name": "f", "arguments": {"a": Role.CALL.tracer}}
_MESSAGES: dict[str, Message] = {
    "s": {"role": "system", "content": Role.SYSTEM.tracer},
    "u": {"role": "user", "content": Role.USER.tracer},
    "a": {"role": "assistant", "content": Role.ANSWER.tracer},
    "r": {"role": "assistant", "content": Role.ANSWER.tracer}
    | dict.fromkeys(REASONING_KEYS, Role.REASONING.tracer),
    "c": {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call00001", "type": "function", "function": _CALL}],
    },
    "t": {"role": "tool", "name": "f", "tool_call_id": "call00001", "content": Role.RESULT.tracer},
}


class NoFrame(Exception):
    """The template does not write a plain conversation of two questions."""


class Frame:
    """The tokenizer's own template, which is the one that is shipped. Texts are `Spelling`s."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens, self.pieces = tokens, Pieces(tokens)
        # Mistral's own tokenizer refuses one of these, and which depends on its mode.
        dialogue = self._seams("uaua") or self._seams("uau")
        if [seam.after.value for seam in dialogue[:3]] != list("uau"):
            raise NoFrame
        opening, earlier, next_question = (one.text for one in dialogue[:3])
        exchange = self._seams("ua") or dialogue[:3]
        unanswered = "".join(seam.text for seam in self._seams("u")[-1:])
        #: Before the first question, any default system prompt included.
        self.opening = opening
        #: Between an answer and the next question.
        self.next_question = next_question
        #: After the last answer.
        self.ending = exchange[-1].text
        asked = (self._seams("u", add_generation_prompt=True) or exchange[:2])[-1].text
        switched = list(self._switched_prompts())
        prompts = [asked, *(one.text for one in switched)] if asked != unanswered else []
        written = [seam.text for seam in self._seams("ur")[1:2]]
        # GLM's option adds a word to the question, so its prompt shares no start with the others.
        alike = [text for text in prompts if text[:1] == asked[:1]]
        opener = shared_start([earlier, exchange[1].text, *written, *alike])
        self.markers = self._markers_in(opener + next_question + self.ending)
        self.markers |= {self.pieces[one] for one in as_ids([tokens.bos, *tokens.stops])}
        if tokens.pad is not None and not tokens.pad_has_other_uses:
            self.markers.add(self.pieces[tokens.pad])
        self.marker = any_of(self.markers)
        #: What ends the user's turn. The rest of the seam is the answer's header.
        self.closer = self._closer(opener, unanswered)
        skip = len(self.closer)
        #: The part of the header that every answer has, with or without reasoning.
        self.opener = opener[skip:]
        #: The headers that the template writes before the answers that it is given.
        self.earlier_header, self.last_header = earlier[skip:], exchange[1].text[skip:]
        #: What a server sends after the words of a question, by default.
        self.generation_prompt = self.closer + asked[skip:]
        #: The headers that a server may send. The default comes first.
        self.headers = [Header(asked[skip:])]
        self.headers += [
            replace(one, text=one.text[skip:])
            for one in switched
            if one.text in alike and one.text != asked
        ]
        self.seams = list(dict.fromkeys(self._plain_seams()))
        self.seams += [Seam(Role.USER, text, Role.ANSWER) for text in prompts]
        self.tool_seams = self._tool_seams()
        #: The roles whose content the template strips of whitespace.
        self.trimmed = self._trimmed()
        plain = opening + "".join(seam.text for seam in self.seams)
        others = self._markers_in(tokens.template_source or "") - self.markers
        #: Finds the template's tokens for tools and media, whose layout the seams do not cover.
        self.extra = any_of(one for one in others if one not in plain and "think" not in one)

    def spell(self, ids: list[int]) -> Spelling:
        return Spelling(ids, self.pieces)

    def _rendered(self, messages: list[Message], **options: object) -> str:
        """Empty if the template refuses the conversation or an option."""
        readable = self.tokens.template.readable(messages)
        renderer = Renderer(self.tokens, self.tokens.template_source)
        return self.spell(renderer.ids(Conversation(-1, readable, options))).text

    def _seams(self, roles: str, **options: object) -> list[Seam]:
        return _seams_in(self._rendered([_MESSAGES[role] for role in roles], **options))

    def _switched_prompts(self) -> Iterator[Header]:
        for name, values in _SWITCHES.items():
            for value in values if name in (self.tokens.template_source or "") else ():
                if seams := self._seams("u", add_generation_prompt=True, **{name: value}):
                    tags = frozenset(TAG.findall(seams[0].text)) - set(TAG.findall(self.opening))
                    yield Header(seams[-1].text, f"{name}={value!r}", tags)

    def _markers_in(self, text: str) -> set[str]:
        text = text.replace("▁", " ")
        names = (self.pieces[token] for token in self.tokens.added)
        return {name for name in names if len(name.strip()) > 2 and name in text}

    def _closer(self, opener: str, unanswered: str) -> str:
        found = re.match(rf".*?(?:{self.marker.pattern})\s*", opener, re.DOTALL)
        closes = found and unanswered.startswith(found[0]) and opener[found.end() :].strip()
        return found[0] if found and closes else ""

    def _plain_seams(self) -> Iterator[Seam]:
        with_tools = self._seams("su", tools=[{"type": "function", "function": _FUNCTION}])[:-1]
        rendered = [seam for roles in _CONVERSATIONS for seam in self._seams(roles)]
        for seam in rendered + with_tools:
            if (
                seam.after is Role.ANSWER
                and seam.before is not Role.REASONING
                and self.opener not in seam.text
            ):
                continue  # Nothing would tell that an answer starts there.
            if seam.before is Role.EDGE or Role.SYSTEM in (seam.before, seam.after):
                yield from self._around_free_text(seam)
            elif seam.before is Role.REASONING:
                yield Seam(seam.before, self.from_first_marker(seam.text), seam.after)
            elif seam.after is not Role.EDGE:
                yield seam

    def _around_free_text(self, seam: Seam) -> list[Seam]:
        """A default system prompt, a date or a list of tools differs by row, as content does."""
        parts = re.split(f"({self.marker.pattern})", seam.text)
        for at in range(0, len(parts), 2):
            if len(parts[at].split()) > 1:
                opens_turn = at or seam.before is Role.EDGE
                role_line = re.match(r" ?\w*\n+", parts[at]) if opens_turn else None
                parts[at] = (role_line[0] if role_line else "") + Role.SYSTEM.tracer
        texts = "".join(parts).split(Role.SYSTEM.tracer)
        roles = [seam.before, *[Role.SYSTEM] * (len(texts) - 1), seam.after]
        return [Seam(*sides) for sides in zip(roles, texts, roles[1:], strict=False)]

    def from_first_marker(self, text: str) -> str:
        found = self.marker.search(text)
        return text[found.start() :] if found else ""

    def _tool_seams(self) -> list[Seam]:
        """From a call to its result. JSON stands on both sides, so only the middle is fixed."""
        seams = [one for roles in ("ucta", "uata") for one in self._seams(roles)]
        seams = [one for one in seams if one.after is Role.RESULT]
        texts = [self.from_first_marker(seam.text).rstrip('"{[') for seam in seams]
        return [Seam(Role.ANSWER, text, Role.RESULT) for text in texts if text]

    def _trimmed(self) -> set[Role]:
        padded = [{**_MESSAGES[role], "content": f" {Role(role).tracer} "} for role in "ua"]
        plain = self._rendered([_MESSAGES["u"], _MESSAGES["a"]])
        twins = {Role.USER: [padded[0], _MESSAGES["a"]], Role.ANSWER: [_MESSAGES["u"], padded[1]]}
        return {role for role, twin in twins.items() if plain and self._rendered(twin) == plain}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest of `texts` that starts at a place.

    >>> any_of(["a", "ab"]).match("abc")[0], any_of([]).search("abc")
    ('ab', None)
    """
    longest_first = sorted(sorted(set(texts)), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) if longest_first else "(?!)")


def _seams_in(text: str) -> list[Seam]:
    parts = _TRACER.split(text)
    roles = [Role.EDGE, *(Role(letter.lower()) for letter in parts[1::2]), Role.EDGE]
    sides = zip(roles, parts[::2], roles[1:], strict=False)
    return [Seam(*one) for one in sides] if len(parts) > 1 else []


def shared_start(texts: list[str]) -> str:
    """It ends on a whole tag or word."""
    atoms = [ATOM.findall(text) for text in texts]
    return "".join(atoms[0][: shared_length(*atoms)])
