"""Rows of text, tokenized the way TRL's trainers do it."""

import json
from collections.abc import Mapping
from typing import Any

from safepad.encoding import encode, encode_all
from safepad.tokens import Tokens

_SHAREGPT = {"from": "role", "value": "content"}


def render(tokens: Tokens, messages: list[Any], row: Mapping[str, Any], prompt: bool = False) -> str:
    """`messages` through the chat template, with the tools and the options that `row` gives."""
    renamed = [{_SHAREGPT.get(key, key): value for key, value in turn.items()} for turn in messages]
    tools = row.get("tools")
    text: str = tokens.tokenizer.apply_chat_template(
        renamed,
        chat_template=tokens.template_source if isinstance(tokens.template_source, str) else None,
        tools=(json.loads(tools) if isinstance(tools, str) else tools) or None,
        add_generation_prompt=prompt,
        tokenize=False,
        **(row.get("chat_template_kwargs") or {}),
    )
    return text


def encode_prompt(tokens: Tokens, prompt: Any, row: Mapping[str, Any] | None = None) -> list[int]:
    if isinstance(prompt, str):
        return encode(tokens.tokenizer, prompt, specials=True)
    return encode(tokens.tokenizer, render(tokens, prompt, row or {}, prompt=True))


def with_eos(tokens: Tokens, text: str) -> str:
    eos = tokens.tokenizer.eos_token or ""
    return text if text.endswith(eos) else text + eos


def whole_text(tokens: Tokens, row: Mapping[str, Any], column: str) -> tuple[str, bool] | None:
    """The text that SFTTrainer tokenizes for `row`, and whether it is a rendered conversation."""
    answers = [row[name] for name in ("completion", "chosen", "rejected") if row.get(name)]
    if "prompt" in row and answers:
        whole = row["prompt"] + max(answers, key=lambda answer: len(str(answer)))
    else:
        found = (row[name] for name in ("messages", "conversations", column) if name in row)
        whole = next(found, None)
    if isinstance(whole, list) and whole and isinstance(whole[0], Mapping):
        return render(tokens, whole, row), True
    return (with_eos(tokens, whole), False) if isinstance(whole, str) else None


def uncut_lengths(tokens: Tokens, rows: list[Mapping[str, Any]], column: str) -> list[int] | None:
    """How many tokens `rows` had before truncation. None if their text is no longer with them."""
    if rows and "uncut_length" in rows[0]:
        return [row["uncut_length"] for row in rows]
    texts = [text for row in rows if (text := whole_text(tokens, row, column))]
    if not rows or len(texts) < len(rows):
        return None
    encoded = encode_all(tokens.tokenizer, [text for text, _ in texts], specials=not texts[0][1])
    return [len(ids) for ids in encoded]


class PromptEncoder:
    """Stands in for the collator of a trainer whose rows are prompts that it encodes later."""

    def __init__(self, tokens: Tokens, max_length: int | None) -> None:
        self.tokens, self.max_length = tokens, max_length

    def __deepcopy__(self, memo: Any) -> "PromptEncoder":
        return self

    def __call__(self, rows: list[Mapping[str, Any]]) -> dict[str, Any]:
        try:
            prompts = [encode_prompt(self.tokens, row["prompt"], row) for row in rows]
        except Exception:  # The trainer knows more kinds of prompt, so this proves no fault.
            return {}
        return {"input_ids": [ids[-(self.max_length or len(ids)) :] for ids in prompts]}
