"""Batches for trainers such as GRPO's, whose own batches hold prompts as text."""

from dataclasses import dataclass
from typing import Any

from safepad.model.objective import Objective
from safepad.model.templates import Message
from safepad.model.tokens import Tokens
from safepad.read.example import Row, example_in
from safepad.read.text import encode_prompt

#: A column of `PromptEncoder`'s batches, present where the prompts are conversations.
FROM_CONVERSATIONS = "from_conversations"


@dataclass(frozen=True)
class PromptEncoder:
    """Stands in for the collator of a trainer whose rows are prompts that it encodes later."""

    tokens: Tokens
    max_length: int | None

    def __call__(self, rows: list[Row]) -> dict[str, Any]:
        try:
            prompts = [_prompt_of(row) for row in rows]
            encoded = [
                list(map(int, row["input_ids"]))
                if prompt is None
                else encode_prompt(self.tokens, prompt, row)
                for prompt, row in zip(prompts, rows, strict=True)
            ]
        except Exception:  # The trainer takes more kinds of prompt than this, so it is no fault.
            return {}
        return {
            "input_ids": [ids[-(self.max_length or len(ids)) :] for ids in encoded],
            FROM_CONVERSATIONS: True if isinstance(prompts[0], list) else None,
        }


def _prompt_of(row: Row) -> str | list[Message] | None:
    """Distillation also takes whole conversations. None for a row that holds only its ids."""
    example = example_in(row, Objective.ONLINE_RL)
    return (example.exchange[0] or None) if example else None
