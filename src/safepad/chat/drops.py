"""What a chat template leaves out of the conversations that it is given."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from safepad.chat.conversations import (
    SAMPLED_ROWS,
    Conversation,
    Renderer,
    conversations_of,
    spread_conversations,
)
from safepad.chat.tracers import NO_TURN, Part, PartKind, Traced
from safepad.model.templates import DIALOGUE, Message
from safepad.model.tokens import Tokens
from safepad.read.example import USUAL_ROLES
from safepad.read.split import Split
from safepad.rows.facts import Fact

#: How many characters of two texts must agree to show that one holds the other.
_MIN_MATCHING_CHARS = 60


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


def kept_and_dropped(
    renderer: Renderer, conversation: Conversation
) -> tuple[list[Part], list[Part]]:
    traced = Traced(conversation.messages, conversation.options.get("tools"))
    options = {**conversation.options, "tools": traced.tools}
    conversation = replace(conversation, messages=traced.messages, options=options)
    text = renderer.text(conversation)
    if not text and renderer.refuses(conversation):  # A template that refuses it is not silent.
        return [], []
    kept = traced.found_in(text)
    written = set(kept)
    return kept, [part for part in traced.parts if part not in written]


def keeps(renderer: Renderer, answer: Message, kind: PartKind, **options: object) -> bool:
    """Whether the template writes that kind of part of a last turn such as `answer`."""
    probe = Conversation(-1, [DIALOGUE[0], {"role": "assistant", "content": "", **answer}], options)
    return any(
        part.kind is kind and part.turn == 1 for part in kept_and_dropped(renderer, probe)[0]
    )


def sampled_drops(split: Split) -> tuple[list[Drop], int]:
    """What is dropped from some of the split's rows, and how many rows had conversations."""
    renderer = Renderer.of(split)
    conversations = spread_conversations(split.source.unprepared, split.run.settings.objective)
    collated: dict[int, list[list[int]]] = defaultdict(list)
    if not conversations and split.marks is not None:
        rows = split.marks.occurrences(Fact.ROW)
        index = list(dict.fromkeys(row.index for row in rows))[:SAMPLED_ROWS]
        conversations = conversations_of(split, index)
        for row in rows if conversations else ():
            collated[row.index].append(row.real_ids)
    drops = []
    for conversation in conversations:
        found = drops_in(conversation, renderer)
        if found and collated:
            found = _missing_from(collated[conversation.index], found, renderer)
        drops += found
    return drops, len({conversation.index for conversation in conversations})


def drops_in(conversation: Conversation, renderer: Renderer) -> list[Drop]:
    kept, dropped = kept_and_dropped(renderer, conversation)
    if not conversation.options.get("tools") and "tools" in (renderer.source or ""):
        # A server will be given the tools that the model is to call, and will write them.
        calls = [part for part in kept if part.kind is PartKind.CALL]
        dropped += [Part(PartKind.TOOLS, NO_TURN, call.text) for call in calls[:1]]
    drops = []
    for part in dropped:
        beside = [one for one in kept if part.kind is PartKind.TOOLS or one.turn == part.turn]
        if any(_repeats(one, part, conversation) for one in beside):
            continue
        role = conversation.roles[part.turn]
        asks = USUAL_ROLES.get(role, role) in ("system", "user", "tool")
        answers = part.kind is not PartKind.TOOLS and not asks
        is_last = part.turn == len(conversation.messages) - 1
        is_trained = part.turn >= conversation.prompt_turns
        drops.append(
            Drop(
                conversation,
                part,
                is_whole_turn=part.kind is not PartKind.TOOLS and not beside,
                is_in_answer=answers and is_trained,
                is_on_purpose=answers and not is_last and _is_history(conversation, part, renderer),
            )
        )
    return drops


def _repeats(kept: Part, dropped: Part, conversation: Conversation) -> bool:
    """Some datasets say a thing twice, in a field and in the text, so that any template has it."""
    if kept.kind not in (PartKind.TEXT, PartKind.REASONING):
        return False
    is_system_prompt = conversation.messages[kept.turn].get("role") == "system"
    if dropped.kind is PartKind.TOOLS and conversation.roles[kept.turn] == "assistant":
        return False  # An answer that names a tool does not define it.
    if dropped.kind in (PartKind.TEXT, PartKind.REASONING) or is_system_prompt:
        return dropped.text in kept.text
    name = re.escape(dropped.text)  # As code writes a function's name, and not as a plain word.
    return re.search(rf"""["'`=]{name}|{name}\(""", kept.text) is not None


def _is_history(conversation: Conversation, part: Part, renderer: Renderer) -> bool:
    """Reasoning, or what the template takes for it: gpt-oss does so with the text beside a call."""
    if part.kind is PartKind.REASONING:
        return True
    ending_there = replace(conversation, messages=conversation.messages[: part.turn + 1])
    return part.kind is PartKind.TEXT and part in kept_and_dropped(renderer, ending_there)[0]


def _missing_from(rows: list[list[int]], drops: list[Drop], renderer: Renderer) -> list[Drop]:
    """The drops that the collated `rows` bear out. The user's own code may have made them."""
    tokens = renderer.tokens
    rendered = _letters(tokens, renderer.ids(drops[0].conversation))
    texts = [_letters(tokens, ids) for ids in rows]
    if any(text in rendered for text in texts):
        return drops
    # A system prompt or a date of the user's own changes only how a row starts.
    alike = [text for text in texts if text[-_MIN_MATCHING_CHARS:] in rendered]
    return [
        drop
        for drop in drops
        if any(_without_spaces(drop.part.text)[:_MIN_MATCHING_CHARS] not in text for text in alike)
    ]


def _letters(tokens: Tokens, ids: Iterable[int]) -> str:
    return _without_spaces(tokens.words(ids))


def _without_spaces(text: str) -> str:
    return "".join(text.split())
