"""Putting tokens into rows and taking them out, with every other column kept in step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from safepad.model.tokens import Tokens, as_ids
from safepad.read.example import Row
from safepad.repairing.row_layout import IdColumn
from safepad.rows.facts import Fact, Marks
from safepad.rows.ragged import Ints, as_array, offsets_of, positions_between, row_at
from safepad.rows.schema import IGNORE

#: What these columns say of a new special token. Any other repeats its neighbour's value.
_FOR_SPECIAL_TOKENS = {"special_tokens_mask": 1, "mm_token_type_ids": 0}


@dataclass
class Splice:
    """Changes to rows that are laid end to end, by position."""

    deleted: list[int] = field(default_factory=list)
    #: The id of each new token, by the position of the token that it goes beside.
    inserted: dict[int, int] = field(default_factory=dict)
    goes_before: bool = False


def spliced(
    rows: Sequence[Row], column: IdColumn, marks: Marks, splice: Splice, tokens: Tokens
) -> list[Row]:
    """The rows, with copies in place of those that change. A copy has no padding, unless the
    row must keep its width.
    """
    offsets = offsets_of([len(row[column.name]) for row in rows])
    copies, new_ids = np.zeros((2, offsets[-1]), np.int64)
    copies[positions_between(marks.start, marks.end)] = 1
    copies[splice.deleted] = 0
    copies[[*splice.inserted]] = 2
    new_ids[[*splice.inserted]] = [*splice.inserted.values()]
    changed = row_at(np.array([*splice.deleted, *splice.inserted]), offsets)
    # Where the mask hides text, it is not known what is padding.
    unsure = row_at(marks.positions(Fact.REAL_TOKENS_HIDDEN), offsets)
    left, result = pads_left(rows, column, tokens), list(rows)
    for number in np.setdiff1d(changed, unsure).tolist():
        row, begin, size = rows[number], offsets[number], len(rows[number][column.name])
        source = np.repeat(np.arange(size), copies[begin : begin + size])
        width = size if size in column.fixed_widths else len(source)
        if len(source) > width:
            continue
        new = np.flatnonzero(np.diff(source) == 0) + (not splice.goes_before)
        documents = row_at(begin + source, marks.rows.offsets)
        changes = {name: row[name] + (width - size) for name in column.lengths if name in row}
        for name in columns_in(row, column):
            values = as_array(row[name])[source]
            if name in (column.name, f"{column.prefix}labels"):
                values = values.astype(np.int64)  # An unsigned type cannot hold -100.
                values[new] = np.where(values[new] == IGNORE, IGNORE, new_ids[begin + source[new]])
            elif name == f"{column.prefix}position_ids":
                values = values.min() + np.arange(len(source)) - documents.searchsorted(documents)
            elif name in _FOR_SPECIAL_TOKENS:
                values[new] = _FOR_SPECIAL_TOKENS[name]
            changes[name] = like(row[name], padded(values, name, width, left, tokens))
        if "seq_lengths" in row:
            lengths = np.unique(documents, return_counts=True)[1]
            lengths[-1] += width - len(source)
            changes["seq_lengths"] = like(row["seq_lengths"], lengths)
        result[number] = {**row, **changes}
    return result


def columns_in(row: Row, column: IdColumn) -> list[str]:
    """The ids' own column, and those that have a value for each id in this row."""
    present = [name for name in column.per_token if row.get(name) is not None]
    size = len(row[column.name])
    return [column.name, *(name for name in present if _length(row[name]) == size)]


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, list | tuple) or np.ndim(value) else None


def pads_left(rows: Sequence[Row], column: IdColumn, tokens: Tokens) -> bool:
    """As the rows' masks show, else as the tokenizer does. A decoder's targets never are."""
    masks = [row.get(f"{column.prefix}attention_mask") for row in rows]
    sides = (not mask[0] for mask in masks if _length(mask) and not (mask[0] and mask[-1]))  # type: ignore[index]
    return column.name != "labels" and next(sides, tokens.tokenizer.padding_side == "left")


def padded(values: Ints, name: str, width: int, left: bool, tokens: Tokens) -> Ints:
    if len(values) == width:
        return values
    filler = IGNORE if name.endswith("labels") else int(name == "special_tokens_mask")
    if name.endswith("_ids") and not name.endswith(("position_ids", "type_ids")):
        filler = as_ids([tokens.pad, tokens.eos, 0])[0]
    padding = np.full((width - len(values), *values.shape[1:]), filler, values.dtype)
    return np.concatenate([padding, values] if left else [values, padding])


def like(original: Any, values: Ints) -> Any:
    """`values` as a tensor, an array or a list, whichever `original` is."""
    if isinstance(original, torch.Tensor):
        return torch.from_numpy(values).to(original)
    return values if isinstance(original, np.ndarray) else values.tolist()
