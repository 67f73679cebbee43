"""What a chat template leaves out of the conversations that it is given."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from safepad.chat.conversations import (
    SAMPLED_ROWS,
    Conversation,
    conversations_of,
    spread_conversations,
    whole_rows,
)
from safepad.chat.tracers import Kind, Part, Traced
from safepad.model.rendering import Message, chat_ids, chat_text, with_typed_content
from safepad.model.templates import DIALOGUE
from safepad.model.tokens import Tokens
from safepad.read.split import Split
from safepad.read.text import template_options

_ASKING_ROLES = (
    "system",
    "developer",
    "user",
    "human",
    "tool",
    "ipython",
    "function",
    "observation",
)
#: How many characters of two texts must agree to show that one holds the other.
_TELLING = 60


@dataclass(frozen=True)
class Drop:
    """A part of a conversation that the template does not write."""

    conversation: Conversation
    part: Part
    #: No other part of its turn is written either.
    is_whole_turn: bool
    #: It belongs to an answer that is trained.
    is_in_answer: bool
    #: It belongs to an earlier answer, and is what templates shorten those by.
    is_on_purpose: bool

    @property
    def message(self) -> Message:
        return self.conversation.messages[self.part.turn]

    @property
    def loses_answer(self) -> bool:
        return self.is_whole_turn and self.is_in_answer and not self.is_on_purpose


@dataclass(frozen=True)
class Renderer:
    """Renders conversations as the run's trainer does."""

    tokens: Tokens
    source: str | None
    #: TRL gives a processor each text as a typed part.
    types_content: bool = False

    @staticmethod
    def of(split: Split) -> Renderer:
        tokens, run = split.context.tokens, split.run
        is_processor = run.tokenizer is not tokens.tokenizer
        return Renderer(tokens, run.settings.chat_template or tokens.template_source, is_processor)

    def ids(self, conversation: Conversation) -> list[int]:
        messages, options = self._typed(conversation.messages), _options(conversation)
        return chat_ids(self.tokens.tokenizer, self.source, messages, **options)

    def kept_and_dropped(self, conversation: Conversation) -> tuple[list[Part], list[Part]]:
        options = _options(conversation)
        traced = Traced(conversation.messages, options["tools"])
        options["tools"] = traced.tools
        messages = self._typed(traced.messages)
        try:
            text = chat_text(self.tokens.tokenizer, self.source, messages, **options)
        except Exception:  # A template that refuses a conversation drops nothing in silence.
            return [], []
        kept = traced.found_in(text)
        written = set(kept)
        return kept, [part for part in traced.parts if part not in written]

    def keeps(self, answer: Message, kind: Kind, **options: object) -> bool:
        """Whether it writes that kind of part of a last turn such as `answer`."""
        messages = [DIALOGUE[0], {"role": "assistant", "content": "", **answer}]
        probe = Conversation(-1, messages, {"chat_template_kwargs": options})
        return any(part.kind is kind and part.turn == 1 for part in self.kept_and_dropped(probe)[0])

    def _typed(self, messages: Sequence[Message]) -> Sequence[Message]:
        return with_typed_content(messages) if self.types_content else messages


def sampled_drops(split: Split) -> tuple[list[Drop], int]:
    """What is dropped from some of the split's rows, and how many rows had conversations."""
    renderer = Renderer.of(split)
    conversations = spread_conversations(split.source.unprepared, split.run.settings.objective)
    collated: dict[int, list[list[int]]] = defaultdict(list)
    if not conversations:
        rows = whole_rows(split)
        index = list(dict.fromkeys(row.index for row in rows))[:SAMPLED_ROWS]
        conversations = conversations_of(split, index)
        for row in rows if conversations else ():
            collated[row.index].append(row.real_ids)
    drops = []
    for conversation in conversations:
        found = _drops_in(conversation, renderer)
        if found and collated:
            found = _missing_from(collated[conversation.index], found, renderer)
        drops += found
    return drops, len({conversation.index for conversation in conversations})


def _drops_in(conversation: Conversation, renderer: Renderer) -> list[Drop]:
    kept, dropped = renderer.kept_and_dropped(conversation)
    drops = []
    for part in dropped:
        beside = [one for one in kept if part.kind is Kind.TOOLS or one.turn == part.turn]
        if any(_repeats(one, part, conversation) for one in beside):
            continue
        role = conversation.messages[part.turn].get("role")
        answers = part.kind is not Kind.TOOLS and role not in _ASKING_ROLES
        is_last = part.turn == len(conversation.messages) - 1
        is_trained = part.turn >= conversation.prompt_turns
        drops.append(
            Drop(
                conversation,
                part,
                is_whole_turn=part.kind is not Kind.TOOLS and not beside,
                is_in_answer=answers and is_trained,
                is_on_purpose=answers and not is_last and _is_history(conversation, part, renderer),
            )
        )
    return drops


def _repeats(kept: Part, dropped: Part, conversation: Conversation) -> bool:
    """Some datasets say a thing twice, in a field and in the text, so that any template has it."""
    if kept.kind not in (Kind.TEXT, Kind.REASONING):
        return False
    is_system_prompt = conversation.messages[kept.turn].get("role") == "system"
    if dropped.kind in (Kind.TEXT, Kind.REASONING) or is_system_prompt:
        return dropped.text in kept.text
    name = re.escape(dropped.text)  # As code writes a function's name, and not as a plain word.
    return re.search(rf"""["'`=]{name}|{name}\(""", kept.text) is not None


def _is_history(conversation: Conversation, part: Part, renderer: Renderer) -> bool:
    """Reasoning, or what the template takes for it: gpt-oss does so with the text beside a call."""
    if part.kind is Kind.REASONING:
        return True
    ending_there = replace(conversation, messages=conversation.messages[: part.turn + 1])
    return part.kind is Kind.TEXT and part in renderer.kept_and_dropped(ending_there)[0]


def _missing_from(rows: list[list[int]], drops: list[Drop], renderer: Renderer) -> list[Drop]:
    """The drops that the collated `rows` bear out. The user's own code may have made them."""
    tokens = renderer.tokens
    rendered = _letters(tokens, renderer.ids(drops[0].conversation))
    texts = [_letters(tokens, ids) for ids in rows]
    if any(text in rendered for text in texts):
        return drops
    # A system prompt or a date of the user's own changes only how a row starts.
    alike = [text for text in texts if text[-_TELLING:] in rendered]
    return [
        drop
        for drop in drops
        if any(_without_spaces(drop.part.text)[:_TELLING] not in text for text in alike)
    ]


def _letters(tokens: Tokens, ids: Iterable[int]) -> str:
    return _without_spaces(tokens.words(ids))


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _options(conversation: Conversation) -> dict[str, object]:
    return {"add_generation_prompt": conversation.is_prompt, **template_options(conversation.row)}
