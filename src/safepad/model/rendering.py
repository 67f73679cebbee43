"""Putting a conversation through a chat template, or through Mistral's built-in chat format."""

from collections.abc import Mapping, Sequence
from typing import Any

from safepad.model.encoding import encode, is_mistral_common
from safepad.model.protocols import Tokenizer

#: One turn of a conversation: its role, its content, and perhaps reasoning or tool calls.
Message = Mapping[str, Any]


def is_conversation(value: object, keys: tuple[str, ...] = ("role", "from")) -> bool:
    """Whether `value` is a list of turns that name their speaker by one of `keys`.

    >>> is_conversation([{"from": "human", "value": "Hi"}]), is_conversation(["Hi"])
    (True, False)
    """
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(turn, Mapping) and any(key in turn for key in keys) for turn in value)


def chat_text(
    tokenizer: Tokenizer, source: str | None, messages: Sequence[Message], **options: Any
) -> str:
    """`messages` as the template `source` writes them. `options` go to `apply_chat_template`."""
    if is_mistral_common(tokenizer):
        return tokenizer.decode(chat_ids(tokenizer, source, messages, **options))
    text: str = tokenizer.apply_chat_template(
        list(messages), chat_template=source, tokenize=False, **options
    )
    return text


def chat_ids(
    tokenizer: Tokenizer, source: str | None, messages: Sequence[Message], **options: Any
) -> list[int]:
    """The ids of `chat_text`."""
    if not is_mistral_common(tokenizer):
        return encode(tokenizer, chat_text(tokenizer, source, messages, **options))
    # Mistral's format has no generation prompt, and transformers 4 refuses the option.
    options.pop("add_generation_prompt", None)
    return list(tokenizer.apply_chat_template(list(messages), return_dict=False, **options))


def with_typed_content(messages: Sequence[Message]) -> list[Message]:
    """Each text as a list of one part, which is the form that multimodal templates read.

    >>> with_typed_content([{"role": "user", "content": "Hi"}])
    [{'role': 'user', 'content': [{'type': 'text', 'text': 'Hi'}]}]
    """
    return [
        {**message, "content": [{"type": "text", "text": message["content"]}]}
        if isinstance(message.get("content"), str)
        else message
        for message in messages
    ]
