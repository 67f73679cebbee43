"""The conversations that a split's rows were made from, and how a template renders them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from safepad.model.late import datasets
from safepad.model.objective import Objective
from safepad.model.templates import DIALOGUE, Message, chat_ids, chat_text, with_typed_content
from safepad.model.tokens import Tokens
from safepad.read.example import CONTENT_COLUMNS, OPTION_COLUMNS, Row, example_in
from safepad.read.split import Split

#: Enough to meet, 19 times in 20, a fault that one row in a hundred has.
SAMPLED_ROWS = 300


@dataclass(frozen=True)
class Conversation:
    """One conversation of a row. A preference pair gives two."""

    index: int
    messages: list[Message]
    #: The row's tools, and its own arguments for the template.
    options: Mapping[str, Any] = field(default_factory=dict)
    #: How many of the first messages are a prompt, whose answers are context and are not trained.
    prompt_turns: int = 0

    @property
    def is_prompt(self) -> bool:
        return self.prompt_turns == len(self.messages)

    @property
    def roles(self) -> list[str]:
        return [str(message.get("role")) for message in self.messages]

    @property
    def completes_with_answers_only(self) -> bool:
        """False where a completion holds a tool's result, say, which TRL then trains on purpose."""
        return not self.prompt_turns or set(self.roles[self.prompt_turns :]) == {"assistant"}

    def prompt_of(self, turn: int) -> Conversation:
        """What a client sends to get that turn."""
        return Conversation(self.index, self.messages[:turn], self.options, turn)


@dataclass(frozen=True)
class Renderer:
    tokens: Tokens
    source: str | None
    #: TRL gives a processor each text as a typed part.
    types_content: bool = False

    @staticmethod
    def of(split: Split) -> Renderer:
        """Renders as the run's trainer does, which may be with another template than is shipped."""
        tokens, run = split.context.tokens, split.run
        is_processor = run.tokenizer is not tokens.tokenizer
        return Renderer(tokens, run.settings.chat_template or tokens.template_source, is_processor)

    def ids(self, conversation: Conversation) -> list[int]:
        """Empty if the template refuses the conversation."""
        return self._through(chat_ids, conversation) or []

    def text(self, conversation: Conversation) -> str:
        return self._through(chat_text, conversation) or ""

    def prompt(self, messages: Sequence[Message] = DIALOGUE[:3]) -> str:
        """What a server sends for these turns. Empty if the template refuses them."""
        readable = self.tokens.template.readable(messages)
        return self.text(Conversation(-1, readable, prompt_turns=len(readable)))

    def refuses(self, conversation: Conversation) -> bool:
        return self._through(chat_text, conversation) is None

    def _through(self, render: Any, conversation: Conversation) -> Any:
        messages: Sequence[Message] = conversation.messages
        if self.types_content:
            messages = with_typed_content(messages)
        options = {"add_generation_prompt": conversation.is_prompt, **conversation.options}
        try:
            return render(self.tokens.tokenizer, self.source, messages, **options)
        except Exception:  # A template is a program, and may refuse any conversation.
            return None


def conversations_of(split: Split, index: list[int]) -> list[Conversation]:
    """Those of the rows `index`. Empty where the trainer has not kept them beside the tokens."""
    if split.live:  # Its rows are numbered as they come, and not by their place in the dataset.
        return []
    table, objective = split.source.with_all_columns, split.run.settings.objective
    return _read(table, [row for row in dict.fromkeys(index) if row >= 0], objective)


def spread_conversations(table: object, objective: Objective) -> list[Conversation]:
    """Those of rows from all over `table`, which no trainer has prepared yet."""
    if not isinstance(table, datasets.Dataset) or "input_ids" in table.column_names:
        return []
    chosen = np.random.default_rng(0).choice(len(table), min(len(table), SAMPLED_ROWS), False)
    return _read(table, sorted(chosen.tolist()), objective)


def _read(table: object, index: list[int], objective: Objective) -> list[Conversation]:
    conversations = []
    for number, row in _rows_at(table, index).items():
        if (example := example_in(row, objective)) is None:
            continue
        if objective is Objective.ONLINE_RL:  # The model writes the answer.
            example = replace(example, prompt=example.exchange[0], answers=())
        conversations += [
            Conversation(number, whole, example.options, len(example.prompt))
            for whole in example.wholes
            if isinstance(whole, list)
        ]
    return conversations


def _rows_at(table: object, index: list[int]) -> dict[int, Row]:
    """By their indices. Empty where reading them would run code of the user's."""
    if type(table) is list or type(table) is tuple:
        return {number: table[number] for number in index if isinstance(table[number], Mapping)}
    if not isinstance(table, datasets.Dataset):
        return {}
    names = [name for name in (*CONTENT_COLUMNS, *OPTION_COLUMNS) if name in table.column_names]
    if not index or set(names) <= {"text"}:
        return {}
    # Setting a format also takes away a transform.
    columns = table.with_format(None, columns=names)[index]
    return {row: {name: columns[name][place] for name in names} for place, row in enumerate(index)}
