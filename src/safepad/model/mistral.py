"""transformers' wrapper of Mistral's own tokenizer, which answers as no other tokenizer does."""

from collections.abc import Sequence
from typing import Any

from safepad.model.protocols import Tokenizer


def is_mistral_common(tokenizer: object) -> bool:
    """It has no added tokens, its chat format is code and not a template, and it reads "</s>" in
    a text as four characters.
    """
    return hasattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer")


def special_ids(tokenizer: Tokenizer) -> list[int]:
    ids = tokenizer._all_special_ids  # In transformers 4 this is a method.
    found = {*(ids() if callable(ids) else ids), tokenizer.unk_token_id}
    return sorted(one for one in found if one is not None)


def special_id(tokenizer: Tokenizer, token: str) -> int | None:
    """In transformers 4, `convert_tokens_to_ids` does not find a special token."""
    found = (one for one in special_ids(tokenizer) if tokenizer.convert_ids_to_tokens(one) == token)
    return next(found, None)


def chat_ids(tokenizer: Tokenizer, messages: Sequence[Any], **options: Any) -> list[int]:
    # The format has no generation prompt, and transformers 4 refuses the option.
    options.pop("add_generation_prompt", None)
    return list(tokenizer.apply_chat_template(list(messages), return_dict=False, **options))
