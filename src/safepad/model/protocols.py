"""The shapes that safepad relies on in objects that other libraries make.

They are protocols, not base classes: `MistralCommonBackend` is no `PreTrainedTokenizerBase`, and a
PEFT or compiled model is no `PreTrainedModel`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch


class Tokenizer(Protocol):
    pad_token: str | None
    eos_token: str | None
    bos_token: str | None
    pad_token_id: int | None
    eos_token_id: int | None
    unk_token_id: int | None
    padding_side: str
    model_max_length: int

    def __len__(self) -> int: ...
    def __call__(self, text: Any, **options: Any) -> Any: ...
    def decode(self, ids: Sequence[int], **options: Any) -> str: ...
    def convert_tokens_to_ids(self, token: str, /) -> int: ...
    def convert_ids_to_tokens(self, token: int, /) -> str: ...
    def get_vocab(self) -> dict[str, int]: ...
    def apply_chat_template(self, conversation: Any, **options: Any) -> Any: ...

    # What only some tokenizers have, such as `backend_tokenizer` and `add_tokens`.
    def __getattr__(self, name: str) -> Any: ...
    def __setattr__(self, name: str, value: Any) -> None: ...


class Model(Protocol):
    """A torch module, possibly inside PEFT's, DDP's or torch.compile's wrapper."""

    training: bool

    def __call__(self, *inputs: Any, **named: Any) -> Any: ...
    def parameters(self) -> Iterator[torch.nn.Parameter]: ...
    def modules(self) -> Iterator[torch.nn.Module]: ...
    def named_modules(self) -> Iterator[tuple[str, torch.nn.Module]]: ...

    # What only transformers' models have, such as `config` and `generate`.
    def __getattr__(self, name: str) -> Any: ...
    def __setattr__(self, name: str, value: Any) -> None: ...


class Collator(Protocol):
    def __call__(self, rows: list[Any], /) -> Any: ...


class OutputTable(Protocol):
    """The rows of a model's output embedding, in memory or on disk."""

    #: Why the rows cannot be read, if they cannot.
    unreadable: str | None
    #: True where it is not yet known which weights will be trained.
    is_assumed_frozen: bool

    def read(self, ids: list[int]) -> torch.Tensor: ...
    def is_frozen(self, token: int) -> bool: ...
