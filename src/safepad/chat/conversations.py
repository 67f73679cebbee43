"""The conversations that some of a split's rows were made from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from safepad.model.late import datasets
from safepad.model.objective import Objective
from safepad.model.rendering import Message, is_conversation
from safepad.read.split import Split
from safepad.read.text import Row, as_messages
from safepad.rows.facts import Fact, Occurrence

#: Enough to meet, 19 times in 20, a fault that one row in twenty has.
SAMPLED_ROWS = 64
_TURN_COLUMNS = ("messages", "conversations", "prompt", "completion", "chosen", "rejected")
_OPTION_COLUMNS = ("tools", "chat_template_kwargs")


@dataclass(frozen=True)
class Conversation:
    """One conversation of a row. A preference pair gives two."""

    index: int
    messages: list[Message]
    row: Row
    #: How many of the first messages are a prompt, whose answers are context and are not trained.
    prompt_turns: int = 0

    @property
    def is_prompt(self) -> bool:
        return self.prompt_turns == len(self.messages)


def whole_rows(split: Split) -> list[Occurrence]:
    """The collated rows of the sample that were not cut short, or all of them if each one was."""
    if split.marks is None:
        return []
    rows, is_cut = split.marks.occurrences(Fact.ROW), split.marks.flags(Fact.OPEN_LONGEST)
    return [row for row in rows if not is_cut[row.row]] or rows


def conversations_of(split: Split, index: list[int]) -> list[Conversation]:
    """Those of the rows `index`. Empty where the trainer has not kept them beside the tokens."""
    if split.live:  # Its rows are numbered as they come, and not by their place in the dataset.
        return []
    table, objective = split.source.with_all_columns, split.run.settings.objective
    return read_conversations(table, [row for row in index if row >= 0], objective)


def spread_conversations(table: object, objective: Objective) -> list[Conversation]:
    """Those of rows from all over `table`, which no trainer has prepared yet."""
    if not isinstance(table, datasets.Dataset) or "input_ids" in table.column_names:
        return []
    chosen = np.random.default_rng(0).choice(len(table), min(len(table), SAMPLED_ROWS), False)
    return read_conversations(table, sorted(chosen.tolist()), objective)


def read_conversations(table: object, index: list[int], objective: Objective) -> list[Conversation]:
    return [
        conversation
        for number, row in _rows_at(table, index).items()
        for conversation in _conversations_in(number, row, objective)
    ]


def _rows_at(table: object, index: list[int]) -> dict[int, Row]:
    """By their indices. Empty where reading them would run code of the user's."""
    if type(table) is list or type(table) is tuple:
        return {number: table[number] for number in index if isinstance(table[number], Mapping)}
    if not isinstance(table, datasets.Dataset):
        return {}
    names = [name for name in (*_TURN_COLUMNS, *_OPTION_COLUMNS) if name in table.column_names]
    if not index or set(names).isdisjoint(_TURN_COLUMNS):
        return {}
    # Setting a format also takes away a transform.
    columns = table.with_format(None, columns=names)[index]
    return {row: {name: columns[name][place] for name in names} for place, row in enumerate(index)}


def _conversations_in(index: int, row: Row, objective: Objective) -> list[Conversation]:
    """A row may hold the columns of several formats. Read those that this kind of trainer reads."""
    turns = {
        name: as_messages(row[name]) for name in _TURN_COLUMNS if is_conversation(row.get(name))
    }
    prompt = turns.get("prompt", [])
    if objective is Objective.ONLINE_RL:
        return [Conversation(index, prompt, row, len(prompt))] if prompt else []
    if objective.compares_answers:
        names = ["completion"] if "completion" in turns else ["chosen", "rejected"]
    elif prompt and "completion" in turns:
        names = ["completion"]
    else:
        prompt, names = [], ["messages" if "messages" in turns else "conversations"]
    return [
        Conversation(index, prompt + turns[name], row, len(prompt))
        for name in names
        if name in turns
    ]
