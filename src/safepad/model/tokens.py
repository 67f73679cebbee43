"""Which ids are pad, UNK, BOS and stop, from the tokenizer, its template and the configs."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from safepad.model.encoding import added_tokens, encode, id_of, text_tokenizer
from safepad.model.mistral import is_mistral_common
from safepad.model.protocols import Tokenizer
from safepad.model.templates import read_template

#: How many whitespace tokens may stand between a stop token and the end that it marks.
MAX_BLANKS = 8
#: Under this key a tokenizer's config names the token that `repair` trained as the end of turn.
WRITTEN_STOP_KEY = "safepad_answers_end_on"


def as_ids(value: int | Iterable[int | None] | None) -> list[int]:
    """Configs hold a token id as None, a number or a list.

    >>> as_ids(None), as_ids(2), as_ids([2, None, 7])
    ([], [2], [2, 7])
    """
    values = value if isinstance(value, Iterable) else [value]
    return [int(token) for token in values if token is not None]


def default_template(holder: object) -> str | None:
    """The chat template that `apply_chat_template` takes from a tokenizer or a processor."""
    template = getattr(holder, "chat_template", None)
    return (template.get("default") if isinstance(template, dict) else template) or None


class Tokens:
    """The roles of a tokenizer's ids, as they are now. `configured` is where generation stops."""

    def __init__(self, processing_class: object, configured: Iterable[int] = ()) -> None:
        self.tokenizer: Tokenizer = text_tokenizer(processing_class)
        tokenizer = self.tokenizer
        self.size = len(tokenizer)
        #: It takes no new token and no template, and none of its settings is saved with it.
        self.is_fixed = is_mistral_common(tokenizer)
        self.pad, self.unk = tokenizer.pad_token_id, tokenizer.unk_token_id
        self.bos = id_of(tokenizer, tokenizer.bos_token or getattr(tokenizer, "cls_token", None))
        self.eos = id_of(tokenizer, tokenizer.eos_token)
        added = added_tokens(tokenizer)
        self.added = frozenset(added)
        self.special = self.added | frozenset(as_ids([self.bos, self.eos]))
        self.template_source = default_template(processing_class) or default_template(tokenizer)
        is_processors = processing_class is not tokenizer and default_template(processing_class)
        #: What messages call the object that holds the template.
        self.template_holder = "processor" if is_processors else "tokenizer"
        self.template = read_template(tokenizer, self.template_source, self.special)
        self.configured = frozenset(configured)
        self.stops = self.configured | frozenset(as_ids([self.eos, self.template.end_of_turn]))
        #: The tokens that are special and no text. Words and whitespace may be added tokens too.
        self.markers = self.stops | self.template.markers | {one for one in added if added[one]}
        self._blank: dict[int, bool] = {}

    @property
    def has_template(self) -> bool:
        """Whether conversations can be rendered. A fixed tokenizer has a format of its own."""
        return self.template_source is not None or self.is_fixed

    @property
    def reply_end(self) -> int | None:
        """The token on which a reply should end: the template's end of turn, else EOS."""
        written = getattr(self.tokenizer, "init_kwargs", {}).get(WRITTEN_STOP_KEY)
        ends = as_ids([id_of(self.tokenizer, written), self.template.end_of_turn, self.eos])
        return ends[0] if ends else None

    @property
    def pad_is_stop(self) -> bool:
        return self.pad in self.stops

    @property
    def pad_has_other_uses(self) -> bool:
        """Whether the pad id may also be a real token of a row."""
        return self.pad_is_stop or self.pad in (self.unk, self.bos) or self.pad not in self.added

    @property
    def is_encoder(self) -> bool:
        return all(getattr(self.tokenizer, name, None) for name in ("mask_token", "cls_token"))

    @cached_property
    def adds_bos(self) -> bool:
        return encode(self.tokenizer, "a", specials=True)[:1] == [self.bos]

    @cached_property
    def adds_eos(self) -> bool:
        return encode(self.tokenizer, "a", specials=True)[-1:] == [self.eos]

    @cached_property
    def emits_unk(self) -> bool:
        """Whether any text becomes UNK. Tokenizers that fall back on bytes never produce it."""
        return self.unk not in self.stops and self.unk in encode(self.tokenizer, "a \U00013080")

    def fill_caches(self) -> None:
        """Compute now whatever needs encoding: a fast tokenizer cannot encode in two threads."""
        _ = self.adds_bos, self.emits_unk

    def is_blank(self, token: int) -> bool:
        """Whether `token` is only whitespace."""
        if token not in self._blank:
            known = 0 <= token < self.size
            self._blank[token] = known and not self.tokenizer.decode([token]).strip()
        return self._blank[token]

    def ends_on_stop(self, ids: Sequence[int] | NDArray[Any], end: int | None = None) -> bool:
        """Whether `ids[:end]` ends on a stop token, whitespace aside."""
        end = len(ids) if end is None else end
        tail = ids[max(end - MAX_BLANKS - 1, 0) : end]
        if not any(stop in tail for stop in self.stops):  # This avoids decoding, which is slow.
            return False
        for token in map(int, reversed(tail)):  # A list may hold tensors, which hash by identity.
            if token in self.stops or not self.is_blank(token):
                break
        return token in self.stops

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. Rows may hold ids that are no tokens, and those are left out."""
        return self.tokenizer.decode([token for token in ids if 0 <= token < self.size])

    def words(self, ids: Iterable[int]) -> str:
        """The text of `ids` without the markers."""
        return self.decode([token for token in ids if token not in self.markers])

    def text(self, token: int) -> str | None:
        return self.tokenizer.convert_ids_to_tokens(int(token)) if 0 <= token < self.size else None

    def name(self, token: int) -> str:
        """A token as messages show it: `'</s>' (2)`."""
        text = self.text(token)
        return f"id {token}" if text is None else f"{text!r} ({token})"
