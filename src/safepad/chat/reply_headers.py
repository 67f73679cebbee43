"""The text that a chat template puts between a user's words and the answer."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from safepad.chat.conversations import Conversation
from safepad.model.encoding import encode, is_mistral_common
from safepad.model.rendering import Message, chat_text
from safepad.model.templates import DIALOGUE
from safepad.model.tokens import Tokens
from safepad.read.text import template_options

#: The options by which templates turn reasoning on and off.
_SWITCHES = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "thinking_mode": ("chat", "thinking"),
}
_LAST_MARKER = re.compile(r"(<[^/<>\s][^<>\s]*>|\[[A-Z_]+\])[\w\s:]{0,12}$")
_QUESTION, _ANSWER = DIALOGUE[0]["content"], DIALOGUE[1]["content"]


@dataclass(frozen=True)
class Header:
    ids: tuple[int, ...]
    #: The ids, decoded.
    text: str
    #: The argument of `apply_chat_template` that gives this header, where it takes one.
    option: str | None = None
    #: The special tokens that this option also puts before the question, as Gemma 4's does.
    earlier_markers: frozenset[int] = frozenset()


class ReplyHeaders:
    """The headers that the tokenizer's own template writes. Each is rendered when first needed."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        #: What the model is given at inference.
        self.default = self._header(tokens.template.reply_header)

    @cached_property
    def switched(self) -> list[Header]:
        """The other headers that inference can give, with reasoning turned on or off."""
        source = self._tokens.template_source or ""
        headers = [
            self._switched(name, value)
            for name, values in _SWITCHES.items()
            for value in values
            if name in source
        ]
        return [header for header in headers if header.ids and header.ids != self.default.ids]

    @cached_property
    def of_last_answer(self) -> Header:
        """What the template writes before a last answer that is given, as in training."""
        return self._header(self._between(DIALOGUE[:2], False))

    @cached_property
    def of_earlier_answer(self) -> Header:
        return self._header(self._between(DIALOGUE, False))

    @cached_property
    def generation_prompt(self) -> tuple[int, ...]:
        """The end of the default header: the ids that `add_generation_prompt=True` adds."""
        pairs = zip(self.default.ids, self._between(DIALOGUE[:1], False), strict=False)
        shared = list(takewhile(lambda pair: pair[0] == pair[1], pairs))
        return self.default.ids[len(shared) :]

    @property
    def closing_length(self) -> int:
        """How many of the default header's ids close the user's turn."""
        return len(self.default.ids) - len(self.generation_prompt)

    @cached_property
    def opening_marker(self) -> int | None:
        """The special token with which the template opens an answer."""
        candidates = self.generation_prompt or self.default.ids[::-1]
        return next(filter(self._opens_a_turn, candidates), None)

    @cached_property
    def user_marker(self) -> str | None:
        """The marker that opens a user's turn. In Llama 2's template it is ordinary text."""
        found = _LAST_MARKER.search(self._rendered(DIALOGUE[:1], True).partition(_QUESTION)[0])
        tokenizer = self._tokens.tokenizer
        return (
            found[1]
            if found and found[1] not in (tokenizer.bos_token, tokenizer.eos_token)
            else None
        )

    def for_answers_of(self, conversation: Conversation) -> Iterator[Header]:
        """The row's options, its system prompt or a tool's result may each change the header."""
        options, messages = template_options(conversation.row), conversation.messages
        for turn in range(len(messages) - 1, 0, -1):
            if messages[turn].get("role") == "assistant":
                asked = [*messages[: turn - 1], {**messages[turn - 1], "content": "Qzx"}]
                after = self._rendered(asked, True, **options).partition("Qzx")[2]
                if after.strip():
                    yield self._header(encode(self._tokens.tokenizer, after))

    def _switched(self, name: str, value: object) -> Header:
        markers = set(self._markers_before_question(**{name: value}))
        return replace(
            self._header(self._between(DIALOGUE[:1], True, **{name: value})),
            option=f"{name}={value!r}",
            earlier_markers=frozenset(markers.difference(self._markers_before_question())),
        )

    def _markers_before_question(self, **options: object) -> list[int]:
        before = self._rendered(DIALOGUE[:1], True, **options).partition(_QUESTION)[0]
        return list(filter(self._opens_a_turn, encode(self._tokens.tokenizer, before)))

    def _opens_a_turn(self, token: int) -> bool:
        tokens = self._tokens
        is_special = token in tokens.added and not tokens.is_blank(token)
        return is_special and token not in (tokens.eos, tokens.template.end_of_turn)

    def _header(self, ids: Sequence[int]) -> Header:
        return Header(tuple(ids), self._tokens.tokenizer.decode(list(ids)))

    def _between(
        self, turns: Sequence[Message], prompt: bool, **options: object
    ) -> tuple[int, ...]:
        """The ids after the first question, up to its answer or to the end."""
        if is_mistral_common(self._tokens.tokenizer):  # Its format has one header only.
            return self.default.ids
        after = self._rendered(turns, prompt, **options).partition(_QUESTION)[2]
        return tuple(encode(self._tokens.tokenizer, after.partition(_ANSWER)[0]))

    def _rendered(self, turns: Sequence[Message], prompt: bool, **options: object) -> str:
        tokens = self._tokens
        if is_mistral_common(tokens.tokenizer):  # It cannot encode its own markers from text.
            return ""
        typed = tokens.template.readable(turns)
        options["add_generation_prompt"] = prompt
        try:
            return chat_text(tokens.tokenizer, tokens.template_source, typed, **options)
        except Exception:  # A template may refuse any conversation and any option.
            return ""
