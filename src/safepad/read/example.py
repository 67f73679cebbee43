"""One row of text or of turns, whichever of TRL's columns hold it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from safepad.model.objective import Objective
from safepad.model.templates import Message, is_conversation

#: One row of a dataset, by column.
Row = Mapping[str, Any]
#: A text, or the turns of a conversation. Token ids are not an example.
Content = str | list[Message]

CONTENT_COLUMNS = (
    "text",
    "prompt",
    "completion",
    "chosen",
    "rejected",
    "messages",
    "conversations",
)
OPTION_COLUMNS = ("tools", "chat_template_kwargs")
#: The role that clients send, for each name that datasets give it.
USUAL_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython"), "tool"),
    "developer": "system",
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}


@dataclass(frozen=True)
class Example:
    """The prompt and the answers are all text, or all turns.

    >>> example = example_in({"prompt": "2 + 2 =", "chosen": " 4", "rejected": " 5"})
    >>> example.wholes, example.exchange
    (['2 + 2 = 4', '2 + 2 = 5'], ('2 + 2 =', ' 4'))
    """

    #: Empty where the row does not set a prompt apart, as in `text` and `messages`.
    prompt: Content
    #: What follows the prompt: nothing, one, or the chosen and then the rejected.
    answers: tuple[Content, ...]
    #: What TRL passes from the row to the chat template: its tools and its own options.
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, list)

    @property
    def wholes(self) -> list[Content]:
        """The prompt with each answer, or alone if there is none."""
        prompt: Any = self.prompt
        return [prompt + answer for answer in self.answers] or [prompt]

    @property
    def exchange(self) -> tuple[Content, Content | None]:
        """What to ask a model, and the answer that the row gives.

        A whole conversation is split before its last answer. A whole text has an empty question.
        """
        answer = self.answers[0] if self.answers else None
        if self.prompt or not isinstance(answer, list):
            return self.prompt, answer
        for place in range(len(answer) - 1, 0, -1):
            if answer[place].get("role") in ("assistant", "gpt"):
                return answer[:place], [answer[place]]
        return answer, None


def example_in(
    row: Row, objective: Objective | None = None, text_column: str = "text"
) -> Example | None:
    """What a trainer with this objective reads in `row`. None if that is neither text nor turns."""
    cells = {name: _content(row.get(name)) for name in CONTENT_COLUMNS}
    cells["text"] = _content(row.get(text_column))
    for names in _columns_read_by(objective):
        contents = [cells[name] for name in names]
        # A text prompt beside pairs of turns repeats their first turn, so a later choice fits.
        if None in contents or len(set(map(type, contents))) > 1:
            continue
        found: list[Any] = contents
        prompt = found.pop(0) if names[0] == "prompt" else found[0][:0]
        return Example(
            prompt, tuple(found), template_options(row) if isinstance(prompt, list) else {}
        )
    return None


def _columns_read_by(objective: Objective | None) -> list[tuple[str, ...]]:
    """A row may hold several formats, as UltraFeedback's do. The first that fits is read."""
    single = [("prompt", "completion"), ("messages",), ("conversations",), ("text",)]
    pairs = [("prompt", "chosen", "rejected"), ("chosen", "rejected")]
    if objective is Objective.ONLINE_RL:
        return [("prompt",), *single]
    is_paired = objective is not None and objective.compares_answers
    return [*(pairs + single if is_paired else single + pairs), ("prompt",)]


def _content(cell: Any) -> Content | None:
    if is_conversation(cell):
        return as_messages(cell)
    return cell if isinstance(cell, str) else None


def as_messages(turns: Sequence[Message]) -> list[Message]:
    """ShareGPT's keys renamed as TRL renames them. It leaves the roles as they are.

    >>> as_messages([{"from": "human", "value": "Hi"}])
    [{'role': 'human', 'content': 'Hi'}]
    """
    return [{_SHAREGPT_KEYS.get(key, key): cell for key, cell in turn.items()} for turn in turns]


def template_options(row: Row) -> dict[str, Any]:
    tools = row.get("tools")
    tools = json.loads(tools) if isinstance(tools, str) and tools else tools
    return {"tools": tools or None, **(row.get("chat_template_kwargs") or {})}
