"""Using any kind of tokenizer without changing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safepad.model import mistral
from safepad.model.mistral import is_mistral_common
from safepad.model.protocols import Tokenizer


def text_tokenizer(processing_class: object) -> Any:
    """The tokenizer itself, or the one inside a processor. None if there is neither."""
    tokenizer = getattr(processing_class, "tokenizer", None)
    for candidate in (processing_class, tokenizer):
        if hasattr(candidate, "convert_tokens_to_ids"):
            return candidate
    return None


def require_tokenizer(given: object) -> Any:
    """As `text_tokenizer`, for an argument that a user gave."""
    if (tokenizer := text_tokenizer(given)) is None:
        raise TypeError(f"tokenizer must be a tokenizer or a processor, not {given!r:.60}.")
    return tokenizer


def added_tokens(tokenizer: Tokenizer) -> dict[int, bool]:
    """The ids that stand outside the learnt vocabulary, and whether each is marked as special."""
    if is_mistral_common(tokenizer):
        return dict.fromkeys(mistral.special_ids(tokenizer), True)
    return {token: added.special for token, added in tokenizer.added_tokens_decoder.items()}


@contextmanager
def settings_kept(tokenizer: Tokenizer) -> Iterator[None]:
    """Restore a fast tokenizer's truncation and padding, which a call resets and a save writes."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        yield
        return
    truncation, padding = backend.truncation, backend.padding
    try:
        yield
    finally:
        if backend.truncation != truncation:
            backend.enable_truncation(**truncation) if truncation else backend.no_truncation()
        if backend.padding != padding:
            backend.enable_padding(**padding) if padding else backend.no_padding()


def encode_all(tokenizer: Tokenizer, texts: list[str], *, specials: bool) -> list[list[int]]:
    """The ids of each text. With `specials`, the tokenizer adds its BOS or EOS."""
    with settings_kept(tokenizer):
        encoded = tokenizer(
            texts, add_special_tokens=specials, return_attention_mask=False, verbose=False
        )
    return list(encoded["input_ids"])


def encode(tokenizer: Tokenizer, text: str, *, specials: bool = False) -> list[int]:
    return encode_all(tokenizer, [text], specials=specials)[0]


def id_of(tokenizer: Tokenizer, token: str | None) -> int | None:
    """None for a token that the vocabulary does not have."""
    if token is None:
        return None
    if is_mistral_common(tokenizer) and (own := mistral.special_id(tokenizer, token)) is not None:
        return own
    found: int | None = tokenizer.convert_tokens_to_ids(token)
    # An unknown token silently converts to UNK's id, so convert the id back.
    return found if found is not None and tokenizer.convert_ids_to_tokens(found) == token else None


def in_vocabulary(tokenizer: Tokenizer, token: str | None) -> bool:
    return id_of(tokenizer, token) is not None
