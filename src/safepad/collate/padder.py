"""Padding a per-token column as the collator's options and the schema say."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safepad.collate import arrays, bad_rows
from safepad.model.tokens import Tokens, as_ids
from safepad.rows.schema import LOSS_MASKS, PER_TOKEN_COLUMNS

_LABEL_COLUMNS = ("labels", "shift_labels")
_PADDED_WITH_ZERO = ("attention_mask", "decoder_attention_mask", "mm_token_type_ids", *LOSS_MASKS)


def pad_values(tokens: Tokens) -> dict[str, int]:
    """What pads each column of integers. The labels' value is an option, so it is not here."""
    return {
        **dict.fromkeys(("input_ids", "decoder_input_ids"), as_ids([tokens.pad, tokens.eos, 0])[0]),
        **dict.fromkeys(_PADDED_WITH_ZERO, 0),
        "token_type_ids": getattr(tokens.tokenizer, "pad_token_type_id", 0),
        "special_tokens_mask": 1,
    }


class Padder(NamedTuple):
    """The collator's options as they are for one batch. Users may change them between batches."""

    tokens: Tokens
    pad_values: dict[str, int]
    ignored_label: int
    strategy: str
    max_length: int | None
    multiple_of: int | None
    left: bool
    append_eos: bool

    def width(self, lengths: list[int], name: str) -> int:
        """The width of a batch whose column `name` has rows of these lengths."""
        width = max(lengths)
        if self.strategy == "do_not_pad":
            if min(lengths) != width:
                raise ValueError(
                    f"Row {lengths.index(min(lengths))} has {min(lengths)} {name!r} and another "
                    f"has {width}, so they cannot be stacked unpadded. Pass padding=True."
                )
            return width
        if self.strategy == "max_length":
            limit: int = self.max_length or self.tokens.tokenizer.model_max_length
            if width > limit:
                raise ValueError(
                    f"Row {lengths.index(width)} has {width} {name!r}, past max_length={limit}. "
                    "Truncating would cut its stop token: raise max_length, or filter such rows."
                )
            width = limit
        return width + -width % (self.multiple_of or 1)

    def pad(self, name: str, rows: list[Any], width: int, left: bool) -> NDArray[Any]:
        value = self.ignored_label if name in _LABEL_COLUMNS else self.pad_values.get(name)
        try:
            if value is not None:
                return arrays.pad_integers(rows, width, value, left)
            if name in PER_TOKEN_COLUMNS and PER_TOKEN_COLUMNS[name].optional:
                # Its further axes count the row's images, so they need padding too.
                return arrays.join([np.asarray(row)[None] for row in rows], 0, left, width)
            return arrays.pad_numbers(rows, width, 0, left)
        except (TypeError, ValueError):
            raise bad_rows.bad_values(name, rows) from None
