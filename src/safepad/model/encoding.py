"""Using a tokenizer without leaving a trace on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def text_tokenizer(processing_class: Any) -> Any:
    """The tokenizer itself, or the one inside a processor. None if there is neither."""
    tokenizer = getattr(processing_class, "tokenizer", None)
    for candidate in (processing_class, tokenizer):
        if hasattr(candidate, "convert_tokens_to_ids"):
            return candidate
    return None


@contextmanager
def settings_kept(tokenizer: Any) -> Iterator[None]:
    """Calling a fast tokenizer rewrites its backend's truncation and padding, which get saved."""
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


def encode_all(tokenizer: Any, texts: list[str], *, specials: bool) -> list[list[int]]:
    with settings_kept(tokenizer):
        encoded = tokenizer(
            texts, add_special_tokens=specials, return_attention_mask=False, verbose=False
        )
    return list(encoded["input_ids"])


def encode(tokenizer: Any, text: str, *, specials: bool = False) -> list[int]:
    return encode_all(tokenizer, [text], specials=specials)[0]


def in_vocabulary(tokenizer: Any, token: str | None) -> bool:
    """An unknown token converts to UNK's id without complaint, so go there and back."""
    token_id = None if token is None else tokenizer.convert_tokens_to_ids(token)
    return token_id is not None and tokenizer.convert_ids_to_tokens(token_id) == token


def id_of(tokenizer: Any, token: str | None) -> int | None:
    """None for a token that the vocabulary does not have."""
    return tokenizer.convert_tokens_to_ids(token) if in_vocabulary(tokenizer, token) else None
