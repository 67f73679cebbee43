"""The text of rows, and how TRL's trainers tokenize it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from safepad.model.encoding import encode, encode_all
from safepad.model.late import datasets
from safepad.model.templates import Message, chat_ids, chat_text
from safepad.model.tokens import Tokens
from safepad.read.example import Row, as_messages, example_in, template_options
from safepad.read.run import Source

_NAMED_CHARACTERS = 8


def original_rows(source: Source, index: list[int]) -> list[Row]:
    """These rows before the trainer dropped their text. Empty unless they are in a `Dataset`."""
    dataset = source.with_all_columns
    if not isinstance(dataset, datasets.Dataset):
        return []
    heavy = ("input_ids", "labels", "attention_mask")
    names = [name for name in dataset.column_names if name not in heavy]
    return list(dataset.with_format("arrow", columns=names)[index].to_pylist()) if names else []


def unknown_characters(tokens: Tokens, rows: list[Row]) -> list[str]:
    """The commonest characters in the text of `rows` that the tokenizer does not know."""
    counts = Counter(character for row in rows for character in text_in(row))
    characters = [character for character, _ in counts.most_common(1000)]
    encoded = encode_all(tokens.tokenizer, characters, specials=False) if characters else []
    unknown = [one for one, ids in zip(characters, encoded, strict=True) if tokens.unk in ids]
    return unknown[:_NAMED_CHARACTERS]


def text_in(value: object) -> str:
    if isinstance(value, Mapping | list):
        return "".join(map(text_in, value.values() if isinstance(value, Mapping) else value))
    return value if isinstance(value, str) else ""


def encode_prompt(
    tokens: Tokens, prompt: str | Sequence[Message], row: Row | None = None
) -> list[int]:
    """The ids that the model is given for a text, or for a conversation that it is to answer."""
    if isinstance(prompt, str):
        return encode(tokens.tokenizer, prompt, specials=True)
    options = {"add_generation_prompt": True, **template_options(row or {})}
    return chat_ids(tokens.tokenizer, tokens.template_source, as_messages(prompt), **options)


def _whole_text(tokens: Tokens, row: Row, column: str) -> tuple[str, bool] | None:
    """The text that SFTTrainer tokenizes for `row`, and whether it is a rendered conversation."""
    example = example_in(row, text_column=column)
    if example is None or not example.answers:
        return None
    whole, eos = (
        max(example.wholes, key=lambda one: len(str(one))),
        tokens.tokenizer.eos_token or "",
    )
    if isinstance(whole, list):
        options = {"add_generation_prompt": False, **example.options}
        return chat_text(tokens.tokenizer, tokens.template_source, whole, **options), True
    return whole.removesuffix(eos) + eos, False


def uncut_lengths(tokens: Tokens, rows: list[Row], column: str) -> list[int] | None:
    """How many tokens `rows` had before truncation. None if their text is no longer with them."""
    if rows and "uncut_length" in rows[0]:
        return [row["uncut_length"] for row in rows]
    try:
        texts = [text for row in rows if (text := _whole_text(tokens, row, column))]
    except Exception:  # These columns are the user's own, and need not be what the trainer read.
        return None
    if not rows or len(texts) < len(rows):
        return None
    encoded = encode_all(tokens.tokenizer, [text for text, _ in texts], specials=not texts[0][1])
    return [len(ids) for ids in encoded]


def has_conversations(source: Source) -> bool:
    """Whether the trainer made these rows from conversations, with the chat template."""
    examples = map(example_in, original_rows(source, [0]))
    return any(example and example.is_chat and example.answers for example in examples)
